import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rollwatch.daemon.cli import main
from rollwatch.exporters.brief import MOST_BYTES, brief_of, brief_text
from rollwatch.exporters.views import to_json
from rollwatch.processors.events import Checkpoint
from rollwatch.processors.snapshot import RunSnapshot
from tests.support.logs import FINISHED, TRACEBACK, collapsed, judged, trl
from tests.support.processes import rollwatch

NCCL = TRACEBACK.replace("KeyError: 'solution'", "torch.distributed.DistBackendError: NCCL error: remote exited")
LOST = judged(trl(1, 60) + collapsed(61, 90) + NCCL)


def test_a_healthy_run_asks_for_nothing():
    brief = brief_of(judged(trl(1, 60) + FINISHED))
    assert (brief.state, brief.health, brief.action, brief.advice) == ("finished", "ok", None, None)
    assert "\nAction: none.\n" in brief_text(brief)


def test_a_fault_that_has_passed_asks_for_nothing():
    assert brief_of(judged(trl(1, 60) + collapsed(61, 90) + trl(91, 200))).action is None


def test_the_incident_that_asks_for_the_most_leads_unless_another_is_named():
    brief = brief_of(LOST)
    assert (brief.action, brief.rule, brief.onset_step) == ("stop", "eos_collapse", 61)
    assert brief.advice == next(alert.advice for alert in LOST.alerts if alert.rule == "eos_collapse")
    assert all(text in brief_text(brief) for text in ("NCCL", "from about step 61"))
    passed = judged(trl(1, 60) + collapsed(61, 90) + trl(91, 200) + NCCL)
    assert [brief_of(passed, one).action for one in (None, passed.incidents[0])] == ["restart", "stop"]


def test_the_copy_that_we_kept_is_named_since_the_trainer_may_delete_its_own():
    brief = brief_of(replace(LOST, resume_from=Checkpoint(50, "/out/checkpoint-50", "/kept/checkpoint-50")))
    assert brief_text(brief).endswith("\nCheckpoint: /kept/checkpoint-50\n")


@settings(max_examples=40)
@given(st.text('a奖"\\\n\x08\x1b\u202e\U0001f600', min_size=1, max_size=3), st.sampled_from([1, 20, 60, 250, 3000]))
def test_no_text_makes_a_brief_too_long_or_begins_a_line_or_cuts_a_path(unit, times):
    text = unit * times
    run = replace(
        LOST,
        name=text,
        verdict=text,
        alerts=[replace(one, message=f"{text}!", advice=text) for one in LOST.alerts],
        incidents=[replace(one, sample=text) for one in LOST.incidents] * 50,
        resume_from=Checkpoint(50, text),
    )
    brief = brief_of(run)
    assert max(len(to_json({"runs": [brief]}, indent=True)), len(brief_text(brief).encode())) <= MOST_BYTES
    assert (brief.checkpoint in (text, None), brief.checkpoint_step, brief.action) == (True, 50, "stop")
    lines = brief_text(brief).splitlines()
    assert all(map(str.isprintable, lines))
    assert {line.split(":")[0] for line in lines} == {"Run", "Verdict", "Evidence", "Action", "Advice", "Checkpoint"}


def test_the_command_and_the_daemon_give_the_same_brief(tmp_path, start_daemon):
    (log := tmp_path / "奖励.log").write_text(trl(1, 60) + collapsed(61, 90))
    (told,) = json.loads(rollwatch("report", log, "--brief", "--json").stdout)["runs"]
    live = brief_of(msgspec.convert(start_daemon(log).read("奖励", 90), RunSnapshot))
    assert (told, told["action"]) == (msgspec.to_builtins(live), "stop")
    gate = rollwatch("report", log, "--brief", "--fail-on", "critical")
    assert (gate.returncode, gate.stdout) == (1, brief_text(live))


@pytest.mark.parametrize("option", ["--summary", "--csv", "--detail"])
def test_options_that_ask_for_another_report_are_refused(option, capsys):
    assert main(["report", "train.log", "--brief", option]) == 2
    assert "--brief goes with none of" in capsys.readouterr().err

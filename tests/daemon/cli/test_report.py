import gzip
import json
import math
import os
import pty
import subprocess

import pytest

from rollwatch.daemon.cli import main
from rollwatch.daemon.cli.demo import toy_steps
from rollwatch.processors.rules import RULES_BY_NAME
from tests.support.logs import ABSENT, TRACEBACK, bar, collapsed, trl
from tests.support.processes import ROLLWATCH, rollwatch


@pytest.fixture
def report(tmp_path, capsys):
    def report(text, *options):
        (log := tmp_path / "train.log").write_bytes(text.encode() if isinstance(text, str) else text)
        return main(["report", str(log), *map(str, options)]), capsys.readouterr().out

    return report


def test_the_json_has_the_fixed_shape_and_is_strict(report):
    status, output = report(trl(1, 30, length=100.0) + trl(31, 33, length=1.0, reward=math.nan), "--json")
    (run,) = json.loads(output, parse_constant=pytest.fail)["runs"]
    assert (status, run["name"], run["state"], run["train_records"], run["totals"]) == (0, "train", "running", 33, {})
    assert {"first": 100, "last": 1}.items() < run["signals"]["length"].items()
    assert {"rule": "eos_collapse", "severity": "critical", "record": 31, "step": 31}.items() < run["alerts"][0].items()


def test_a_trimode_report_leads_with_the_verdict_and_has_every_section(report):
    _, output = report("".join(toy_steps(90, collapse_step=60, ranks=8)))
    expected = [
        "CRITICAL", "Incident 1", "Time range", "reward/accuracy", "Routing (rank 0)", "All 18 snapshots, steps 0 to 85",
        "All ranks, from 720 debug lines", "format, step 0 → 85: zero rate", "Printed samples with a reward",
        "Generation length", "All 90 probes", "Early (steps 0 to 9)", "Late (steps 80 to 89): 1.", "Loss (rank 0",
        "Sample completions", "melons",
    ]  # fmt: skip
    places = [output.index(text) for text in expected]
    assert places == sorted(places)


def test_zeros_are_only_named_and_a_lone_component_that_repeats_the_total_is_left_out(report):
    _, output = report(trl(1, 30, format=ABSENT, kl=0.0))
    rows = {line.partition(" ")[0] for line in output.splitlines()}
    assert rows & {"reward", "reward/accuracy", "truncated", "kl"} == {"reward"}
    assert "Every number is 0: truncated, kl." in output
    assert "\nreward/format " in report(trl(1, 30, format=0.0))[1]


def test_other_trainers_get_their_sections_and_a_list_of_what_is_missing(report):
    _, output = report("{'loss': 2.0, 'epoch': 0.1}\n{'loss': 0.5, 'epoch': 0.2}\n")
    assert "Not logged: reward, length, truncated, tied, grad_norm, entropy, kl." in output
    assert ["loss", "2", "0.5", "-1.5", "0.5", "2", "█▁"] in [line.split() for line in output.splitlines()]
    assert "Routing" not in output


def test_a_bug_in_a_rule_is_told_once_and_does_not_pass_the_gate(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(RULES_BY_NAME["eos_collapse"], "check", lambda *_: 1 / 0)
    (log := tmp_path / "train.log").write_text(trl(1, 20, length=2.0))
    assert main(["report", str(log), "--fail-on", "critical"]) == 3
    (warning,) = capsys.readouterr().err.splitlines()
    assert "ZeroDivisionError" in warning
    assert __file__ in warning


def test_text_from_the_log_cannot_drive_the_terminal(report):
    _, output = report(trl(1, 2) + "[response] [bold red]hi[/] \x1b]0;title\x07\n")
    assert r"[bold red]hi[/] \x1b]0;title\x07" in output


@pytest.mark.parametrize("content", [b"", b"hello\n"], ids=["empty", "prose"])
def test_a_file_with_nothing_in_it_is_never_healthy(report, content):
    _, output = report(content)
    assert "UNKNOWN" in output
    assert all(name in output for name in ("TRL", "verl", "rollwatch inspect"))
    assert json.loads(report(content, "--json")[1])["runs"][0]["train_records"] == 0
    assert report(content, "--fail-on", "critical")[0] == 3


@pytest.mark.parametrize(
    ("text", "statuses"),
    [(trl(1, 40), [0, 0]), (trl(1, 40, format=0.0), [1, 0]), (trl(1, 40) + TRACEBACK, [1, 1])],
    ids=["ok", "warning", "critical"],
)
def test_fail_on_is_a_gate(report, text, statuses):
    assert [report(text, "--fail-on", level)[0] for level in ("warning", "critical")] == statuses
    assert report(text)[0] == 0


def test_a_threshold_can_be_tried_on_an_old_log(report, tmp_path):
    (config := tmp_path / "rollwatch.toml").write_text("rules.reward_zero.component_records = 100")
    assert report(trl(1, 40, format=0.0), "--fail-on", "warning", "--config", config)[0] == 0


def test_gzip_and_stdin_give_the_same_and_damage_is_named(report):
    plain = json.loads(report(trl(1, 9), "--json")[1])["runs"][0]["signals"]
    assert json.loads(report(gzip.compress(trl(1, 9).encode()), "--json")[1])["runs"][0]["signals"] == plain
    assert json.loads(rollwatch("report", "--json", "-", input=trl(1, 9)).stdout)["runs"][0]["signals"] == plain
    assert report(gzip.compress(trl(1, 9).encode())[:-30])[0] == 2


def test_several_logs_appear_side_by_side(tmp_path):
    for folder, text in ("a", trl(1, 35, length=100.0)), ("b", trl(1, 30, length=100.0) + collapsed(31, 35)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.log").write_text(text)
    rows = [" ".join(line.split()) for line in rollwatch("report", tmp_path).stdout.splitlines()]
    assert {"signal a/train b/train", "length 100 → 100 100 → 1"} < set(rows)


def test_a_missing_log_gets_one_line():
    done = rollwatch("report", "no-such.log")
    assert (done.returncode, done.stderr) == (2, "rollwatch: cannot read no-such.log: No such file or directory\n")


def test_a_large_file_shows_a_progress_bar_on_a_terminal(tmp_path):
    (log := tmp_path / "large.log").write_text(("[OPSD-GENDBG]" + "x" * 2000 + "\n") * 11_000)
    reader, terminal = pty.openpty()
    subprocess.run(
        [*ROLLWATCH, "report", "--json", log],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    assert b"Reading" in os.read(reader, 65536)
    os.close(reader), os.close(terminal)


def test_rules_lists_every_rule_with_the_settings_in_force(tmp_path):
    (config := tmp_path / "rollwatch.toml").write_text("[[override]]\nruns = 'slow-*'\nrules.stall.seconds = 7200")
    listed = json.loads(rollwatch("rules", "--json", "--config", config, "--run", "slow-1").stdout)["rules"]
    assert {rule["name"]: rule["settings"] for rule in listed}["stall"]["seconds"] == 7200
    shown = rollwatch("rules").stdout
    assert all(name in shown for name in RULES_BY_NAME)


@pytest.mark.parametrize("ranks", [0, 4])
def test_a_file_large_enough_for_two_processes_reads_as_it_does_in_one(tmp_path, ranks):
    steps = (
        "".join(toy_steps(60, ranks=ranks)) if ranks else "".join(bar(n, 60) + "\r" + trl(n, n) for n in range(1, 61))
    )
    padding = ("x" * 4000 + "\n") * 1100
    (log := tmp_path / "large.log").write_text(padding + steps + padding + collapsed(61, 70))
    (from_file,) = json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    (from_pipe,) = json.loads(rollwatch("report", "--json", "-", input=log.read_bytes().decode()).stdout)["runs"]
    assert from_file["train_records"] == 70
    nameless = dict.fromkeys(("name", "source", "sources"))
    assert from_file | nameless == from_pipe | nameless


def test_a_large_gzip_that_is_cut_short_gets_one_line(tmp_path):
    (log := tmp_path / "large.log.gz").write_bytes(gzip.compress((b"x" * 4000 + b"\n") * 2200, 0)[:-30])
    done = rollwatch("report", log)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "damaged or cut short" in done.stderr


def test_a_report_in_json_loads_no_heavy_library(tmp_path):
    (log := tmp_path / "train.log").write_text(trl(1, 30))
    imported = rollwatch("report", "--json", log, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "msgspec" in imported
    assert {"aiohttp", "rich", "structlog", "google.protobuf"}.intersection(imported) == set()


def test_a_log_that_stopped_growing_long_ago_has_no_time_left(tmp_path):
    (log := tmp_path / "train.log").write_text(bar(3, 90) + "\n" + trl(1, 3))
    times_left = []
    for written_at in None, (1e9, 1e9):
        os.utime(log, written_at)
        times_left += [run["eta_seconds"] for run in json.loads(rollwatch("report", "--json", log).stdout)["runs"]]
    assert times_left == [87, None]


def test_an_incident_says_what_to_do_only_while_it_stands(report):
    lost = trl(1, 60) + collapsed(61, 90)
    assert "\nAction: stop, since" in report(lost)[1]
    assert "Action:" not in report(lost + trl(91, 200))[1]


def test_rules_gives_the_most_that_each_may_ask_for(tmp_path, capsys):
    (config := tmp_path / "rollwatch.toml").write_text("rules.eos_collapse.severity = 'warning'")
    main(["rules", "--json", "--config", str(config)])
    actions = {rule["name"]: rule["action"] for rule in json.loads(capsys.readouterr().out)["rules"]}
    assert {
        "non_finite": "stop",
        "stall": "restart",
        "truncation": "look",
        "eos_collapse": "look",
    }.items() < actions.items()
    main(["rules"])
    assert "stop after" in capsys.readouterr().out

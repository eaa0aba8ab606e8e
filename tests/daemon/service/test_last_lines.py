"""The very end of a log, as the daemon and `report` see it."""

import json
import os

import pytest

from rollwatch.daemon.sources.framing import Reading
from tests.support.logs import TRACEBACK, Watch, append, bar, judged, trl
from tests.support.processes import Daemon, eventually, rollwatch

OOM = TRACEBACK.replace("KeyError: 'solution'\n", "torch.OutOfMemoryError: CUDA out of memory. Tried to allo")
TOKEN = "hf_" + "Zq7" * 12
COMMANDS = ("report", "export")


@pytest.fixture
def start(tmp_path):
    daemons = []

    def start(*arguments, **options):
        daemons.append(Daemon(tmp_path / "daemon", tmp_path / "a.log", *arguments, **options))
        return daemons[0]

    yield start
    for daemon in daemons:
        daemon.kill()


def test_an_error_with_no_newline_is_a_crash_once_and_half_a_record_is_not_cut(start, tmp_path):
    log, record = tmp_path / "a.log", trl(6, 6)
    append(log, trl(1, 5) + record[:40])
    daemon = start()
    daemon.read("a", 5)
    append(log, record[40:] + OOM)
    eventually(lambda: daemon.runs()["a"]["state"] == "crashed")
    (reported,) = json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    for key in "train_records", "health", "verdict", "alerts", "crash", "skipped":
        assert daemon.runs()["a"][key] == reported[key]

    daemon.stop(), daemon.start()
    append(log, "cate 2 GiB\n")
    eventually(lambda: "allocate 2 GiB" in daemon.runs()["a"]["verdict"])
    assert [one["revision"] for one in daemon.runs()["a"]["incidents"]] == [1]


def test_half_a_line_that_is_no_error_changes_nothing():
    watch, record = Watch(trl(1, 5)), trl(6, 6)
    watch.write(record[:40]).take(Reading(unfinished=record[:40].encode()))
    run = watch.write(record[40:]).run
    assert (run.train_records, run.signals, run.skipped) == (6, judged(trl(1, 6)).signals, {})


def test_a_log_that_ends_amid_a_traceback_is_not_ok():
    cut_off = "".join(TRACEBACK.splitlines(keepends=True)[:5])
    assert judged(trl(1, 5) + cut_off).health == "unknown"
    assert judged(trl(1, 5) + cut_off + trl(6, 6)).health == "ok"


def test_a_crash_carries_the_logs_last_lines_and_a_restart_drops_them():
    watch = Watch(trl(1, 50)).write(f"using {TOKEN}\n" + bar(49, 99) + bar(50, 99) + "\n").write(TRACEBACK).wait(5)
    lines = watch.restart().write("").run.crash.last_lines
    assert len(lines) == 20
    assert lines[-10:] == ["using [masked]", bar(50, 99)[1:], *TRACEBACK.splitlines()]
    assert watch.write("***** Running training *****\n").run.crash is None


def test_a_secret_on_the_line_after_its_name_is_masked_in_the_last_lines():
    lines = judged(trl(1, 5) + "api_keys:\n  - zq81shapeless27\n" + TRACEBACK).crash.last_lines
    assert "  - [masked]" in lines


def test_no_secret_in_a_log_or_a_jobs_output_leaves_the_daemon(start, tmp_path, receiver):
    url, log = f"{receiver.url}/a/shapeless-address", tmp_path / "a.log"
    (tmp_path / "printed").write_text(f"{TOKEN} {url}")
    config = tmp_path / "rollwatch.toml"
    config.write_text(f'[[job]]\nname = "j"\non = "run_crashed"\ncommand = ["cat", "{tmp_path / "printed"}"]\n')
    daemon = start("--config", config, "--webhook", url)
    append(log, trl(1, 1))
    daemon.read("a", 1)
    append(log, f"using {TOKEN}\n" + trl(2, 5, note=f"with {TOKEN}"))
    daemon.read("a", 5)
    append(log, TRACEBACK.replace("'solution'", f"{TOKEN} {url}"))
    eventually(lambda: receiver.received and daemon.jobs("ok"))
    shown = [daemon.get(path)[1] for path in ("/api/runs?detail=1", "/api/jobs", "/dashboard.json", "/metrics")]
    daemon.kill()
    shown += [str(receiver.received), daemon.log_text()]
    shown += [rollwatch(command, log, env={"ROLLWATCH_WEBHOOK_URL": url} | os.environ).stdout for command in COMMANDS]
    shown += [file.read_text("latin-1") for file in daemon.state_dir.rglob("*") if file.is_file()]
    assert "KeyError: [masked]" in shown[0]
    assert [text for text in shown if TOKEN in text or "shapeless-address" in text] == []

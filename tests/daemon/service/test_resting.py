"""A run that has ended gives up its pipeline and its files. Nothing else about it may change."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually, rollwatch

FAILED = trl(1, 30) + collapsed(31, 36) + FINISHED


def has_open(daemon, log):
    for descriptor in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if descriptor.readlink() == log:
                return True
    return False


def at_rest(daemon, log, records):
    daemon.read(log.stem, records)
    eventually(lambda: not has_open(daemon, log))
    return daemon.runs()[log.stem]


def test_an_ended_run_closes_its_log_and_answers_as_before_even_after_a_restart(start_daemon, tmp_path):
    append(log := tmp_path / "ended.log", FAILED), append(live := tmp_path / "live.log", trl(1, 5))
    daemon = start_daemon(tmp_path)
    run = at_rest(daemon, log, 36)
    assert has_open(daemon, live)
    (reported,) = json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    for key in "state", "train_records", "signals", "totals":
        assert run[key] == reported[key]
    assert [alert["rule"] for alert in run["alerts"]] == [alert["rule"] for alert in reported["alerts"]] != []
    series = daemon.json("/api/series?name=ended&key=reward")
    assert series["series"]["reward"][0]["steps"] == list(range(1, 37))
    daemon.kill(), daemon.start()
    assert (daemon.runs()["ended"], daemon.json("/api/series?name=ended&key=reward")) == (run, series)
    assert daemon.metric("rollwatch_train_records_total", run="ended") == 36


def test_new_lines_wake_a_run_with_its_windows_whole(start_daemon, tmp_path, receiver):
    append(log := tmp_path / "train.log", trl(1, 30) + FINISHED)
    daemon = start_daemon(log, "--webhook", receiver.url)
    at_rest(daemon, log, 30)
    daemon.kill(), daemon.start()
    append(log, collapsed(31, 36))
    run = daemon.read("train", 36)
    (reported,) = json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    assert (run["signals"], run["attempts"]) == (reported["signals"], reported["attempts"])
    assert "eos_collapse" in receiver.firing(1)[0]["rules"]


def test_a_relaunch_over_the_log_wakes_a_run_with_a_single_write(start_daemon, tmp_path):
    append(seen := tmp_path / "seen.log", trl(1, 30) + FINISHED)
    append(unseen := tmp_path / "unseen.log", trl(1, 30, kl=0.1) + FINISHED)
    daemon = start_daemon(seen, unseen)
    at_rest(daemon, seen, 30), at_rest(daemon, unseen, 30)
    seen.write_text(trl(1, 9, entropy=0.7))
    assert daemon.read("seen", 39)["attempts"] == 2
    daemon.kill()
    unseen.write_text(trl(1, 3, entropy=0.8) + TRACEBACK)
    os.utime(unseen, (time.time() - 10,) * 2)
    daemon.start()
    assert daemon.runs()["unseen"]["health"] != "ok"
    assert daemon.read("unseen", 33)["attempts"] == 2


def test_a_run_at_rest_can_be_acknowledged(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 30) + TRACEBACK)
    os.utime(log, (1e9, 1e9))
    (config := tmp_path / "rollwatch.toml").write_text("limits.idle_hours = 1e6\nlimits.retention_days = 1e5")
    daemon = start_daemon(log, "--config", config)
    assert at_rest(daemon, log, 30)["state"] == "crashed"
    assert rollwatch("ack", "train", "--note", "seen", "--state-dir", daemon.state_dir).returncode == 0
    daemon.kill(), daemon.start()
    run = daemon.runs()["train"]
    assert ([incident["note"] for incident in run["incidents"]], run["train_records"]) == (["seen"], 30)


def test_a_reload_reaches_a_run_at_rest(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 29) + trl(30, 30, length=200.0) + FINISHED)
    (config := tmp_path / "rollwatch.toml").write_text("")
    daemon = start_daemon(log, "--config", config)
    assert at_rest(daemon, log, 30)["windows"]["generation"]["length_tokens"] > 200
    config.write_text("windows.generation = 1")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.runs()["train"]["windows"]["generation"]["length_tokens"] == 200)


def test_the_alerts_of_a_run_at_rest_end_once_it_is_idle(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 30) + TRACEBACK)
    os.utime(log, (1e9, 1e9))
    (config := tmp_path / "rollwatch.toml").write_text("limits.idle_hours = 1e6\nlimits.retention_days = 1e5")
    daemon = start_daemon(log, "--config", config)
    assert at_rest(daemon, log, 30)["incidents"][0]["ending"] is None
    config.write_text("limits.retention_days = 1e5")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.runs()["train"]["incidents"][0]["ending"])


def test_runs_that_were_found_but_not_yet_read_are_read_whole_after_a_kill(start_daemon, tmp_path):
    names = [f"run-{letter}{other}" for letter in "abcdef" for other in "abcdefgh"]
    for name in names:
        append(tmp_path / f"{name}.csv", "step,reward\n" + "".join(f"{step},0.5\n" for step in range(1, 401)))
    daemon = start_daemon(tmp_path)
    daemon.kill(), daemon.start()
    eventually(lambda: daemon.metric("rollwatch_train_records_total") == 400 * len(names))
    assert sorted(daemon.runs()) == names

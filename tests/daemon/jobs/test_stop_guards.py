"""The checks of this machine's processes that come just before a stop."""

import os
import shutil
import time

import pytest

from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.jobs.stop_guards import Attempt, check
from rollwatch.daemon.jobs.supervisor import NotRunError

WITH_A_PID_FILE = "echo $$ > {log}.pid; exec {trainer} >> {log}"


def refusal(log, *, alive_at=None, has_halted=False, other_logs=()):
    attempt = Attempt(str(log), [str(log)], alive_at or time.time(), has_halted, list(map(str, other_logs)))
    try:
        check(attempt, ["sh", "-c", 'kill "$(cat "$1.pid")"', "sh", str(log)])
    except NotRunError as error:
        return error.outcome, str(error)
    return None


@pytest.mark.parametrize(
    "command",
    [WITH_A_PID_FILE, "echo $$ > {log}.pid; {trainer} | tee {log} > /dev/null"],
    ids=["its own", "its shell's"],
)
def test_a_pid_file_of_the_trainer_passes(launch, log, command):
    launch(log, command).wait_until_training()
    assert refusal(log) is None


@pytest.mark.parametrize(("has_halted", "outcome"), [(False, None), (True, "skipped")])
def test_a_writer_that_began_after_the_last_step_is_a_relaunch(launch, log, has_halted, outcome):
    last_step_at = time.time() - 1
    launch(log).wait_until_training()
    assert refusal(log, alive_at=last_step_at, has_halted=has_halted)[0] == outcome


def test_a_pid_that_has_gone_to_another_process_is_refused(launch, log):
    stranger = launch(log.with_name("other.log")).wait_until_training()
    log.touch(), (pid_file := log.with_name("train.log.pid")).write_text(str(stranger.process.pid))
    os.utime(pid_file, (time.time() - 3600,) * 2)
    assert "is stale" in refusal(log)[1]


def test_a_pid_of_a_process_that_does_not_write_the_log_is_refused(launch, log):
    launch(log).wait_until_training()
    stranger = launch(log.with_name("other.log")).wait_until_training()
    log.with_name("train.log.pid").write_text(str(stranger.process.pid))
    assert "not the one that writes this log" in refusal(log)[1]


def test_a_copied_pid_file_is_refused_and_its_original_is_not(launch, tmp_path):
    (tmp_path / "run").mkdir()
    launch(original := tmp_path / "run/train.log", WITH_A_PID_FILE).wait_until_training()
    copy = shutil.copytree(tmp_path / "run", tmp_path / "backup") / "train.log"
    assert refusal(copy, other_logs=[original])[0] == "failed"
    assert refusal(original, other_logs=[copy]) is None


@pytest.mark.parametrize(
    ("settings", "is_a_stop"),
    [
        ({"command": ("scancel", "7")}, True),
        ({"command": ("sh", "-c", "pkill -f train.py")}, True),
        ({"command": ("./halt.sh",)}, True),
        ({"command": ("./end.sh",), "stops_run": True}, True),
        ({"command": ("./halt.sh",), "stops_run": False}, False),
        ({"command": ("./skills.sh",)}, False),
    ],
)
def test_a_command_that_may_stop_a_run_is_guarded(settings, is_a_stop):
    assert JobSpec("job", **settings).is_a_stop == is_a_stop

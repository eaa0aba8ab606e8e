"""What `exec` does about a job that fails."""

import json
import os
import signal
from operator import itemgetter
from pathlib import Path

import pytest

from rollwatch.daemon.processes import Process
from tests.daemon.launcher.conftest import RESUME, TRAINER
from tests.support.processes import Daemon, eventually, rollwatch
from tests.support.receiver import Receiver

ALL = ["--stop", "--keep", "kept", "--retries", 2, *RESUME, "--grace-seconds", 1]
DYING = [*TRAINER, "--steps", 10**6, "--pace", 0.02, "--dies-at", 35]


def report(job, *fields):
    return itemgetter(*fields)(json.loads(rollwatch("report", job.log, "--json").stdout)["runs"][0])


def test_a_dead_reward_is_stopped_with_its_whole_tree_and_its_checkpoint_is_kept(start, tmp_path):
    receiver = Receiver()
    job = start([*ALL, "--webhook", receiver.url], ["sh", "-c", '"$@"; touch next-job', "sh", *DYING, "--worker"])
    assert job.wait() == 1
    receiver.close()
    [launch] = job.launches()
    assert not Process.of(launch["pid"])
    assert not Process.of(int((tmp_path / "worker.pid").read_text()))
    assert not (tmp_path / "next-job").exists()
    assert (tmp_path / "kept/checkpoint-30/model.safetensors").read_text() == "the weights of step 30"
    assert "We stopped the job." in job.stderr
    assert job.stderr.splitlines()[-2].endswith(f"--worker --resume_from_checkpoint {tmp_path}/kept/checkpoint-30")
    assert "crash" not in {note["rule"] for note in receiver.received}
    assert (receiver.received[-1]["status"], receiver.received[-1]["stopped_by"]) == ("resolved", "exec")
    assert report(job, "state", "stopped_by") == ("stopped", "exec")


def test_a_job_that_is_killed_is_relaunched_from_its_checkpoint_until_it_finishes(start, tmp_path):
    job = start(ALL, [*TRAINER, "--fails", "25:kill", "--fails", "47:NCCL communicator was aborted"])
    assert job.wait() == 0
    assert [one["resumed"] for one in job.launches()] == [None, *(f"{tmp_path}/kept/checkpoint-{n}" for n in (20, 40))]
    assert "We relaunched the job 2 times." in job.stderr
    assert report(job, "state", "attempts", "health") == ("finished", 3, "ok")


@pytest.mark.parametrize(
    ("failures", "status", "why"),
    [
        (["25:a bug"], 1, "a relaunch would not cure this"),
        (["25:CUDA out of memory"], 1, "a relaunch would not cure this"),
        (["1:kill"], -signal.SIGKILL, "the job had not begun to train"),
        (["25:kill", "25:kill"], -signal.SIGKILL, "the job got no further than before"),
        (["5:kill", "15:kill", "25:kill"], -signal.SIGKILL, "no retry is left"),
    ],
)
def test_what_a_relaunch_cannot_cure_is_not_retried(start, failures, status, why):
    job = start(["--retries", 2, *RESUME], [*TRAINER, *(f"--fails={one}" for one in failures)])
    assert job.wait() == status
    assert len(job.launches()) == len(failures)
    assert f"We did not launch it again, because {why}." in job.stderr


@pytest.mark.parametrize("how", ["hang", "hang-and-exit-well"])
def test_a_job_that_hangs_is_ended_and_relaunched(start, tmp_path, how):
    (tmp_path / "quick.toml").write_text("rules.stall.seconds = 2")
    job = start([*ALL, "--config", "quick.toml"], [*TRAINER, "--fails", f"25:{how}"])
    assert job.wait() == 0
    assert [one["resumed"] for one in job.launches()] == [None, f"{tmp_path}/kept/checkpoint-20"]


def test_a_job_that_the_scheduler_ends_is_not_relaunched_and_its_reason_is_given(start, tmp_path):
    job = start(ALL, [*TRAINER, "--fails", "25:hang"])
    job.shows("'step': 24}")
    with Path(f"/proc/{job.process.pid}/fd/2").open("a") as output:
        print("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", file=output)
    os.killpg(job.process.pid, signal.SIGTERM)
    assert job.wait() == -signal.SIGTERM
    assert len(job.launches()) == 1
    assert report(job, "crash")["cause"] == "time_limit"


@pytest.mark.parametrize("options", [["--holds"], []])
def test_a_job_that_writes_only_a_file_is_stopped_too(start, options):
    job = start(["--stop"], [*DYING, "--writes", "metrics.jsonl", *options])
    assert job.wait() == 1


def test_a_failure_in_a_file_that_the_job_inherits_or_a_neighbour_writes_is_not_its_own(start, tmp_path):
    neighbour = start([], [*DYING, "--writes", "other.jsonl"], name="neighbour")
    eventually(lambda: (tmp_path / "other.jsonl").exists() and (tmp_path / "other.jsonl").read_text().count("\n") > 70)
    (tmp_path / "metrics.jsonl").write_text((tmp_path / "other.jsonl").read_text().rpartition("\n")[0] + "\n")
    loads_slowly = 'exec 3>> metrics.jsonl; echo >&3; sleep 5; exec "$@"'
    job = start(["--stop"], ["sh", "-c", loads_slowly, "sh", *TRAINER, "--writes", "metrics.jsonl", "--pace", 0.02])
    assert job.wait() == 0
    assert "OK." in job.stderr
    assert neighbour.process.poll() is None


def test_a_teams_daemon_does_not_act_a_second_time(start, tmp_path):
    (tmp_path / "team.toml").write_text(
        f'[[job]]\nname = "stop"\non = "alert"\ncommand = ["touch", "{tmp_path}/acted"]\n'
        f'[[job]]\nname = "keep"\non = "alert"\nkeep_checkpoint.out = "{tmp_path}/acted"\n'
    )
    team = Daemon(
        tmp_path / "team", tmp_path / "*.stdout", tmp_path / "rollwatch-logs", "--config", tmp_path / "team.toml"
    )
    try:
        job = start(ALL, [*DYING, "--pace", 0.1])
        assert job.wait() == 1
        eventually(lambda: len({(one["name"], one["run"]) for one in team.jobs("skipped")}) == 4, explain=team.jobs)
    finally:
        team.kill()
    assert not (tmp_path / "acted").exists()

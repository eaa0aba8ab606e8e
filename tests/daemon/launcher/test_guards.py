"""The launcher's guards, each by itself."""

import os
import subprocess
import time

import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.jobs import leases
from rollwatch.daemon.launcher import files
from rollwatch.daemon.launcher.messages import Status, WatchPlan
from rollwatch.daemon.launcher.retries import Retries
from rollwatch.daemon.processes import ProcessTable
from tests.daemon.launcher.conftest import python
from tests.support.processes import eventually

ROWS = "".join(f'{{"step": {step}, "loss": 0.5, "reward": 0.5}}\n' for step in (1, 2, 3))


def test_a_job_that_has_saved_does_not_start_from_scratch_in_place_of_resuming():
    lost = Status(action="restart", step=50, has_saved=True)
    assert "no good checkpoint" in Retries(1, ["--from", "{checkpoint}"]).objection(lost)
    finds_its_own = Retries(1, ["--resume"])
    assert (finds_its_own.objection(lost), finds_its_own.arguments(lost)) == (None, ["--resume"])


def test_a_later_checkpoint_is_progress_though_the_step_is_not():
    retries = Retries(2, [])
    retries.use_one(Status(step=50, checkpoint_step=10))
    assert retries.objection(Status(action="restart", step=45, checkpoint_step=40)) is None
    assert retries.objection(Status(action="restart", step=45, checkpoint_step=10))


def test_a_checkpoints_path_stays_one_word():
    assert Retries(1, ["from={checkpoint}"]).arguments(Status(checkpoint="/a b; $(c)")) == ["from=/a b; $(c)"]


def test_a_lease_covers_only_its_duties_and_lapses(tmp_path):
    log = tmp_path / "train.log"
    leases.renew(log, ["keep"])
    assert (leases.is_leased([str(log)], "keep"), leases.is_leased([str(log)], "stop")) == (True, False)
    [lease] = tmp_path.iterdir()
    os.utime(lease, (time.time() - 600,) * 2)
    assert not leases.is_leased([str(log)], "keep")


@pytest.fixture
def job_files(tmp_path, monkeypatch):
    """The files of an idle job, which appends to whichever file it is told to."""
    monkeypatch.chdir(tmp_path)
    code = f"import sys\nfor name in sys.stdin:\n    with open(name.strip(), 'a') as f: f.write({ROWS!r})\n    print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", '"$@"; :', "sh", *python(code)], **pipes) as launcher:

        def write(name):
            print(name, file=launcher.stdin, flush=True)
            launcher.stdout.readline()

        write(os.devnull)
        plan = WatchPlan(
            launcher.pid, [], [], str(tmp_path / "log"), time.time() - 1, None, "", [], None, None, [], None, [], None
        )
        found = files.JobFiles(plan, Config())
        assert found.find([], console_trains=False) == {}
        yield found, write


def names(found):
    return [stream.path.rpartition("/")[2] for stream in found.find([], console_trains=False)]


def test_a_file_that_grows_while_the_job_writes_nothing_is_not_its_own(job_files, tmp_path):
    found, write = job_files
    (tmp_path / "theirs.jsonl").write_text(ROWS)
    assert names(found) == []
    write("ours.jsonl")
    assert names(found) == ["ours.jsonl"]


def test_a_file_that_another_program_may_have_written_is_only_suspected(job_files, tmp_path):
    found, write = job_files
    with subprocess.Popen(python("input()"), stdin=subprocess.PIPE) as other:
        eventually(lambda: ProcessTable().by_pid[other.pid].is_python)
        write("ours.jsonl")
        assert (names(found), found.unproven) == ([], {str(tmp_path / "ours.jsonl")})


def test_so_is_one_that_another_host_may_have_written(job_files, tmp_path, monkeypatch):
    found, write = job_files
    monkeypatch.setattr(files, "is_on_a_network", lambda _: True)
    write("ours.jsonl")
    assert (names(found), found.unproven) == ([], {str(tmp_path / "ours.jsonl")})

"""A job behaves under `exec` as it does without it."""

import json
import os
import signal
import subprocess
import termios

import pytest

from rollwatch.daemon.processes import Process, ProcessTable
from tests.daemon.launcher.conftest import TRAINER, python
from tests.support.processes import eventually, http_get, rollwatch

COUNTS_SIGNALS = """
import signal, sys, time
for number in signal.SIGUSR1, signal.SIGINT:
    signal.signal(number, lambda number, _: print("got", signal.Signals(number).name))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print("ready")
time.sleep(600)
"""
TRAINS_UNTIL_TOLD = """
import os, time
print("{'loss': 0.5, 'step': 1}")
while not os.path.exists("go"):
    time.sleep(0.02)
for step in range(2, 5001):
    print({"loss": 0.5, "step": step, "note": "x" * 100})
"""


def test_output_stdin_and_status_pass_through(start, tmp_path):
    (tmp_path / "input").write_text("typed\n")
    code = r"import sys; print(input()); sys.stderr.write('\r 50%|#| 1/2\r100%|##| 2/2'); sys.exit(5)"
    with (tmp_path / "input").open() as typed:
        job = start([], python(code), stdin=typed)
    assert job.wait() == 5
    assert job.stdout == "typed\n\r 50%|#| 1/2\r100%|##| 2/2"
    assert job.stdout.encode() in job.log.read_bytes()


def test_the_job_gets_its_environment_and_signals_as_they_were(start):
    command = ["sh", "-c", "env | sort; grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -c 1-7,18-"]  # less glibc's own
    environment = {"PATH": os.environ["PATH"], "PYTHONUNBUFFERED": "1", "LANG": "C"}
    job = start([], command, env=environment)
    assert job.wait() == 0
    assert job.stdout == subprocess.check_output(command, env=environment, cwd=job.folder, text=True)


def test_a_job_that_dies_of_a_signal_takes_exec_with_it(start):
    assert start([], ["sh", "-c", "kill -SEGV $$"]).wait() == -signal.SIGSEGV


def test_a_command_that_is_not_there_gives_a_shells_status(start):
    job = start([], ["no-such-trainer"])
    assert job.wait() == 127
    assert job.stderr == "rollwatch: no-such-trainer was not found\n"


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (["--config", "missing.toml"], "cannot read the config"),
        (["--resume", "--from {ckpt}"], "but not {ckpt}"),
        (["--log", "exec.stdout"], "each line twice"),
    ],
)
def test_bad_options_are_refused_before_the_launch(start, tmp_path, options, fault):
    job = start(options, ["touch", "launched"])
    assert job.wait() == 2
    assert fault in job.stderr
    assert not (tmp_path / "launched").exists()


def test_each_signal_arrives_once_whether_sent_to_us_or_to_the_group(start):
    job = start(["--retries", 2], python(COUNTS_SIGNALS))
    job.shows("ready")  # and so its output is not buffered
    for count, send in enumerate([os.kill, os.killpg, os.kill], 1):
        witness = {one for one in ProcessTable().descendants(job.process.pid) if one.name == "cat"}
        send(job.process.pid, signal.SIGUSR1)
        eventually(lambda count=count: job.stdout.count("SIGUSR1") >= count)
        eventually(lambda send=send, witness=witness: send is os.kill or not any(one.is_alive for one in witness))
    os.killpg(job.process.pid, signal.SIGINT)
    job.shows("got SIGINT")
    job.process.terminate()
    assert job.wait() == 7
    assert job.stdout.split("\n") == ["ready", *["got SIGUSR1"] * 3, "got SIGINT", ""]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_training_and_its_log_go_on_without_rollwatch(start, tmp_path, fate):
    job = start(["--stop"], python(TRAINS_UNTIL_TOLD))
    job.shows("'step': 1}")
    ours = [job.process.pid, job.watcher().pid]
    for pid in ours:
        os.kill(pid, fate)
    (tmp_path / "go").touch()
    job.shows("'step': 5000,")
    eventually(lambda: job.log.read_text().count("\n{'loss'") == 5000)
    if fate == signal.SIGSTOP:
        for pid in ours:
            os.kill(pid, signal.SIGCONT)
        assert job.wait() == 0


def test_a_watcher_that_dies_is_replaced(start, tmp_path):
    job = start([], python(TRAINS_UNTIL_TOLD))
    job.shows("'step': 1}")
    os.kill(job.watcher().pid, signal.SIGKILL)
    eventually(lambda: "Starting another" in job.stderr)
    (tmp_path / "go").touch()
    assert job.wait() == 0
    assert "Nothing wrong found in 5,000 records" in job.stderr


def test_a_reader_that_leaves_does_not_end_the_job(start, tmp_path):
    job = start([], python(TRAINS_UNTIL_TOLD), stdout=subprocess.PIPE)
    job.process.stdout.readline()
    job.process.stdout.close()
    (tmp_path / "go").touch()
    assert job.wait() == 0
    assert job.log.read_text().count("\n{'loss'") == 5000


def test_on_a_terminal_the_job_has_one_of_the_same_size(start):
    ours, its = os.openpty()
    termios.tcsetwinsize(its, (40, 123))
    job = start([], python("import os; print(os.isatty(2), os.get_terminal_size().columns)"), stdout=its)
    assert job.wait() == 0
    assert os.read(ours, 100) == b"True 123\r\n"
    assert b"\nTrue 123\n" in job.log.read_bytes()
    os.close(ours), os.close(its)


def test_two_in_one_folder_have_their_own_logs_and_pages(start, tmp_path):
    jobs = [start([], python(TRAINS_UNTIL_TOLD), name=name) for name in "ab"]
    for job in jobs:
        job.shows("'step': 1}")
        [run] = json.loads(http_get(f"{job.url}/api/runs")[1])["runs"]
        assert run["sources"] == [str(job.log)]
    (tmp_path / "go").touch()
    assert [job.wait() for job in jobs] == [0, 0]
    assert jobs[0].log != jobs[1].log


def test_without_options_it_only_watches_and_the_log_tells_of_the_end(start):
    job = start([], [*TRAINER, "--dies-at", 25, "--steps", 80, "--pace", 0.02, "--fails", "80:kill"])
    assert job.wait() == -signal.SIGKILL
    assert len(job.launches()) == 1
    [run] = json.loads(rollwatch("report", job.log, "--json").stdout)["runs"]
    assert (run["state"], run["step"], run["crash"]["cause"]) == ("crashed", 79, "killed")
    assert not Process.of(job.launches()[0]["pid"])

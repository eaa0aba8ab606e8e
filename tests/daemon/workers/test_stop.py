"""The built-in stop, on real processes. Slurm's commands are stand-ins that print what the real ones do."""

import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support.folders import write
from tests.support.jobs import is_alive
from tests.support.processes import eventually

SLURM_JOB = """JobId={job}{task} JobName=train
   JobState=RUNNING Reason=None Dependency=(null)
   RunTime={run_time} TimeLimit=UNLIMITED TimeMin=N/A
   StdErr={output}
   StdIn=/dev/null
   StdOut={output}

"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


def stop(log, *others, seconds_ago=0.0, grace_seconds=30, **options):
    arguments = [f"--grace-seconds={grace_seconds}", f"--alive-at={time.time() - seconds_ago}", *others, str(log)]
    command = [sys.executable, "-P", "-m", "rollwatch.daemon.workers.stop", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    return done.returncode, done.stdout + done.stderr


def script(folder, text):
    (folder / "train.py").write_text(text)
    return f"exec {sys.executable} -u train.py"


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text()))


@pytest.mark.parametrize("output", ["> {log}", "2>&1 | tee {log} > /dev/null", "| cat | tee -a {log} > /dev/null"])
def test_the_trainer_is_stopped_and_its_shell_and_its_neighbour_go_on(launch, log, output):
    trainer = launch(log, f"{{trainer}} {output}; touch next").wait_until_training()
    neighbour = launch(log.with_name("other.log")).wait_until_training()
    reader = launch(log, "exec tail -f {log} > /dev/null")
    assert stop(log)[0] == 0
    assert (trainer.process.wait(60), log.with_name("next").exists()) == (0, True)
    assert neighbour.is_alive and reader.is_alive


def test_workers_that_ignore_sigterm_are_killed_and_a_server_with_its_own_log_is_not(launch, log, tmp_path):
    source = """
import subprocess, time
subprocess.Popen(["sh", "-c", "trap '' TERM; echo $$ > worker; exec sleep 600"])
subprocess.Popen(["sh", "-c", "exec > server.log; echo $$ > server; exec sleep 600"])
time.sleep(600)
"""
    trainer = launch(log, script(tmp_path, source) + " > {log}")
    worker, server = pid_in(tmp_path / "worker"), pid_in(tmp_path / "server")
    assert stop(log, grace_seconds=0.5)[0] == 0
    assert (trainer.is_alive, is_alive(worker), is_alive(server)) == (False, False, True)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("rollwatch.jsonl", "import rollwatch; rollwatch.log({'loss': 1.0}, step=1); input()"),
        ("metrics.jsonl", "file = open('metrics.jsonl', 'w', 1); print({}, file=file); input()"),
    ],
)
def test_a_trainer_that_prints_nothing_is_found_by_the_file_that_it_records(launch, tmp_path, name, source):
    trainer = launch(log := tmp_path / name, script(tmp_path, source) + " > /dev/null")
    eventually(lambda: log.exists() and log.stat().st_size)
    assert (stop(log)[0], trainer.is_alive) == (0, False)


@pytest.mark.parametrize(("host", "age_seconds", "status"), [(None, 0, 0), (None, 60, 1), ("elsewhere", 0, 1)])
def test_an_event_file_names_its_writer_unless_the_pid_is_anothers(launch, log, host, age_seconds, status):
    trainer = launch(log).wait_until_training()
    writer = f"{int(time.time()) - age_seconds}.{host or socket.gethostname()}.{trainer.process.pid}"
    (events := log.with_name(f"events.out.tfevents.{writer}.0")).touch()
    assert (stop(events)[0], trainer.is_alive) == (status, bool(status))


def test_a_log_may_be_watched_through_a_link(launch, log):
    trainer = launch(log).wait_until_training()
    (link := log.with_name("latest.log")).symlink_to(log)
    assert (stop(link)[0], trainer.is_alive) == (0, False)


def test_a_relaunch_is_left_alone(launch, log):
    relaunch = launch(log).wait_until_training()
    assert (stop(log, seconds_ago=300)[0], relaunch.is_alive) == (3, True)


def test_nothing_is_signalled_where_it_is_unclear_what_trains(launch, log):
    log.touch()
    assert "no process" in stop(log)[1]
    launches = [launch(log).wait_until_training(f"{number}\n") for number in range(2)]
    status, said = stop(log)
    assert (status, "separate launches" in said, [one.is_alive for one in launches]) == (1, True, [True, True])


@pytest.mark.parametrize(
    ("one", "other", "status", "survivors"),
    [
        ("{python} a >> {log}", "{python} b >> {log}", 1, "ab"),
        ("{python} a >> {log} 2>&1", "{python} b > other.log 2>> {log}", 0, "b"),
        ("RANK=0 {python} a >> {log}", "RANK=1 {python} b >> {log}", 0, ""),
        ("{python} a >> {log}", "{python} b vllm-serve >> {log}", 0, "b"),
        ("{python} a record > a.out", "{python} b record > b.out", 1, "ab"),
    ],
    ids=["two runs", "a shared file of errors", "two ranks", "a server", "two runs with one recording"],
)
def test_of_the_jobs_of_one_script_only_the_launch_is_stopped(launch, log, tmp_path, one, other, status, survivors):
    source = """
import os, sys, time, rollwatch
rollwatch.log({"loss": 1.0}, path="train.log") if "record" in sys.argv else print("training")
open(sys.argv[1], "w").write(str(os.getpid())); time.sleep(600)
"""
    python = script(tmp_path, source).removeprefix("exec ")
    launch(log, f"{one} & until test -s a; do sleep 0.05; done; {other}; wait".replace("{python}", python))
    pids = {name: pid_in(tmp_path / name) for name in "ab"}
    assert stop(log)[0] == status
    assert "".join(name for name, pid in pids.items() if is_alive(pid)) == survivors


@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_a_trial_is_not_stopped_if_its_siblings_would_go_with_it(launch, tmp_path, pool):
    source = f"""
import time, rollwatch, concurrent.futures
def train(path): rollwatch.log(dict(loss=1.0), path=path); time.sleep(600)
if __name__ == "__main__": list(concurrent.futures.{pool}(2).map(train, ["bad.jsonl", "good.jsonl"]))
"""
    bad, good = tmp_path / "bad.jsonl", tmp_path / "good.jsonl"
    sweep = launch(bad, script(tmp_path, source))
    eventually(lambda: all(one.exists() and "metrics" in one.read_text() for one in (bad, good)))
    assert ("could also end the run that writes" in stop(bad, f"--other={good}")[1], sweep.is_alive) == (True, True)


@pytest.mark.parametrize(("pipes", "status"), [("stdin=-1, stdout=-1", 0), ("stdout=-1", 1)], ids=["sandbox", "relay"])
def test_a_process_that_holds_the_log_is_the_trainer_unless_it_relays_a_child(launch, log, tmp_path, pipes, status):
    child = f"import subprocess; child = subprocess.Popen(['sleep', '600'], {pipes})"
    holder = launch(log, script(tmp_path, f"{child}; log = open('train.log', 'w'); input()"))
    eventually(log.exists)
    assert (stop(log)[0], holder.is_alive) == (status, bool(status))


@pytest.mark.parametrize("wrapper", ["", "timeout --foreground 600"])
def test_a_program_that_only_shows_a_remote_log_is_not_the_trainer(launch, log, tmp_path, wrapper):
    write(tmp_path, "remote", "step 1\n")
    viewer = launch(log, f"exec {wrapper} tail -f remote > {log}")
    eventually(lambda: log.exists() and log.stat().st_size)
    assert ("comes through tail" in stop(log)[1], viewer.is_alive) == (True, True)


@pytest.mark.parametrize(
    ("task", "run_time", "status", "cancelled"),
    [
        ("", "1-02:00:00", 0, "42\n"),
        (" ArrayJobId=42 ArrayTaskId=7", "02:00:00", 0, "42_7\n"),
        ("", "00:00:05", 3, ""),
    ],
    ids=["a job", "the task that has its array's id", "requeued"],
)
def test_a_slurm_job_is_found_by_its_output(log, tmp_path, task, run_time, status, cancelled):
    for job, output in (41, log.with_name("other.log")), (42, log):
        output.touch()
        write(tmp_path, f"job{job}", SLURM_JOB.format(job=job, task=task, run_time=run_time, output=output))
    (tmp_path / "cancelled").touch()
    commands = {"squeue": "echo 41; echo 42", "scontrol": "cat job$3", "scancel": "echo $@ >> cancelled; rm job42"}
    for name, body in commands.items():
        write(tmp_path, f"bin/{name}", f"#!/bin/sh\n{body}\n"), (tmp_path / "bin" / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert stop(log, seconds_ago=600, env=env, cwd=tmp_path)[0] == status
    assert (tmp_path / "cancelled").read_text() == cancelled

"""A stop reaches the attempt that failed, while it trains, and nothing else."""

import json
import shutil

import pytest

from tests.support import copies, files
from tests.support.folders import write
from tests.support.jobs import recipe, shell
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually, rollwatch

STOP = {"name": "stop", "on": "alert", "severity": "critical", "stop": True}
BY_PID_FILE = shell('kill "$(cat "$1.pid")"', "{source}", name="stop", on="alert", severity="critical")
EITHER_STOP = pytest.mark.parametrize("stop", [STOP, BY_PID_FILE], ids=["built in", "by a pid file"])
RESTART = "***** Running training *****\n"


@pytest.fixture
def train(launch, log):
    """Launches a trainer, and leaves its pid beside the log."""
    return lambda: launch(log, "echo $$ > {log}.pid; exec {trainer} >> {log}").wait_until_training()


def ended(daemon):
    return [job["status"] for job in daemon.jobs() if job["name"] == "stop" and job["finished_at"]]


def waiting(daemon):
    return [job["summary"] for job in daemon.jobs("queued") if job["summary"]]


@pytest.mark.parametrize("dry_run", [True, False])
def test_the_documented_recipes_stop_the_trainer_and_keep_its_checkpoint(start, train, tmp_path, receiver, dry_run):
    recipes = recipe("stop-training") + recipe("keep-checkpoint")
    recipes = recipes.replace("dry_run = true", f"dry_run = {json.dumps(dry_run)}")
    daemon = start(config=f"webhook = [{{url = '{receiver.url}', format = 'slack'}}]\n{recipes}")
    write(saved := tmp_path / "out $(touch pwned)/checkpoint-20", "weights", "good")
    trainer = train()
    trainer.say(trl(1, 20) + f"Saving model checkpoint to {saved}\n" + trl(21, 30))
    trainer.train_until(lambda: len(daemon.jobs("dry_run" if dry_run else "ok")) == 2, collapsed, 31)

    kept = [path.read_text() for path in tmp_path.glob("kept/train/checkpoint-20/weights")]
    assert (trainer.is_alive, kept) == ((True, []) if dry_run else (False, ["good"]))
    assert not (tmp_path / "pwned").exists()
    if dry_run:
        assert any(f"pid {trainer.process.pid}" in job["summary"] for job in daemon.jobs())
        return
    eventually(lambda: "STOPPED" in receiver.received[-1]["text"])
    last_word, run = receiver.received[-1]["text"], daemon.runs()["train"]
    assert last_word.startswith("STOPPED: eos_collapse in train\nrollwatch stopped the run, with its job stop-training")
    assert str(saved) in last_word and str(tmp_path / "kept/train/checkpoint-20") in last_word
    assert (run["state"], run["stopped_by"]) == ("stopped", "stop-training")


@EITHER_STOP
def test_a_stop_waits_for_no_other_job_and_a_relaunch_that_fails_is_stopped_too(start, train, stop):
    daemon = start(shell("sleep 600", name="slow", on="alert"), stop, config="limits.concurrent_jobs = 1")
    for attempt in 1, 2:
        trainer = train()
        trainer.say(RESTART + trl(1, 30))
        trainer.train_until(lambda one=trainer: not one.is_alive, collapsed, 31)
        eventually(lambda count=attempt: ended(daemon) == ["ok"] * count)


@EITHER_STOP
@pytest.mark.parametrize("relaunch_says", ["", RESTART + trl(1, 5)], ids=["still loading", "training"])
def test_a_failure_from_our_downtime_does_not_stop_the_relaunch(start, train, log, stop, relaunch_says):
    daemon, failed = start(stop), train()
    failed.say(trl(1, 30)), daemon.read("train", 30), daemon.stop()
    failed.wait_until_training(collapsed(31, 40)).end()
    relaunch = train().wait_until_training(relaunch_says + "ready\n")
    daemon.start()
    daemon.read("train", 40)
    if not relaunch_says:
        assert "still training" in eventually(lambda: waiting(daemon))[0]
        relaunch.say(RESTART + trl(1, 5))
    daemon.read("train", 45)
    eventually(lambda: not daemon.jobs("queued") and not daemon.jobs("running"))
    assert relaunch.is_alive and set(ended(daemon)) <= {"skipped"}


@EITHER_STOP
def test_a_run_that_still_fails_after_our_downtime_is_stopped_at_its_next_step(start, train, stop):
    daemon, trainer = start(stop), train()
    trainer.say(trl(1, 30)), daemon.read("train", 30), daemon.stop()
    trainer.wait_until_training(collapsed(31, 40))
    daemon.start()
    assert eventually(lambda: waiting(daemon)) and trainer.is_alive
    trainer.train_until(lambda: not trainer.is_alive, collapsed, 41)


@pytest.mark.parametrize("excuse", ["recovered", "false alarm", "muted"])
def test_a_waiting_stop_heeds_what_has_happened_since(start, train, excuse):
    daemon, trainer = start(STOP), train()
    trainer.say(trl(1, 30)), daemon.read("train", 30), daemon.stop()
    trainer.wait_until_training(collapsed(31, 40))
    daemon.start()
    eventually(lambda: waiting(daemon))
    if excuse == "recovered":
        daemon.stop(), trainer.wait_until_training(trl(41, 90)), daemon.start()
        assert eventually(lambda: ended(daemon)) == ["skipped"]
    elif excuse == "false alarm":
        rollwatch("ack", "train", "--false-alarm", "--state-dir", daemon.state_dir, check=True)
        assert trainer.train_until(lambda: ended(daemon), collapsed, 41) == ["skipped"]
    else:
        rollwatch("mute", "train", "--for", "1h", "--state-dir", daemon.state_dir, check=True)
        trainer.say(collapsed(41, 45)), daemon.read("train", 45)
        eventually(lambda: "muted" in waiting(daemon)[0])
    assert trainer.is_alive


@EITHER_STOP
def test_a_copy_of_a_runs_folder_does_not_stop_the_original(start_daemon, launch, tmp_path, stop):
    job = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (stop | {"runs": "backup*"}).items())
    (config := tmp_path / "rollwatch.toml").write_text(f"[[job]]\n{job}")
    (tmp_path / "runs/original").mkdir(parents=True)
    daemon = start_daemon(tmp_path / "runs", "--config", config)
    trainer = launch(tmp_path / "runs/original/train.log", "echo $$ > {log}.pid; exec {trainer} >> {log}")
    trainer.wait_until_training(trl(1, 30))
    eventually(daemon.runs)
    shutil.copytree(tmp_path / "runs/original", tmp_path / "runs/backup")
    steps = iter(range(31, 10**6))  # as a mirror that keeps growing would show them
    copy = tmp_path / "runs/backup/train.log"
    eventually(lambda: ended(daemon) or append(copy, collapsed(n := next(steps), n)), longest_pause=0.03)
    assert (ended(daemon), trainer.is_alive) == (["failed"], True)


@pytest.mark.parametrize("ending", [FINISHED, TRACEBACK], ids=["finished", "crashed"])
def test_a_run_that_has_ended_is_not_stopped(start, log, ending):
    stop = shell("true", name="stop", on="alert", rules=["eos_collapse"], stops_run=True)
    daemon = start(stop, shell("true", name="tell", on=["run_finished", "run_crashed"]))
    append(log, trl(1, 30)), daemon.read("train", 30), daemon.stop()
    append(log, collapsed(31, 40) + ending), daemon.start()
    eventually(lambda: daemon.jobs("ok") and not daemon.jobs("queued"))
    assert [job["name"] for job in daemon.jobs("ok")] == ["tell"]


def test_we_do_not_claim_a_stop_that_a_person_made_after_another_job_of_ours(start, log):
    daemon = start(shell("true", name="tell", on="alert"))
    append(log, trl(1, 30) + collapsed(31, 40))
    eventually(lambda: daemon.jobs("ok"))
    append(log, "srun: error: n1: task 0: Terminated\n")
    eventually(lambda: daemon.runs()["train"]["state"] == "stopped")
    assert daemon.runs()["train"]["stopped_by"] is None


def test_a_person_may_stop_a_healthy_run(start, train):
    daemon, trainer = start(STOP), train()
    trainer.say(trl(1, 5)), daemon.read("train", 5)
    assert "give --run" in rollwatch("trigger", "stop", "--state-dir", daemon.state_dir).stderr
    done = rollwatch("trigger", "stop", "--run", "train", "--wait", "--state-dir", daemon.state_dir)
    assert (done.returncode, trainer.process.wait(60)) == (0, -15)


def test_a_stop_waits_while_only_a_log_that_was_joined_by_its_values_shows_the_fault(start_daemon, launch, tmp_path):
    """Runs that share a seed can agree for a while, and the tracker may be another job's."""
    (config := tmp_path / "rollwatch.toml").write_text(
        "job = [{name='stop', on='alert', severity='critical', stop=true}]"
    )
    (folder := tmp_path / "logs").mkdir()
    daemon, trainer = start_daemon(folder, "--config", config), launch(folder / "train.log")
    trainer.wait_until_training(copies.console(copies.rows(1, 30)))
    write(folder, tracker := "tb/events.out.tfevents.1.node0", copies.events(copies.rows(1, 30)))
    eventually(lambda: [len(run["sources"]) for run in daemon.runs().values()] == [2])
    write(folder, tracker, files.scalars(copies.prefixed(copies.rows(31, 40, collapse=31))))
    assert "the same values" in eventually(lambda: waiting(daemon))[0]
    trainer.say(copies.console(copies.rows(31, 40)))
    eventually(lambda: len(daemon.runs()) == 2 and not daemon.jobs("queued"))
    assert trainer.is_alive and "ok" not in ended(daemon)

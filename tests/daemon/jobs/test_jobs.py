import json
import os
import re
import shutil
import sys
import time
from argparse import Namespace
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from rollwatch.daemon.cli.client import Owner
from rollwatch.daemon.config.jobs import JobSpec, MissingValueError
from rollwatch.daemon.jobs import requests
from rollwatch.daemon.jobs.supervisor import MAX_FINISHED
from tests.daemon.workers.wandb_check.standin import PROJECT, StoredRun, validation, wandb_standin
from tests.support.jobs import is_alive, shell
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl, verl
from tests.support.processes import eventually, rollwatch

BUNDLE_SPEC = 'root = "data"\n[[files]]\ninclude = ["*.jsonl"]\naction = "gzip"\n'


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text().strip()))


def test_a_finished_run_starts_both_workers_once(start, tmp_path, log):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").write_text('{"text": "hello"}\n')
    (tmp_path / "bundle.toml").write_text(BUNDLE_SPEC)
    bundle = {"name": "publish", "on": "run_finished", "bundle.spec": "bundle.toml", "bundle.out": "out"}
    check = {"name": "check", "on": "run_finished", "wandb_check.project": PROJECT}
    with wandb_standin([StoredRun("train", [validation(0, 0.1), validation(10, 0.4)])]) as server:
        daemon = start(bundle, check, env=server.env)
        append(log, trl(1, 5) + FINISHED)
        eventually(lambda: sum(bool(job["finished_at"]) for job in daemon.jobs()) == 2)
    assert [(job["status"], job["attempts"]) for job in daemon.jobs()] == [("ok", 1)] * 2
    assert (tmp_path / "out/MANIFEST.csv").exists()
    if sys.platform == "linux":
        assert not re.search("tokenizers|wandb", Path(f"/proc/{daemon.process.pid}/maps").read_text())
    daemon.stop(), daemon.start()
    for name in "publish", "check":
        assert daemon.metric("rollwatch_job_runs_total", name=name) == 1
        assert daemon.metric("rollwatch_job_last_outcome", name=name, run="train", outcome="ok") == 1
    assert len(daemon.json("/dashboard.json")["rollwatch"]["jobs"]) == len(daemon.jobs()) == 2


def test_a_job_dies_with_the_daemon_and_completes_after_the_restart(start, tmp_path, log):
    daemon = start(shell("test -e pid && exit 0; setsid sleep 600 & echo $! > pid; sleep 600"))
    append(log, trl(1, 2) + FINISHED)
    escaped = pid_in(tmp_path / "pid")
    daemon.kill()
    eventually(lambda: not is_alive(escaped))
    daemon.start()
    assert [job["attempts"] for job in eventually(lambda: daemon.jobs("ok"))] == [2]


def test_news_that_comes_during_shutdown_is_acted_on_after_the_restart(start, tmp_path, log, receiver):
    lingering = shell("trap '' TERM; test -e pid && exit 0; echo $$ > pid; sleep 600", name="slow", on="validation")
    daemon = start(lingering, shell("true"), config=f"[[webhook]]\nurl = '{receiver.url}'")
    append(log, trl(1, 30) + "{'eval_loss': 1.0}\n")
    pid_in(tmp_path / "pid")
    append(log, collapsed(31, 500) + FINISHED)
    assert daemon.stop() == 0
    daemon.start()
    eventually(lambda: len(daemon.jobs("ok")) == 2 and len({note["id"] for note in receiver.received}) >= 2)


def test_the_deadline_kills_the_whole_tree_and_raises_job_failed(start, tmp_path, log):
    daemon = start(shell("trap '' TERM; setsid sleep 600 & echo $! > pid; sleep 600", timeout_seconds=1))
    append(log, trl(1, 2) + FINISHED)
    (job,) = eventually(lambda: daemon.jobs("failed"))
    assert "deadline" in job["summary"]
    assert not is_alive(pid_in(tmp_path / "pid"))
    assert daemon.metric("rollwatch_alert_firing", run="train", rule="job_failed") == 1


def test_a_job_is_kept_out_of_the_trainers_way(start, log, tmp_path, monkeypatch):
    for name in "sh", "yes", "head", "nice", "cat":  # and no `sbatch`, with which a script might submit training
        (tmp_path / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path))
    script = (
        'yes | head -c 3000000; echo "$(nice) [$CUDA_VISIBLE_DEVICES] [$(cat)] [$ROLLWATCH_WEBHOOK_URL] $ROLLWATCH_RUN"'
    )
    daemon = start(shell(script), env={"CUDA_VISIBLE_DEVICES": "0,1", "ROLLWATCH_WEBHOOK_URL": "http://127.0.0.1:9/x"})
    append(log, trl(1, 2) + FINISHED)
    (job,) = eventually(lambda: daemon.jobs("ok"))
    assert job["output"].endswith("19 [] [] [] train\n")
    assert len(job["output"]) == 8000


@pytest.mark.parametrize("command", [["sbatch", "train.sh"], ["sh", "again.sh"], ["python3", "-m", "again"]])
def test_training_that_a_job_submits_is_not_handed_our_empty_list_of_gpus(start, tmp_path, log, command):
    (sbatch := tmp_path / "sbatch").write_text("#!/bin/sh\nenv | grep _VISIBLE_DEVICES > submitted; true\n")
    sbatch.chmod(0o755)
    (tmp_path / "again.sh").write_text("sbatch train.sh\n")
    (tmp_path / "again.py").write_text("import os; os.system('sbatch train.sh')\n")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HIP_VISIBLE_DEVICES": ""}
    daemon = start({"name": "again", "on": "run_finished", "command": command}, env=env)
    append(log, trl(1, 2) + FINISHED)
    eventually(lambda: daemon.jobs("ok"))
    assert "=\n" not in (tmp_path / "submitted").read_text()


def test_retries_end_in_a_failure_that_a_run_by_hand_resolves(start, tmp_path, log):
    daemon = start(shell("echo no luck >&2; test -e mended", retries=1, retry_seconds=0.1))
    append(log, trl(1, 2) + FINISHED)
    (job,) = eventually(lambda: daemon.jobs("failed"))
    assert (job["attempts"], job["summary"]) == (2, "exit status 1: no luck")
    (tmp_path / "mended").touch()
    done = rollwatch("trigger", "job", "--run", "train", "--wait", "--state-dir", daemon.state_dir)
    assert (done.returncode, daemon.metric("rollwatch_alert_firing", rule="job_failed")) == (0, 0)


def test_a_mistaken_trigger_is_refused_and_leaves_no_trace(start, log):
    append(log, trl(1, 2))
    daemon = start(shell("true", "{source}"))
    eventually(daemon.runs)
    for arguments, says in (
        (["nope"], "no job named nope; it has job"),
        (["job", "--run", "nope"], "no run named nope"),
        (["job"], "give --run"),
    ):
        done = rollwatch("trigger", *arguments, "--state-dir", daemon.state_dir)
        assert (done.returncode, done.stdout) == (2, "")
        assert says in done.stderr
    assert daemon.jobs() == []


def test_only_the_state_folders_owner_can_trigger_a_job(start, log):
    """A link holds the daemon's secret, and is for sharing."""
    daemon = start(shell("true", on="manual"))
    headers = {"Authorization": f"Bearer {(daemon.state_dir / 'secret').read_text()}"}
    assert post(daemon, "trigger", {"job": "job"}, headers) == 403
    assert (post(daemon, "mute", {"runs": "*", "seconds": 1}, headers), daemon.jobs()) == (200, [])
    assert (daemon.state_dir / "control.json").stat().st_mode & 0o777 == 0o600


def post(daemon, route, body, headers):
    with closing(HTTPConnection(urlsplit(daemon.url).netloc)) as connection:
        connection.request("POST", f"/api/{route}", json.dumps(body), headers)
        return connection.getresponse().status


def test_could_not_check_is_no_failure(start, log):
    daemon = start(
        {"name": "check", "on": "run_finished", "wandb_check.offline": "nowhere", "retries": 0}, shell("exit 3")
    )
    append(log, trl(1, 2) + FINISHED)
    eventually(lambda: sum(bool(job["finished_at"]) for job in daemon.jobs()) == 2)
    assert {job["name"]: job["status"] for job in daemon.jobs()}["job"] == "could_not_check"
    assert all("Job job" not in alert["message"] for alert in daemon.runs()["train"]["alerts"])


def test_a_check_of_the_runs_own_log_fails_once_and_is_not_retried(start, log):
    daemon = start({"name": "check", "on": "validation", "wandb_check.reward_tolerance": 0})
    counts = {
        "val/reward": 0.1,
        "val/n_rollouts_w_reward": 0,
        "val/n_rollouts_w_trace": 8,
        "val/mean_response_length": 9,
    }
    append(log, verl(1, **counts))
    assert [(job["attempts"], job["exit_status"]) for job in eventually(lambda: daemon.jobs("failed"))] == [(1, 1)]


def test_each_trigger_starts_its_job_once_with_its_values(start, log):
    triggers = {"alert": {"severity": "critical"}, "validation": {}, "run_crashed": {}, "run_finished": {}}
    jobs = [shell('echo "$@" $ROLLWATCH_RULE', "{run}", name=on, on=on, **more) for on, more in triggers.items()]
    daemon = start(*jobs, shell("true", name="elsewhere", on="validation", runs="other"))
    append(log, trl(1, 30) + "{'eval_loss': 1.0}\n" + collapsed(31, 40))
    eventually(lambda: len(daemon.jobs("ok")) == 2)
    append(log, collapsed(41, 42) + TRACEBACK)
    eventually(lambda: any(job["name"] == "run_crashed" for job in daemon.jobs("ok")))
    assert {job["name"]: job["output"] for job in daemon.jobs() if job["queued_at"] and job["name"] != "alert"} == {
        "validation": "train\n",
        "run_crashed": "train crash\n",
    }
    assert [job["output"] for job in daemon.jobs() if job["name"] == "alert"][-1] == "train eos_collapse\n"


def test_history_starts_nothing_and_an_interval_does(start, log):
    append(log, trl(1, 30) + collapsed(31, 40) + FINISHED)
    os.utime(log, (time.time() - 5,) * 2)
    daemon = start(
        shell("true", on=["run_finished", "alert"]), shell("false", name="tick", on="interval", every_seconds=0.5)
    )
    eventually(lambda: len(daemon.jobs("failed")) >= 2)
    assert {job["name"] for job in daemon.jobs()} == {"tick"}
    assert daemon.metric("rollwatch_job_last_outcome", name="tick", run="", outcome="failed") == 1
    assert daemon.json("/api/runs")["problems"] == ["The job tick has failed; see /api/jobs."]


def test_a_job_of_no_run_is_one_page_when_it_fails_and_one_when_it_recovers(start, tmp_path, receiver):
    job = shell("test -e mended", name="tick", on="interval", every_seconds=0.2)
    daemon = start(job, config=f"webhook = [{{url = '{receiver.url}'}}]")
    eventually(lambda: len(daemon.jobs("failed")) >= 2 and daemon.metric("rollwatch_outbox_depth") == 0)
    daemon.stop(), daemon.start(), (tmp_path / "mended").touch()
    eventually(lambda: len(receiver.received) == 2)
    assert [(one["rule"], one["status"]) for one in receiver.received] == [
        ("job_failed", "firing"),
        ("job_failed", "resolved"),
    ]
    assert len({one["incident"] for one in receiver.received}) == 1


def test_no_more_jobs_run_at_once_than_the_cap(start, tmp_path, log):
    jobs = [shell("until test -e go; do sleep 0.05; done", name=f"job{n}") for n in range(3)]
    daemon = start(*jobs, config="limits.concurrent_jobs = 1")
    append(log, trl(1, 2) + FINISHED)
    eventually(lambda: daemon.events("job_started"))
    assert (len(daemon.jobs("running")), len(daemon.jobs("queued"))) == (1, 2)
    (tmp_path / "go").touch()
    eventually(lambda: len(daemon.jobs("ok")) == 3)


def test_text_from_a_log_is_one_argument_and_never_an_option():
    spec = JobSpec("job", command=("cp", "{checkpoint}", "--to={run}", "{{run}}", "${HOME}", "{}"))
    values = {"checkpoint": "a b; {run}", "run": "-r"}
    assert spec.arguments(values) == ["cp", "a b; {run}", "--to=-r", "{run}", "${HOME}", "{}"]
    with pytest.raises(MissingValueError, match="option"):
        spec.arguments(values | {"checkpoint": "--remove-source-files"})
    with pytest.raises(MissingValueError, match="not known"):
        spec.arguments({"run": "r"})


@pytest.mark.parametrize(
    "command", [["sh", "-c", "cp {checkpoint} x"], ["env", "/bin/bash", "-lc", "echo {run}"], ["{checkpoint}"]]
)
def test_a_placeholder_that_would_become_code_is_refused(command):
    with pytest.raises(msgspec.ValidationError, match=r"as code|cannot be a placeholder"):
        msgspec.convert({"name": "job", "command": command}, JobSpec)


@pytest.mark.parametrize(
    "command",
    [
        ("bash", "-cx", "echo {run}"),
        ("python", "-Ic", "print('{run}')"),
        ("sbatch", "--wrap=echo {run}"),
        ("sbatch", "--wrap", "{run}"),
        ("ssh", "node", "ls", "{run}"),
        ("some-interpreter", "say {run}"),
    ],
)
def test_a_value_that_a_shell_would_interpret_never_becomes_part_of_a_script(command):
    spec = JobSpec("job", command=command)
    assert "sweep/lr=1e-6_\u00e9" in spec.arguments({"run": "sweep/lr=1e-6_\u00e9"})[-1]
    for name in "a;touch x", "$(x)", "a`x`", "a b", "a'b", "a\nb", "a|b":
        with pytest.raises(MissingValueError, match="ROLLWATCH_RUN"):
            spec.arguments({"run": name})


def test_a_job_is_given_the_verdict(start, tmp_path, log):
    daemon = start(shell('echo "$1"', "{verdict}"))
    append(log, trl(1, 30) + collapsed(31, 40) + FINISHED)
    assert eventually(lambda: daemon.jobs("ok"))[0]["output"].strip() == daemon.runs()["train"]["verdict"]


def test_each_failed_job_is_announced_and_is_forgotten_once_it_leaves_the_config(start, tmp_path, log, receiver):
    jobs = (shell("false", name=name, on="manual") for name in ("first", "second"))
    append(log, trl(1, 5))
    daemon = start(*jobs, config=f"webhook = [{{url = '{receiver.url}'}}]")
    for count, name in enumerate(("first", "second"), 1):
        rollwatch("trigger", name, "--run", "train", "--wait", "--state-dir", daemon.state_dir)
        assert name in receiver.firing(count)[-1]["message"]
    daemon.stop(), (tmp_path / "rollwatch.toml").write_text(""), daemon.start()
    assert daemon.runs()["train"]["health"] == "ok"


def test_a_rare_jobs_result_outlives_those_of_a_frequent_one(start, log):
    daemon = start(shell("true", name="rare", on="manual"), shell("true", name="often", on="manual", dry_run=True))
    assert rollwatch("trigger", "rare", "--wait", "--state-dir", daemon.state_dir).returncode == 0
    for _ in range(MAX_FINISHED + 5):
        Owner(Namespace(state_dir=daemon.state_dir)).ask("trigger", dict, requests.TriggerRequest("often"))
    eventually(lambda: len(daemon.jobs("dry_run")) == len(daemon.jobs()) - 1)
    assert (len(daemon.jobs()), [job["name"] for job in daemon.jobs("ok")]) == (MAX_FINISHED, ["rare"])


def test_a_state_folder_in_an_unknown_users_home_is_no_daemons():
    done = rollwatch("trigger", "job", "--state-dir", "~no-such-user/state")
    assert done.stderr.startswith("rollwatch: no daemon is using ~no-such-user/state;")


def test_a_job_waits_for_its_action_and_is_given_the_cause(start, tmp_path, log, receiver):
    script = 'echo "$ROLLWATCH_ACTION $ROLLWATCH_CAUSE" >> said'
    jobs = [shell(script, name=f"on-{action}", on="alert", action=action) for action in ("stop", "restart")]
    daemon = start(*jobs, config=f"[[webhook]]\nurl = '{receiver.url}'")
    append(log, trl(1, 40) + trl(41, 44, grad_norm=float("nan")))
    assert eventually(lambda: receiver.received)[0]["action"] == "look"
    assert daemon.jobs() == []
    append(log, trl(45, 60, grad_norm=float("nan")))
    eventually(lambda: daemon.jobs("ok"))
    daemon.stop(), daemon.start()
    append(log, trl(61, 70, grad_norm=float("nan")) + TRACEBACK.replace("KeyError", "RuntimeError: NCCL error"))
    eventually(lambda: len(daemon.jobs("ok")) == 2)
    assert (tmp_path / "said").read_text() == "stop non_finite\nrestart nccl\n"

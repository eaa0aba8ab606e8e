"""`--offline`, on run folders written by the real client."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemon.workers.wandb_check.conftest import Command
from tests.daemon.workers.wandb_check.standin import PROJECT, StandIn, trl_evaluations, validation, wandb_standin

TRAINER = """
import json, sys, wandb

settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
for run_id, project, name, exit_code, rows in json.load(sys.stdin):
    run = wandb.init(id=run_id, project=project, name=name, mode="offline", settings=settings)
    for row in rows:
        run.log(row, step=row.pop("_step"))
    run.finish(exit_code)
"""
LONG = [validation(step, step / 300) for step in range(300)]
RUNS = [
    ("trl", "grpo", "grpo", 0, trl_evaluations("eval/reward", 0.1, 0.4)),
    ("older", PROJECT, "nightly", 0, [validation(0, 0.1), validation(10, math.nan), validation(20, None)]),
    ("newer", PROJECT, "nightly", 0, [*LONG, {"_step": 300, "history": "a key, not a record type"}]),
    ("newest", "elsewhere", "nightly", 1, LONG[:2]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("trainer")
    with wandb_standin() as server:
        environment = {**server.env, "HOME": str(root), "WANDB_DIR": str(root)}
        subprocess.run([sys.executable, "-c", TRAINER], input=json.dumps(RUNS).encode(), env=environment, check=True)
    return root / "wandb"


def test_the_newest_matching_run_is_read_in_full_without_a_request(
    folder: Path, server: StandIn, command: Command
) -> None:
    del command.env["WANDB_API_KEY"]
    verdict = command.verdict("--offline", folder, PROJECT, "nightly")
    assert (verdict["outcome"], verdict["validations"]) == ("passed", 300)
    assert (verdict["run"]["id"], verdict["run"]["matches"]) == ("newer", 2)
    assert server.operations == []


def test_with_no_name_the_newest_run_is_judged_and_its_exit_code_counts(folder: Path, command: Command) -> None:
    verdict = command.verdict("--offline", folder)
    assert (verdict["run"]["id"], verdict["run"]["state"], verdict["outcome"]) == ("newest", "failed", "failed")


def test_another_trainers_run_is_checked_on_its_own_steps(folder: Path, command: Command) -> None:
    verdict = command.verdict("--offline", folder, "grpo")
    assert (verdict["outcome"], verdict["last"]) == ("passed", {"step": 20, "eval/reward": 0.4})


def test_nan_and_null_in_a_run_folder_fail(folder: Path, command: Command) -> None:
    verdict = command.verdict("--offline", next(folder.glob("*-older")))
    assert verdict["summary"] == "Run 'nightly' failed: val/reward is NaN at step 10, and in 1 later validation."


def test_a_cut_off_file_is_judged_as_far_as_it_goes(folder: Path, tmp_path: Path, command: Command) -> None:
    whole = next(folder.glob("*-newer/*.wandb")).read_bytes()
    (cut := tmp_path / "run-newer.wandb").write_bytes(whole[: len(whole) // 2])
    verdict = command.verdict("--offline", cut)
    assert 0 < verdict["validations"] < 300
    assert "run_state" in [finding["check"] for finding in verdict["findings"]]


def test_damage_in_mid_file_is_never_a_clean_pass(folder: Path, tmp_path: Path, command: Command) -> None:
    content = bytearray(next(folder.glob("*-newer/*.wandb")).read_bytes())
    content[40_000:40_100] = b"\xff" * 100
    (damaged := tmp_path / "run-newer.wandb").write_bytes(content)
    verdict = command.verdict("--offline", damaged)
    assert "partial_history" in [finding["check"] for finding in verdict["findings"]]


def test_a_file_of_another_format_cannot_be_checked(tmp_path: Path, command: Command) -> None:
    (other := tmp_path / "run-x.wandb").write_text("not a run at all")
    assert command.verdict("--offline", other)["outcome"] == "could_not_check"


def test_an_unknown_name_cannot_be_checked(folder: Path, command: Command) -> None:
    verdict = command.verdict("--offline", folder, PROJECT, "weekly")
    assert verdict["outcome"] == "could_not_check"
    assert "'weekly'" in verdict["summary"]


@pytest.mark.parametrize(("name", "fault"), [("absent", "no such folder"), ("cwd", "holds no W&B run")])
def test_a_path_without_runs_is_bad_input(tmp_path: Path, command: Command, name: str, fault: str) -> None:
    result = command.run("--offline", tmp_path / name)
    assert result.returncode == 2
    assert fault in result.stderr

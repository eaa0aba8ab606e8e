"""Runs that are not Agent Lightning's."""

import math

import pytest

from rollwatch.daemon.workers.wandb_check.checks import Limits, judge
from rollwatch.daemon.workers.wandb_check.history import (
    History,
    RunInfo,
    by_own_step,
    join_on_step,
    with_other_evaluations,
)
from tests.daemon.workers.wandb_check.standin import PROJECT, StoredRun, trl_evaluations
from tests.support.logs import trl


def verdict_on(rows, state="finished", **limits):
    history = History(RunInfo("demo", "team/agents", "run0", state), join_on_step(rows))
    return judge(with_other_evaluations(history, by_own_step(rows)), Limits(**limits))


def verl(**validation):
    return [{"_step": step, "actor/pg_loss": 0.1, "critic/score/mean": 0.5, **validation} for step in (1, 2)]


def test_a_healthy_trl_run_passes_on_its_evaluations(server, command):
    server.runs = [StoredRun("grpo", trl_evaluations("eval/reward", 0.1, 0.2, 0.4))]
    done = command.run(PROJECT, "grpo")
    assert done.returncode == 0
    assert "eval/reward improved from 0.1000 at step 10 to 0.4000 at step 30." in done.stdout
    assert done.stdout.endswith("Run 'grpo' passed on 3 validations.\n")


def test_so_does_its_console_log_which_has_no_steps(tmp_path, command):
    stretches = (
        trl(step - 9, step) + f"{ {'eval_loss': 0.0, 'eval_reward': step / 100, 'epoch': step / 1e6} }\n"
        for step in (10, 20, 30)
    )
    (log := tmp_path / "train.log").write_text("".join(stretches))
    verdict = command.verdict("--log", log)
    assert (verdict["outcome"], verdict["last"]) == ("passed", {"step": 30, "eval_reward": 0.3})


@pytest.mark.parametrize(
    ("rows", "outcome", "check"),
    [
        (trl_evaluations("eval/reward", 0.4, 0.2), "passed", "no_improvement"),
        (trl_evaluations("eval/reward", 0.1, math.nan, 0.4), "failed", "non_finite"),
        (trl_evaluations("eval/reward", 0.1, "NaN", 0.4), "failed", "non_finite"),
        (trl_evaluations("val/reward", 0.1, 0.4), "passed", "reward_improved"),
        (trl_evaluations("eval/loss", 0.9, 0.7), "passed", "loss_improved"),
        (trl_evaluations("eval/loss", 0.7, 0.9), "passed", "no_improvement"),
        (trl_evaluations("eval/runtime", 9.0), "could_not_check", "could_not_check"),
        (verl(**{"val-core/gsm8k/reward/mean@1": 0.5, "val-core/math/reward/mean@1": 0.2}), "passed", "no_improvement"),
        # These could be Agent Lightning's, with its validations broken.
        (verl(), "failed", "no_validation"),
        (verl(**{"val/reward": 0.5}), "failed", "missing_key"),
        (verl(**{"training/n_rollouts": 8, "val-core/gsm8k/reward/mean@1": 0.5}), "failed", "no_validation"),
        ([], "failed", "no_validation"),
    ],
)
def test_what_a_run_does_log_is_checked(rows, outcome, check):
    verdict = verdict_on(rows)
    assert (verdict.outcome, verdict.findings[-1].check) == (outcome, check)


def test_a_crash_fails_it_even_with_no_evaluation():
    assert verdict_on(trl_evaluations("eval/runtime", 9.0), "crashed").outcome == "failed"


def test_a_limit_that_cannot_be_applied_is_no_pass():
    verdict = verdict_on(trl_evaluations("eval/reward", 0.1, 0.4), max_shortfall=0)
    assert (verdict.outcome, "--max-shortfall" in verdict.summary) == ("could_not_check", True)

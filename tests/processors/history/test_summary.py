import math

import pytest

from rollwatch.exporters.sweep import sweep_table
from rollwatch.processors.history.run_history import Attempt
from rollwatch.processors.history.summary import outcome_of
from tests.support.histories import named, verl_settings, verl_steps
from tests.support.logs import collapsed, trl

COLLAPSE = {"response_length__mean": 1.0, "critic__score__mean": 0.0}


def saved(step):
    return f"local_global_step_folder: out/global_step_{step}\n"


def test_rewards_are_means_over_a_tenth_of_the_run():
    outcome = outcome_of(named("run", trl(1, 200, reward=lambda step: 1 + min(step, 300 - step) / 1000)))
    assert (outcome.window, outcome.final_reward) == (20, pytest.approx(1.1095))
    assert outcome.best_reward == pytest.approx(1.145)
    assert outcome.best_reward_step in (159, 160)
    assert (outcome.wasted_steps, outcome.wasted_hours, outcome.tied_share) == (0, 0, 0.25)


def test_a_reward_that_went_missing_has_no_final_value():
    outcome = outcome_of(named("run", trl(1, 40, reward=1.0) + trl(41, 60, reward=math.nan)))
    assert (outcome.final_reward, outcome.best_reward) == (None, 1.0)


@pytest.mark.parametrize("broken", [math.nan, math.inf])
@pytest.mark.parametrize("steps", [[100], range(93, 101), range(91, 100), [95], [92, 97]], ids=str)
def test_a_final_reward_is_never_above_the_best(steps, broken):
    outcome = outcome_of(named("run", trl(1, 100, reward=lambda step: broken if step in steps else step / 100)))
    if 100 in steps or len(steps) > 5:
        assert outcome.final_reward is None
    else:
        assert outcome.final_reward == outcome.best_reward


def test_the_best_validation_says_its_own_step_and_checkpoint():
    text = "".join(
        verl_steps(step - 99, step) + f"step:{step} - val-core/math/acc/mean@1:{value}\n" + saved(step)
        for step, value in ((100, 0.8), (200, 0.78))
    )
    table = sweep_table([outcome_of(named("run", text + verl_steps(201, 202)))])
    cells = {heading.name: (cell.text, cell.more) for heading, cell in zip(table.headings, table.rows[0], strict=True)}
    assert cells["best_validation"] == ("0.800 at step 100", "out/global_step_100")
    assert cells["resume_step"] == ("step 200", "out/global_step_200")


def test_waste_runs_from_the_onset_and_the_checkpoint_is_the_one_before_it():
    healthy = verl_steps(1, 30, timing_s__step=10.0) + saved(30) + verl_steps(31, 40, timing_s__step=10.0)
    failed = verl_steps(41, 60, timing_s__step=90.0, **COLLAPSE) + saved(60)
    outcome = outcome_of(named("run", verl_settings(gpus=8, nodes=2) + healthy + failed))
    assert (outcome.wasted_steps, outcome.wasted_hours, outcome.gpus, outcome.wasted_gpu_hours) == (20, 0.5, 16, 8)
    assert (outcome.resume_step, outcome.resume_path) == (30, "out/global_step_30")


def test_hours_are_unknown_without_a_pace_and_a_recovery_is_no_waste():
    assert outcome_of(named("run", trl(1, 40) + collapsed(41, 60))).wasted_hours is None
    recovered = named("run", trl(1, 40) + collapsed(41, 55) + trl(56, 140))
    assert (len(recovered.run.incidents), outcome_of(recovered).wasted_steps) == (1, 0)


def test_what_a_restart_discarded_counts_as_waste_and_not_as_a_result():
    lost = verl_steps(1, 30) + verl_steps(31, 40, critic__score__mean=0.6) + verl_steps(41, 60, **COLLAPSE)
    past = named("run", lost + verl_steps(31, 80))
    assert past.attempts == [Attempt(1, 1, 60, 31), Attempt(2, 31, 80, None)]
    assert past.line("reward").steps.tolist() == list(range(1, 81))
    assert (outcome_of(past).best_reward, outcome_of(past).wasted_steps) == (0.5, 20)


def test_the_best_validation_loss_is_the_lowest():
    text = "".join(
        f"{{'loss': 1.0, 'step': {step}}}\n{{'eval_loss': {loss}, 'step': {step}}}\n"
        for step, loss in ((10, 0.9), (20, 0.7), (30, 0.8))
    )
    outcome = outcome_of(named("run", text))
    assert (outcome.validation_signal, outcome.best_validation, outcome.best_validation_step) == (
        "validation_loss",
        0.7,
        20,
    )

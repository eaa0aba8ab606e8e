import pytest

from rollwatch.daemon.formats.files.wandb_history import WandbHistory, total_steps


def steps_of(*rows):
    history = WandbHistory()
    return [row.step for number, fields in enumerate(rows) for row in history.read({"_step": number, **fields})]


def test_trl_is_counted_by_its_own_step_and_its_profiling_is_no_row():
    timing = {"profiling/Time taken: GRPOTrainer.compute_loss": 0.1}
    first, second = ({"train/reward": 0.5, "train/global_step": step} for step in (10, 20))
    assert steps_of(timing, timing, first, timing | {"train/global_step": 10}, second) == [10, 20]


def test_a_trainer_that_logs_no_step_has_that_of_wandb():
    assert steps_of({"critic/score/mean": 0.1, "tokens_this_step": 900}, {"timing_s/step": 40}) == [0, 1]


def test_slime_is_counted_by_its_optimiser_steps_as_on_its_console():
    rollout, update = {"rollout/raw_reward": 0.1, "rollout/step": 100}, {"train/loss": 0.2, "train/step": 200}
    assert steps_of(rollout, update, {"eval/score": 0.3, "eval_step": 1}) == [200, 200]


def test_the_keys_of_wandb_itself_are_left_out():
    [row] = WandbHistory().read({"_step": 3, "_runtime": 9.5, "_timestamp": 1e9, "loss": 0.5})
    assert row.fields == {"loss": 0.5}


@pytest.mark.parametrize(
    ("config", "total"),
    [
        ({"max_steps": 150}, 150),
        ({"max_steps": -1}, None),
        ({"trainer": {"total_training_steps": 80}}, 80),
        ({"trainer": "ppo"}, None),
    ],
)
def test_the_total_is_taken_from_the_config(config, total):
    assert total_steps(config) == total

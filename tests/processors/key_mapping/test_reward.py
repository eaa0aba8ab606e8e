import pytest

from rollwatch.processors.key_mapping.reward import reward_choice, unseen_reward


def test_an_rl_run_with_no_reward_is_doubted_and_the_likely_keys_are_named():
    said = unseen_reward(["step", "loss", "kl", "entropy", "num_tokens", "payoff", "solve_rate"], ["loss", "kl"])
    assert "It may be `solve_rate` or `payoff`:" in said
    assert "If the log has one" in unseen_reward(["step", "loss", "advantage_mean"], ["loss"])


@pytest.mark.parametrize(
    ("keys", "signals"),
    [
        (["loss", "entropy", "mean_token_accuracy", "num_tokens"], ["loss", "entropy"]),
        (["loss", "rewards/chosen", "kl"], ["loss", "chosen_reward"]),
        (["actor/pg_loss", "teacher_kl"], ["loss", "distillation_loss"]),
        (["loss", "kl", "rewards/a/mean", "rewards/b/mean"], ["loss", "reward/a", "reward/b"]),
        (["loss", "kl", "avg_reward"], ["loss", "reward"]),
    ],
)
def test_other_runs_are_not_doubted(keys, signals):
    assert unseen_reward(keys, signals) is None


def test_a_choice_is_told_only_where_we_made_one():
    assert reward_choice(["rewards", "mean_reward"]) == "We took `mean_reward` for the reward, and not `rewards`."
    assert reward_choice(["format_reward", "answer_reward"]).startswith("We took `answer_reward`")
    assert reward_choice(["reward", "format_reward", "rewards/a/mean", "eval_reward"]) is None
    assert reward_choice(["reward", "train/reward"]) is None
    assert reward_choice(["reward", "rewards/total_reward", "epoch", "learning_rate"]) is None
    assert reward_choice(["reward", "avg_reward"]).startswith("We took `reward`")
    assert reward_choice(["critic/score/mean", "critic/rewards/mean"]) is None
    assert reward_choice(["rewards", "mean_reward"], (("reward", "rewards"),)) is None

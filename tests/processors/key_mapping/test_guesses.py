import pytest

from rollwatch.processors.key_mapping.layout import layout_of, training_signals, validation_signals


def taken(*keys):
    return dict(layout_of(keys).training)


@pytest.mark.parametrize(
    ("signal", "keys"),
    [
        (
            "reward",
            "avg_reward, train/reward_mean, Average reward, meanReward, rewards/train/mean, rollout/ep_rew_mean",
        ),
        (
            "reward",
            "reward/total, critic/rewards/mean, train_avg_reward, mean_score, avg_return, rollout/outcome_reward",
        ),
        ("length", "Avg Response Len, avg_len, completions/train/mean_length, tokens/completion, gen_len, Avg tokens"),
        ("loss", "Training Loss, actor/train/loss, policy_loss, train_loss, loss/total"),
        ("kl", "KL, kl_div, KL_ref, logps/kl, kl_policy_base, mean_kl"),
        ("entropy", "entropy_avg, optim/entropy, policy/policy_entropy, avg_token_entropy"),
        ("grad_norm", "Grad. Norm, skyrl.ai/grad_norm, gnorm, actor_grad_norm"),
        ("truncated", "rollout/truncated_rate, train/truncation_rate"),
        ("tied", "train_frac_reward_zero_std, frac_zero_std_groups"),
        ("reward_std", "std_reward, reward/std"),
        ("value_loss", "vf_loss, critic_loss"),
        ("preference_margin", "reward_margin, rewards_train/margins"),
        ("distillation_loss", "teacher_kl, actor/distillation/loss"),
    ],
)
def test_a_name_is_understood_by_its_words(signal, keys):
    assert {key: taken(key) for key in keys.split(", ")} == {key: {signal: key} for key in keys.split(", ")}


@pytest.mark.parametrize(
    "key",
    [
        *(
            "timing_s/reward",
            "reward_weight",
            "best_reward",
            "min_reward",
            "objective/non_score_reward",
            "reward_model",
        ),
        *("actor/ppo_kl", "approx_kl", "kl_coef", "Mismatch KL", "optim/kl_sample_train_v1", "objective/entropy"),
        *("prompt_length/mean", "num_tokens", "episode/length/mean", "max_length", "cross_entropy", "loss_scale"),
        *("critic/grad_norm", "clip_ratio", "eval_reward", "rewards/eval/mean", "config/reward", "score"),
    ],
)
def test_a_look_alike_is_no_signal(key):
    assert taken(key) == {}


@pytest.mark.parametrize(
    "keys",
    [
        ("reward", "avg_reward"),
        ("mean_reward", "total_reward"),
        ("reward_mean", "format_reward_mean", "outcome_reward_mean"),
        ("answer_reward", "format_reward"),
        ("batch_reward", "running_reward", "reward_ema"),
        ("reward/all/mean", "reward/math/mean"),
        ("raw_reward", "Reward"),
        ("format_reward", "mean_score"),
    ],
)
def test_the_likeliest_key_is_the_reward_wherever_it_stands(keys):
    assert taken(*keys)["reward"] == taken(*reversed(keys))["reward"] == keys[0]


def test_parts_beside_a_guessed_reward_are_its_components_and_other_tasks_are_not():
    found = taken("mean_reward", "format_reward", "env/math/bonus_reward")
    assert found == {"reward": "mean_reward", "reward/format": "format_reward"}


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        (("_step", "grpo_step"), "grpo_step"),
        (("_step", "eval_step", "step_time", "max_steps"), "_step"),
        (("episode", "Iteration"), "Iteration"),
        (("misc/query_step", "misc/global_step"), "misc/global_step"),
        (("episode", "epoch"), None),
    ],
)
def test_the_step_is_found_under_a_free_name(keys, step):
    assert layout_of(keys).step_key == step


@pytest.mark.parametrize(
    ("fields", "score"),
    [
        ({"eval/accuracy": 0.5, "eval/avg_response_length": 200}, 0.5),
        ({"eval/aime": 0.25, "eval/gsm8k": 0.75, "eval/aime-pass@8": 0.9, "eval/aime-truncated_ratio": 0.1}, 0.5),
        ({"test/env/all/reward/total": 0.5, "test/env/all/reward/format": 1}, 0.5),
        ({"rewards/eval/mean": 0.5, "rewards/eval/check": 9}, 0.5),
        ({"eval/num_tokens": 9, "eval/mean_token_accuracy": 0.5, "eval/entropy": 1, "eval/runtime": 3}, None),
        ({"val-aux/a/score/mean@1": 0.5}, None),
    ],
)
def test_the_validation_score_is_told_from_what_stands_beside_it(fields, score):
    assert validation_signals(layout_of(tuple(fields)), fields).get("validation") == score


SAMPLING = {"completions/mean_length": 900.0, "sampling/importance_sampling_ratio/mean": 0.35}


@pytest.mark.parametrize(
    ("fields", "signal", "value"),
    [
        ({"response_length/clip_ratio_before_processing": 0.99, "response_length/clip_ratio_after_processing": 0}, "truncated", 0.99),
        ({"training/n_zero_adv_groups": 6, "training/n_groups": 8}, "tied", 0.75),
        ({"training/n_zero_adv_groups": 0, "training/n_groups": 0}, "tied", None),
        ({"objective/kl": 3.0}, "kl", 3),
        ({"rewards/chosen": 0.1, "kl": 3.0}, "kl", None),
        ({"mean_reward": -1.0, "margin": 2.0, "accuracy": 0.7}, "reward", None),
        (SAMPLING | {"sampling/sampling_logp_difference/mean": 0.012}, "importance_ratio", pytest.approx(1, abs=0.01)),
        (SAMPLING | {"sampling/sampling_logp_difference/mean": 0.9}, "importance_ratio", 0.35),
    ],
)  # fmt: skip
def test_a_key_that_does_not_mean_what_it_seems(fields, signal, value):
    assert training_signals(layout_of(tuple(fields)), fields).get(signal) == value


def test_the_val_keys_of_ppo_are_no_validation():
    assert not layout_of(("objective/scores", "val/ratio", "val/contain_eos_token")).has_validation
    assert layout_of(("training/reward", "val/reward")).has_validation


def test_a_trainers_evaluation_or_summary_is_no_record_whatever_else_it_holds():
    assert layout_of(("eval_loss", "eval_runtime", "rollout/reward_mean")).defining == ()
    assert layout_of(("train_runtime", "train_loss")).defining == ()


def test_no_guess_replaces_a_key_that_the_user_named():
    assert layout_of(("avg_reward", "loss"), (("reward", "payoff"),)).training == (("loss", "loss"),)

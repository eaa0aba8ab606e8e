"""The keys of known trainers. A new trainer is usually a few more names in these tables."""

import re
from collections.abc import Collection, Iterable

from rollwatch.processors.vocabulary import COMPONENT_PREFIX

# The first key present wins. Keys are compared by `short_name`.
KEYS: dict[str, tuple[str, ...]] = {
    "reward": (
        *("reward", "critic/score/mean", "rollout/raw_reward", "training/reward", "objective/scores"),
        *("env/all/reward/total", "ppo_actor/task_reward/avg", "grpo_actor/task_reward/avg", "reward/avg_raw_reward"),
        *("Avg Total Reward", "scores", "objective/verifiable_reward", "actor/rewards"),
    ),
    "reward_std": ("reward_std",),
    "reward_max": ("critic/score/max",),
    "tied": ("frac_reward_zero_std", "frac_zero_std_groups"),
    "length": (
        *("completions/mean_length", "completion_length", "response_length/mean", "rollout/response_lengths"),
        *("env/all/ac_tokens_per_turn", "generate/avg_num_tokens", "token/response_length/mean"),
        *("val/sequence_lengths", "glen"),
    ),
    "max_length": ("completions/max_length", "response_length/max", "rollout/response_len/max"),
    "truncated": (
        *("completions/clipped_ratio", "response_length/clip_ratio", "rollout/truncated", "response_clip_ratio"),
        *("token/total_response_length/clip", "Hit limit"),
    ),
    "eos": ("completions/eos_rate",),
    "repetition": ("completions/degenerate_rate_repeat", "rollout/repetition_frac"),
    "loss": ("loss", "actor/pg_loss", "loss/policy_avg"),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
    "entropy": (
        *("entropy", "entropy/mean", "actor/entropy", "actor/entropy_loss", "entropy_loss", "policy/entropy_avg"),
        "approx_entropy",
    ),
    "kl": (
        *("kl", "actor/kl_loss", "critic/kl", "actor/reward_kl_penalty", "kl_loss", "objective/kl"),
        *("objective/kl1_avg", "kl3"),
    ),
    "sampler_gap": ("training/rollout_probs_diff_mean",),
    "importance_ratio": ("sampling/importance_sampling_ratio/mean",),
    "preference_margin": ("rewards/margins",),
    "chosen_reward": ("rewards/chosen",),
    "rejected_reward": ("rewards/rejected",),
    "preference_accuracy": ("rewards/accuracies",),
    "value_loss": ("critic/vf_loss", "loss/value_avg", "ppo/loss/value"),
    "distillation_loss": ("teacher_kl",),
    "tool_calls": ("tools/call_frequency", "num_turns/mean", "env/all/turns_per_episode"),
    "sampling_rounds": ("num_gen_batches",),
    "learning_rate": ("learning_rate", "actor/lr", "lr-pg_0"),
    "host_memory": ("perf/cpu_memory_used_gb", "actor/perf/cpu_memory_used_gb"),
    "gpu_memory": ("perf/max_memory_allocated_gb", "actor/perf/max_memory_allocated_gb", "memory(GiB)"),
    "step_seconds": ("timing_s/step", "step_time", "perf/step_s", "perf/time_per_step", "time/total"),
}
_EVERY_KEY = frozenset(key for candidates in KEYS.values() for key in candidates)
STEP_KEYS = ("step", "global_step", "train/global_step", "training/global_step", "current_steps")

# Of these the first pattern that matches wins, and the keys that it matches are averaged.
_VALIDATION_KEYS = {
    "validation": (
        re.compile(r"eval[_/]reward|val/reward|val/reward_score|test/env/all/reward/total|eval/all/avg_score"),
        re.compile(r"val-core/.+/mean@\d+"),
        re.compile(r"(val/)?test_score/.+"),
    ),
    "validation_loss": (re.compile(r"eval[_/]loss|val/loss"),),
}
_REWARD_MODEL_KEYS = {"margin", "accuracy", "mean_reward"}  # TRL's RewardTrainer
_COMPONENT = re.compile(r"rewards/(?:(.+)/mean|([^/]+))")
_NO_COMPONENTS = {"chosen", "rejected", "margins", "accuracies", "mean", "avg", "std", "min", "max", "sum", "total"}


def short_name(key: str) -> str:
    """Less what trackers add, and Agent Lightning's mark on its figures of the whole batch."""
    return key.removeprefix("train/").replace("/train/", "/").removesuffix("_before_processing")


def is_known(key: str) -> bool:
    return (short := short_name(key)) in _EVERY_KEY or short.startswith("rewards/")


def key_with_slashes(spelled: str) -> str:
    """Return the known key that a file's name spells with `_` for each `/`, or else the spelling itself."""
    known = (f"{prefix}{key}" for key in _EVERY_KEY for prefix in ("train/", ""))
    return min((key for key in known if key.replace("/", "_") == spelled), default=spelled)


def training_keys(by_short_name: dict[str, str]) -> dict[str, str]:
    training = {}
    for name, candidates in KEYS.items():
        if found := next((by_short_name[key] for key in candidates if key in by_short_name), None):
            training[name] = found
    for short, key in by_short_name.items():
        if (match := _COMPONENT.fullmatch(short)) and match[2] not in _NO_COMPONENTS:
            training[COMPONENT_PREFIX + (match[1] or match[2])] = key
    if "reward" not in training and (only := training.get(COMPONENT_PREFIX + "reward_completions")):
        training["reward"] = only  # role logs' one reward function
    if by_short_name.keys() >= _REWARD_MODEL_KEYS:
        training |= {"preference_margin": by_short_name["margin"], "preference_accuracy": by_short_name["accuracy"]}
    return training


def validation_keys(keys: Collection[str]) -> dict[str, list[str]]:
    validation = {}
    for name, patterns in _VALIDATION_KEYS.items():
        if matched := next(filter(None, (list(filter(pattern.fullmatch, keys)) for pattern in patterns)), None):
            validation[name] = matched
    return validation


def val_means_training(short_names: Iterable[str]) -> bool:
    """To TRL's PPO and online DPO, and to open-instruct, `val/` holds values of the training rollouts."""
    return any(name.startswith("objective/") for name in short_names)


def is_kto(training: dict[str, str]) -> bool:
    """Its `kl` is a baseline for whole sequences, clamped at 0, and no distance from the reference."""
    return ("chosen_reward" in training or "rejected_reward" in training) and short_name(training.get("kl", "")) == "kl"


def is_trainers_aside(short_names: Collection[str]) -> bool:
    """A Trainer's evaluation or summary. Its `train_loss`, and any metric that a subclass adds, is no step's."""
    return "loss" not in short_names and ("eval_runtime" in short_names or "train_runtime" in short_names)

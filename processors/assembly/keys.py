"""Translates each trainer's keys into our vocabulary. A new trainer is usually a few more names in these tables."""

import math
import re
from functools import lru_cache
from typing import Any

from msgspec import Struct

from rollwatch.processors.assembly.items import Meanings, Row
from rollwatch.processors.events import Fields, Signals
from rollwatch.processors.vocabulary import COMPONENT_PREFIX, VALIDATION_SIGNALS

# The first key present wins. A leading `train/` is ignored.
KEYS: dict[str, tuple[str, ...]] = {
    "reward": ("reward", "critic/score/mean", "rollout/raw_reward", "training/reward", "objective/scores"),
    "reward_std": ("reward_std",),
    "reward_max": ("critic/score/max",),
    "tied": ("frac_reward_zero_std", "frac_zero_std_groups"),
    "length": ("completions/mean_length", "completion_length", "response_length/mean", "rollout/response_lengths"),
    "max_length": ("completions/max_length", "response_length/max", "rollout/response_len/max"),
    "truncated": ("completions/clipped_ratio", "response_length/clip_ratio", "rollout/truncated"),
    "eos": ("completions/eos_rate",),
    "repetition": ("completions/degenerate_rate_repeat", "rollout/repetition_frac"),
    "loss": ("loss", "actor/pg_loss", "loss/policy_avg"),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
    "entropy": ("entropy", "entropy/mean", "actor/entropy", "actor/entropy_loss", "entropy_loss", "policy/entropy_avg"),
    "kl": ("kl", "actor/kl_loss", "critic/kl", "actor/reward_kl_penalty", "kl_loss", "objective/kl"),
    "sampler_gap": ("training/rollout_probs_diff_mean",),
    "importance_ratio": ("sampling/importance_sampling_ratio/mean",),
    "preference_margin": ("rewards/margins",),
    "chosen_reward": ("rewards/chosen",),
    "rejected_reward": ("rewards/rejected",),
    "preference_accuracy": ("rewards/accuracies",),
    "value_loss": ("critic/vf_loss", "loss/value_avg", "ppo/loss/value", "value_loss", "critic_loss"),
    "distillation_loss": ("teacher_kl", "actor/distillation/loss", "distillation/loss"),
    "tool_calls": ("tools/call_frequency", "num_turns/mean", "env/all/turns_per_episode"),
    "sampling_rounds": ("num_gen_batches",),
    "learning_rate": ("learning_rate", "actor/lr", "lr", "optim/lr"),
    "host_memory": ("perf/cpu_memory_used_gb", "actor/perf/cpu_memory_used_gb"),
    "gpu_memory": ("perf/max_memory_allocated_gb", "actor/perf/max_memory_allocated_gb", "memory(GiB)"),
    "step_seconds": ("timing_s/step", "step_time", "perf/step_s"),
}
# Of these the first pattern that matches wins, and the keys that it matches are averaged.
VALIDATION_KEYS = {
    "validation": (
        re.compile(r"eval[_/]reward|val/reward"),
        re.compile(r"val-core/.+/mean@\d+"),
        re.compile(r"(val/)?test_score/.+"),
        re.compile(r"eval/(?!loss|runtime|.*per_second)[^/]+(?<!truncated_ratio)"),
    ),
    "validation_loss": (re.compile(r"eval[_/]loss|val/loss"),),
}
_IS_VALIDATION = re.compile(r"eval[_/]|val[-/]")
_COMPONENT = re.compile(r"rewards/(?:(.+)/mean|([^/]+))")
_PREFERENCE_STATISTICS = {"chosen", "rejected", "margins", "accuracies"}  # DPO logs these; no function returns them
_STEP_KEYS = ("step", "global_step", "train/global_step", "training/global_step", "current_steps")
_MAKE_A_RECORD = ("loss", "reward", "length", "truncated")
_ROLLOUT_COUNTS = "training/n_rollouts"
_LARGEST_STEP = 10**12


class Layout(Struct, frozen=True):
    """What to take from rows that have one set of keys."""

    step_key: str | None
    training: Meanings
    defining: tuple[str, ...]  # the signals that make such a row a training record; none if it is not one
    validation: dict[str, list[str]]
    has_validation: bool


@lru_cache(maxsize=256)
def layout_of(keys: tuple[str, ...], meanings: Meanings = ()) -> Layout:
    """`meanings` are the user's or the format's own, and win over the tables."""
    given = {name: key for name, key in meanings if key in keys}
    step_key = given.pop("step", None) or next((key for key in _STEP_KEYS if key in keys), None)
    given_training = {name: key for name, key in given.items() if name not in VALIDATION_SIGNALS}
    training = _training_keys(keys) | given_training
    validation = _validation_keys(keys) | {name: [key] for name, key in given.items() if name in VALIDATION_SIGNALS}
    return Layout(
        step_key=step_key,
        training=tuple(training.items()),
        defining=tuple(name for name in _MAKE_A_RECORD if name in training) or tuple(given_training),
        validation=validation,
        has_validation=bool(validation) or any(map(_IS_VALIDATION.match, keys)),
    )


def _training_keys(keys: tuple[str, ...]) -> dict[str, str]:
    by_short_name = {key.removeprefix("train/"): key for key in keys}
    training = {}
    for name, candidates in KEYS.items():
        if found := next((by_short_name[key] for key in candidates if key in by_short_name), None):
            training[name] = found
    for short_name, key in by_short_name.items():
        if (match := _COMPONENT.fullmatch(short_name)) and match[2] not in _PREFERENCE_STATISTICS:
            training[COMPONENT_PREFIX + (match[1] or match[2])] = key
    if "reward" not in training and (only := training.get(COMPONENT_PREFIX + "reward_completions")):
        training["reward"] = only  # role logs' one reward function
    return training


def _validation_keys(keys: tuple[str, ...]) -> dict[str, list[str]]:
    validation = {}
    for name, patterns in VALIDATION_KEYS.items():
        if matched := next(filter(None, (list(filter(pattern.fullmatch, keys)) for pattern in patterns)), None):
            validation[name] = matched
    return validation


def training_signals(layout: Layout, fields: Fields) -> Signals:
    signals = {
        name: value if type(value := fields[key]) is float else as_number(value) for name, key in layout.training
    }
    if _ROLLOUT_COUNTS in fields:
        signals |= _missing_rollouts(fields, "training")
    if "critic/score/min" in fields and (best := signals.get("reward_max")) is not None:
        signals["all_tied"] = float(best == fields["critic/score/min"])
    if (spread := signals.get("reward_std")) is not None:
        if "tied" not in signals:
            signals["all_tied"] = float(spread == 0)
        elif spread < 1e-7:
            signals["tied"] = 1.0  # float rounding can hold the trainer's own figure at 0
    # To TRL a completion is clipped exactly when it does not end with EOS. verl's figure says less.
    if "completions/clipped_ratio" in fields and "eos" not in signals and (clipped := signals["truncated"]) is not None:
        signals["eos"] = 1 - clipped
    return signals


def validation_signals(layout: Layout, fields: Fields) -> Signals:
    signals: Signals = {}
    for name, keys in layout.validation.items():
        if values := [value for key in keys if (value := as_number(fields[key])) is not None]:
            signals[name] = sum(values) / len(values)
    if missing := _missing_rollouts(fields, "val"):
        signals["validation_missing"] = max(missing.values())
    return signals


def _missing_rollouts(fields: Fields, stage: str) -> dict[str, float]:
    """Agent Lightning scores a missing reward as 0, so only its counts give the loss away."""
    rollouts = as_number(fields.get(f"{stage}/n_rollouts"))
    if not rollouts or not math.isfinite(rollouts):
        return {}
    returned = {what: as_number(fields.get(f"{stage}/n_rollouts_w_{what}")) for what in ("reward", "trace")}
    return {f"{what}_missing": max(0.0, 1 - count / rollouts) for what, count in returned.items() if count is not None}


def as_number(value: Any) -> float | None:
    return value if type(value) is float else float(value) if isinstance(value, int | float) else None


def step_of(row: Row, layout: Layout) -> int | None:
    return as_step(row.fields[layout.step_key]) if row.step is None and layout.step_key else row.step


def as_step(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < _LARGEST_STEP else None

"""Finds the signals among known trainers' keys, and the signals that follow from them."""

import math
import re
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from rollwatch.processors.signals import COMPONENT_PREFIX, SIGNALS

_EVERY_KEY = frozenset(key for signal in SIGNALS.values() for key in signal.keys)
_LABELLED = [(signal, label, label.keys) for signal in SIGNALS.values() for label in signal.labels if label.keys]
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


def short_name(key: str) -> str:
    """Return a key less what trackers add, and Agent Lightning's mark on its figures of the whole batch."""
    return key.removeprefix("train/").replace("/train/", "/").removesuffix("_before_processing")


def is_known(key: str) -> bool:
    return (short := short_name(key)) in _EVERY_KEY or short.startswith("rewards/")


def key_with_slashes(spelled: str) -> str:
    """Return the known key that a file's name spells with `_` for each `/`, or else the spelling itself."""
    known = (f"{prefix}{key}" for key in _EVERY_KEY for prefix in ("train/", ""))
    return min((key for key in known if key.replace("/", "_") == spelled), default=spelled)


def training_keys(by_short_name: dict[str, str]) -> dict[str, str]:
    training = {}
    for name, signal in SIGNALS.items():
        if found := next((by_short_name[key] for key in signal.keys if key in by_short_name), None):
            training[name] = found
    for signal, label, pattern in _LABELLED:
        for short, key in by_short_name.items():
            if match := pattern.fullmatch(short):
                training[signal.labelled(label, match[match.lastindex or 0])] = key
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
    """Whether `val/` holds values of the training rollouts, as in TRL's PPO and online DPO, and in open-instruct."""
    return any(name.startswith("objective/") for name in short_names)


def is_kto(training: dict[str, str]) -> bool:
    """Whether it is KTO, whose `kl` is a baseline for whole sequences and no distance from the reference."""
    return ("chosen_reward" in training or "rejected_reward" in training) and short_name(training.get("kl", "")) == "kl"


def is_trainers_aside(short_names: Collection[str]) -> bool:
    """Whether it is a Trainer's evaluation or summary, whose `train_loss` and added metrics are no step's."""
    return "loss" not in short_names and ("eval_runtime" in short_names or "train_runtime" in short_names)


_NO_SPREAD = 1e-7
_SAMPLER_AGREES = 0.1  # mean difference of log-probabilities; healthy runs show about 0.01


class Derivation(Struct, frozen=True):
    signal: str
    keys: tuple[str, ...]
    compute: Callable[..., float | None]  # takes each key's value, all finite


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def _share_lost(returned: float, rollouts: float) -> float | None:
    """Return the share with no result. Agent Lightning scores those as 0, so only its counts give the loss away."""
    return max(0.0, 1 - returned / rollouts) if rollouts > 0 else None


def _per_token(ratio: float, difference: float, length: float) -> float:
    """Return a ratio per token. TRL's is by default a product over the sequence, far from 1 even if tokens agree."""
    is_product = ratio > 0 and length > 1 and 0 <= difference < min(_SAMPLER_AGREES, abs(math.log(ratio)) / 10)
    return math.pow(ratio, 1 / length) if is_product else ratio


_TRL_SAMPLING = ("sampling/importance_sampling_ratio/mean", "sampling/sampling_logp_difference/mean")

DERIVATIONS = (
    Derivation("reward_missing", ("training/n_rollouts_w_reward", "training/n_rollouts"), _share_lost),
    Derivation("trace_missing", ("training/n_rollouts_w_trace", "training/n_rollouts"), _share_lost),
    Derivation("all_tied", ("critic/score/max", "critic/score/min"), lambda best, worst: float(best == worst)),
    Derivation("tied", ("training/n_zero_adv_groups", "training/n_groups"), _share),
    Derivation("tied", ("env/all/by_group/frac_mixed",), lambda mixed: 1 - mixed),
    Derivation("length", ("ppo_actor/seq_len/avg", "ppo_actor/prompt_len/avg"), float.__sub__),
    Derivation("length", ("grpo_actor/seq_len/avg", "grpo_actor/prompt_len/avg"), float.__sub__),
    Derivation("truncated", ("val/stop_rate",), lambda stopped: 1 - stopped),
    Derivation("truncated", ("actor/no_eos_count", "actor/num_data"), _share),
    Derivation("failed{key=masked_sequences}", ("masked_sequences", "generated_sequences"), _share),
    Derivation("importance_ratio", (*_TRL_SAMPLING, "completions/mean_length"), _per_token),
)
# ROLL logs a domain's score apart from the reward that it trains on, so only its advantages show that this is lost.
TIED_IN_A_SOURCE = Derivation(
    "tied", ("critic/advantages/max", "critic/advantages/min"), lambda best, worst: float(best == worst)
)
MISSING_IN_VALIDATION = (
    Derivation("validation_missing", ("val/n_rollouts_w_reward", "val/n_rollouts"), _share_lost),
    Derivation("validation_missing", ("val/n_rollouts_w_trace", "val/n_rollouts"), _share_lost),
)


_ALL_TIED = Derivation("all_tied", ("reward_std",), lambda spread: float(spread == 0))
# Float rounding can hold the trainer's own figure at 0.
_TIED_WITHOUT_SPREAD = Derivation(
    "tied", ("tied", "reward_std"), lambda tied, spread: 1.0 if spread < _NO_SPREAD else tied
)
# To TRL a completion is clipped exactly when it does not end with EOS; verl's figure says less.
_EOS_UNLESS_CLIPPED = Derivation("eos", ("truncated",), lambda clipped: 1 - clipped)


_FAILED_UNLESS_WORKED = Derivation("tool_failures", ("tool_success",), lambda worked: max(1 - worked, 0.0))


def possible(derivations: tuple[Derivation, ...], by_short_name: dict[str, str]) -> tuple[Derivation, ...]:
    """Those whose keys are all there, with the keys as the log spells them."""
    return tuple(
        Derivation(one.signal, tuple(by_short_name[key] for key in one.keys), one.compute)
        for one in derivations
        if all(key in by_short_name for key in one.keys)
    )


def implied(signals: Collection[str], short_names: Collection[str]) -> tuple[Derivation, ...]:
    """Return how further signals follow from these. Their `keys` are names of signals, whose values may be NaN."""
    found = []
    if "reward_std" in signals:
        found.append(_TIED_WITHOUT_SPREAD if "tied" in signals else _ALL_TIED)
    if "tool_success" in signals and "tool_failures" not in signals:
        found.append(_FAILED_UNLESS_WORKED)
    if "completions/clipped_ratio" in short_names and "eos" not in signals:
        found.append(_EOS_UNLESS_CLIPPED)
    return tuple(found)

"""Signals that a trainer does not log, but that follow from keys that it does."""

import math
from collections.abc import Callable, Collection

from msgspec import Struct

_NO_SPREAD = 1e-7
_SAMPLER_AGREES = 0.1  # mean difference of log-probabilities; healthy runs show about 0.01


class Derivation(Struct, frozen=True):
    signal: str
    keys: tuple[str, ...]
    compute: Callable[..., float | None]  # takes each key's value, all finite


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def _share_lost(returned: float, rollouts: float) -> float | None:
    """Agent Lightning scores a missing reward as 0, so only its counts give the loss away."""
    return max(0.0, 1 - returned / rollouts) if rollouts > 0 else None


def _per_token(ratio: float, difference: float, length: float) -> float:
    """TRL's ratio is by default a product over the sequence, which is far from 1 even when every token agrees."""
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
    Derivation("importance_ratio", (*_TRL_SAMPLING, "completions/mean_length"), _per_token),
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
    if "completions/clipped_ratio" in short_names and "eos" not in signals:
        found.append(_EOS_UNLESS_CLIPPED)
    return tuple(found)

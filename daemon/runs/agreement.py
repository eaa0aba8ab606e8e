"""Compares the values of two attempts: whether they prove one training, contradict it, or say too little."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rollwatch.daemon.runs.facts import FIRST_RECORDS, AttemptFacts

Agreement = Literal["same", "different", "unknown"]

# verl prints three decimals, and transformers four digits.
_ABSOLUTE_ERROR, _RELATIVE_ERROR = 6e-4, 1e-3
_PROVING_RECORDS = 3  # distinct ones after the first, which any run with the same seed shares
_MOST_TORN_LINES = 3  # each shifts a log that has no steps against its copies
_DRIFT_RECORDS = 5
_DRIFT_SPREADS, _DRIFT_SHARE = 3.0, 0.25  # ranks of one job differ by less than both


def compare(one: AttemptFacts, other: AttemptFacts, *, may_part: bool = False) -> Agreement:
    """Compare records of the same step or, without steps, of the same place.

    With `may_part`, only the earlier half need agree: a snapshot has lost the steps that a resume took again.
    """
    ours, theirs = _aligned(one, other)
    if may_part:
        ours, theirs = (
            ours[: max(len(ours) // 2, _PROVING_RECORDS + 1)],
            theirs[: max(len(ours) // 2, _PROVING_RECORDS + 1)],
        )
    if not len(ours):
        return "unknown"
    differs = _differ(ours["values"], theirs["values"])
    if differs[:FIRST_RECORDS].any() or (differs[-1] and not _is_shifted(one, other, ours[-1], theirs[-1])):
        return "different"
    values = np.where(np.isfinite(ours["values"]) & np.isfinite(theirs["values"]), ours["values"], 0)
    telling = values[(ours["index"] > 0) & (theirs["index"] > 0) & ~differs & values.any(axis=1)]
    return "same" if len({one.tobytes() for one in telling}) >= _PROVING_RECORDS else "unknown"


def have_drifted(one: AttemptFacts, other: AttemptFacts) -> bool:
    """Whether their latest values of some signal lie further apart than two ranks' samples of one training could."""
    ours, theirs = (records["values"][-_DRIFT_RECORDS:].astype(float) for records in _aligned(one, other))
    if len(ours) < _DRIFT_RECORDS:
        return False
    with np.errstate(invalid="ignore"):
        gap, size = abs(ours.mean(0) - theirs.mean(0)), np.maximum(abs(ours.mean(0)), abs(theirs.mean(0)))
        is_apart = (gap > _DRIFT_SPREADS * (np.ptp(ours, 0) + np.ptp(theirs, 0))) & (gap > _DRIFT_SHARE * size)
    return bool(is_apart.any())


def lead(one: AttemptFacts, other: AttemptFacts) -> float:
    """Return how far one has come beyond the other, in steps or else in records."""
    has_steps = one.has_own_steps and other.has_own_steps
    return one.last_position - other.last_position if has_steps else one.records - other.records


def signatures(attempt: AttemptFacts) -> list[tuple[int, int]]:
    """Return keys by which to look an attempt up. One that begins alike has a key that is at most 1 away."""
    second = attempt.kept_records()["values"][1].tolist() if attempt.records > _PROVING_RECORDS else []
    # On this scale, values that print alike lie within one unit.
    scaled = (math.asinh(value * _RELATIVE_ERROR / _ABSOLUTE_ERROR) / (2 * _RELATIVE_ERROR) for value in second)
    keys = [(signal, math.floor(value)) for signal, value in enumerate(scaled) if math.isfinite(value)]
    return [key for key in keys if key[1]] or keys


def _aligned(one: AttemptFacts, other: AttemptFacts) -> tuple[NDArray[np.void], NDArray[np.void]]:
    ours, theirs = one.kept_records(), other.kept_records()
    key = "step" if one.has_own_steps and other.has_own_steps else "index"
    _, our_places, their_places = np.intersect1d(ours[key], theirs[key], return_indices=True)
    return ours[our_places], theirs[their_places]


def _differ(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return, for each record, whether any signal that both have differs."""
    is_alike = np.isclose(ours, theirs, _RELATIVE_ERROR, _ABSOLUTE_ERROR) | np.isnan(ours) | np.isnan(theirs)
    return np.asarray(~is_alike.all(axis=1))


def _is_shifted(one: AttemptFacts, other: AttemptFacts, ours: np.void, theirs: np.void) -> bool:
    """Whether either of two records that differ is found a few places away in the other attempt."""

    def is_near(record: np.void, attempt: AttemptFacts) -> bool:
        kept = attempt.kept_records()
        return not _differ(
            kept["values"][abs(kept["index"] - record["index"]) <= _MOST_TORN_LINES], record["values"]
        ).all()

    return not (one.has_own_steps and other.has_own_steps) and (is_near(ours, other) or is_near(theirs, one))

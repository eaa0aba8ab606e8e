"""Compares the values of two attempts: whether they prove one training, contradict it, or say too little."""

import math
from operator import attrgetter
from typing import Literal

from rollwatch.daemon.runs.facts import FIRST_RECORDS, AttemptFacts, KeptRecord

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
    pairs = _aligned(one, other)
    if may_part:
        del pairs[max(len(pairs) // 2, _PROVING_RECORDS + 1) :]
    if any(_differ(*pair) for pair in pairs[:FIRST_RECORDS]):
        return "different"
    if pairs and _differ(*pairs[-1]) and not _is_shifted(one, other, *pairs[-1]):
        return "different"
    telling = set()
    for ours, theirs in pairs:
        shared = tuple(a for a, b in zip(ours.values, theirs.values, strict=True) if math.isfinite(a + b))
        if ours.place and theirs.place and any(shared) and not _differ(ours, theirs):
            telling.add(shared)
        if len(telling) == _PROVING_RECORDS:
            return "same"
    return "unknown"


def have_drifted(one: AttemptFacts, other: AttemptFacts) -> bool:
    """Whether their latest values of some signal lie further apart than two ranks' samples of one training could."""

    def are_apart(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
        means, spreads = (
            (sum(ours) / len(ours), sum(theirs) / len(theirs)),
            max(ours) - min(ours) + max(theirs) - min(theirs),
        )
        gap = abs(means[0] - means[1])
        return gap > _DRIFT_SPREADS * spreads and gap > _DRIFT_SHARE * max(map(abs, means))

    if len(pairs := _aligned(one, other)[-_DRIFT_RECORDS:]) < _DRIFT_RECORDS:
        return False
    ours, theirs = (zip(*(pair[side].values for pair in pairs), strict=True) for side in (0, 1))
    return any(map(are_apart, ours, theirs))


def lead(one: AttemptFacts, other: AttemptFacts) -> float:
    """Return how far one has come beyond the other, in steps or else in records."""
    has_steps = one.has_own_steps and other.has_own_steps
    return one.last_position - other.last_position if has_steps else one.records - other.records


def signatures(attempt: AttemptFacts) -> list[tuple[int, int]]:
    """Return keys by which to look an attempt up. One that begins alike has a key that is at most 1 away."""
    second = attempt.kept_records()[1].values if attempt.records > _PROVING_RECORDS else ()
    # On this scale, values that print alike lie within one unit.
    scaled = (math.asinh(value * _RELATIVE_ERROR / _ABSOLUTE_ERROR) / (2 * _RELATIVE_ERROR) for value in second)
    keys = [(signal, math.floor(value)) for signal, value in enumerate(scaled) if math.isfinite(value)]
    return [key for key in keys if key[1]] or keys


def _aligned(one: AttemptFacts, other: AttemptFacts) -> list[tuple[KeptRecord, KeptRecord]]:
    key = attrgetter("step" if one.has_own_steps and other.has_own_steps else "place")
    theirs = {key(record): record for record in other.kept_records()}
    return [(record, theirs[key(record)]) for record in one.kept_records() if key(record) in theirs]


def _differ(ours: KeptRecord, theirs: KeptRecord) -> bool:
    """Whether any signal that both records have differs.

    A dump's reward may be a sum of components without the trainer's weights, so with a dump either may agree.
    """
    *agreed, components_agree = (
        None if math.isnan(a) or math.isnan(b) else math.isclose(a, b, rel_tol=_RELATIVE_ERROR, abs_tol=_ABSOLUTE_ERROR)
        for a, b in zip(ours.values, theirs.values, strict=True)
    )
    return False in agreed and not (components_agree and sum(one is not None for one in agreed) == 1)


def _is_shifted(one: AttemptFacts, other: AttemptFacts, ours: KeptRecord, theirs: KeptRecord) -> bool:
    """Whether either of two records that differ is found a few places away in the other attempt."""

    def is_near(record: KeptRecord, attempt: AttemptFacts) -> bool:
        near = (kept for kept in attempt.kept_records() if abs(kept.place - record.place) <= _MOST_TORN_LINES)
        return not all(_differ(record, kept) for kept in near)

    return not (one.has_own_steps and other.has_own_steps) and (is_near(ours, other) or is_near(theirs, one))

"""Judges a run's history. No I/O.

Each check reports its worst or first case and counts the rest, so a long run gives no more findings than a short one.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Literal, Self

from msgspec import Struct

from rollwatch.daemon.workers.wandb_check.history import Figure, History, RunInfo
from rollwatch.processors.wording import counted

Level = Literal["error", "warning", "notice"]  # GitHub's names
Outcome = Literal["passed", "failed", "could_not_check"]


class Remark(Struct, frozen=True):
    level: Level
    check: str  # a stable name, for scripts
    message: str  # one sentence, which may quote text from the run
    step: int | None = None


class CheckResult(Struct, frozen=True):
    outcome: Outcome
    summary: str
    findings: tuple[Remark, ...]
    history: History | None = None

    @classmethod
    def could_not_check(cls, reason: str, history: History | None = None) -> Self:
        summary = f"Could not check: {reason.rstrip('.')}."
        return cls("could_not_check", summary, (Remark("error", "could_not_check", summary),), history)


MINIMUM_RESPONSE_TOKENS = 1
BROKEN_STATES = frozenset({"crashed", "failed", "killed"})
FINAL_STATES = BROKEN_STATES | {"finished", None}  # A console log has no state, and is taken as it stands.


class Limits(Struct, frozen=True):
    """All in rollouts."""

    reward_tolerance: int = 0
    trace_tolerance: int = 0
    max_shortfall: int | None = None  # With None, a shortfall only warns.


class _Point(Struct, frozen=True):
    step: int
    value: float

    def __str__(self) -> str:
        return f"{self.value:.10g} at step {self.step}"


def judge(history: History, limits: Limits) -> CheckResult:
    run = history.run
    if not history.validations and run.state not in FINAL_STATES:
        return CheckResult.could_not_check(
            f"'{run.name}' has logged no validation yet; its state is {run.state}", history
        )
    if history.score is not None and run.state not in BROKEN_STATES and (obstacle := _obstacle(history, limits)):
        return CheckResult.could_not_check(f"'{run.name}' is not a run of Agent Lightning, and {obstacle}", history)

    findings = [
        *_run_findings(run),
        *(Remark("warning", "partial_history", caveat) for caveat in history.caveats),
        *(_validation_findings(history, limits) if history.score is None else _score_findings(history)),
    ]
    if errors := [finding for finding in findings if finding.level == "error"]:
        others = f" (and {counted(len(errors) - 1, 'more error')})" if len(errors) > 1 else ""
        summary = f"Run '{run.name}' failed: {errors[0].message.removesuffix('.')}{others}."
        return CheckResult("failed", summary, tuple(findings), history)

    # Missing rewards count as 0 in the mean, so the trend means something only once all else has passed.
    findings.append(_trend(history))
    warnings = sum(finding.level == "warning" for finding in findings)
    reservation = f", with {counted(warnings, 'warning')}" if warnings else ""
    summary = f"Run '{run.name}' passed on {counted(len(history.validations), 'validation')}{reservation}."
    return CheckResult("passed", summary, tuple(findings), history)


def _obstacle(history: History, limits: Limits) -> str | None:
    if not history.validations:
        return "logged no evaluation reward or loss; `rollwatch report` judges its training"
    return None if limits.max_shortfall is None else "logs no counts of rollouts for --max-shortfall"


def _score_findings(history: History) -> Iterator[Remark]:
    if not history.validations:
        return
    name = history.validations[-1].name_of_mean()
    message = f"This is not a run of Agent Lightning, so it has no counts of rollouts, and only {name} was checked."
    yield Remark("notice", "other_trainer", message)
    yield from _non_finite(name, {validation.step: validation.mean() for validation in history.validations})


def _run_findings(run: RunInfo) -> Iterator[Remark]:
    if run.matches > 1:
        yield Remark("notice", "several_runs", f"{run.matches} runs match; the newest, {run.id}, was checked.")
    if run.state in BROKEN_STATES:
        yield Remark("error", "run_state", f"The run did not finish: its state is {run.state}.")
    elif run.state not in FINAL_STATES:
        yield Remark("warning", "run_state", f"The run's state is {run.state}, so more validations may follow.")


def _validation_findings(history: History, limits: Limits) -> Iterator[Remark]:
    if not history.validations:
        keys = ", ".join(_key(history, figure) for figure in Figure)
        yield Remark("error", "no_validation", f"No validation was logged; the keys looked for are {keys}.")
        return
    for figure in Figure:
        yield from _absences(history, figure)
    for figure, tolerance in (Figure.WITH_REWARD, limits.reward_tolerance), (Figure.WITH_TRACE, limits.trace_tolerance):
        yield from _rollout_counts(_series(history, figure), _key(history, figure), tolerance)
        yield from _shortfall(history, figure, limits.max_shortfall)
    yield from _short_responses(history)
    if limits.max_shortfall is not None and not _series(history, Figure.ROLLOUTS):
        yield Remark("error", "shortfall", "--max-shortfall cannot be applied without val/n_rollouts.")


def _absences(history: History, figure: Figure) -> Iterator[Remark]:
    """Report every value that `_series` leaves out."""
    key = _key(history, figure)
    if not any(validation.key(figure) for validation in history.validations):
        if figure is Figure.ROLLOUTS:
            yield Remark("notice", "missing_key", f"{key} was never logged, so a steady shortfall would not show.")
        else:
            yield Remark("error", "missing_key", f"{key} was never logged.")
        return
    yield from _non_finite(key, {validation.step: validation.value(figure) for validation in history.validations})


def _non_finite(key: str, values: Mapping[int, float | None]) -> Iterator[Remark]:
    if unusable := [(step, value) for step, value in values.items() if _finite(value) is None]:
        step, value = unusable[0]
        fault = "null or not a number" if value is None else "NaN" if math.isnan(value) else "infinite"
        yield Remark("error", "non_finite", f"{key} is {fault} at step {step}{_again(len(unusable))}.", step)


def _rollout_counts(counts: list[_Point], key: str, tolerance: int) -> Iterator[Remark]:
    if not counts:
        return
    if zeros := [count for count in counts if count.value <= 0]:
        yield Remark("error", "no_rollouts", f"{key} is {zeros[0]}{_again(len(zeros))}.", zeros[0].step)
        return

    # A fall is measured from the best count so far: neither a recovery nor a slow slide can hide it.
    peaks = accumulate(counts, _higher)
    peak, low = max(zip(peaks, counts, strict=True), key=lambda pair: pair[0].value - pair[1].value)
    if fall := peak.value - low.value:
        level: Level = "error" if fall > tolerance else "warning"
        extent = "beyond" if fall > tolerance else "within"
        message = f"{key} fell from {peak} to {low}, {extent} the tolerance of {tolerance}."
        yield Remark(level, "rollouts_fell", message, low.step)

    highest = max(counts, key=lambda count: count.value)
    if highest.value > counts[0].value:
        yield Remark("warning", "rollouts_rose", f"{key} rose from {counts[0]} to {highest}.", highest.step)


def _shortfall(history: History, figure: Figure, limit: int | None) -> Iterator[Remark]:
    totals = {total.step: total.value for total in _series(history, Figure.ROLLOUTS)}
    short = [count for count in _series(history, figure) if count.value < totals.get(count.step, 0)]
    if not short:
        return
    worst = max(short, key=lambda count: totals[count.step] - count.value)
    total = totals[worst.step]
    too_many = limit is not None and total - worst.value > limit
    message = (
        f"{_key(history, figure)} is short of val/n_rollouts in {len(short)} of "
        f"{counted(len(history.validations), 'validation')}, at worst {worst.value:.10g} of {total:.10g} "
        f"at step {worst.step}{f', beyond the allowed shortfall of {limit}' if too_many else ''}."
    )
    yield Remark("error" if too_many else "warning", "shortfall", message, worst.step)


def _short_responses(history: History) -> Iterator[Remark]:
    lengths = _series(history, Figure.RESPONSE_LENGTH)
    short = [length for length in lengths if length.value < MINIMUM_RESPONSE_TOKENS]
    if not short:
        return
    message = f"{_key(history, Figure.RESPONSE_LENGTH)} is {short[-1]}, below {MINIMUM_RESPONSE_TOKENS}"
    if short[-1] == lengths[-1]:
        yield Remark("error", "short_responses", f"{message}.", short[-1].step)
    else:
        yield Remark("warning", "short_responses", f"{message}, but later recovered.", short[-1].step)


def _trend(history: History) -> Remark:
    if history.score is None:
        name, is_loss, points = "val/reward", False, _series(history, Figure.REWARD)
    else:
        name, is_loss = history.validations[-1].name_of_mean(), history.score.is_loss
        points = [_Point(one.step, mean) for one in history.validations if (mean := one.mean()) is not None]
    first, last = points[0], points[-1]
    if len(points) == 1:
        message = f"There is only one validation, so {name} ({last}) has nothing to be compared with."
        return Remark("warning", "one_validation", message, last.step)
    change = f"from {first.value:.4f} at step {first.step} to {last.value:.4f} at step {last.step}"
    if last.value < first.value if is_loss else last.value > first.value:
        return Remark(
            "notice", "loss_improved" if is_loss else "reward_improved", f"{name} improved {change}.", last.step
        )
    return Remark("warning", "no_improvement", f"No improvement: {name} went {change}.", last.step)


def _series(history: History, figure: Figure) -> list[_Point]:
    return [
        _Point(validation.step, value)
        for validation in history.validations
        if (value := _finite(validation.value(figure))) is not None
    ]


def _key(history: History, figure: Figure) -> str:
    """The figure as this run names it, or by all of its names if the run never logged it."""
    used = (key for validation in reversed(history.validations) if (key := validation.key(figure)))
    return next(used, " or ".join(figure.value))


def _higher(earlier: _Point, later: _Point) -> _Point:
    return later if later.value > earlier.value else earlier


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _again(occurrences: int) -> str:
    return f", and in {counted(occurrences - 1, 'later validation')}" if occurrences > 1 else ""

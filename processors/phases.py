"""Where the time of a step goes."""

from bisect import bisect_left

from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.signal_set import SignalSet


def phase_shares(signals: SignalSet, last: int) -> dict[str, float]:
    """Return each phase's share of the latest records' time, largest first. One phase may lie within another."""
    phases, whole = signals.labelled("phase_seconds", "phase"), signals.get("step_seconds")
    if not phases:
        return {}
    first_step = (whole or max(phases.values(), key=lambda one: one.count)).step_of(last)
    seconds = {phase: _sum_from(series, first_step) for phase, series in phases.items()}
    total = _sum_from(whole, first_step) if whole else sum(seconds.values())
    shares = ((phase, spent / total) for phase, spent in seconds.items() if 0 < spent <= total)
    return dict(sorted(shares, key=lambda pair: -pair[1]))


def phase_that_grew(signals: SignalSet, onset_step: int, records: int) -> tuple[str, float, float] | None:
    """Return the phase that has gained the most seconds since a step, with its time before that and now."""
    grown = []
    for phase, series in signals.labelled("phase_seconds", "phase").items():
        before = series.values[: bisect_left(series.steps, onset_step)][:records] or [series.opening]
        if len(series.values) - bisect_left(series.steps, onset_step) >= records / 2:  # a save is no part of every step
            grown.append((phase, sum(before) / len(before), series.mean(records)))
    return max((one for one in grown if one[2] > one[1]), key=lambda one: one[2] - one[1], default=None)


def _sum_from(series: Series, step: int) -> float:
    return sum(series.values[bisect_left(series.steps, step) :])

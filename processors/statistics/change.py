"""The change test: has a signal got worse than its best level, at any time scale, by more than its noise explains?

    if (best := best_of(series)) is not None and (change := find_change(series, line=best / 2)):
        print(f"from {change.before} to {change.after}, since step {change.onset_step}")

The caller draws the line, and so says how much matters. The test says whether to believe it. It works on any series
that has a `Trend`, and its answer does not depend on the signal's unit, nor on its zero unless it is a size.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from operator import sub

from msgspec import Struct

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.trend import NOISE_VALUES, Level, Trend, robust_noise, widening

SIGMAS = 5.0  # a run is tested thousands of times, and must pass by chance in under one run of a thousand
# Spans of records, each with how often it is tried: one more record hardly moves a long mean.
_SPANS = ((2, 1), (3, 1), (5, 1), (8, 1), (14, 2), (25, 4), (50, 8), (100, 16))
_BLOCKS_EVERY = 32
_FEWEST_STEPS = 3  # under this, a dip is a few hard batches
_FEWEST_FALLS = 3  # in a row, to be more than noise
_FEW_VALUES = 4  # widens the error as Student's t does, for noise that is known from few values
_NOW_SIGMAS = 4.0  # so that noise alone does not end an alert
_STEADY_SHARE = 0.1  # of the whole change; an even climb has about a fifth of it between thirds
_DIP_CHANCE = 1e-5  # looser than a streak's, since the dip has also to pass the test of standard errors
_REBOUND = 1.0  # of a fall; a step back up this large shows that the run makes such dips and gets over them


class Change(Struct, frozen=True):
    """A signal's move away from its best level, in its own unit."""

    before: float
    after: float
    onset_step: int
    is_easing: bool = False  # the signal is on its way back

    def finding(self, severity: Severity, text: str, subject: str | None = None) -> Finding:
        return Finding(severity, text, self.onset_step, self.before, subject, replaces_text=not self.is_easing)


def best_of(series: Series) -> float | None:
    """The best level that the signal has held in this attempt. It takes four values to have one."""
    trend = series.trend
    return trend.scale.value(trend.best.height) if trend and trend.best else None


def start_of(series: Series) -> float:
    trend = series.trend
    return trend.scale.value(trend.start.height) if trend and trend.start else series.opening


def find_change(series: Series, line: float, sigmas: float = SIGMAS) -> Change | None:
    """A move from the best level to the bad side of `line`. The noisier the signal, the longer it takes to believe."""
    trend = series.trend
    if trend is None or (best := trend.best) is None:
        return None
    limit, assured = trend.scale.height(line), best.height - best.luck(series.count)
    for level in _low_levels(series, trend, best, limit):
        error = level.noise * math.sqrt(1 / level.count + 1 / best.count)
        if assured - level.height > sigmas * error and not _is_usual_dip(series, trend, best, level):
            onset = _onset(series, trend, best, level)
            if (now := _height_now(series, trend, best.height - level.height, onset)) < limit:
                return Change(trend.scale.value(best.height), trend.scale.value(now), onset)
    return None


def may_have_changed(series: Series, sigmas: float = SIGMAS) -> bool:
    """Whether the latest values are low enough for `find_change` to find anything, wherever the line is drawn."""
    if (trend := series.trend) is None or (best := trend.best) is None:
        return False
    count, heights = series.count, trend.scale.heights(series.values[-_SPANS[-1][0] :])
    assured, doubt = best.height - best.luck(count), sigmas * best.noise
    for span, every in _SPANS:
        if span + best.count > count:
            break
        if not count % every and assured - sum(heights[-span:]) / span > doubt * math.sqrt(1 / span + 1 / best.count):
            return True
    return count % _BLOCKS_EVERY == 0


def follow_change(series: Series, before: float, line: float, onset_step: int | None) -> Change | None:
    """A change that was found earlier, as it stands now. It is over once the signal is halfway back from `line`."""
    trend = series.trend
    if trend is None or onset_step is None or not series.count:
        return None
    top, limit, latest = trend.scale.heights([before, line, series.values[-1]])
    now = _height_now(series, trend, top - limit, onset_step)
    if now >= (top + limit) / 2:
        return None
    return Change(before, trend.scale.value(now), onset_step, is_easing=max(now, latest) >= limit)


def watch(series: Series, line: float, firing: Alert | None) -> Change | None:
    """Find a change for a rule, or follow the one that its alert is about."""
    if firing and firing.baseline is not None:
        return follow_change(series, firing.baseline, line, firing.onset_step)
    is_past_line = series.trend and (series.values[-1] < line) == series.trend.scale.higher_is_better
    return find_change(series, line) if is_past_line else None


def keeps_worsening(series: Series, change: Change) -> bool:
    """Whether each third of the time since the onset is clearly worse than the one before, as no single jump is."""
    assert series.trend is not None
    course = series.trend.course(series.values, series.steps, 1)
    since = [level for level in course if level.first_step >= change.onset_step]
    if (third := len(since) // 3) < _FEWEST_STEPS:
        return False
    first, middle, last = map(Level.pooled, (since[:third], since[third:-third], since[-third:]))
    least = _STEADY_SHARE * (series.trend.scale.height(change.before) - last.height)
    return first.height - middle.height > least and middle.height - last.height > least


def _height_now(series: Series, trend: Trend, resolution: float, onset_step: int) -> float:
    """The mean of just enough of the values since the onset to tell apart two heights that differ by `resolution`."""
    latest = trend.scale.heights(series.values[-NOISE_VALUES // 2 :])
    steps = sorted(map(abs, map(sub, latest[1:], latest)))
    noise = max(trend.best.noise if trend.best else 0.0, steps[len(steps) // 2] if steps else 0.0)
    wanted = (_NOW_SIGMAS * noise / resolution) ** 2 if resolution > noise / NOISE_VALUES else math.inf
    since_onset = len(series.steps) - bisect_left(series.steps, onset_step)
    count = math.ceil(min(max(wanted, _fewest_records(series)), max(since_onset, 1)))
    heights = trend.scale.heights(series.values[-count:])
    return sum(heights) / len(heights)


def _fewest_records(series: Series) -> int:
    """Return how many records make a change. Two will do when each stands for several steps."""
    return 2 if series.steps_per_record() >= _FEWEST_STEPS else _FEWEST_STEPS


def _low_levels(series: Series, trend: Trend, best: Level, limit: float) -> Iterator[Level]:
    """The latest level at each time scale, if it is under `limit`."""
    values, scale = series.values, trend.scale
    for span, every in _SPANS:
        if span + best.count > series.count:
            return
        if series.count % every or sum(heights := scale.heights(values[-span:])) >= limit * span:
            continue
        height = _mean_without_outliers(heights)
        if height < limit and span >= _fewest_records(series):
            context = scale.heights(values[-span - NOISE_VALUES :])
            if scale.is_size:  # a reward slides like that by chance too often
                context = _without_the_way_down(context, span)
            spread = max(best.noise, robust_noise(context)) * (1 + _FEW_VALUES / len(context))
            yield Level(height, spread, span, series.step_of(span))
    if series.count % _BLOCKS_EVERY == 0:
        for level in widening(trend.course(values, series.steps, len(values))):
            if level.height < limit and level.first_step > best.first_step:
                yield Level(level.height, max(level.noise, best.noise), level.count, level.first_step)


def _without_the_way_down(heights: list[float], span: int) -> list[float]:
    """Leave out a fall that took several records to reach the latest `span`, since it would pass for noise."""
    top = bottom = len(heights) - span
    while top and heights[top - 1] > heights[top]:
        top -= 1
    if bottom - top < _FEWEST_FALLS:
        return heights
    depth = heights[top] - heights[bottom]
    return heights[:top] + [height + depth for height in heights[bottom:]]


def _mean_without_outliers(heights: list[float]) -> float:
    """Return a mean in which the lowest few count as the next lowest, so that two huge penalties are no fall."""
    ordered = sorted(heights)
    cut = min(2, len(ordered) - 1)
    return (sum(ordered[cut:]) + cut * ordered[cut]) / len(ordered)


def _is_usual_dip(series: Series, trend: Trend, best: Level, level: Level) -> bool:
    """Whether the run has often dipped so. With one prompt a step, most records are at the top and some at the foot."""
    past = trend.scale.heights(series.values[: -level.count])
    depth = _REBOUND * (best.height - level.height)
    rebounds = sum(step >= depth for step in map(sub, past[1:], past))
    return rebounds > 0 and ((rebounds + 1) / len(past)) ** level.count > _DIP_CHANCE


def _onset(series: Series, trend: Trend, best: Level, level: Level) -> int:
    """The step from which the signal falls furthest short of its best, less a third of the fall to allow for noise."""
    line = best.height - (best.height - level.height) / 3
    shortfall, most, onset = 0.0, 0.0, level.first_step
    for earlier in reversed(trend.course(series.values, series.steps, 1)):
        if earlier.first_step <= best.first_step:
            break
        shortfall += (line - earlier.height) * earlier.count
        if shortfall > most:
            most, onset = shortfall, earlier.first_step
    return onset

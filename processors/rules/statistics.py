"""The few statistics that the rules share. Each judges a series by its own past, and by nothing later.

numpy is imported where it is used: most records never get this far, and most reports would wait on it for nothing.
"""

import math
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from rollwatch.processors.state import RunState
from rollwatch.processors.windows.series import Level, Series

CHANCE = 1e-6  # a streak is believed once the run's own rate makes it this unlikely
SIGMAS = 6.0  # and a shift, once it is this many standard errors wide
KNOWN_PAST = 10  # fewer earlier values than this give no rate worth trusting
_RECENT_PAST = 30
_SHIFT_SPANS = (3, 10, 30)


def trailing(series: Series, holds: Callable[[float], bool]) -> int:
    """How many of the latest values in a row satisfy `holds`."""
    for length, value in enumerate(reversed(series.values)):
        if not holds(value):
            return length
    return len(series.values)


class Streak(Struct, frozen=True):
    length: int
    past: int  # values before it
    rate: float  # of the same event among them
    onset_step: int

    @classmethod
    def of(cls, series: Series, holds: Callable[[float], bool]) -> "Streak":
        length = trailing(series, holds)
        earlier = [holds(value) for value in series.values[: len(series.values) - length]]
        # The recent rate counts as well, because runs change: ties grow common as a task is learned.
        spans = (earlier, earlier[-_RECENT_PAST:]) if any(earlier[-_RECENT_PAST:]) else (earlier,)
        rate = max(rate_of(sum(span), len(span)) for span in spans)
        return cls(length, len(earlier), rate, series.step_of(length))

    def is_unlikely(self, chance: float = CHANCE) -> bool:
        is_known = self.past >= KNOWN_PAST or (self.past >= KNOWN_PAST // 2 and self.length > KNOWN_PAST)
        return is_known and self.rate**self.length <= chance


def rate_of(events: int, trials: int) -> float:
    """On the high side by one standard error, and never 0: what has not happened yet still can."""
    rate = (events + 1) / (trials + 2)
    return min(rate + math.sqrt(rate * (1 - rate) / (trials + 2)), 1.0)


def noise(values: list[float]) -> float:
    """Standard deviation as the steps between neighbours show it, so that a trend does not count as noise."""
    import numpy as np

    return float(np.abs(np.diff(values)).mean()) * math.sqrt(math.pi) / 2 if len(values) > 1 else 0.0


def baseline(series: Series, skip: int, quantile: float = 0.5) -> float | None:
    """The typical value before the latest `skip`. Spikes do not move it."""
    earlier = sorted(series.values[:-skip])
    return earlier[int(quantile * len(earlier))] if earlier else None


class Shift(Struct, frozen=True):
    level: float
    onset_step: int


def fall_below(series: Series, line: float, best: Level) -> Shift | None:
    """A fall from `best` to under `line` that noise cannot explain. The noisier the run, the longer it takes."""
    values = series.values
    for span in _SHIFT_SPANS:
        if len(values) < span + best.count // 2 or series.count < span + best.count:
            break
        recent = values[-span:]
        level = sum(recent) / span
        # One huge penalty drags a mean down too, so most of the values must be low, and of a few, all.
        if (
            level >= line
            or sorted(recent)[max(span // 2, 2)] >= (line + best.mean) / 2
            or (span == 3 and max(recent) >= line)
        ):
            continue
        sigma = max(best.noise, noise(values))
        # Few values understate noise, so a short past has to clear a higher bar.
        error = sigma * math.sqrt(1 / span + 1 / best.count) * (1 + 2 / (len(values) - span))
        # The best of many levels owes some of its height to luck.
        luck = sigma * math.sqrt(2 * math.log(series.count / best.count) / best.count)
        if best.mean - luck - level > SIGMAS * error:
            return Shift(level, _onset(series, (best.mean + line) / 2))
    return None


def shrunk_below(series: Series, line: float, usual: float) -> Shift | None:
    """The same for a size, whose noise is in proportion to it: a fall to a tenth is as far as a rise to tenfold."""
    import numpy as np

    span = trailing(series, lambda value: value < line)
    earlier = np.log(np.maximum(series.values[:-span], 1.0))
    if span == 0 or len(earlier) < 3:
        return None
    # A decline that led up to the fall is no noise, so the calmer half of the past sets the scale.
    sigma = max(float(np.median(np.abs(np.diff(earlier)))), 0.1) * (1 + 2 / len(earlier))
    fall = math.log(usual) - float(np.log(np.maximum(series.values[-span:], 1.0)).mean())
    if span < 2 or fall <= SIGMAS * sigma * math.sqrt(1 / span + 1 / len(earlier)) + sigma * sigma:
        return None
    return Shift(series.values[-1], _onset(series, usual / 2))


def _onset(series: Series, line: float) -> int:
    """Where this spell under `line` began. A stray high value does not end it, and a low start is no part of it."""
    import numpy as np

    shortfall = np.cumsum(line - np.asarray(series.values[::-1]))
    in_spell = np.logical_and.accumulate(shortfall >= np.maximum.accumulate(shortfall) - abs(shortfall[:3].max()))
    return series.step_of(int(shortfall[in_spell].argmax()) + 1)


def reward_trend(run: RunState) -> Literal["rose", "fell", "flat"] | None:
    """Whether the reward is now clearly under its best, clearly over its start, or neither."""
    reward = run.signals.get("reward")
    if reward is None or reward.best is None:
        return None
    sigma = noise(reward.values[:-2])
    for span in (3, 10):
        error = max(sigma, reward.best.noise) * math.sqrt(1 / span + 1 / reward.best.count)
        if reward.best.mean - reward.mean(span) > max(4 * error, 0.2 * abs(reward.best.mean)):
            return "fell"
    return "rose" if reward.mean(10) - reward.opening > 2 * sigma * math.sqrt(2 / 10) else "flat"

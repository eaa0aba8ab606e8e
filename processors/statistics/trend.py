"""What a signal has done over a whole attempt, in a few numbers: where it began, its best level, and the way between.

All of it is in *heights*, which are values turned so that higher is better and noise does not depend on the level.
So one test serves for a reward that falls, a loss that rises and memory that grows.
"""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from math import log, log2
from operator import add, neg, sub

from msgspec import Struct
from msgspec.structs import replace

_WIDTHS = (3, 6, 12, 24, 48, 96)  # of the levels that are tried for the best; blocks give the wider ones
NOISE_VALUES = 24  # enough to know the noise to a fifth, and few enough to follow it as it changes
_DOUBT = 2.0  # standard errors by which a level is doubted
_SURE_GAIN_SIGMAS = 4.0
_MOST_BLOCKS = 16
# The longer a run, the more slowly its best moves. A component's, a length's or a time's need only be roughly right.
_GROWTH_BETWEEN_REVIEWS, _GROWTH_BETWEEN_SIDE_REVIEWS = 1 / 8, 0.4
_YOUNG_VALUES = 16  # a run that logs sparsely may learn and fall within so few, so its total is reviewed at each
_MOST_VALUES_BETWEEN_REVIEWS = 48
_ROUNDING = 1e-12  # of a mean; without this noise, the means of a constant signal would differ by "many errors"
_SMALLEST_SIZE = 1e-6  # stands in for 0, which has no logarithm
_LOG_OF_2 = log(2)  # `log2` takes half the time of `log`


class Scale(Struct, frozen=True):
    higher_is_better: bool = True
    is_size: bool = False  # never negative, and noisy in proportion: a fall to a tenth is as far as a rise to tenfold
    shows_learning: bool = True  # so its start and its earlier attempts matter, besides its best level

    def heights(self, values: list[float]) -> list[float]:
        if not self.is_size:
            return values if self.higher_is_better else list(map(neg, values))
        unit, least = _LOG_OF_2 if self.higher_is_better else -_LOG_OF_2, _SMALLEST_SIZE
        return [log2(value if value > least else least) * unit for value in values]

    def height(self, value: float) -> float:
        return self.heights([value])[0]

    def value(self, height: float) -> float:
        height = height if self.higher_is_better else -height
        return math.exp(height) if self.is_size else height


def noise(heights: Sequence[float]) -> float:
    """Standard deviation as the steps between neighbours show it, so that a trend does not count as noise."""
    steps = len(heights) - 1
    return math.dist(heights[1:], heights[:-1]) / math.sqrt(2 * steps) if steps > 0 else 0.0


def robust_noise(heights: Sequence[float]) -> float:
    """The same with the largest few steps cut down to the next: a change makes one of them, and an outlier two."""
    steps = sorted(map(abs, map(sub, heights[1:], heights)))
    if cut := min(len(steps) // 5, 3):
        steps[-cut:] = [steps[-cut - 1]] * cut
    return math.hypot(*steps) / math.sqrt(2 * len(steps)) if steps else 0.0


def _noise_of(heights: Sequence[float], mean: float, least: float) -> float:
    own, rounding = noise(heights), _ROUNDING * abs(mean)
    least = least if least > rounding else rounding  # `max` takes five times as long
    return own if own > least else least


class Level(Struct, frozen=True, gc=False, array_like=True):
    """Some consecutive values of a signal."""

    height: float  # their mean
    noise: float  # of one of them
    count: int
    first_step: int

    @classmethod
    def of(cls, heights: Sequence[float], first_step: int, least_noise: float = 0.0) -> "Level":
        mean = sum(heights) / len(heights)
        return cls(mean, _noise_of(heights, mean, least_noise), len(heights), first_step)

    @classmethod
    def pooled(cls, levels: Sequence["Level"]) -> "Level":
        count, heights, variances = 0, 0.0, 0.0
        for level in levels:
            count += level.count
            heights += level.height * level.count
            variances += level.noise**2 * level.count
        return cls(heights / count, math.sqrt(variances / count), count, levels[0].first_step)

    def is_constant(self) -> bool:
        return self.noise <= 2 * _ROUNDING * abs(self.height)

    def error(self) -> float:
        return self.noise / math.sqrt(self.count)

    def error_from(self, other: "Level") -> float:
        return math.hypot(self.error(), other.error())

    def luck(self, among: int) -> float:
        """How far above the truth the highest such level of `among` values is expected to lie."""
        return self.error() * _lucky_errors(self.count, among)

    def assured(self, among: int) -> float:
        """A height that the signal has surely reached. A few lucky values lose to a longer, slightly lower level."""
        return self.height - self.noise * _handicap(self.count, among)


def _lucky_errors(width: int, among: int) -> float:
    return math.sqrt(2 * log(max(among / width, 2)))


@lru_cache(maxsize=1024)  # every run is reviewed at the same counts
def _handicap(width: int, among: int) -> float:
    """What luck and doubt take off a level of `width` values, in units of their noise."""
    return (_lucky_errors(width, among) + _DOUBT) / math.sqrt(width)


@lru_cache(maxsize=256)
def _widths_at(count: int, known: int) -> list[tuple[int, float]]:
    """The widths that fit into the `known` latest of `count` values, each with its handicap."""
    return [(width, _handicap(width, count)) for width in _WIDTHS if width <= known]


class Trend(Struct, gc=False):
    scale: Scale
    is_component: bool = False
    start: Level | None = None
    best: Level | None = None
    gain: float = 0.0  # from the start to the best; 0 if noise can explain it
    blocks: list[Level] = []  # all that has left the window, oldest first
    earlier: list[Level] = []  # the earlier attempts, without the steps that were taken again
    due: int = 4  # the count at which `review` has something to do

    def review(self, values: list[float], steps: list[int], count: int) -> None:
        """Look for a new start and a new best. The latest value is left out, since it may yet be amended."""
        if self.is_component or not self.scale.shows_learning:
            wait = int(_GROWTH_BETWEEN_SIDE_REVIEWS * count)
        else:
            wait = int(_GROWTH_BETWEEN_REVIEWS * count) if count > _YOUNG_VALUES else 0
        self.due = count + min(1 + wait, _MOST_VALUES_BETWEEN_REVIEWS)
        heights = self.scale.heights(values[-_WIDTHS[-1] - 1 : -1])
        usual_noise = robust_noise(heights[-NOISE_VALUES:]) or robust_noise(heights)
        known_best = self.best
        if self.best and self.best.is_constant() and usual_noise > self.best.noise:
            self.best = replace(self.best, noise=usual_noise)  # a lucky run of equal values hid it
        best, bar = self.best, self.best.assured(count) if self.best else -math.inf
        for width, handicap in _widths_at(count, len(heights)):
            latest = heights[-width:]
            # A level's noise is at least the usual one, which rules out most levels before theirs is worked out.
            if (mean := sum(latest) / width) - usual_noise * handicap > bar:
                its_noise = _noise_of(latest, mean, usual_noise)
                if (assured := mean - its_noise * handicap) > bar:
                    self.best, bar = Level(mean, its_noise, width, steps[-width - 1]), assured
        # What comes after the best is no part of the start, or a fall would pass for a gain.
        if self.best is not best and count == len(heights) + 1 and self.scale.shows_learning:
            self.start = _lowest_opening(heights, steps[0], usual_noise)
        if self.best is not known_best:
            self._weigh_gain()

    def retire(self, values: list[float], first_step: int, count: int) -> None:
        """Take the values that leave the window."""
        self.blocks = _fewer([*self.blocks, Level.of(self.scale.heights(values), first_step)], _MOST_BLOCKS)
        for level in widening(self.blocks):
            if self.best is None or level.assured(count) > self.best.assured(count):
                self.best = level
        self._weigh_gain()

    def course(self, values: list[float], steps: list[int], width: int) -> list[Level]:
        """The whole attempt: the blocks, then the window in levels of `width`, counted from its end."""
        heights = self.scale.heights(values)
        spans = [(max(end - width, 0), end) for end in range(len(heights), 0, -width)]
        return [*self.blocks, *(Level.of(heights[begin:end], steps[begin]) for begin, end in reversed(spans))]

    def before(self, step: int) -> list[Level]:
        """Return the earlier attempts' levels that begin before this step."""
        return [level for level in self.earlier if level.first_step < step]

    def next_attempt(self, values: list[float], steps: list[int]) -> "Trend":
        course = self.course(values, steps, _WIDTHS[1]) if self.scale.shows_learning and not self.is_component else []
        kept = [level for level in self.earlier if not course or level.first_step < course[0].first_step]
        return Trend(self.scale, self.is_component, earlier=_fewer([*kept, *course], 2 * _MOST_BLOCKS))

    def _weigh_gain(self) -> None:
        if self.best and self.start:
            gain = self.best.height - self.start.height
            self.gain = gain if gain > _SURE_GAIN_SIGMAS * self.best.error_from(self.start) else 0.0


def _lowest_opening(heights: list[float], step: int, usual_noise: float) -> Level | None:
    """The opening that is most surely low: two values for a quick learner, and dozens for a noisy one."""
    lowest, bar = None, math.inf
    for width, doubt in _openings_of(len(heights)):
        if (mean := sum(first := heights[:width]) / width) + doubt * usual_noise < bar:
            its_noise = _noise_of(first, mean, usual_noise)
            if (at_most := mean + doubt * its_noise) < bar:
                lowest, bar = Level(mean, its_noise, width, step), at_most
    return lowest


@cache
def _openings_of(known: int) -> list[tuple[int, float]]:
    """Return the widths that are tried among so many values, each with its doubt in units of their noise."""
    widths = (min(width, known) for width in (2, *_WIDTHS[: bisect(_WIDTHS, 2 * known - 1)]))
    return [(width, _DOUBT / math.sqrt(width)) for width in widths]


def widening(levels: Sequence[Level]) -> Iterator[Level]:
    """The last 2, 4, 8 and so on of these, each as one level."""
    for power in range(1, len(levels).bit_length()):
        yield Level.pooled(levels[-(2**power) :])


def _fewer(levels: list[Level], most: int) -> list[Level]:
    """Join the narrowest neighbours, and of equals the oldest, until `most` are left."""
    counts = [level.count for level in levels]
    while len(levels) > most:
        widths = list(map(add, counts, counts[1:]))
        place = widths.index(min(widths))
        levels[place : place + 2] = [Level.pooled(levels[place : place + 2])]
        counts[place : place + 2] = [widths[place]]
    return levels

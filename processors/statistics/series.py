"""One signal over time: a rolling window for the rules, and a summary of what has left it."""

import math
from operator import mul

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.statistics.trend import Trend

_OUTLINE_POINTS = 64


class Summary(Struct, gc=False):
    """The count, ends, extremes and sum of a signal's finite values, in all attempts."""

    count: int = 0
    first: float = 0.0
    last: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    terms: list[float] = []  # these add up to the sum, with no further rounding

    @classmethod
    def of(cls, values: list[float]) -> "Summary":
        if not values:
            return cls()
        in_order = sorted(values)  # quicker than `min` and `max`, since only `sorted` has a fast path for floats
        return cls(len(values), values[0], values[-1], in_order[0], in_order[-1], values)

    def followed_by(self, later: "Summary") -> "Summary":
        return Summary(
            count=self.count + later.count,
            first=self.first if self.count else later.first,
            last=later.last if later.count else self.last,
            low=min(self.low, later.low),
            high=max(self.high, later.high),
            terms=_fewest_terms(self.terms + later.terms),
        )

    def mean(self) -> float:
        return math.fsum(self.terms) / self.count

    def exact_mean(self) -> float:
        """Return what `statistics.mean` gives for the same values, to the last bit."""
        ratios = [term.as_integer_ratio() for term in self.terms]
        scale = max((denominator for _, denominator in ratios), default=1)  # each is a power of two
        return sum(numerator * (scale // denominator) for numerator, denominator in ratios) / (scale * self.count)


def _fewest_terms(terms: list[float]) -> list[float]:
    parts: list[float] = []
    while remainder := math.fsum(terms):
        parts.append(remainder)
        terms.append(-remainder)
    return parts


class Outline(Struct, gc=False):
    """Values averaged into ever wider points. It is no history: a point belongs to no one step."""

    steps: list[int] = []  # where each point ends
    sums: list[float] = []
    counts: list[int] = []
    stride: int = 1

    def extend(self, steps: list[int], values: list[float]) -> None:
        start = 0
        while start < len(values):
            if not self.counts or self.counts[-1] >= self.stride:
                self._open_point()
            taken = values[start : start + self.stride - self.counts[-1]]
            start += len(taken)
            self.steps[-1] = steps[start - 1]
            self.sums[-1] += sum(taken)
            self.counts[-1] += len(taken)

    def points(self) -> list[tuple[int, float]]:
        return [(step, total / count) for step, total, count in zip(self.steps, self.sums, self.counts, strict=True)]

    def _open_point(self) -> None:
        if len(self.counts) == _OUTLINE_POINTS:
            self.steps = self.steps[1::2]
            self.sums = [a + b for a, b in zip(self.sums[::2], self.sums[1::2], strict=True)]
            self.counts = [a + b for a, b in zip(self.counts[::2], self.counts[1::2], strict=True)]
            self.stride *= 2
        self.steps.append(0)
        self.sums.append(0.0)
        self.counts.append(0)


_EVICTED_AT_ONCE = 64
_WINDOW_FULL = limits.WINDOW_VALUES + _EVICTED_AT_ONCE
_OPENING_VALUES = 10
_MOST_STEPS_PER_RECORD = 10  # some logs count episodes or tokens as steps, so more than this is not believed


class Series(Struct, gc=False):
    """A signal's window, in this attempt. `past` and `outline` are of what has left it, in all attempts."""

    values: list[float] = []  # finite, oldest first
    steps: list[int] = []
    weights: list[float] = []  # batch sizes, for shares that came as counts
    count: int = 0
    due: int = 0  # the count at which the fields below are next brought up to date; `add` is the hottest path
    settled_opening: float | None = None
    trend: Trend | None = None  # only for the signals that the change test is used on
    evicted_low: float = math.inf
    evicted_high: float = -math.inf
    gaps: list[int] = []  # which recent observations, counted from 1, were missing or not finite
    gap_count: int = 0
    gap_streak: int = 0
    gap_since: int = 0  # the step at which that streak began
    gap_step: int = 0  # and that of its latest gap
    past: Summary = field(default_factory=Summary)
    outline: Outline | None = None
    is_exact: bool = False  # its mean must be right to the last bit, as those of the dashboard JSON are

    @property
    def opening(self) -> float:
        """The mean of the first few values."""
        if self.settled_opening is not None:
            return self.settled_opening
        return sum(first := self.values[:_OPENING_VALUES]) / max(len(first), 1)

    @property
    def has_opened(self) -> bool:
        """Whether `opening` is final."""
        return self.count >= _OPENING_VALUES

    def add(self, value: float, step: int) -> None:
        self.values.append(value)
        self.steps.append(step)
        count = self.count = self.count + 1
        if count >= self.due:
            self._take_stock()

    def extend(self, values: list[float], steps: list[int], start: int, stop: int) -> None:
        """Add the rows of a batch from `start` to `stop`, exactly as if they came one by one."""
        while start < stop:
            end = start + self.due - self.count
            end = stop if end > stop else end if end > start else start + 1
            self.values += values[start:end]
            self.steps += steps[start:end]
            self.count, start = self.count + end - start, end
            if self.count >= self.due:
                self._take_stock()

    def add_share(self, share: float, batch_size: float, step: int) -> None:
        while len(self.weights) <= len(self.values):  # values that were recalled from the history have none
            self.weights.append(batch_size)
        self.add(share, step)

    def add_gap(self, step: int) -> None:
        if not self.gap_streak:
            self.gap_since = step
        self.due, self.gap_step = 0, step
        self.gap_streak += 1
        self.gap_count += 1
        self.gaps.append(self.count + self.gap_count)
        del self.gaps[: -limits.WINDOW_VALUES]

    def latest_step(self) -> int:
        """Return the step of the latest observation, be it a value or a gap."""
        return self.gap_step if self.gap_streak else self.steps[-1] if self.steps else -1

    def withdraw(self) -> None:
        """Forget the latest observation."""
        if self.gap_streak:
            del self.gaps[-1]
            self.gap_count, self.gap_streak, self.gap_step = self.gap_count - 1, self.gap_streak - 1, self.gap_step - 1
            return
        del self.values[-1], self.steps[-1]
        self.count, self.due = self.count - 1, 0
        observed = self.count + self.gap_count
        self.gap_streak = sum(position == observed - back for back, position in enumerate(reversed(self.gaps)))

    def correct(self, value: float, step: int) -> None:
        """Change an earlier value, if the window still holds it."""
        if step in self.steps:
            self.values[self.steps.index(step)] = value

    def next_attempt(self) -> "Series":
        trend = self.trend and self.trend.next_attempt(self.values, self.steps)
        if self.values:
            self._evict(len(self.values))
        return Series(trend=trend, past=self.past, outline=self.outline, is_exact=self.is_exact)

    def summary(self) -> Summary:
        return self.past.followed_by(Summary.of(self.values))

    def mean(self, last: int) -> float:
        """Return the mean of the last values. Shares are pooled: a batch of 64 weighs twice a batch of 32."""
        values = self.values[-last:]
        if len(self.weights) == len(self.values):
            weights = self.weights[-last:]
            total: float = sum(map(mul, values, weights))
            return total / sum(weights)
        return sum(values) / len(values)

    def recent_gaps(self, last: int) -> int:
        oldest = self.count + self.gap_count - last
        return sum(position > oldest for position in self.gaps)

    def step_of(self, back: int) -> int:
        """The step of the value `back` places from the end, where 1 is the latest."""
        return self.steps[-min(max(back, 1), len(self.steps))]

    def steps_per_record(self) -> int:
        """The smaller of the last two gaps, so that one hole in a log does not count."""
        steps = self.steps
        gap = min(steps[-1] - steps[-2], steps[-2] - steps[-3]) if len(steps) > 2 else 1
        return min(max(gap, 1), _MOST_STEPS_PER_RECORD)

    def low(self) -> float:
        return min(self.evicted_low, min(self.values, default=math.inf))

    def high(self) -> float:
        return max(self.evicted_high, max(self.values, default=-math.inf))

    def _take_stock(self) -> None:
        count, trend = self.count, self.trend
        self.gap_streak = 0
        if trend and count >= trend.due:
            trend.review(self.values, self.steps, count)
        if len(self.values) >= _WINDOW_FULL:
            if trend:
                trend.retire(self.values[:_EVICTED_AT_ONCE], self.steps[0], count)
            self._evict(_EVICTED_AT_ONCE)
        due = count + _WINDOW_FULL - len(self.values)
        self.due = trend.due if trend and trend.due < due else due

    def _evict(self, count: int) -> None:
        old, self.settled_opening = self.values[:count], self.opening
        evicted = Summary.of(old)
        evicted.terms = old if self.is_exact else [sum(old)]
        self.evicted_low, self.evicted_high = min(self.evicted_low, evicted.low), max(self.evicted_high, evicted.high)
        self.past = self.past.followed_by(evicted)
        if self.outline is not None:
            self.outline.extend(self.steps[:count], old)
        self.values = self.values[count:]
        self.steps, self.weights = self.steps[count:], self.weights[count:]

"""What is remembered of values that have left a window: exact figures, and just enough shape for a sparkline."""

import math

from msgspec import Struct

_OUTLINE_POINTS = 64


class Summary(Struct):
    """Over finite values, in all attempts."""

    count: int = 0
    first: float = 0.0
    last: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    terms: list[float] = []  # these add up to the sum with no rounding error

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
        """Equal to `statistics.mean` of the same values, to the last bit."""
        ratios = [term.as_integer_ratio() for term in self.terms]
        scale = max((denominator for _, denominator in ratios), default=1)  # each is a power of two
        return sum(numerator * (scale // denominator) for numerator, denominator in ratios) / (scale * self.count)


def _fewest_terms(terms: list[float]) -> list[float]:
    parts: list[float] = []
    while remainder := math.fsum(terms):
        parts.append(remainder)
        terms.append(-remainder)
    return parts


class Outline(Struct):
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

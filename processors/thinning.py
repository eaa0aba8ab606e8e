"""Long histories in bounded space."""

import math
from typing import Generic, TypeVar

from msgspec import Struct

from rollwatch.processors import limits

Row = TypeVar("Row")


class Table(Struct, Generic[Row]):
    """Evenly spaced rows that always include the first and the last."""

    kept: list[Row] = []
    last: Row | None = None
    count: int = 0
    stride: int = 1

    def add(self, row: Row, most: float = limits.TABLE_ROWS) -> None:
        if self.count % self.stride == 0:
            self.kept.append(row)
            if len(self.kept) > most:
                del self.kept[1::2]
                self.stride *= 2
        self.last = row
        self.count += 1

    def replace_last(self, row: Row) -> None:
        if self._last_is_kept():
            self.kept[-1] = row
        self.last = row

    def rows(self) -> list[Row]:
        return list(self.kept) if self.last is None or self._last_is_kept() else [*self.kept, self.last]

    def _last_is_kept(self) -> bool:
        return (self.count - 1) % self.stride == 0


class Trace(Struct):
    """Values averaged into ever wider points. The first, the extremes and the mean stay exact."""

    steps: list[int] = []
    sums: list[float] = []
    counts: list[int] = []
    stride: int = 1
    first: float | None = None
    last: float | None = None
    low: float = math.inf
    high: float = -math.inf

    def extend(self, steps: list[int], values: list[float], low: float, high: float) -> None:
        """`low` and `high` are the extremes of `values`, which the caller has to hand."""
        if self.first is None:
            self.first = values[0]
        self.last, self.low, self.high = values[-1], min(self.low, low), max(self.high, high)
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
        if len(self.counts) == limits.TRACE_POINTS:
            self.steps = self.steps[1::2]
            self.sums = [a + b for a, b in zip(self.sums[::2], self.sums[1::2], strict=True)]
            self.counts = [a + b for a, b in zip(self.counts[::2], self.counts[1::2], strict=True)]
            self.stride *= 2
        self.steps.append(0)
        self.sums.append(0.0)
        self.counts.append(0)

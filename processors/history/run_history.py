"""A run together with its history: its attempts, the steps that still count, and the `detail` of its snapshot."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollwatch.processors import limits
from rollwatch.processors.events import Fields, Sample
from rollwatch.processors.history.curves import Curve, curves
from rollwatch.processors.history.entries import History, spread
from rollwatch.processors.snapshot import Detail, RunSnapshot
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode.tables import trimode_tables


class Attempt(Struct, frozen=True):
    number: int
    first_step: int
    last_step: int
    discarded_from: int | None  # a later attempt did the steps from here on again


class Line(NamedTuple):
    """Values in order of step. One that was logged as missing is NaN."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


def attempts_of(history: History) -> list[Attempt]:
    """Those that logged anything."""
    attempts: list[Attempt] = []
    redone_from: int | None = None
    for number, group in groupby(sorted(history.spans(), reverse=True), key=lambda span: span.attempt):
        spans = sorted(group)
        # An evaluation on resuming has the checkpoint's own step, which is not done again.
        rows = (row for span in spans for row in history.rows_between(number, _steps(span.first_step, span.last_step)))
        first = next((row.step for row in rows if row.table == "records"), None) if number > 1 else None
        last = max(span.last_step for span in spans)
        is_cut = redone_from is not None and redone_from <= last
        attempts.append(
            Attempt(number, spans[0].first_step if first is None else first, last, redone_from if is_cut else None)
        )
        if first is not None:
            redone_from = first if redone_from is None else min(first, redone_from)
    return attempts[::-1]


def _steps(first: int, last: int) -> range:
    return range(first, last + 1)


def kept_line(curves: Sequence[Curve], attempts: Sequence[Attempt]) -> Line:
    ends = {one.number: one.discarded_from for one in attempts if one.discarded_from is not None}
    steps = np.array([step for curve in curves for step in curve.steps], dtype=np.int64)
    values = np.array([value for curve in curves for value in curve.values], dtype=np.float64)
    limits = np.repeat([ends.get(curve.attempt, math.inf) for curve in curves], [len(curve.steps) for curve in curves])
    kept = np.flatnonzero(steps < limits)
    kept = kept[np.argsort(steps[kept], kind="stable")]
    return Line(steps[kept], values[kept])


class RunFacts(Struct, frozen=True):
    """What a snapshot leaves out. It is a copy, so another thread may read it while the run goes on."""

    keys: list[str]
    signals: list[str]
    settings: dict[str, str]
    comparisons: list[Fields]
    bar_step_seconds: float | None

    @classmethod
    def of(cls, state: RunState) -> "RunFacts":
        return cls(*state.names(), dict(state.settings), list(state.comparisons), state.life.bar_step_seconds)


@dataclass(frozen=True)
class RunHistory:
    run: RunSnapshot
    facts: RunFacts
    history: History

    @cached_property
    def attempts(self) -> list[Attempt]:
        return attempts_of(self.history)

    def curves(self, name: str, most: int | None = None) -> list[Curve]:
        return curves(self.history, name, is_signal=name in self.facts.signals, most=most)

    def line(self, signal: str) -> Line:
        """Return a signal's values, without the steps that a restart discarded."""
        return kept_line(self.curves(signal) if signal in self.facts.signals else [], self.attempts)


def take_detail(history: History, signals: Iterable[str], totals: dict[str, int], comparisons: list[Fields]) -> Detail:
    shown = history.rows("samples", spread(history.count("samples"), limits.TABLE_ROWS // 2))
    return Detail(
        series={name: _finite_points(history, name) for name in signals},
        samples=[Sample(row.step, text, tokens) for row in shown for text, tokens in row.fields.get("samples", ())],
        comparisons=comparisons,
        trimode=trimode_tables(history, totals),
    )


def _finite_points(history: History, signal: str) -> list[tuple[int, float]]:
    return [
        (step, value)
        for curve in curves(history, signal, is_signal=True, most=limits.DETAIL_POINTS)
        for step, value in zip(curve.steps, curve.values, strict=True)
        if value is not None and math.isfinite(value)
    ]

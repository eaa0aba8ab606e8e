"""The steps that a run's latest attempt builds on. A restart rewinds, and what it rewinds past is discarded."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollwatch.processors.history.curves import Curve
from rollwatch.processors.history.entries import History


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

"""One key over a whole run: exact, or reduced to points that are all real and that keep every extreme."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollwatch.processors.history.entries import Column, History, Table

_TABLES = get_args(Table)
_MAY_ECHO_A_RECORD = [_TABLES.index("validations"), _TABLES.index("extras")]
_POINT = np.dtype(
    [("table", "i1"), ("attempt", "i4"), ("number", "i8"), ("step", "i8"), ("value", "f8"), ("kind", "i1")]
)
_NUMBER, _MISSING, _TEXT = range(3)

Points = NDArray[Any]


class Curve(Struct, frozen=True):
    """One attempt's values, in order of step. None was logged as missing, and a step with no value is left out."""

    attempt: int
    steps: list[int]
    values: list[float | None]


def curves(
    history: History, name: str, *, is_signal: bool, steps: range | None = None, most: int | None = None
) -> list[Curve]:
    points = _points(history.columns(name, is_signal=is_signal, steps=steps))
    if steps is not None:
        points = points[(points["step"] >= steps.start) & (points["step"] < steps.stop)]
    if most is not None and len(points) > most:
        points = points[_extremes(points, most)]
    edges = [0, *(np.flatnonzero(np.diff(points["attempt"])) + 1), len(points)]
    return [_curve(points[start:end]) for start, end in pairwise(edges) if end > start]


def _points(columns: Iterable[Column]) -> Points:
    points: Points = np.concatenate([np.empty(0, _POINT), *map(_as_points, columns)])
    if not len(points):
        return points
    if not _rises(points["number"]) or points["table"].min() != points["table"].max():
        points = points[np.lexsort((points["number"], points["table"]))]  # stable, so a row's last word comes last
        points = points[np.append(~_same_as_next(points, "table", "number"), True)]
    points = points[points["kind"] != _TEXT]
    if not _rises(points["step"]):
        points = points[np.lexsort((points["table"], points["step"], points["attempt"]))]
        is_echo = _same_as_next(points, "attempt", "step") & np.isin(points["table"][1:], _MAY_ECHO_A_RECORD)
        # Two evaluations may share an estimated step, and are both kept.
        is_echo &= ~_same_as_next(points, "table") | (points["table"][1:] == _TABLES.index("extras"))
        points = np.delete(points, np.flatnonzero(is_echo) + 1)
    return np.asarray(points)


def _rises(values: Points) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _same_as_next(points: Points, *names: str) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = np.logical_and.reduce([points[name][1:] == points[name][:-1] for name in names])
    return same


def _as_points(column: Column) -> Points:
    points, values = np.zeros(len(column.values), _POINT), column.values
    points["table"], points["attempt"] = _TABLES.index(column.table), column.attempt
    points["number"], points["step"] = column.numbers, column.steps
    if set(map(type, values)) != {float}:
        points["kind"] = [
            _NUMBER if isinstance(one, int | float) else _MISSING if one is None else _TEXT for one in values
        ]
        values = [one if isinstance(one, int | float) else math.nan for one in values]
    points["value"] = values
    return points


def _extremes(points: Points, most: int) -> Points:
    """The places of both ends and, in each of many equal spans, of the highest, the lowest and each kind of gap."""
    values, is_missing = points["value"], points["kind"] == _MISSING
    gaps = (np.isnan(values) & ~is_missing, is_missing, values == math.inf, values == -math.inf)
    finite = np.isfinite(values)
    scores = [np.where(finite, values, -math.inf), np.where(finite, -values, -math.inf)]
    scores += [np.where(gap, 0.0, -math.inf) for gap in gaps if gap.any()]
    spans = max((most - 2) // len(scores), 1)
    starts = np.arange(spans) * len(points) // spans
    span_of = np.repeat(np.arange(spans), np.diff(starts, append=len(points)))
    picks = []
    for score in scores:
        is_best = (score == np.maximum.reduceat(score, starts)[span_of]) & (score > -math.inf)
        places = np.flatnonzero(is_best)
        picks.append(places[np.unique(span_of[places], return_index=True)[1]])
    return np.unique(np.concatenate([*picks, [len(points) - 1, 0]])[:most])


def _curve(points: Points) -> Curve:
    values = points["value"].tolist()
    for place in np.flatnonzero(points["kind"] == _MISSING):
        values[place] = None
    return Curve(int(points["attempt"][0]), points["step"].tolist(), values)

"""One key over a whole run: exact, or reduced to points that are all real and that keep every extreme."""

import math
from itertools import pairwise
from typing import Any, NamedTuple, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollwatch.processors.history.entries import Column, History, Table

_TABLES = get_args(Table)
_MAY_ECHO_A_RECORD = [_TABLES.index("validations"), _TABLES.index("extras")]
_NUMBER, _MISSING, _TEXT = range(3)

Array = NDArray[Any]


class Points(NamedTuple):
    """Each field is an array, with a place for every point."""

    table: Array
    attempt: Array
    number: Array
    step: Array
    value: Array
    kind: Array

    def at(self, places: Array | slice) -> "Points":
        return Points(*(field[places] for field in self))


class Curve(Struct, frozen=True):
    """One attempt's values, in order of step. None was logged as missing, and a step with no value is left out."""

    attempt: int
    steps: list[int]
    values: list[float | None]


def curves(
    history: History, name: str, *, is_signal: bool, steps: range | None = None, most: int | None = None
) -> list[Curve]:
    if not (columns := list(history.columns(name, is_signal=is_signal, steps=steps))):
        return []
    points = _in_order(_joined(columns))
    if steps is not None:
        points = points.at((points.step >= steps.start) & (points.step < steps.stop))
    if most is not None and len(points.step) > most:
        points = points.at(_extremes(points, most))
    edges = [0, *(np.flatnonzero(np.diff(points.attempt)) + 1), len(points.step)]
    return [_curve(points.at(slice(start, end))) for start, end in pairwise(edges) if end > start]


def _joined(columns: list[Column]) -> Points:
    lengths = [len(column.steps) for column in columns]
    values, kinds = zip(*map(_values_and_kinds, columns), strict=True)
    return Points(
        table=np.array([_TABLES.index(column.table) for column in columns], np.int8).repeat(lengths),
        attempt=np.array([column.attempt for column in columns], np.int32).repeat(lengths),
        number=np.concatenate([column.numbers for column in columns]),
        step=np.concatenate([column.steps for column in columns]),
        value=np.concatenate(values, dtype=float),
        kind=np.concatenate(kinds),
    )


def _values_and_kinds(column: Column) -> tuple[Array, Array]:
    values = column.values
    if not isinstance(values, list):
        return values, np.zeros(len(values), np.int8)
    kinds = [_NUMBER if isinstance(one, int | float) else _MISSING if one is None else _TEXT for one in values]
    numbers = [one if kind == _NUMBER else math.nan for one, kind in zip(values, kinds, strict=True)]
    return np.array(numbers, float), np.array(kinds, np.int8)


def _in_order(points: Points) -> Points:
    """Sort points by attempt and step, without text, and without what a later entry or another table says again."""
    if not _rises(points.number) or points.table.min() != points.table.max():
        points = points.at(np.lexsort((points.number, points.table)))  # stable, so a row's last word comes last
        points = points.at(np.append(~(_same_as_next(points.table) & _same_as_next(points.number)), True))
    if _TEXT in points.kind:
        points = points.at(points.kind != _TEXT)
    if not _rises(points.step):
        points = points.at(np.lexsort((points.table, points.step, points.attempt)))
        is_echo = _same_as_next(points.attempt) & _same_as_next(points.step)
        is_echo &= np.isin(points.table[1:], _MAY_ECHO_A_RECORD)
        # Two evaluations may share an estimated step, and are both kept.
        is_echo &= ~_same_as_next(points.table) | (points.table[1:] == _TABLES.index("extras"))
        points = points.at(np.append(True, ~is_echo))
    return points


def _rises(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _same_as_next(values: Array) -> Array:
    return np.asarray(values[1:] == values[:-1])


def _extremes(points: Points, most: int) -> Array:
    """The places of both ends and, in each of many equal spans, of the highest, the lowest and each kind of gap."""
    values, count = points.value, len(points.value)
    scores = [values, -values]
    if not (finite := np.isfinite(values)).all():
        is_missing = points.kind == _MISSING
        gaps = (np.isnan(values) & ~is_missing, is_missing, values == math.inf, values == -math.inf)
        scores = [np.where(finite, score, -math.inf) for score in scores]
        scores += [np.where(gap, 0.0, -math.inf) for gap in gaps if gap.any()]
    spans = max((most - 2) // len(scores), 1)
    starts = np.arange(spans) * count // spans
    picks = []
    for score in scores:
        bests = np.maximum.reduceat(score, starts)
        places = np.flatnonzero(score == bests.repeat(np.diff(starts, append=count)))
        picks.append(places[places.searchsorted(starts)][bests > -math.inf])
    return np.unique(np.concatenate([*picks, [count - 1, 0]])[:most])


def _curve(points: Points) -> Curve:
    values = points.value.tolist()
    for place in np.flatnonzero(points.kind == _MISSING):
        values[place] = None
    return Curve(int(points.attempt[0]), points.step.tolist(), values)

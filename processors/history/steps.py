"""A history as one row for each step, with what every table has at that step."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import get_args

from msgspec import Struct

from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import History, Table

_SPANS_AT_ONCE = 8
_PRECEDENCE = {table: place for place, table in enumerate(reversed(get_args(Table)))}


class Step(Struct):
    attempt: int
    step: int
    fields: Fields = {}
    signals: Fields = {}


def each_step(history: History) -> Iterator[Step]:
    """In order, and in bounded memory. A key that was logged twice at a step has its last value."""
    for attempt, group in groupby(sorted(history.spans()), key=lambda span: span.attempt):
        spans = list(group)
        edges = sorted(
            {*(span.first_step for span in spans[::_SPANS_AT_ONCE]), max(span.last_step for span in spans) + 1}
        )
        for start, stop in pairwise(edges):
            steps: dict[int, Step] = {}
            for row in sorted(
                history.rows_between(attempt, range(start, stop)), key=lambda row: _PRECEDENCE[row.table]
            ):
                step = steps.setdefault(row.step, Step(attempt, row.step))
                step.fields |= row.fields
                step.signals |= row.signals
            yield from (steps[number] for number in sorted(steps))

"""A history is a few tables of numbered rows. A later entry with the same number adds to the row, key by key."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.batch import Columns, rows_of
from rollwatch.processors.events import Fields

if TYPE_CHECKING:
    from numpy.typing import NDArray


# These names are stored. Where two tables have a key at one step, the first listed has the say.
Table = Literal[
    "records",
    "validations",
    "extras",
    "reward_batches",
    "samples",
    "probes",
    "routing",
    "routing_all_ranks",
    "reward_stats",
    "paid_samples",
    "generation",
    "losses",
    "rollouts",
]
WITHDRAWN = ""  # in place of a signal that turned out not to be there
_NUMERIC = (float, int, bool, type(None))


class Entry(Struct, gc=False):
    table: Table
    number: int  # from 1, in each table
    attempt: int
    step: int
    fields: Fields
    signals: dict[str, Any]


class Entries(Struct, gc=False):
    """A batch of new rows."""

    table: Table
    number: int  # of the first
    attempt: int
    steps: list[int]
    fields: Columns
    signals: Columns

    def one_by_one(self) -> Iterator[Entry]:
        rows = zip(
            self.steps, rows_of(self.fields, len(self.steps)), rows_of(self.signals, len(self.steps)), strict=True
        )
        return (Entry(self.table, number, self.attempt, *row) for number, row in enumerate(rows, self.number))


class Column(Struct, frozen=True):
    table: Table
    attempt: int
    numbers: "NDArray[Any]"
    steps: "NDArray[Any]"
    values: "NDArray[Any] | list[Any]"  # an array only if all are floats


class Span(Struct, frozen=True, order=True):
    attempt: int
    first_step: int
    last_step: int


class History(Protocol):
    """One run's history, for reading."""

    def count(self, table: Table) -> int: ...

    def rows(self, table: Table, numbers: Iterable[int] | None = None) -> Iterator[Entry]:
        """Whole rows, in order: all of them, or those with these numbers."""

    def spans(self) -> list[Span]:
        """Stretches of steps that cover it, each of a size that is easy to hold. They may overlap."""

    def rows_between(self, attempt: int, steps: range) -> list[Entry]:
        """Whole rows of every table."""

    def columns(self, name: str, *, is_signal: bool, steps: range | None = None) -> Iterator[Column]:
        """One key's or signal's values, in pieces, as they were written. It may give steps outside the range."""


class Contents(Struct):
    """What a run's history holds so far."""

    rows: dict[Table, int] = {}
    keys: dict[str, bool] = {}  # in the order that they came, with whether each has ever held a number


class Recorder:
    """Numbers the rows, and holds them to the limits. Its owner takes `entries` away, and stores them."""

    def __init__(self, contents: Contents, skipped: dict[str, int], *, is_on: bool) -> None:
        self.entries: list[Entry | Entries] = []
        self._contents, self._skipped, self._is_on = contents, skipped, is_on
        self._numeric_keys = {key for key, is_numeric in contents.keys.items() if is_numeric}

    def add(self, table: Table, attempt: int, step: int, fields: Fields, signals: dict[str, Any]) -> None:
        rows = self._contents.rows
        rows[table] = rows.get(table, 0) + 1
        self.amend(table, 0, attempt, step, fields, signals)

    def add_batch(self, table: Table, attempt: int, steps: list[int], fields: Columns, signals: Columns) -> None:
        """Add a row for each step."""
        rows = self._contents.rows
        batch = Entries(table, rows.get(table, 0) + 1, attempt, steps, fields, signals)
        if self._numeric_keys.issuperset(fields) and batch.number + len(steps) <= limits.HISTORY_ROWS:
            rows[table] = batch.number + len(steps) - 1
            self.entries += [batch] * self._is_on
        else:
            for one in batch.one_by_one():
                self.add(table, attempt, one.step, one.fields, one.signals)

    def amend(self, table: Table, back: int, attempt: int, step: int, fields: Fields, signals: dict[str, Any]) -> None:
        """Add to the row that lies `back` rows before the latest."""
        number = self._contents.rows.get(table, 0) - back
        if not self._numeric_keys.issuperset(fields):
            fields = self._admitted(fields)
        if number > limits.HISTORY_ROWS:
            self._count("history_full")
        elif self._is_on and number > 0:
            self.entries.append(Entry(table, number, attempt, step, fields, signals))

    def _admitted(self, fields: Fields) -> Fields:
        known = self._contents.keys
        for key, value in fields.items():
            if key not in self._numeric_keys and (key in known or len(known) < limits.HISTORY_KEYS):
                known[key] = type(value) in _NUMERIC
                if known[key]:
                    self._numeric_keys.add(key)
        if fields.keys() <= known.keys():
            return fields
        self._count("too_many_keys")
        return {key: value for key, value in fields.items() if key in known}

    def _count(self, reason: str) -> None:
        self._skipped[reason] = self._skipped.get(reason, 0) + 1


def folded(entries: Iterable[Entry]) -> list[Entry]:
    """One table's entries as one entry for each row, in order."""
    rows: dict[int, Entry] = {}
    for entry in entries:
        if (row := rows.get(entry.number)) is not None:
            entry = Entry(
                row.table, row.number, row.attempt, row.step, row.fields | entry.fields, row.signals | entry.signals
            )
        rows[entry.number] = entry
    return [rows[number] for number in sorted(rows)]


def spread(count: int, most: float) -> list[int]:
    """Evenly spaced row numbers, with the first and the last. The spacing only doubles, so most stay as a run grows."""
    stride = 1
    while count > stride * most:
        stride *= 2
    return sorted({*range(1, count + 1, stride), count} - {0})


_SPANS_AT_ONCE = 8
_PRECEDENCE = {table: place for place, table in enumerate(reversed(get_args(Table)))}


class Step(Struct):
    attempt: int
    step: int
    fields: Fields = {}
    signals: Fields = {}


def each_step(history: History) -> Iterator[Step]:
    """Yield the steps in order, in bounded memory. A key that was logged twice at a step has its last value."""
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
                if (step := steps.get(row.step)) is None:
                    steps[row.step] = Step(attempt, row.step, row.fields, row.signals)
                else:
                    step.fields, step.signals = step.fields | row.fields, step.signals | row.signals
            yield from (steps[number] for number in sorted(steps))

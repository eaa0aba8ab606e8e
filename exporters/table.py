"""Histories as one table, in CSV or JSON lines."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import repeat
from typing import Any, TextIO

from msgspec import Struct, json

from rollwatch.processors.history.entries import Step

OWN_COLUMNS = ("run", "attempt", "step")
ABSENT = ""
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")  # noqa: RUF001


class Row(Struct, frozen=True):
    run: str
    attempt: int
    step: int
    cells: list[Any]  # None for a value that was logged as missing


class Keys(Struct, frozen=True):
    """What one run has."""

    logged: Sequence[str]
    signals: Sequence[str]

    def chosen(self, globs: Sequence[str]) -> list[str]:
        """Return the columns that match, or with no globs the log's own keys. A name with brackets matches itself."""
        if not globs:
            return [key for key in self.logged if key != "step"]
        names = dict.fromkeys(name for name in (*self.logged, *self.signals) if name != "step")
        return [name for name in names if any(name == glob or fnmatchcase(name, glob) for glob in globs)]


def strict(value: float | None) -> float | str | None:
    """Spell out NaN and infinity, which JSON lacks and which must not pass for missing."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def rows_of(run: str, keys: Keys, columns: Sequence[str], steps: Iterable[Step]) -> Iterator[Row]:
    """Yield a row for each step that has any of the columns."""
    signals = set(keys.signals).intersection(columns)
    for step in steps:
        values = step.fields | {name: step.signals.get(name, ABSENT) for name in signals} if signals else step.fields
        cells = list(map(values.get, columns, repeat(ABSENT)))
        if not ({float, int}.issuperset(map(type, cells)) and math.isfinite(sum(cells))):
            cells = list(map(_cell, cells))
        if any(cell != ABSENT for cell in cells):
            yield Row(run, step.attempt, step.step, cells)


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.writer(file, lineterminator="")
    writer.writerow(map(as_text, (*OWN_COLUMNS, *map(heading_of, columns))))
    for row in rows:
        file.write("\n")
        writer.writerow((as_text(row.run), row.attempt, row.step, ""))
        # A cell is never text from a log, so it needs no quoting, and JSON writes numbers many times faster.
        file.write(json.encode(row.cells)[1:-1].decode().replace('"', "").replace("null", ""))
    file.write("\n")


def write_json_lines(file: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    headings = list(map(heading_of, columns))
    for row in rows:
        cells = {heading: cell for heading, cell in zip(headings, row.cells, strict=True) if cell != ABSENT}
        file.write(json.encode({"run": row.run, "attempt": row.attempt, "step": row.step} | cells).decode() + "\n")


def as_text(text: str) -> str:
    """Defuse a cell that a spreadsheet would run as a formula. Some split a line at `;` or a tab as well."""
    for separator in ";\t\r\n":
        text = separator.join(map(_defused, text.split(separator)))
    return _defused(text)


def _defused(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_STARTS_A_FORMULA) else text


def heading_of(name: str) -> str:
    return f"logged/{name}" if name in OWN_COLUMNS else name


def _cell(value: object) -> float | str | None:
    if isinstance(value, bool):
        return int(value)
    return strict(value) if value is None or isinstance(value, int | float) else ABSENT

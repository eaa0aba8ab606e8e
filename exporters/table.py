"""Histories as one table, in CSV or JSON lines."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TextIO

from msgspec import Struct, json

from rollwatch.processors.history.steps import Step

_OWN_COLUMNS = ("run", "attempt", "step")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")  # noqa: RUF001


class Keys(Struct, frozen=True):
    """What one run has."""

    logged: Sequence[str]
    signals: Sequence[str]

    def chosen(self, globs: Sequence[str]) -> list[str]:
        """With no globs, the log's own keys. A name with brackets, as verl has, matches itself."""
        if not globs:
            return [key for key in self.logged if key != "step"]
        names = dict.fromkeys(name for name in (*self.logged, *self.signals) if name != "step")
        return [name for name in names if any(name == glob or fnmatchcase(name, glob) for glob in globs)]


def strict(value: float | None) -> float | str | None:
    """JSON has no NaN and no infinity, and they must not pass for missing."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def rows_of(run: str, keys: Keys, columns: Sequence[str], steps: Iterable[Step]) -> Iterator[dict[str, Any]]:
    """A step that has none of the columns is left out."""
    signals = set(keys.signals)
    for step in steps:
        values = ((name, (step.signals if name in signals else step.fields).get(name, "")) for name in columns)
        cells = {_heading(name): _cell(value) for name, value in values if isinstance(value, int | float | None)}
        if cells:
            yield {"run": run, "attempt": step.attempt, "step": step.step} | cells


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    headings = [*_OWN_COLUMNS, *map(_heading, columns)]
    writer = csv.DictWriter(file, headings, lineterminator="\n")
    writer.writerow({heading: as_text(heading) for heading in headings})
    writer.writerows(row | {"run": as_text(row["run"])} for row in rows)


def write_json_lines(file: TextIO, _: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    file.writelines(json.encode(row).decode() + "\n" for row in rows)


def as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does. Some split a line at `;` or a tab as well."""
    for separator in ";\t\r\n":
        text = separator.join(map(_defused, text.split(separator)))
    return _defused(text)


def _defused(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_STARTS_A_FORMULA) else text


def _heading(name: str) -> str:
    return f"logged/{name}" if name in _OWN_COLUMNS else name


def _cell(value: float | None) -> float | str | None:
    return int(value) if isinstance(value, bool) else strict(value)

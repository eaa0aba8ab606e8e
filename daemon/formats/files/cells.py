"""A table as people and spreadsheets save it: its cells, its numbers, and what each column is for."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.samples import SampleKeys, sample_keys
from rollwatch.daemon.formats.mappings import MAX_KEYS
from rollwatch.daemon.sources.framing import MAX_LINE_BYTES
from rollwatch.processors import lazy, limits
from rollwatch.processors.key_mapping.layout import layout_of

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))

_LONGEST_NUMBER = 80
_TYPOGRAPHY = str.maketrans("\u2212\u2013", "--", " \xa0\u202f\u2009\u200b'\u2019")
_GROUPED = {
    ".": re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?|\d*\.\d*(?:[eE][-+]?\d+)?)"),
    ",": re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?|\d*,\d*(?:[eE][-+]?\d+)?)"),
}
_ACCOUNTANTS_NEGATIVE = lazy.pattern(r"\(([\d.,]+)\)|([\d.,]+)-")
_WRAPPED = ("tensor(", "np.")

DecimalMark = Literal[".", ","]


class AmbiguousError(ValueError):
    """The table cannot be read on without a guess. The message gives the cause, and then a remedy."""


class AmbiguousRowError(AmbiguousError):
    """The next row may be clear."""


def split(text: str, delimiter: str) -> list[str] | None:
    """A record's cells, or None if it ends inside a quoted one."""
    records = list(csv.reader([text, ""], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in records[0]] if len(records) == 2 else None


class RecordJoiner(Struct):
    """Joins the lines of a record whose quoted cells hold line breaks."""

    lines: list[str] = []
    chars: int = 0

    def add(self, line: str, delimiter: str) -> list[str] | None:
        """The cells of the record that this line ends."""
        cells = split('"' + line if self.lines else line, delimiter)
        if cells is not None and not self.lines:
            return cells
        self.lines.append(line)
        self.chars += len(line) + 1
        if self.chars > MAX_LINE_BYTES:
            raise unclosed_quote(self.lines[0])
        if cells is None:
            return None
        whole, self.lines, self.chars = "\n".join(self.lines), [], 0
        return split(whole, delimiter)


def unclosed_quote(line: str) -> AmbiguousError:
    return AmbiguousError(f"A quote opens in the row {line[:40]!r} and never closes. Close it, or remove it.")


class NumberReader(Struct):
    """One table has one decimal mark, which most cells of its first telling row show."""

    mark: DecimalMark | None = None

    def read(self, cells: list[str], delimiter: str) -> list[float | None]:
        """Return each cell's number, or None where it holds none."""
        if self.mark is None:
            shown = [mark for cell in cells if (mark := _mark_shown_by(cell))]
            self.mark = None if not shown else "," if 2 * shown.count(",") > len(shown) else "."
        # Semicolons part the cells wherever the comma is taken.
        mark = self.mark or ("," if delimiter == ";" and any("," in cell for cell in cells) else None)
        return [_number_in(cell, mark) if 0 < len(cell) <= _LONGEST_NUMBER else None for cell in cells]


def _bare(cell: str) -> str:
    text = cell.translate(_TYPOGRAPHY).removesuffix("%")
    negative = _ACCOUNTANTS_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _mark_shown_by(cell: str) -> DecimalMark | None:
    if len(cell) > _LONGEST_NUMBER or not any(map(str.isdigit, cell)):
        return None
    with_point, with_comma = (bool(_GROUPED[mark].fullmatch(_bare(cell))) for mark in ".,")
    return None if with_point == with_comma else "." if with_point else ","


def _number_in(cell: str, mark: DecimalMark | None) -> float | None:
    if mark != ",":
        with suppress(ValueError):
            return float(cell)
    if cell.startswith(_WRAPPED):
        return float(value) if isinstance(value := mappings.parse(cell), int | float) else None
    text = _bare(cell)
    if _GROUPED[","].fullmatch(text) and (mark == "," or not _GROUPED["."].fullmatch(text)):
        text = text.replace(".", "").replace(",", ".")
    elif "," in text and _GROUPED["."].fullmatch(text):
        if mark is None:
            raise AmbiguousRowError(
                f"The comma in {cell!r} may mark decimals or thousands. Save the table with no thousands separators."
            )
        text = text.replace(",", "")
    try:
        return float(text) / 100 if cell.endswith("%") else float(text)
    except ValueError:
        return None


DELIMITERS = ",;\t|"
_OF_RUN = " - "  # a W&B panel calls its columns `RUN - KEY`
_PANEL_BOUNDS = ("__MIN", "__MAX")
_ENDS_IN_A_VALUE = lazy.pattern(r"(?:^|[\s:=])[-+]?\d[\d.e+/%-]{0,40}$")
_RUN_NAMES = ("run", "run_name", "run name", "run_id", "run_uuid", "experiment")
_KEY_NAMES = ("key", "metric", "metric_name", "tag", "variable", "name")
_VALUE_NAMES = ("value", "metric_value")
_STEP_OF_TOTAL = "global_step/max_steps"  # ms-swift's


class Header(Struct, frozen=True):
    delimiter: str
    keys: list[str]  # of each column, and empty for one that is not read
    shape: Literal["wide", "panel", "long", "samples"]
    step: int | None  # this and the next three are places among the columns
    run: int | None = None
    key: int | None = None
    value: int | None = None
    sample_keys: SampleKeys | None = None
    parts: list[str] = []


def header_in(line: str, part: str | None = None, delimiters: Iterable[str] = DELIMITERS) -> Header | None:
    """Return a line as a header, if it is nothing but names, with a step or a training signal among them."""
    if line.lstrip().startswith(("{", "|")) or len(line) > MAX_KEYS * limits.LABEL_CHARS:
        return None
    delimiter, names = max(((one, split(line, one) or []) for one in delimiters), key=lambda cut: len(cut[1]))
    names = [name[: limits.TEXT_CHARS] for name in names]
    parts = _runs_side_by_side(names)
    keys = _keys_of(part or parts[0], names) if parts else names[:MAX_KEYS]
    named = tuple(filter(None, keys))
    if len(named) < 2 or 2 * sum(bool(_ENDS_IN_A_VALUE.search(key)) for key in named) >= len(named):
        return None
    layout = layout_of(named)
    step_key = layout.step_key or (_STEP_OF_TOTAL if _STEP_OF_TOTAL in keys else None)
    if step_key is None and not layout.defining:
        return None
    step, run = keys.index(step_key) if step_key else None, _place_of(_RUN_NAMES, keys)
    key, value = _place_of(_KEY_NAMES, keys), _place_of(_VALUE_NAMES, keys)
    if parts:
        return Header(delimiter, keys, "panel", step, parts=parts)
    if key is not None and value is not None:
        return Header(delimiter, keys, "long", step, run, key, value)
    samples = found if (found := sample_keys(named)) and not found.is_beside_a_step else None
    return Header(delimiter, keys, "samples" if samples else "wide", step, run, value=value, sample_keys=samples)


def _runs_side_by_side(names: list[str]) -> list[str]:
    """Return the runs of a panel's export, whose first column is its axis and every other some run's."""
    columns = [name.rpartition(_OF_RUN)[0] for name in names[1:] if name]
    return list(dict.fromkeys(columns)) if all(columns) else []


def _keys_of(run: str, names: list[str]) -> list[str]:
    columns = (name.rpartition(_OF_RUN) for name in names[1:])
    return [names[0], *(key if its == run and not key.endswith(_PANEL_BOUNDS) else "" for its, _, key in columns)]


def _place_of(names: tuple[str, ...], keys: list[str]) -> int | None:
    lowered = [key.lower() for key in keys]
    return next((lowered.index(name) for name in names if name in lowered), None)

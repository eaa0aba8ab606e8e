"""The cells of a table as people and spreadsheets save them: cut from lines, and read as numbers."""

import csv
import re
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.sources.framing import MAX_LINE_BYTES

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))

_LONGEST_NUMBER = 80
_TYPOGRAPHY = str.maketrans("\u2212\u2013", "--", " \xa0\u202f\u2009\u200b'\u2019")
_GROUPED = {
    ".": re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?|\d*\.\d*(?:[eE][-+]?\d+)?)"),
    ",": re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?|\d*,\d*(?:[eE][-+]?\d+)?)"),
}
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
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


class Records(Struct):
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


class Numbers(Struct):
    """One table has one decimal mark, which most cells of its first telling row show."""

    mark: DecimalMark | None = None

    def read(self, cells: list[str], delimiter: str) -> list[float | None]:
        """None for a cell that holds no number."""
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

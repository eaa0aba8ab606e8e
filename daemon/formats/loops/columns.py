"""A table that a loop prints one row at a time, under a line that names its columns."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.text import mappings
from rollwatch.processors.assembly.items import Meanings
from rollwatch.processors.assembly.keys import layout_of
from rollwatch.processors.events import Fields

_LONGEST_LINE = 2000
_PARTING = re.compile(r"[|│┃\t]|  ")
_NAME = re.compile(r"[^\W\d][\w/.@%() -]{0,60}+")
_CELL = re.compile(r"[^\s|│]++")


class Columns(Struct):
    names: list[str] = []

    def is_heading(self, text: str, meanings: Meanings) -> bool:
        """Take the names, if there is a step among them and something that makes a record."""
        names = [name for part in _PARTING.split(text[:_LONGEST_LINE]) if (name := part.strip())]
        if len(names) < 2 or not all(map(_NAME.fullmatch, names)):
            return False
        layout = layout_of(tuple(names), meanings)
        if is_heading := bool(layout.step_key and layout.defining):
            self.names = names
        return is_heading

    def row(self, text: str) -> Fields | None:
        if not self.names or len(cells := _CELL.findall(text, 0, _LONGEST_LINE)) != len(self.names):
            return None
        fields = mappings.plain({name: cell.partition("/")[0] for name, cell in zip(self.names, cells, strict=True)})
        numbers = {name: value for name, value in fields.items() if type(value) is float}
        return numbers if self.names[0] in numbers and 2 * len(numbers) > len(self.names) else None

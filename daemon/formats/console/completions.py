"""Completions that trainers print: TRL's table, and verl's `[response]` lines."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Completion

_BOX_CHARACTERS = "╭│╰"
_RESPONSE_MARK = "[response] "
_TITLE = re.compile(r"╭─+ Step (\d{1,12}) ")


class Completions(Struct):
    """Reads the first row of each table. Every other line of it is model output too, and is passed over."""

    step: int | None = None
    column: int | None = None
    text: str = ""

    def read(self, line: str, speaker: Speaker) -> Said:
        if line.startswith(_RESPONSE_MARK):
            return [Completion(line.removeprefix(_RESPONSE_MARK))]
        completion = self._from_table(line) if line[0] in _BOX_CHARACTERS else None
        return None if completion is None else [completion]

    def _from_table(self, line: str) -> Completion | None:
        if title := _TITLE.match(line):
            self.step, self.column, self.text = int(title[1]), None, ""
        elif self.step is None:
            return None
        elif line.startswith("│ ┃"):
            headings = [heading.strip() for heading in line.split("┃")[1:]]
            self.column = next((place for place, name in enumerate(headings) if name.startswith("Comple")), self.column)
        elif line.startswith("│ │") and self.column is not None:
            cell = line.split("│")[2:][self.column : self.column + 1]
            self.text = f"{self.text} {''.join(cell).strip()}".strip()[: limits.TEXT_CHARS]
        elif line.startswith(("│ ├", "│ └")) and self.column is not None:
            completion, self.step = Completion(self.text, self.step), None
            return completion
        return None

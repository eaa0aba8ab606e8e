"""Completions that trainers print: TRL's table, and verl's `[response]` lines."""

import re

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.events import Sample

BOX_CHARACTERS = "╭│╰"
RESPONSE_MARK = "[response] "
_TITLE = re.compile(r"╭─+ Step (\d{1,12}) ")


class CompletionsTable(Struct):
    """Reads the first row of each table. Every other line of it is model output too, and is passed over."""

    step: int | None = None
    column: int | None = None
    text: str = ""

    def decode(self, line: str) -> Sample | None:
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
            sample, self.step = Sample(self.step, self.text), None
            return sample
        return None

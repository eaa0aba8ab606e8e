"""A file that is one JSON value, on one line or indented. Its lists are read an entry at a time, as they come."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.files.notebook import Notebook
from rollwatch.daemon.formats.files.state_file import HISTORY, StateFile
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.sources.lines import TOO_LONG
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.keys import as_step
from rollwatch.processors.events import Skipped, Unreadable

MAX_ENTRY_CHARS = 16 * 2**20  # a notebook's cell holds all that a run printed
_CELLS = "cells"
_HEADER_FIELD = re.compile(r'"(global_step|max_steps)": (\d{1,12}),?')
_LIST_OPENS = re.compile(r'"([^"\\]{1,100})": ?\[')
_OF_A_DOCUMENT = re.compile(r'\s*+(?:"|[\]}],?\s*$|\{\s*$|$)|\s++[-\w{[]')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_PICTURE = re.compile(r'"(?:image|audio|video)/[\w+.-]{1,40}": "')
_CELL_TOO_LARGE = Unreadable(
    f"A cell of this notebook holds over {MAX_ENTRY_CHARS // 2**20} MiB of text. Have the trainer log to a file."
)


class _Entry(Struct):
    """An object whose lines are being gathered. It is parsed once, when its last bracket closes."""

    lines: list[str] = []
    chars: int = 0
    depth: int = 0

    def add(self, text: str) -> None:
        if picture := _PICTURE.match(text):
            text = picture[0] + ('",' if text.endswith(",") else '"')
        if "{" in text or "}" in text:
            bare = _STRING.sub("", text)
            self.depth += bare.count("{") - bare.count("}")
        self.chars += len(text) + 1
        if self.chars > MAX_ENTRY_CHARS:
            self.lines = []
        else:
            self.lines.append(text)


class JsonDocument(Struct):
    list_name: str | None = None  # of the list that we are in
    entry: _Entry | None = None
    state_file: StateFile = field(default_factory=StateFile)
    notebook: Notebook = field(default_factory=Notebook)

    def open(self, line: str) -> Said:
        text = line.strip()
        self.list_name, self.entry = HISTORY if text == "[" else None, None
        self.state_file.begin()
        self.notebook.begin()
        if text in ("{", "["):
            return ()
        is_ours = text.startswith('[{"') or (text.startswith("{") and (f'"{HISTORY}"' in text or '"nbformat"' in text))
        match mappings.parse(text) if is_ours else None:
            case list(history):
                return list(self._whole_state({HISTORY: history}))
            case {"nbformat": _, "cells": list(cells)}:
                items = [item for cell in cells for item in self.notebook.read_cell(cell)]
                self.notebook.end()
                return items
            case dict(state) if HISTORY in state:
                return list(self._whole_state(state))
        return None

    def read(self, line: str) -> Said:
        """A log that merely begins with a printed config goes on as a log."""
        if line == TOO_LONG.decode():
            return [Skipped("too_long")]
        if not (_OF_A_DOCUMENT.match(line) or (self.list_name and line.startswith('{"'))):
            return None
        text = line.strip()
        if self.list_name is not None and (self.entry or text.startswith("{")):
            return list(self._extend_entry(self.list_name, text))
        if opens := _LIST_OPENS.fullmatch(text):
            self.list_name = opens[1]
        elif self.list_name is not None and text.startswith("]"):
            if self.list_name == _CELLS:
                self.notebook.end()
            self.list_name = None
        elif header := _HEADER_FIELD.fullmatch(text):
            return list(self.state_file.read_header(header[1], int(header[2])))
        return ()

    def pause(self, may_go_on: bool = False) -> list[Item]:
        return []

    def _whole_state(self, state: dict[str, Any]) -> Iterator[Item]:
        yield from self.state_file.read_header("global_step", as_step(state.get("global_step")))
        for entry in state[HISTORY] if isinstance(state[HISTORY], list) else ():
            yield from self.state_file.read_entry(HISTORY, entry)
        yield from self.state_file.read_header("max_steps", as_step(state.get("max_steps")))

    def _extend_entry(self, list_name: str, text: str) -> Iterator[Item]:
        entry = self.entry = self.entry or _Entry()
        entry.add(text)
        if entry.depth > 0:
            return
        self.entry = None
        if (value := mappings.parse("".join(entry.lines).rstrip(","))) is None:
            yield _CELL_TOO_LARGE if list_name == _CELLS and not entry.lines else UNPARSABLE
        elif list_name == _CELLS:
            yield from self.notebook.read_cell(value)
        else:
            yield from self.state_file.read_entry(list_name, value)

"""A file that is one JSON value, on one line or indented. Its lists are read an entry at a time, as they come."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.files.curves import MOST_STEPS, TooLongError, lists_in, steps_in
from rollwatch.daemon.formats.files.notebook import Notebook
from rollwatch.daemon.formats.files.state_file import HISTORY, StateFile
from rollwatch.daemon.sources.framing import TOO_LONG
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.events import Skipped, Unreadable
from rollwatch.processors.key_mapping.layout import as_step, layout_of

MAX_ENTRY_CHARS = 16 * 2**20  # a notebook's cell holds all that a run printed
_CELLS = "cells"
_CURVES = "curves"
_HEADER_FIELD = re.compile(r'"(global_step|max_steps)": (\d{1,12}),?')
_LIST_OPENS = re.compile(r'"([^"\\]{1,100})": ?\[')
_OF_A_DOCUMENT = re.compile(r'\s*+(?:"|[\]}],?\s*$|\{\s*$|$)|\s++[-\w{[]')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_PICTURE = re.compile(r'"(?:image|audio|video)/[\w+.-]{1,40}": "')
_CELL_TOO_LARGE = Unreadable(
    f"A cell of this notebook holds over {MAX_ENTRY_CHARS // 2**20} MiB of text. Have the trainer log to a file."
)


class _Lines(Struct):
    """Those of one object, which is parsed once, when its last bracket closes."""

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

    def parsed(self, closing: str = "") -> Any:
        return mappings.parse("".join(self.lines).rstrip(",") + closing)


class JsonDocument(Struct):
    list_name: str | None = None  # of the list that we are in
    entry: _Lines | None = None
    rest: _Lines | None = None  # all that is in no entry
    state_file: StateFile = field(default_factory=StateFile)
    notebook: Notebook = field(default_factory=Notebook)

    def open(self, line: str) -> Said:
        text = line.strip()
        self.list_name, self.entry = HISTORY if text == "[" else None, None
        self.rest = _Lines([text], depth=1) if text == "{" else None
        self.state_file.begin()
        self.notebook.begin()
        if text in ("{", "["):
            return ()
        match mappings.parse(text) if text.startswith(('[{"', "{")) and "[" in text else None:
            case list(history):
                return list(self._whole({HISTORY: history}))
            case {"nbformat": _, "cells": list(cells)}:
                items = [item for cell in cells for item in self.notebook.read_cell(cell)]
                self.notebook.end()
                return items
            case dict(document) if text.startswith('{"') and (HISTORY in document or not _is_one_row(document)):
                items = list(self._whole(document))
                is_refused = any(isinstance(item, Unreadable) for item in items)
                return items if HISTORY in document or self.state_file.places or is_refused else None
        return None

    def read(self, line: str) -> Said:
        """A log that merely begins with a printed config goes on as a log."""
        if line == TOO_LONG.decode():
            return [Skipped("too_long")]
        if not (_OF_A_DOCUMENT.match(line) or (self.list_name and line.startswith('{"'))):
            self.entry = self.rest = None
            return None
        text = line.strip()
        if self.list_name is not None and (self.entry or text.startswith("{")):
            return list(self._extend_entry(self.list_name, text))
        if self.rest is not None:
            self.rest.add(text)
        if opens := _LIST_OPENS.fullmatch(text):
            self.list_name = opens[1]
        elif self.list_name is not None and text.startswith("]"):
            if self.list_name == _CELLS:
                self.rest = None
                self.notebook.end()
            self.list_name = None
        elif header := _HEADER_FIELD.fullmatch(text):
            return list(self.state_file.read_header(header[1], int(header[2])))
        return self._curves("") if self.rest is not None and not self.rest.depth else ()

    def pause(self, may_go_on: bool = False) -> list[Item]:
        """`json.dump` puts no newline after the last brace, so a follower is never given it."""
        lacks_only_that = self.rest is not None and self.rest.depth == 1 and self.list_name is None
        return self._curves("}") if lacks_only_that else []

    def _curves(self, closing: str) -> list[Item]:
        rest, self.rest = self.rest, None
        document = rest.parsed(closing) if rest else None
        return list(self._steps_of(document)) if isinstance(document, dict) else []

    def _whole(self, document: dict[str, Any]) -> Iterator[Item]:
        yield from self.state_file.read_header("global_step", as_step(document.get("global_step")))
        for path, entries in lists_in(document):
            yield from self._entries(clean_text(path.rpartition("/")[2][:100]), entries)
        yield from self._steps_of(document)
        if self.state_file.places:
            yield from self.state_file.read_header("max_steps", as_step(document.get("max_steps")))

    def _steps_of(self, document: dict[str, Any]) -> Iterator[Item]:
        try:
            yield from self._entries(_CURVES, steps_in(document))
        except TooLongError:
            yield Unreadable(f"Its curves have more than {MOST_STEPS:,} steps. Save them as CSV or as JSON lines.")

    def _entries(self, list_name: str, entries: Iterable[Any]) -> Iterator[Item]:
        for entry in entries:
            yield from self.state_file.read_entry(list_name, entry)

    def _extend_entry(self, list_name: str, text: str) -> Iterator[Item]:
        entry = self.entry = self.entry or _Lines()
        entry.add(text)
        if entry.depth > 0:
            return
        self.entry = None
        if (value := entry.parsed()) is None:
            yield _CELL_TOO_LARGE if list_name == _CELLS and not entry.lines else UNPARSABLE
        elif list_name == _CELLS:
            yield from self.notebook.read_cell(value)
        else:
            yield from self.state_file.read_entry(list_name, value)


def _is_one_row(document: dict[str, Any]) -> bool:
    """The first of many JSON lines, which may hold lists too."""
    layout = layout_of(tuple(key for key, value in document.items() if not isinstance(value, list | dict)))
    return bool(layout.step_key or layout.defining)

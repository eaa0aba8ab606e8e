"""A file that is one JSON value: a Trainer's state, a list of steps, curves by key, or a notebook.

Its lists are read an entry at a time, as they come. It is rewritten whole, so old entries come round again.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.dicts import Dicts
from rollwatch.daemon.formats.files.notebook import CELL_TOO_LARGE, MAX_CELL_CHARS, Notebook
from rollwatch.daemon.formats.mappings import MAX_KEYS, MAX_NESTING
from rollwatch.daemon.sources.framing import TOO_LONG_TEXT
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Ended, Item, Plan, Saved, Started
from rollwatch.processors.events import Fields, Skipped, Unreadable
from rollwatch.processors.key_mapping.layout import as_step, layout_of

_FEWEST_STEPS = 3
MOST_STEPS = 250_000  # they all wait in memory
_STEP_LISTS = ("steps", "iterations", "iters", "updates", "global_steps")


def lists_in(value: dict[str, Any], scope: str = "", depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    """Each list in nested objects, by its path."""
    for key, inner in value.items():
        if isinstance(inner, list):
            yield scope + key, inner
        elif isinstance(inner, dict) and depth < MAX_NESTING:
            yield from lists_in(inner, f"{scope}{key[:200]}/", depth + 1)


class TooLongError(Exception):
    """The curves have more than `MOST_STEPS`."""


def steps_in(document: dict[str, Any]) -> Iterator[Fields]:
    """Yield a document's curves by step. Without steps or a loss, rewards may be those of one evaluation's samples."""
    curves = {name: values for name, values in lists_in(document) if _is_a_curve(values)}
    if not curves or len(curves) > MAX_KEYS:
        return
    layout = layout_of(tuple(curves))
    step_key = layout.step_key or next((name for name in curves if name.rpartition("/")[2] in _STEP_LISTS), None)
    if not layout.defining or (axis := step_key or dict(layout.training).get("loss")) is None:
        return
    if len(curves[axis]) > MOST_STEPS:
        raise TooLongError
    # A list of another length, such as an evaluation's, does not say which steps it is of.
    in_step = {name: values for name, values in curves.items() if len(values) == len(curves[axis])}
    for number, values in enumerate(zip(*in_step.values(), strict=True), start=1):
        fields = dict(zip(in_step, values, strict=True))
        yield {"step": fields.pop(step_key) if step_key else number} | fields


def _is_a_curve(values: list[Any]) -> bool:
    return len(values) >= _FEWEST_STEPS and all(value is None or isinstance(value, int | float) for value in values)


HISTORY = "log_history"  # and the name of a list that is the whole file
_NAMES_A_HISTORY = lazy.pattern(r"hist|log|metric|record|train|eval|stat|curve", re.IGNORECASE)


class _Seen(Struct):
    first_entry: int  # its hash
    entries: int = 0


class StateFile(Struct):
    lists: dict[str, _Seen] = {}
    places: dict[str, int] = {}  # in each list, since the file began
    header: dict[str, int] = {}
    dicts: Dicts = field(default_factory=Dicts)
    output_dir: str | None = None  # set where each file is the state of a checkpoint in this folder

    def begin(self) -> None:
        self.places = {}

    def read_entry(self, name: str, entry: Any) -> Iterator[Item]:
        if not isinstance(entry, dict) or not (name == HISTORY or _is_a_step(name, entry)):
            return
        if name not in self.places and len(self.places) >= limits.LABELS:
            return
        place = self.places[name] = self.places.get(name, 0) + 1
        if place == 1:
            first_entry = zlib.crc32(ascii(entry).encode())
            if name in self.lists and self.lists[name].first_entry != first_entry:
                yield self._begin_again()
            self.lists = {one: self.lists[one] for one in list(self.lists)[-limits.LABELS :]}
            self.lists.setdefault(name, _Seen(first_entry))
        if (seen := self.lists.get(name)) and place > seen.entries:
            seen.entries = place
            yield from self.dicts.read_json(entry, "trainer_state" if name == HISTORY else "json", None, 0)

    def read_header(self, key: str, value: int | None) -> Iterator[Item]:
        if value is None:
            return
        if key == "global_step" and value < self.header.get(key, 0) and not self.places:
            yield self._begin_again()
        self.header[key] = value
        if key == "max_steps" and value:
            yield Plan(value)
            if self.output_dir and (step := self.header.get("global_step")):
                yield Saved(step, f"{self.output_dir}/checkpoint-{step}", is_whole=True)
            if self.places and self.header.get("global_step") == value:
                yield Ended()

    def _begin_again(self) -> Started:
        """Begin an attempt, since another run has written over the file."""
        self.lists = {}
        return Started()


def _is_a_step(list_name: str, entry: dict[str, Any]) -> bool:
    """Whether an entry is a step. Lists also hold samples, settings, or an episode's turns with a step and a reward."""
    layout = layout_of(tuple(entry)[: mappings.MAX_KEYS])
    return layout.step_key is not None and (len(layout.training) > 1 or bool(_NAMES_A_HISTORY.search(list_name)))


MAX_ENTRY_CHARS = MAX_CELL_CHARS
_CELLS = "cells"
_CURVES = "curves"
_HEADER_FIELD = lazy.pattern(r'"(global_step|max_steps)": (\d{1,12}),?')
_LIST_OPENS = lazy.pattern(r'"([^"\\]{1,100})": ?\[')
_OF_A_DOCUMENT = lazy.pattern(r'\s*+(?:"|[\]}],?\s*$|\{\s*$|$)|\s++[-\w{[]')
_STRING = lazy.pattern(r'"(?:[^"\\]++|\\.)*+"?')
_PICTURE = lazy.pattern(r'"(?:image|audio|video)/[\w+.-]{1,40}": "')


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
        """Read the next line. A log that merely begins with a printed config goes on as a log."""
        if line == TOO_LONG_TEXT:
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
        """Close a document that lacks its last brace, which we never get since `json.dump` adds no newline."""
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
            yield CELL_TOO_LARGE if list_name == _CELLS and not entry.lines else UNPARSABLE
        elif list_name == _CELLS:
            yield from self.notebook.read_cell(value)
        else:
            yield from self.state_file.read_entry(list_name, value)


def _is_one_row(document: dict[str, Any]) -> bool:
    """Whether it is the first of many JSON lines, which may hold lists too."""
    layout = layout_of(tuple(key for key, value in document.items() if not isinstance(value, list | dict)))
    return bool(layout.step_key or layout.defining)

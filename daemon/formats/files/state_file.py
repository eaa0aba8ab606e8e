"""`trainer_state.json`, and a bare `log_history` list. Both are rewritten whole, so old entries come round again."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.dicts import Dicts
from rollwatch.daemon.formats.text import mappings
from rollwatch.processors.assembly.items import Ended, Item, Plan, Started
from rollwatch.processors.assembly.keys import as_step

_HEADER_FIELD = re.compile(r'\s*"(global_step|max_steps)": (\d{1,12}),?\s*')
_HISTORY_OPENS = re.compile(r'\s*"log_history": \[\s*')
_OF_A_DOCUMENT = re.compile(r'\s*(?:"|[\]}],?\s*$|\{\s*$|$)|\s+[-\w{[]')


class StateFile(Struct):
    in_history: bool = False
    entry: str = ""
    index: int = 0
    entries_seen: int = 0
    first_entry: int = 0  # its hash
    header: dict[str, int] = {}

    def pause(self) -> list[Item]:
        return []

    def open(self, line: str) -> Said:
        text = line.strip()
        self.in_history, self.entry, self.index = text == "[", "", 0
        if text in ("{", "["):
            return ()
        is_one_line = text.startswith('[{"') or (text.startswith("{") and '"log_history"' in text)
        whole = mappings.parse(text) if is_one_line else None
        state = {"log_history": whole} if isinstance(whole, list) else whole
        return list(self._whole(state)) if isinstance(state, dict) and "log_history" in state else None

    def read(self, line: str) -> Said:
        """A log that merely begins with a printed config goes on as a log."""
        if not (_OF_A_DOCUMENT.match(line) or (self.in_history and line.startswith('{"'))):
            return None
        text = line.strip()
        if self.entry or (self.in_history and text.startswith("{")):
            return list(self._extend_entry(text))
        if self.in_history:
            self.in_history = not text.startswith("]")
        elif _HISTORY_OPENS.fullmatch(line):
            self.in_history = True
        elif match := _HEADER_FIELD.fullmatch(line):
            return list(self._header(match[1], int(match[2])))
        return ()

    def _whole(self, state: dict[str, Any]) -> Iterator[Item]:
        yield from self._header("global_step", as_step(state.get("global_step")))
        for entry in state["log_history"] if isinstance(state["log_history"], list) else ():
            yield from self._entry(entry)
        yield from self._header("max_steps", as_step(state.get("max_steps")))

    def _extend_entry(self, text: str) -> Iterator[Item]:
        self.entry += text
        if len(self.entry) > mappings.MAX_REPR_CHARS:
            self.entry = ""
            yield UNPARSABLE
        elif text.endswith(("}", "},")) and isinstance(entry := mappings.parse(self.entry.rstrip(",")), dict):
            self.entry = ""
            yield from self._entry(entry)

    def _entry(self, entry: Any) -> Iterator[Item]:
        self.index += 1
        if self.index == 1:
            first, self.first_entry = self.first_entry, zlib.crc32(ascii(entry).encode())
            if self.entries_seen and first != self.first_entry:
                yield self._begin_again()
        if self.index > self.entries_seen and isinstance(entry, dict):
            self.entries_seen = self.index
            yield from Dicts().read_fields(mappings.plain(entry), "trainer_state", None, 0)

    def _begin_again(self) -> Started:
        """Another run has written over the file."""
        self.entries_seen = 0
        return Started()

    def _header(self, key: str, value: int | None) -> Iterator[Item]:
        if value is None:
            return
        if key == "global_step" and value < self.header.get(key, 0):
            yield self._begin_again()
        self.header[key] = value
        if key == "max_steps" and value:
            yield Plan(value)
            if self.index and self.header.get("global_step") == value:
                yield Ended()

"""`trainer_state.json`, and a bare `log_history` list. Both are rewritten whole, so old entries come round again."""

import re
import zlib
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats import dicts as trainer
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript, as_step

_HEADER_FIELD = re.compile(r'\s*"(global_step|max_steps)": (\d{1,12}),?\s*')
_HISTORY_OPENS = re.compile(r'\s*"log_history": \[\s*')
_OF_A_DOCUMENT = re.compile(r'\s*(?:"|[\]}],?\s*$|\{\s*$|$)|\s+[-\w{[]')
_FORMAT = "trainer_state"


class StateFile(Struct):
    reading: bool = False
    in_history: bool = False
    entry: str = ""
    index: int = 0
    entries_seen: int = 0
    first_entry: int = 0  # its hash
    header: dict[str, int] = {}

    def open(self, first_line: str) -> None:
        """A new file begins. Only one that begins as a JSON document is ours."""
        self.reading = first_line.strip() in ("{", "[")
        self.in_history, self.entry, self.index = first_line.strip() == "[", "", 0

    def decode(self, line: str, transcript: Transcript) -> bool:
        """Whether this was a line of the document. A log that merely begins with a printed config goes on as a log."""
        text = line.strip()
        self.reading = bool(_OF_A_DOCUMENT.match(line) or (self.in_history and line.startswith('{"')))
        if not self.reading:
            return False
        if self.entry or (self.in_history and text.startswith("{")):
            self._extend_entry(text, transcript)
        elif self.in_history:
            self.in_history = not text.startswith("]")
        elif _HISTORY_OPENS.fullmatch(line):
            self.in_history = True
        elif match := _HEADER_FIELD.fullmatch(line):
            self._add_header(match[1], int(match[2]), transcript)
        return True

    def decode_whole(self, state: dict[str, Any], transcript: Transcript) -> None:
        """A document on one line. ms-swift ends its logs with one that repeats every record."""
        if set(transcript.position.formats) - {_FORMAT} or not isinstance(history := state["log_history"], list):
            return
        self.index = 0
        self._add_header("global_step", as_step(state.get("global_step")), transcript)
        for entry in history:
            self._add_entry(entry, transcript)
        self._add_header("max_steps", as_step(state.get("max_steps")), transcript)

    def _extend_entry(self, text: str, transcript: Transcript) -> None:
        self.entry += text
        if len(self.entry) > mappings.MAX_REPR_CHARS:
            self.entry = ""
            transcript.events.append(UNPARSABLE)
        elif text.endswith(("}", "},")) and isinstance(entry := mappings.parse(self.entry.rstrip(",")), dict):
            self.entry = ""
            self._add_entry(entry, transcript)

    def _add_entry(self, entry: Any, transcript: Transcript) -> None:
        self.index += 1
        if self.index == 1:
            first, self.first_entry = self.first_entry, zlib.crc32(ascii(entry).encode())
            if self.entries_seen and first != self.first_entry:
                self._begin_again(transcript)
        if self.index > self.entries_seen and isinstance(entry, dict):
            self.entries_seen = self.index
            trainer.add_fields(mappings.plain(entry), _FORMAT, transcript)

    def _begin_again(self, transcript: Transcript) -> None:
        """Another run has written over the file."""
        self.entries_seen = 0
        transcript.start()

    def _add_header(self, key: str, value: int | None, transcript: Transcript) -> None:
        if value is None:
            return
        if key == "global_step" and value < self.header.get(key, 0):
            self._begin_again(transcript)
        self.header[key] = value
        if key == "max_steps" and value:
            transcript.plan(value)
            if self.index and self.header.get("global_step") == value:
                transcript.finish()

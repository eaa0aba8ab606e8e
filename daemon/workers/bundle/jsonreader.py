"""Steps through the outer levels of a JSON document, holding one inner value at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from rollwatch.daemon.workers.bundle.rows import MAX_ROW_BYTES, Row, RowError, RowParser

_READ_CHARS = 1 << 20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_NUMBER_MAY_GO_ON = re.compile(r"[.eE+-]{0,2}\Z")


class JsonReader:
    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._parser = RowParser()
        self._buffer = ""
        self._position = 0
        self._lines_passed = 0

    @property
    def line(self) -> int:
        return self._lines_passed + self._buffer.count("\n", 0, self._position) + 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while (found := _NOT_SPACE.search(self._buffer, self._position)) is None:
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                row, end = self._parser.parse_at(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # A value that the buffer cuts short cannot be told from a broken one until more is read.
                if len(self._buffer) - self._position > MAX_ROW_BYTES:
                    raise RowError(f"a value is broken, or longer than {MAX_ROW_BYTES >> 20} MiB") from error
                if not self._read_more():
                    self._position = error.pos
                    raise
            else:
                if not (_NUMBER_MAY_GO_ON.match(self._buffer, end) and self._read_more()):
                    self._position = end
                    return row

    def elements(self) -> Iterator[Row]:
        for _ in self._slots("[", "]"):
            yield self.value()

    def member_keys(self) -> Iterator[str]:
        """The caller reads each key's value before it asks for the next key."""
        for _ in self._slots("{", "}"):
            if self.peek() != '"':
                raise RowError("not valid JSON (expecting a key in double quotes)")
            key = self.value().value
            self._take(":")
            yield key

    def finish(self) -> None:
        if self.peek():
            raise RowError('more follows the JSON document; if the file has a row on each line, set format = "jsonl"')

    def _slots(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise RowError(f"not valid JSON (expecting {mark!r})")
        self._position += 1

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a long value linear.
        more = self._text.read(max(_READ_CHARS, len(self._buffer) - self._position))
        if more:
            self._lines_passed = self.line - 1
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

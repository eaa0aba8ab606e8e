"""JSON documents and JSON-lines files, a row at a time. A line that needs no change keeps its bytes.

A document's rows are the elements of the arrays at, or just under, the top.
"""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.editor import Editor
from rollwatch.daemon.workers.bundle.manifest import Output
from rollwatch.daemon.workers.bundle.rows import (
    MAX_ROW_BYTES,
    Row,
    RowError,
    RowParser,
    describe,
    to_ascii_json,
    to_json,
    to_line,
)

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
        """Yield an object's keys. The caller reads each one's value before it asks for the next."""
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


class Document:
    """Writes the edited document exactly as `json.dumps` would write it whole."""

    def __init__(self, editor: Editor, rows_key: str | None, write: Callable[[bytes], None]) -> None:
        self._editor = editor
        self._screen = editor.screen
        self._rows_key = rows_key
        self._write = write
        self.rows: int | None = None
        self.changed = False

    def rewrite(self, source: BinaryIO) -> None:
        text = io.TextIOWrapper(source, encoding="utf-8-sig")
        reader = JsonReader(text)
        try:
            if reader.peek() == "{":
                self._members(reader)
            else:
                self._value(reader, None)
            reader.finish()
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self._editor.path}:{reader.line}: {describe(error)}") from error
        finally:
            text.detach()
        if self._rows_key and self.rows is None:
            raise UserError(f"{self._editor.path}: no array `{self._rows_key}` at the top; check the rule's `rows`")

    def _members(self, reader: JsonReader) -> None:
        self._write(b"{")
        separator = b""
        for key in reader.member_keys():
            if self._screen.drops(key):
                self.changed = True
                is_array = reader.peek() == "["
                for row in reader.elements() if is_array else [reader.value()]:
                    self._refuse_withheld(key, row, nested=not is_array)
                continue
            self._emit(separator, key)
            self._write(b": ")
            self._value(reader, key)
            separator = b", "
        self._write(b"}")

    def _value(self, reader: JsonReader, key: str | None) -> None:
        if reader.peek() == "[":
            self._array(reader, key)
            return
        row = reader.value()
        self._refuse_withheld(key, row, nested=True)
        self.changed |= self._editor.edit(row)
        self._emit(b"", row.value)

    def _array(self, reader: JsonReader, key: str | None) -> None:
        self._write(b"[")
        written = 0
        for index, row in enumerate(reader.elements()):
            self._refuse_withheld(key, row, nested=False)
            if self._editor.withholds(row, index):
                self.changed = True
                continue
            if self._rows_key in (None, key):
                self._screen.check_id(row.value)
            self.changed |= self._editor.edit(row)
            self._emit(b", " if written else b"", row.value)
            written += 1
        self._write(b"]")
        if key is not None and key == self._rows_key:
            self.rows = written

    def _refuse_withheld(self, key: str | None, row: Row, *, nested: bool) -> None:
        """Refuse a withheld id outside any row. It speaks for the whole document, so no row could be left out."""
        if source := self._screen.withheld_source([{key or "": row.value}, *(row.objects if nested else ())]):
            raise RowError(f"`{key}` names the withheld source {source} outside any row; `exclude` the file")

    def _emit(self, separator: bytes, value: object) -> None:
        text = to_ascii_json(value)
        self._screen.check_text(text, value)
        self._write(separator + text.encode())


_ONE_ROW_A_LINE = '; write one object to a line, ended by LF or CRLF, or set format = "json" for a single document'
_CUT_WORD = re.compile(r"[\w.+\\-]*")
"""What is left of a number, a literal or an escape when the text ends inside it."""


def write_lines(source: BinaryIO, output: Output, editor: Editor) -> int:
    """Write the edited rows of a JSON-lines file, and return how many."""
    parser = RowParser()
    written = 0
    for number, line in _lines(source, editor.path):
        try:
            text = line.decode()
            row = parser.parse(text)
            if not isinstance(row.value, dict):
                raise RowError(f"not a JSON object{_ONE_ROW_A_LINE}")
            if editor.withholds(row, written + editor.withheld):
                continue
            editor.screen.check_id(row.value)
            if editor.edit(row):
                text = to_json(row.value)
                line = to_line(text)
            editor.screen.check_text(text, row.value)
        except (ValueError, RecursionError) as error:
            if not _is_half_written(line, error):
                remedy = _ONE_ROW_A_LINE if isinstance(error, json.JSONDecodeError) else ""
                raise UserError(f"{editor.path}:{number}: {describe(error)}{remedy}") from error
            editor.half_written_line = number
            break  # Whatever has been appended since is the rest of this row.
        output.write(line)
        written += 1
    return written


def _lines(source: BinaryIO, path: str) -> Iterator[tuple[int, bytes]]:
    for number, raw in enumerate(iter(lambda: source.readline(MAX_ROW_BYTES + 1), b""), start=1):
        if len(raw) > MAX_ROW_BYTES:
            raise UserError(f"{path}:{number}: the line is over {MAX_ROW_BYTES >> 20} MiB; write one row to a line")
        # On any line, since files that each began with the mark may have been joined.
        line = raw.removeprefix(codecs.BOM_UTF8)
        if line and not line.isspace():
            yield number, line


def _is_half_written(line: bytes, error: Exception) -> bool:
    """Whether this is the start of a last row that a live run has not finished writing."""
    if line.endswith(b"\n") or not line.startswith(b"{"):
        return False
    if isinstance(error, UnicodeDecodeError):
        return error.end == len(line)
    if not isinstance(error, json.JSONDecodeError) or error.msg == "Extra data":
        return False
    return error.msg.startswith("Unterminated string") or bool(_CUT_WORD.fullmatch(error.doc, error.pos))

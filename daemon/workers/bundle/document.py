"""JSON documents, a piece at a time. Their rows are the elements of the arrays at, or just under, the top."""

import io
from collections.abc import Callable
from typing import BinaryIO

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.editor import Editor
from rollwatch.daemon.workers.bundle.jsonreader import JsonReader
from rollwatch.daemon.workers.bundle.rows import Row, RowError, describe, to_ascii_json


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
        """An id outside any row speaks for the whole document, so there is no row that could be left out."""
        if source := self._screen.withheld_source([{key or "": row.value}, *(row.objects if nested else ())]):
            raise RowError(f"`{key}` names the withheld source {source} outside any row; `exclude` the file")

    def _emit(self, separator: bytes, value: object) -> None:
        text = to_ascii_json(value)
        self._screen.check_text(text, value)
        self._write(separator + text.encode())

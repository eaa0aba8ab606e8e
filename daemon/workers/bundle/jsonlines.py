"""JSON-lines files, a row at a time. A row that needs no change keeps its bytes."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.editor import Editor
from rollwatch.daemon.workers.bundle.output import Output
from rollwatch.daemon.workers.bundle.rows import MAX_ROW_BYTES, RowError, RowParser, describe, to_json, to_line

_ONE_ROW_A_LINE = '; write one object to a line, ended by LF or CRLF, or set format = "json" for a single document'
_CUT_WORD = re.compile(r"[\w.+\\-]*")
"""What is left of a number, a literal or an escape when the text ends inside it."""


def write_lines(source: BinaryIO, output: Output, editor: Editor) -> int:
    """Returns the number of rows written."""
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

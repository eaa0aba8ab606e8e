"""Cuts a stream of bytes into blocks of whole UTF-8 lines.

Lines stay bytes, because most of a debug log is skipped unread and decoding it would cost more than the rest.
"""

import codecs
import json
import re
from typing import Annotated

from msgspec import Meta, Struct

MAX_LINE_BYTES = 8 * 2**20
TOO_LONG = b"\0"  # stands in for a line that was dropped; no real line holds a NUL
_HEAD_BYTES = 256
_FIRST_LINE = re.compile(rb"[^\r\n]*[\r\n]")
_WIDE_WORD = re.compile(rb"(?!\xff\xfe|\xfe\xff)(?:..)*?((?:[ -~]\0){2}|(?:\0[ -~]){2})", re.DOTALL)
_NUL_GAP = re.compile(rb"\0+")


class LineSplitter(Struct):
    """Chunks must be shorter than the longest line allowed."""

    encoding: Annotated[str, Meta(pattern=r"^utf-(8(-sig)?|(16|32)(-[bl]e)?)$")] | None = None
    codec_state: tuple[bytes, int] | None = None
    partial: bytearray = bytearray()
    dropping: bool = False

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, each ended by a newline. A carriage return ends a line too."""
        data = self._to_utf8(data).replace(b"\r", b"\n")
        if b"\0" in data:
            data = _NUL_GAP.sub(b"\n", data)
        first_end, last_end = data.find(b"\n"), data.rfind(b"\n") + 1
        if len(self.partial) + (first_end if last_end else len(data)) > MAX_LINE_BYTES:
            self.partial, self.dropping = bytearray(), True
        if not last_end:
            if not self.dropping:
                self.partial += data
            return b""
        view = memoryview(data)
        pieces = (TOO_LONG, view[first_end:last_end]) if self.dropping else (self.partial, view[:last_end])
        self.partial, self.dropping = bytearray(view[last_end:]), False
        return b"".join(pieces)

    def flush(self) -> bytes:
        """The last line, when no newline will come to end it."""
        if self.encoding is None and self.partial.strip(b"\0"):
            self.encoding, whole, self.partial = json.detect_encoding(self.partial[:4]), self.partial, bytearray()
            return self.feed(bytes(whole)) + self.flush()
        block = TOO_LONG + b"\n" if self.dropping else bytes(self.partial) + b"\n" if self.partial else b""
        self.partial, self.dropping = bytearray(), False
        return block

    def holds_whole_document(self) -> bool:
        """Whether the unfinished line is a dict or a list with nothing missing, as `json.dump` leaves one."""
        text = bytes(self.partial).strip().removeprefix(codecs.BOM_UTF8)
        return text[:1] + text[-1:] in (b"{}", b"[]") and b":" in text and 0 < text.count(b"{") == text.count(b"}")

    def _to_utf8(self, data: bytes) -> bytes:
        if self.encoding is None:
            data, self.partial = bytes(self.partial) + data, bytearray()
            if data.startswith(b"\0" * 4):
                data = data.lstrip(b"\0")  # the gap that copytruncate leaves
            first_line = _FIRST_LINE.match(data, 0, _HEAD_BYTES)
            if len(data) < 4 or not (first_line or len(data) >= _HEAD_BYTES):
                self.partial += data
                return b""
            # The first character may be an emoji, which shows nothing; a word of the first line does.
            word = _WIDE_WORD.match(data, 0, first_line.end() if first_line else _HEAD_BYTES)
            self.encoding = json.detect_encoding(word[1] if word else data[:4])
        if self.encoding.startswith("utf-8"):
            return data
        codec = codecs.getincrementaldecoder(self.encoding)(errors="replace")
        if self.codec_state:
            codec.setstate(self.codec_state)
        text = codec.decode(data)
        self.codec_state = codec.getstate()
        return text.encode()

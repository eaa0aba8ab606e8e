"""Cuts a stream of bytes into blocks of whole UTF-8 lines, or has a framer cut it if it is a binary file.

Lines stay bytes, because most of a debug log is skipped unread and decoding it would cost more than the rest.
"""

import codecs
import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.sources.frames import as_block
from rollwatch.daemon.sources.heads import Framer, recognise

MAX_LINE_BYTES = 8 * 2**20
TOO_LONG = b"\0"  # stands in for a line that was dropped; no real line holds a NUL
_NUL_GAP = re.compile(rb"\0+")


class LineSplitter(Struct):
    """Chunks must be shorter than the longest line allowed."""

    encoding: Annotated[str, Meta(pattern=r"^utf-(8(-sig)?|(16|32)(-[bl]e)?)$")] | None = None
    codec_state: tuple[bytes, int] | None = None
    partial: bytearray = bytearray()
    dropping: bool = False
    framer: Framer | None = None

    def feed(self, data: bytes) -> bytes:
        """The lines or records that `data` completes. Each line ends with a newline, as a carriage return ends one."""
        if self.encoding is None and self.framer is None:
            data = self._hold_until_recognised(data, is_whole=False)
        if self.framer is not None:
            return as_block(self.framer.feed(data))
        return self._cut(self._to_utf8(data, self.encoding)) if self.encoding else b""

    def flush(self) -> bytes:
        """The last line, when no newline will come to end it."""
        block = b""
        if self.encoding is None and self.partial.strip(b"\0"):
            block = self.feed(self._hold_until_recognised(b"", is_whole=True))
        if self.framer is not None:
            return block or as_block(self.framer.flush())
        block += TOO_LONG + b"\n" if self.dropping else bytes(self.partial) + b"\n" if self.partial else b""
        self.partial, self.dropping = bytearray(), False
        return block

    def holds_whole_document(self) -> bool:
        """Whether the unfinished line is a dict or a list with nothing missing, as `json.dump` leaves one."""
        text = bytes(self.partial).strip().removeprefix(codecs.BOM_UTF8)
        return text[:1] + text[-1:] in (b"{}", b"[]") and b":" in text and 0 < text.count(b"{") == text.count(b"}")

    def rewound(self) -> tuple["LineSplitter", int]:
        """Itself as it was before the unfinished line or record, and how many bytes it has been fed since."""
        if self.framer is not None:
            framer, held_bytes = self.framer.rewound()
            return LineSplitter(framer=framer), held_bytes
        if self.encoding is None or self.codec_state is None:
            return replace(self, partial=bytearray()), len(self.partial)
        (undecoded, byte_order), without_mark = self.codec_state, f"{self.encoding[:6]}-le"
        held_bytes = len(self.partial.decode(errors="replace").encode(without_mark)) + len(undecoded)
        return replace(self, partial=bytearray(), codec_state=(b"", byte_order)), held_bytes

    def masked(self) -> "LineSplitter":
        """Itself with no secret in the unfinished line, for one that cannot be read again."""
        text = own_secrets.mask(self.partial.decode(errors="surrogateescape"))
        return replace(self, partial=bytearray(text, "utf-8", "surrogateescape"))

    def _hold_until_recognised(self, data: bytes, *, is_whole: bool) -> bytes:
        """Everything so far, once it is known what kind of file this is."""
        data, self.partial = bytes(self.partial) + data, bytearray()
        if data.startswith(b"\0" * 4):
            data = data.lstrip(b"\0")  # the gap that copytruncate leaves
        match recognise(data, is_whole=is_whole):
            case None:
                self.partial += data
            case str(encoding):
                self.encoding = encoding
            case framer:
                self.framer = framer
        return data

    def _cut(self, data: bytes) -> bytes:
        data = data.replace(b"\r", b"\n")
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

    def _to_utf8(self, data: bytes, encoding: str) -> bytes:
        if encoding.startswith("utf-8"):
            return data
        codec = codecs.getincrementaldecoder(encoding)(errors="replace")
        if self.codec_state:
            codec.setstate(self.codec_state)
        text = codec.decode(data)
        self.codec_state = codec.getstate()
        return text.encode()

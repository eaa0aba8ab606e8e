"""Cuts a stream of bytes into blocks: whole UTF-8 lines, or a binary file's whole records.

Lines stay bytes, because most of a debug log is skipped unread and decoding it would cost more than the rest.
"""

import codecs
import re
from typing import Annotated

from msgspec import DecodeError, Meta, Raw, Struct, json
from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.sources.binary import (
    PARQUET_SIGNATURE,
    SWANLAB_SIGNATURE,
    SWANLAB_VERSION,
    WANDB_SIGNATURE,
    Framer,
    Frames,
    ParquetFile,
    Refused,
    TfRecords,
    WandbRecords,
    begins_event_file,
)

MAX_LINE_BYTES = 8 * 2**20
MAX_DOCUMENT_BYTES = 64 * 2**20  # of a W&B table or a notebook, which is often saved on one line
_BEGINS_A_DOCUMENT = re.compile(rb'(?:\xef\xbb\xbf)?\{"(?:columns|cells|metadata|nbformat(?:_minor)?)":')
TOO_LONG = b"\0"  # stands in for a line that was dropped; no real line holds a NUL
TOO_LONG_TEXT = TOO_LONG.decode()
_NUL_GAP = re.compile(rb"\0+")
_HEAD_BYTES = 256
_CODECS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, since it begins with UTF-16's mark
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# So that a short log need not wait until its head is full.
_BEGINS_WITH_A_LINE = re.compile(r"(?!%PDF-)[^\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]{3,}?[\r\n]")
_UNPACK = "Unpack it, and name the logs in it."
_USE_THE_LOG = "Name the run's console log, TensorBoard event file or W&B file instead."
# What a file begins with, what it is, and a remedy. The first that matches wins.
_OTHER_FILES = (
    (rb"\x1f\x8b", "compressed with gzip", "Unpack it with gunzip."),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a", "compressed", _UNPACK),
    (rb"PK\x03\x04.{26}(?:\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0", "a spreadsheet or document",
     "Save its table as CSV."),
    (rb"PK\x03\x04.{26}[^/]*/data\.pkl|....\0{4}\{\"|GGUF[\1-\3]|\x89HDF", "a checkpoint", _USE_THE_LOG),
    (rb"PK\x03\x04", "a ZIP archive", _UNPACK),
    (rb"[^\0]{1,99}\0.*?[0-7]{6}[0-7 ]\0[0-7]{6}[0-7 ]\0", "a tar archive", _UNPACK),
    (rb":SWL\xd6\xe1", "of another version of SwanLab than 0.10", "Name the run's console log instead."),
    (rb"SQLite format 3\0", "an SQLite database that is damaged, or neither MLflow's nor Trackio's",
     "Export its metrics as CSV, with columns step, key and value."),
    (rb"\x80[\2-\5]|\x93NUMPY|ARROW1\0", "a pickle or an array", "Write its metrics as CSV or JSON lines."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF-", "a picture or a PDF", _USE_THE_LOG),
    (rb"\0?(?:[\t -~]\0){6}", "in UTF-16 with no byte-order mark", "Save it as UTF-8."),
    (rb"(?>.*?[\1-\6\x10-\x1a\x1c-\x1f]){8}", "a binary file of a kind that rollwatch does not know", _USE_THE_LOG),
)  # fmt: skip

Block = bytes | Frames  # whole lines, each with its newline, or whole records


class Reading(Struct, frozen=True):
    """What one read of any source gives."""

    block: Block = b""
    size_bytes: int = 0
    begins_file: bool = False
    behind_bytes: int = 0
    written_at: float | None = None  # None if there was nothing to open
    cursor: bytes = b""  # where to resume once the block has been handled
    lines_cut: int = 0  # unfinished lines whose file was truncated or rotated away
    unfinished: bytes = b""  # a last line with no newline, once it has stood still; it will come again in a block
    error: str | None = None
    ended: bool = False
    overtakes: tuple[int, ...] = ()  # the inodes of rotated files, if this is the first read of a newer one
    late_file: int | None = None  # its own inode, if it is of a file that has been overtaken


class LineSplitter(Struct):
    """Cuts one file's bytes into blocks, with our own secrets taken out. A chunk must be shorter than the longest line.

    It is stored in the stream's cursor, so its fields are part of the stored format.
    """

    encoding: Annotated[str, Meta(pattern=r"^utf-(8(-sig)?|(16|32)(-[bl]e)?)$")] | None = None
    codec_state: tuple[bytes, int] | None = None
    partial: bytearray = bytearray()
    dropping: bool = False
    framer: Framer | None = None

    def feed(self, data: bytes) -> Block:
        """Return the lines or records that `data` completes. A carriage return ends a line too."""
        if self.encoding is None and self.framer is None:
            data = self._hold_until_recognised(data, is_whole=False)
        if self.framer is not None:
            return _without_secrets(self.framer.feed(data))
        return own_secrets.removed_from(self._cut(self._to_utf8(data, self.encoding))) if self.encoding else b""

    def flush(self) -> Block:
        """Return the last line, when no newline will come to end it."""
        block: Block = b""
        if self.encoding is None and self.partial.strip(b"\0"):
            block = self.feed(self._hold_until_recognised(b"", is_whole=True))
        if isinstance(block, Frames):
            return block
        if self.framer is not None:
            return self.framer.flush() or b""
        last_line = own_secrets.removed_from(bytes(self.partial))
        self.partial, self.dropping = bytearray(), False
        return block + last_line + b"\n" if last_line else block

    def holds_whole_document(self) -> bool:
        """Whether the unfinished line is a dict or a list with nothing missing, as `json.dump` leaves one."""
        if not self.partial[-_HEAD_BYTES:].rstrip().endswith((b"}", b"]")):
            return False
        text = bytes(self.partial).strip().removeprefix(codecs.BOM_UTF8)
        if text[:1] + text[-1:] not in (b"{}", b"[]") or b":" not in text:
            return False
        return 0 < text.count(b"{") == text.count(b"}") or _is_json_with_braces(text)

    def rewound(self) -> tuple["LineSplitter", int]:
        """Return it as it was before the unfinished line or record, and how many bytes it has been fed since."""
        if self.framer is not None:
            framer, held_bytes = self.framer.rewound()
            return LineSplitter(framer=framer), held_bytes
        if self.encoding is None or self.codec_state is None:
            return replace(self, partial=bytearray()), len(self.partial)
        (undecoded, byte_order), without_mark = self.codec_state, f"{self.encoding[:6]}-le"
        held_bytes = len(self.partial.decode(errors="replace").encode(without_mark)) + len(undecoded)
        return replace(self, partial=bytearray(), codec_state=(b"", byte_order)), held_bytes

    def masked(self) -> "LineSplitter":
        """Return it with no secret in the unfinished line, for one that cannot be read again."""
        text = own_secrets.mask(self.partial.decode(errors="surrogateescape"))
        return replace(self, partial=bytearray(text, "utf-8", "surrogateescape"))

    def _hold_until_recognised(self, data: bytes, *, is_whole: bool) -> bytes:
        """Hold the bytes back until it is known what kind of file this is, and return all so far."""
        data, self.partial = bytes(self.partial) + data, bytearray()
        if data.startswith(b"\0" * 4):
            data = data.lstrip(b"\0")  # the gap that copytruncate leaves
        match _recognise(data[:_HEAD_BYTES], is_whole=is_whole):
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
        most_bytes = MAX_DOCUMENT_BYTES if _BEGINS_A_DOCUMENT.match(self.partial) else MAX_LINE_BYTES
        dropped = b""  # it is said at once, since no newline may ever come
        if len(self.partial) + (first_end if last_end else len(data)) > most_bytes:
            self.partial, self.dropping, dropped = bytearray(), True, TOO_LONG + b"\n"
        if not last_end:
            if not self.dropping:
                self.partial += data
            return dropped
        if last_end == len(data) and not (self.partial or self.dropping):
            return data
        view = memoryview(data)
        pieces = (dropped, view[first_end + 1 : last_end]) if self.dropping else (self.partial, view[:last_end])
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


def _is_json_with_braces(text: bytes) -> bool:
    """Whether a line is JSON though its braces do not pair, as when it quotes an answer cut off in a formula."""
    try:
        json.decode(text.replace(b"NaN", b"0").replace(b"Infinity", b"0"), type=Raw)
    except (DecodeError, RecursionError, UnicodeDecodeError):
        return False
    return b"{" in text


def _without_secrets(frames: Frames | None) -> Block:
    return replace(frames, payloads=own_secrets.removed_from_each(frames.payloads)) if frames else b""


def _recognise(head: bytes, *, is_whole: bool) -> str | Framer | None:
    """Return a file's codec or its framer, or None until there are bytes enough. More never change the answer."""
    if head.startswith(WANDB_SIGNATURE):
        return WandbRecords()
    if head.startswith(SWANLAB_SIGNATURE + bytes([SWANLAB_VERSION])):
        return WandbRecords(kind="swanlab")
    if head.startswith(PARQUET_SIGNATURE + b"\x15"):
        return ParquetFile()
    if begins_event_file(head):
        return TfRecords()
    codec = next((codec for mark, codec in _CODECS.items() if head.startswith(mark)), "utf-8")
    if _BEGINS_WITH_A_LINE.match(head.decode(codec, errors="replace")):
        return codec
    if not is_whole and len(head) < _HEAD_BYTES:
        return None
    for pattern, what, remedy in _OTHER_FILES if codec == "utf-8" else ():
        if re.match(pattern, head, re.DOTALL):
            return Refused(f"This file is {what}. {remedy}")
    return codec

"""Knows a file by its first bytes: as text in some encoding, or as a binary file with a framer of its own."""

import json
import re

from msgspec import Struct

from rollwatch.daemon.sources import parquet_file, wandb_records
from rollwatch.daemon.sources.frames import Frames, refusal
from rollwatch.daemon.sources.parquet_file import ParquetFile
from rollwatch.daemon.sources.tfrecords import TfRecords, begins_event_file
from rollwatch.daemon.sources.wandb_records import WandbRecords

_HEAD_BYTES = 256
_FIRST_LINE = re.compile(rb"[^\r\n]*[\r\n]")
_PLAIN_LINES = re.compile(rb"[\t\n\r\x1b -~\x80-\xff]{3}[\t\x1b -~\x80-\xff]*[\r\n]")
_WIDE_LINE = re.compile(rb"(?:\xff\xfe|\xfe\xff)?\0?(?:[\t -~]\0){6,}[\r\n]")
_WIDE_WORD = re.compile(rb"(?!\xff\xfe|\xfe\xff)(?:..)*?((?:[ -~]\0){2}|(?:\0[ -~]){2})", re.DOTALL)
_NUL_GAP = re.compile("\0+")
_NEVER_PRINTED = re.compile("[\0-\x06\x10-\x1a\x1c-\x1f]")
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
    (rb"SQLite format 3\0", "an SQLite database", "Export its metrics as CSV, with columns step, key and value."),
    (rb"\x80[\2-\5]|\x93NUMPY|ARROW1\0", "a pickle or an array", "Write its metrics as CSV or JSON lines."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF-", "a picture or a PDF", _USE_THE_LOG),
)  # fmt: skip


class Refused(Struct, tag="refused"):
    """A binary file that we do not read."""

    reason: str | None  # until it has been said

    def feed(self, data: bytes) -> Frames | None:
        reason, self.reason = self.reason, None
        return None if reason is None else refusal(reason)

    def flush(self) -> None:
        pass

    def rewound(self) -> tuple["Refused", int]:
        return self, 0


Framer = TfRecords | WandbRecords | ParquetFile | Refused


def recognise(data: bytes, *, is_whole: bool) -> str | Framer | None:
    """An encoding or a framer, or None until there are bytes enough. More of them never change the answer."""
    head = data[:_HEAD_BYTES]
    if head.startswith(wandb_records.SIGNATURE):
        return WandbRecords()
    if head.startswith(parquet_file.SIGNATURE + b"\x15"):
        return ParquetFile()
    if begins_event_file(head):
        return TfRecords()
    if not (is_whole or len(head) == _HEAD_BYTES or _is_plainly_text(head)):
        return None
    for pattern, what, remedy in () if _is_plainly_text(head) else _OTHER_FILES:
        if re.match(pattern, head, re.DOTALL):
            return Refused(f"This file is {what}. {remedy}")
    encoding = _encoding_of(head)
    if _is_plainly_text(head) or _reads_as_text(head, encoding):
        return encoding
    return Refused(f"This is a binary file of a kind that rollwatch does not know. {_USE_THE_LOG}")


def _is_plainly_text(head: bytes) -> bool:
    """Whether its first line settles it, so that a short log need not wait for more."""
    if plain := _PLAIN_LINES.match(head):
        return not head.startswith(b"%PDF-") and "\ufffd" not in plain[0].decode(errors="replace")
    return bool(_WIDE_LINE.match(head))


def _encoding_of(head: bytes) -> str:
    # The first character may be an emoji, which shows nothing; a word of the first line does.
    first_line = _FIRST_LINE.match(head)
    word = _WIDE_WORD.match(head, 0, first_line.end() if first_line else len(head))
    return json.detect_encoding(word[1] if word else head[:4])


def _reads_as_text(head: bytes, encoding: str) -> bool:
    """A tenth of random bytes are control codes. A log in a legacy code page has none, and a NUL gap counts as one."""
    text = _NUL_GAP.sub("\0", head.decode(encoding, "replace"))
    oddities = len(_NEVER_PRINTED.findall(text))
    if not encoding.startswith("utf-8"):  # as wide characters, they are often unassigned
        oddities += sum(one == "\ufffd" or not (one.isascii() or one.isprintable()) for one in text)
    return oddities < max(4, len(text) / 32)

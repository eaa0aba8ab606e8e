"""Cuts binary files into records: TensorBoard's, W&B's, SwanLab's and Parquet. A database's come as pages.

A framer is stored in its stream's cursor, so its tag and its fields are part of the stored format. Each has `feed`,
which takes the next bytes; `flush`, for the end of the file; and `rewound`, which returns the framer as it was before
the unfinished record, and how many bytes it has been fed since.
"""

import re
import struct
from collections.abc import Iterator
from typing import Generic, Literal, TypeVar
from zlib import crc32

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

MAX_RECORD_BYTES = 8 * 2**20  # only pictures and sound come near it, and a torn record waits in memory
WANDB_SIGNATURE = b":W&B\xe1\xbe"
SWANLAB_SIGNATURE, SWANLAB_VERSION = b":SWL\xd6\xe1", 2
PARQUET_SIGNATURE = b"PAR1"
MAX_PARQUET_BYTES = 32 * 2**20  # one step's completions take a few MiB at most, and the file waits in memory


class Frames(Struct, frozen=True, array_like=True):
    """Whole records whose checksums held."""

    kind: str  # names the format that reads them
    payloads: list[bytes]
    damaged: int = 0  # records that were passed over

    def __bool__(self) -> bool:
        return bool(self.payloads or self.damaged)


def refusal(reason: str) -> Frames:
    """Return frames that say why a file is not read, and what to do about it."""
    return Frames("refusal", [reason.encode()])


class DatabaseLayout(Struct, frozen=True):
    """Where a tracker keeps things in its database. Its values are in a table `metrics`, which only grows."""

    kind: str
    columns: frozenset[str]  # of `metrics`, by which the tracker is known
    run: str  # SQL over a row of `metrics`, as are the next three
    name: str
    seconds: str
    values: str  # the last is text, and stands for the row's size
    runs: str  # a query for each run's id, name, state, time of ending, and a number that changes with its settings
    settings: str  # a query for pairs of texts, which takes a run's id


DatabaseRow = TypeVar("DatabaseRow")


class Page(Struct, Generic[DatabaseRow], frozen=True, array_like=True):
    """What one read of a database gives of one run."""

    run_id: str
    settings: list[tuple[str, str]]  # only when they have changed
    rows: list[DatabaseRow]
    state: str  # only after the last row


def pages_in(frames: Frames, kind: type[Page[DatabaseRow]]) -> Iterator[Page[DatabaseRow] | None]:
    """Yield None for a page with a value of the wrong type, which SQLite lets any column hold."""
    for payload in frames.payloads:
        try:
            yield msgpack.decode(payload, type=kind)
        except (DecodeError, UnicodeDecodeError):
            yield None


_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_LIKE_A_HEADER = re.compile(rb"(?!\0{3})...\0{5}(?!\0{4})....", re.DOTALL)  # of a record within the limit
_LONGEST_SEARCHED_BYTES = 4096  # searching inside every damaged record, however long, would be quadratic


def begins_event_file(head: bytes) -> bool:
    """Tell an event file by its version or by its first checksum. Either will do, as the other may be damaged."""
    if b"\0" not in head[:8]:
        return False
    return b"brain.Event:" in head[:40] or _length_in(head) is not None


class TfRecords(Struct, tag="tfrecords"):
    """Cuts a TensorBoard event file into records: a length, its checksum, the payload, and its checksum."""

    tail: bytearray = bytearray()
    is_lost: bool = False  # since the last good record. A damaged stretch counts once.

    def feed(self, data: bytes) -> Frames:
        from google_crc32c import value as crc32c

        self.tail += data
        if len(self.tail) < _HEADER.size + (_length_in(bytes(self.tail[: _HEADER.size])) or 0):
            return Frames("tensorboard", [])
        data, at, payloads, damaged = bytes(self.tail), 0, [], 0
        lengths: dict[bytes, int | None] = {}  # a file has few distinct headers
        header_bytes, footer_bytes, footer_at, size = _HEADER.size, _FOOTER.size, _FOOTER.unpack_from, len(data)
        while (start := at + header_bytes) <= size:
            if (length := lengths.get(header := data[at:start])) is None:
                length = lengths[header] = _length_in(header)
            if length is not None:
                if (end := start + length) + footer_bytes > size:
                    break
                payload = data[start:end]
                if _masked(crc32c(payload)) == footer_at(data, end)[0]:
                    payloads.append(payload)
                    at, self.is_lost = end + footer_bytes, False
                    continue
                at = end if length > _LONGEST_SEARCHED_BYTES else at
            damaged += not self.is_lost
            found, self.is_lost = _LIKE_A_HEADER.search(data, at + 1), True
            at = found.start() if found else max(at + 1, size - header_bytes + 1)
        del self.tail[:at]
        return Frames("tensorboard", payloads, damaged)

    def flush(self) -> None:
        """Give nothing: a torn tail is a record that its writer had not finished, and no damage."""

    def rewound(self) -> tuple["TfRecords", int]:
        return TfRecords(is_lost=self.is_lost), len(self.tail)


def _length_in(header: bytes) -> int | None:
    """Return the length that a header states, or None if it is cut or damaged, or states more than we keep."""
    from google_crc32c import value as crc32c

    if len(header) < _HEADER.size:
        return None
    length: int
    length, checksum = _HEADER.unpack_from(header)
    return length if length <= MAX_RECORD_BYTES and _masked(crc32c(header[:8])) == checksum else None


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


_FILE_HEADER_BYTES = len(WANDB_SIGNATURE) + 1  # and a version
_BLOCK_BYTES = 32 * 2**10
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, and which part of a record it is
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)


class WandbRecords(Struct, tag="wandb"):
    """Cuts a W&B or SwanLab run file into records. It is a LevelDB log: blocks of 32 KiB of checksummed chunks."""

    tail: bytes = b""
    position: int = 0  # of the tail in the file
    next_chunk: int = _FILE_HEADER_BYTES  # its position, which may lie beyond what has been read
    record: bytearray | None = None  # the parts so far of one that spans blocks
    record_at: int = 0  # where that one begins
    is_lost: bool = False  # since the last good record. A damaged stretch counts once.
    kind: Literal["wandb", "swanlab"] = "wandb"

    def feed(self, data: bytes) -> Frames:
        data, payloads, damaged = self.tail + data, [], 0
        while chunk := self._take_chunk(data):
            part, body = chunk
            is_due = (self.record is None) == (part in (_WHOLE, _FIRST))
            if part is None or not is_due or len(self.record or b"") + len(body) > MAX_RECORD_BYTES:
                damaged += not self.is_lost
                self.record, self.is_lost = None, True
            if part in (_WHOLE, _FIRST):
                self.record, self.is_lost = bytearray(), False
                self.record_at = self.next_chunk - _CHUNK_HEADER.size - len(body)
            if self.record is not None:
                self.record += body
                if part in (_WHOLE, _LAST):
                    payloads.append(bytes(self.record))
                    self.record = None
        taken = min(self.next_chunk - self.position, len(data))
        self.tail, self.position = data[taken:], self.position + taken
        return Frames(self.kind, payloads, damaged)

    def flush(self) -> None:
        """Give nothing: a torn tail is a record that its writer had not finished, and no damage."""

    def rewound(self) -> tuple["WandbRecords", int]:
        if self.record is None:
            return replace(self, tail=b""), len(self.tail)
        before = WandbRecords(position=self.record_at, next_chunk=self.record_at, kind=self.kind)
        return before, self.position + len(self.tail) - self.record_at

    def _take_chunk(self, data: bytes) -> tuple[int | None, bytes] | None:
        """Return the next chunk's part, which is None if it is damaged, and its body; or None until it is whole."""
        if (room := _BLOCK_BYTES - self.next_chunk % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            self.next_chunk, room = self.next_chunk + room, _BLOCK_BYTES
        start = self.next_chunk - self.position + _CHUNK_HEADER.size
        if start > len(data):
            return None
        checksum, length, part = _CHUNK_HEADER.unpack_from(data, start - _CHUNK_HEADER.size)
        size = _CHUNK_HEADER.size + length
        if size > room or not _WHOLE <= part <= _LAST:
            self.next_chunk += room  # only the next block is sure to begin with a chunk
            return None, b""
        if start + length > len(data):
            return None
        self.next_chunk += size
        typed_body = data[start - 1 : start + length]
        return (part, typed_body[1:]) if crc32(typed_body) == checksum else (None, b"")


class ParquetFile(Struct, tag="parquet"):
    """Gathers a Parquet file, which can be read only from its footer, and gives it as one record."""

    so_far: bytearray = bytearray()
    is_done: bool = False

    def feed(self, data: bytes) -> Frames | None:
        if self.is_done:
            return None
        self.so_far += data
        if len(self.so_far) > MAX_PARQUET_BYTES:
            limit = f"{MAX_PARQUET_BYTES // 2**20} MiB"
            return self._end(refusal(f"This Parquet file is larger than {limit}. Save its rows as JSON lines."))
        return self._end(Frames("parquet", [bytes(self.so_far)])) if self._has_footer() else None

    def flush(self) -> Frames | None:
        cut_short = refusal("This Parquet file has no footer. Read it again once it has been written in full.")
        return None if self.is_done else self._end(cut_short)

    def rewound(self) -> tuple["ParquetFile", int]:
        return ParquetFile(is_done=self.is_done), len(self.so_far)

    def _has_footer(self) -> bool:
        """Tell the footer by its NUL, its length and the signature. A completion could hold the last of these."""
        data = self.so_far
        length = int.from_bytes(data[-8:-4], "little")
        return data.endswith(PARQUET_SIGNATURE) and 0 < length <= len(data) - 12 and data[-9] == 0

    def _end(self, frames: Frames) -> Frames:
        self.so_far, self.is_done = bytearray(), True
        return frames


class Refused(Struct, tag="refused"):
    """Passes over a file that we do not read, and says why once."""

    reason: str | None  # until it has been said

    def feed(self, data: bytes) -> Frames | None:
        reason, self.reason = self.reason, None
        return None if reason is None else refusal(reason)

    def flush(self) -> None:
        pass

    def rewound(self) -> tuple["Refused", int]:
        return self, 0


Framer = TfRecords | WandbRecords | ParquetFile | Refused

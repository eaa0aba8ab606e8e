"""Cuts a W&B run file into records. It is a LevelDB log: blocks of 32 KiB, each filled with checksummed chunks."""

import struct
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.sources.frames import MAX_RECORD_BYTES, Frames

SIGNATURE = b":W&B\xe1\xbe"
_FILE_HEADER_BYTES = len(SIGNATURE) + 1  # and a version
_BLOCK_BYTES = 32 * 2**10
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, and which part of a record it is
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)


class WandbRecords(Struct, tag="wandb"):
    tail: bytes = b""
    position: int = 0  # of the tail in the file
    next_chunk: int = _FILE_HEADER_BYTES  # its position, which may lie beyond what has been read
    record: bytearray | None = None  # the parts so far of one that spans blocks
    record_at: int = 0  # where that one begins
    is_lost: bool = False  # since the last good record. A damaged stretch counts once.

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
        return Frames("wandb", payloads, damaged)

    def flush(self) -> None:
        """A torn tail is a record that its writer had not finished, and no damage."""

    def rewound(self) -> tuple["WandbRecords", int]:
        if self.record is None:
            return replace(self, tail=b""), len(self.tail)
        before = WandbRecords(position=self.record_at, next_chunk=self.record_at)
        return before, self.position + len(self.tail) - self.record_at

    def _take_chunk(self, data: bytes) -> tuple[int | None, bytes] | None:
        """Its part, which is None if it is damaged, and its body. None until all of it is there."""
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

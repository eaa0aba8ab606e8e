"""Cuts a TensorBoard event file into records: a length, its checksum, the payload, and the payload's checksum."""

import re
import struct

from msgspec import Struct

from rollwatch.daemon.sources.frames import MAX_RECORD_BYTES, Frames

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_LIKE_A_HEADER = re.compile(rb"(?!\0{3})...\0{5}(?!\0{4})....", re.DOTALL)  # of a record within the limit
_LONGEST_SEARCHED_BYTES = 4096  # searching inside every damaged record, however long, would be quadratic


def begins_event_file(head: bytes) -> bool:
    """Either sign will do, since the other may be damaged."""
    if b"\0" not in head[:8]:
        return False
    return b"brain.Event:" in head[:40] or _length_in(head) is not None


class TfRecords(Struct, tag="tfrecords"):
    tail: bytearray = bytearray()
    is_lost: bool = False  # since the last good record. A damaged stretch counts once.

    def feed(self, data: bytes) -> Frames:
        from google_crc32c import value as crc32c

        self.tail += data
        if len(self.tail) < _HEADER.size + (_length_in(bytes(self.tail[: _HEADER.size])) or 0):
            return Frames("tensorboard", [])
        data, at, payloads, damaged = bytes(self.tail), 0, [], 0
        lengths: dict[bytes, int | None] = {}  # a file has few distinct headers
        while (start := at + _HEADER.size) <= len(data):
            if (length := lengths.get(header := data[at:start])) is None:
                length = lengths[header] = _length_in(header)
            if length is not None:
                if (end := start + length) + _FOOTER.size > len(data):
                    break
                payload = data[start:end]
                if _masked(crc32c(payload)) == _FOOTER.unpack_from(data, end)[0]:
                    payloads.append(payload)
                    at, self.is_lost = end + _FOOTER.size, False
                    continue
                at = end if length > _LONGEST_SEARCHED_BYTES else at
            damaged += not self.is_lost
            found, self.is_lost = _LIKE_A_HEADER.search(data, at + 1), True
            at = found.start() if found else max(at + 1, len(data) - _HEADER.size + 1)
        del self.tail[:at]
        return Frames("tensorboard", payloads, damaged)

    def flush(self) -> None:
        """A torn tail is a record that its writer had not finished, and no damage."""

    def rewound(self) -> tuple["TfRecords", int]:
        return TfRecords(is_lost=self.is_lost), len(self.tail)


def _length_in(header: bytes) -> int | None:
    """None if the header is cut or damaged, or announces more than we would keep."""
    from google_crc32c import value as crc32c

    if len(header) < _HEADER.size:
        return None
    length: int
    length, checksum = _HEADER.unpack_from(header)
    return length if length <= MAX_RECORD_BYTES and _masked(crc32c(header[:8])) == checksum else None


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

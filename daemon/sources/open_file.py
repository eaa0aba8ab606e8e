"""One physical file: our place in it, and the proof that it is still the file we were reading.

An inode is not that proof, since a new file reuses it. Nor is the head, since logs share a banner. So a file is
known by a hash of its head together with a hash of the bytes just before our place.
"""

import errno
import os
import stat
from typing import Annotated
from zlib import crc32

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from rollwatch.daemon.sources.framing import LineSplitter

_HASHED_BYTES = 1024
_NUL_GAP = b"\0" * 16  # longer than any run of NULs in UTF-16 or UTF-32 text
_NUL_PATIENCE_SECONDS = 1.0


class Fingerprint(Struct, frozen=True):
    inode: int
    offset: Annotated[int, Meta(ge=0, le=2**62)] = 0
    head_hash: int = 0
    tail_hash: int = 0

    def fits(self, fd: int) -> bool:
        span = min(self.offset, _HASHED_BYTES)
        hashes = crc32(os.pread(fd, span, 0)), crc32(os.pread(fd, span, self.offset - span))
        return hashes == (self.head_hash, self.tail_hash)


class ReadPosition(Struct):
    mark: Fingerprint
    splitter: LineSplitter = field(default_factory=LineSplitter)
    modified_ns: int = 0
    grew_at: float = 0.0
    may_be_copy: bool = False  # copytruncate can cut a line, which the next file then finishes
    is_overtaken: bool = False  # it has been rotated away, and a newer file has been read from
    withheld_bytes: Annotated[int, Meta(ge=0, le=2**26)] = 0  # those before the mark that the splitter needs again

    @property
    def is_inside_a_line(self) -> bool:
        return bool(self.splitter.partial) or (self.withheld_bytes > 0 and self.splitter.framer is None)

    def for_storage(self) -> "ReadPosition":
        """Return the position before any half line, which is read again. Half a secret has no shape to be masked by."""
        splitter, held_bytes = self.splitter.rewound()
        if held_bytes > self.mark.offset:  # the line began in a file that has been rotated away
            return replace(self, splitter=self.splitter.masked())
        return replace(self, splitter=splitter, withheld_bytes=self.withheld_bytes + held_bytes)


class TruncatedError(Exception):
    """The bytes before our place are no longer the ones that we read."""


class OpenFile:
    def __init__(self, place: ReadPosition, fd: int | None = None) -> None:
        self.place = place
        self.fd = fd
        self.behind_bytes = 0
        self._nuls_since: float | None = None

    @property
    def awaits_nuls(self) -> bool:
        return self._nuls_since is not None

    def has_grown(self) -> bool:
        try:
            return (fd := self.fd) is not None and os.fstat(fd).st_size > self.place.mark.offset
        except OSError:
            return True  # so that a poll meets the error

    def read(self, fd: int, most_bytes: int, now: float) -> bytes:
        """The next bytes. They come in one read with the bytes before them, so a rewrite cannot slip between."""
        place, mark = self.place, self.place.mark
        span = min(mark.offset, _HASHED_BYTES)
        status, head = os.fstat(fd), os.pread(fd, _HASHED_BYTES, 0)
        window = os.pread(fd, span + most_bytes, mark.offset - span)
        if (crc32(head[:span]), crc32(window[:span])) != (mark.head_hash, mark.tail_hash):
            raise TruncatedError
        if place.withheld_bytes:
            place.splitter.feed(os.pread(fd, place.withheld_bytes, max(mark.offset - place.withheld_bytes, 0)))
            place.withheld_bytes = 0
        end = self._before_fresh_nuls(window, span, now) if len(window) < span + most_bytes else len(window)
        self.behind_bytes = max(status.st_size - (mark.offset - span + len(window)), 0)
        place.modified_ns = status.st_mtime_ns
        if end == span:
            return b""
        head_hash = crc32(window[: min(end, _HASHED_BYTES)]) if mark.offset < _HASHED_BYTES else mark.head_hash
        tail_hash = crc32(window[max(end - _HASHED_BYTES, 0) : end])
        place.mark, place.grew_at = Fingerprint(status.st_ino, mark.offset + end - span, head_hash, tail_hash), now
        return window[span:end]

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            try:
                os.close(fd)
            except OSError:
                return  # a stale handle is closed all the same

    def _before_fresh_nuls(self, window: bytes, start: int, now: float) -> int:
        """Return how far to read. NFS can show NULs where data is about to appear, so a fresh gap is read again."""
        gap = window.find(_NUL_GAP, start) if b"\0" in window else -1
        if gap >= 0 and self._nuls_since is None:
            self._nuls_since = now
        if gap >= 0 and self._nuls_since is not None and now - self._nuls_since < _NUL_PATIENCE_SECONDS:
            return gap
        self._nuls_since = None
        return len(window)


def open_log(path: str) -> int:
    # Without O_NONBLOCK, opening a FIFO would wait for a writer.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return fd


def open_if_fits(path: str, mark: Fingerprint) -> int | None:
    try:
        fd = open_log(path)
    except FileNotFoundError:
        return None
    fits = False
    try:
        fits = mark.fits(fd)
    finally:
        if not fits:
            os.close(fd)
    return fd if fits else None

"""Reads again what a cursor has passed, as far as its files are still there."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from msgspec import msgpack

from rollwatch.daemon.sources import rotation
from rollwatch.daemon.sources.file import FileCursor
from rollwatch.daemon.sources.file_series import SeriesCursor
from rollwatch.daemon.sources.framing import Block, LineSplitter
from rollwatch.daemon.sources.open_file import Fingerprint, open_if_fits
from rollwatch.daemon.sources.places import is_series, path_of
from rollwatch.daemon.sources.whole import CHUNK_BYTES

PastFile = tuple[int, int]  # a descriptor, and how many of its bytes were read


def marks_of(cursor: bytes) -> list[Fingerprint]:
    """The files that a cursor has been through, oldest first."""
    saved = msgpack.decode(cursor, type=FileCursor) if cursor else FileCursor()
    return [*saved.finished, *(place.mark for place in (*saved.former, saved.current) if place)]


def inodes_of(stream: str, cursor: bytes) -> list[int]:
    """Of the files that a stream is being read from."""
    if cursor and is_series(stream):
        return [place.mark.inode for place in msgpack.decode(cursor, type=SeriesCursor).places.values()]
    return [mark.inode for mark in marks_of(cursor)[-1:]]


def open_past(path: str, cursor: bytes, stack: ExitStack) -> list[PastFile]:
    """The latest files, back to the first that is gone."""
    files: list[PastFile] = []
    with suppress(OSError):
        for mark in reversed([mark for mark in marks_of(cursor) if mark.offset]):
            fd = rotation.open_moved(path, mark)
            if fd is None and (fd := open_if_fits(path, mark)) is None:
                break
            stack.callback(os.close, fd)
            files.insert(0, (fd, mark.offset))
    return files


def open_latest(stream: str, cursor: bytes, stack: ExitStack) -> list[PastFile]:
    """The file that a stream was last read from, if it is still there."""
    if not (cursor and is_series(stream)):
        return open_past(path_of(stream), cursor, stack)[-1:]
    for name, place in list(msgpack.decode(cursor, type=SeriesCursor).places.items())[-1:]:
        if (fd := open_if_fits(f"{path_of(stream)}/{os.fsdecode(name)}", place.mark)) is not None:
            stack.callback(os.close, fd)
            return [(fd, place.mark.offset)]
    return []


def read_past(files: list[PastFile]) -> Iterator[tuple[Block, int]]:
    """Blocks of whole lines, each with the number of bytes that it took."""
    for fd, size in files:
        splitter = LineSplitter()
        for start in range(0, size, CHUNK_BYTES):
            data = os.pread(fd, min(CHUNK_BYTES, size - start), start)
            yield splitter.feed(data), len(data)
        if splitter.holds_whole_document():
            yield splitter.flush(), 0

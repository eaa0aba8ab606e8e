"""Reads again what a cursor has passed, as far as its files are still there. It may block."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import msgpack

from rollwatch.daemon.sources.file import FileCursor
from rollwatch.daemon.sources.file_series import SeriesCursor
from rollwatch.daemon.sources.framing import Block, LineSplitter
from rollwatch.daemon.sources.open_file import Fingerprint, open_if_fits
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.sources.whole import CHUNK_BYTES


def current_files(stream: StreamId, cursor: bytes) -> dict[str, Fingerprint]:
    """Return the files that a stream is being read from, by path, with the latest last."""
    if not (cursor and stream.is_on_disk) or stream.run_id is not None:
        return {}
    if stream.series:
        places = msgpack.decode(cursor, type=SeriesCursor).places
        return {f"{stream.path}/{os.fsdecode(name)}": place.mark for name, place in places.items()}
    place = msgpack.decode(cursor, type=FileCursor).current
    return {stream.path: place.mark} if place else {}


def bytes_still_there(stream: StreamId, cursor: bytes) -> int | None:
    """Return how much of what was read a fresh start would read again, or None if a file is gone or has changed."""
    marks = current_files(stream, cursor)
    with suppress(OSError):
        for path, mark in marks.items():
            if (fd := open_if_fits(path, mark)) is None:
                return None
            os.close(fd)
        if stream.is_on_disk:
            return sum(marks[path].offset if path in marks else os.stat(path).st_size for path in stream.files())
    return None


def blocks_before(stream: StreamId, cursor: bytes) -> Iterator[Block]:
    """Yield the blocks of the latest file, up to the cursor. There are none if the file is gone."""
    for path, mark in list(current_files(stream, cursor).items())[-1:]:
        if (fd := open_if_fits(path, mark)) is None:
            return
        with open(fd, "rb") as file:
            splitter = LineSplitter()
            for start in range(0, mark.offset, CHUNK_BYTES):
                yield splitter.feed(file.read(min(CHUNK_BYTES, mark.offset - start)))
        if splitter.holds_whole_document():
            yield splitter.flush()

"""Reads a log once, from start to end, plain or gzipped."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.sources.framing import Block, LineSplitter
from rollwatch.daemon.sources.stream_id import STDIN

CHUNK_BYTES = 2**20
_USUAL_LINE_BYTES = 2**15
_GZIP_MAGIC = b"\x1f\x8b"


def read_whole(path: str, chunk_bytes: int = CHUNK_BYTES) -> Iterator[tuple[Block, int]]:
    """Yield the blocks of a file, each with the number of the file's bytes that it took."""
    splitter, position = LineSplitter(), 0
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := stream.read(_to_end_of_line(file, chunk_bytes) if stream is file else chunk_bytes):
                before, position = position, file.tell() if file.seekable() else 0
                yield splitter.feed(chunk), position - before
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"cannot read {path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    yield splitter.flush(), 0


def _to_end_of_line(file: BinaryIO, least_bytes: int) -> int:
    """Return how much to read so as to end with a line, which spares the splitter a copy of the chunk."""
    if not file.seekable():
        return least_bytes
    return least_bytes + os.pread(file.fileno(), _USUAL_LINE_BYTES, file.tell() + least_bytes).find(b"\n") + 1


def read_lines(path: str) -> Iterator[str]:
    """Yield the lines of a file, without their newlines. A binary file has none."""
    for block, _ in read_whole(path):
        if isinstance(block, bytes):
            yield from (line.decode(errors="replace") for line in block.splitlines())


def written_at(path: str) -> float | None:
    with suppress(OSError):
        return None if path == STDIN else os.stat(path).st_mtime
    return None

"""Reads a log once, from start to end, plain or gzipped."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.sieve import Sifted, sift
from rollwatch.daemon.sources.lines import LineSplitter

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

STDIN = Path("-")
_CHUNK_BYTES = 512 * 2**10
_GZIP_MAGIC = b"\x1f\x8b"
_WORTH_A_PROCESS_BYTES = 32 * 2**20

OnRead = Callable[[int], None]
_Piece = tuple[Sifted, int]  # with how much of the file has been read


def read_whole(path: Path, on_read: OnRead | None = None) -> Iterator[Sifted]:
    for sifted, position in _sifted_elsewhere(path) if _is_worth_a_process(path) else _sifted(path):
        yield sifted
        if on_read:
            on_read(position)


def _sifted(path: Path) -> Iterator[_Piece]:
    splitter, position = LineSplitter(), 0
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := stream.read(_CHUNK_BYTES):
                position = file.tell() if file.seekable() else 0
                yield sift(splitter.feed(chunk)), position
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"cannot read {path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    yield sift(splitter.flush()), position


def _is_worth_a_process(path: Path) -> bool:
    """Sifting is a third to a half of the work, and a second core can do it meanwhile."""
    with suppress(OSError):
        return path != STDIN and path.stat().st_size > _WORTH_A_PROCESS_BYTES and (os.cpu_count() or 1) > 1
    return False


def _sifted_elsewhere(path: Path) -> Iterator[_Piece]:
    import multiprocessing

    ours, theirs = multiprocessing.Pipe()
    sifter = multiprocessing.get_context("fork").Process(target=_send_sifted, args=(path, ours, theirs), daemon=True)
    sifter.start()
    theirs.close()
    try:
        while isinstance(piece := ours.recv(), tuple):
            yield piece
    except EOFError:
        piece = f"cannot read {path}: the process that reads it has died"
    finally:
        ours.close()
        sifter.join()
    if piece is not None:
        raise UserError(piece)


def _send_sifted(path: Path, parents_end: "Connection", pipe: "Connection") -> None:
    """The pieces, and then None or what went wrong."""
    parents_end.close()
    with suppress(OSError, KeyboardInterrupt):  # the parent has gone, or is about to
        fault = None
        try:
            for sifted, position in _sifted(path):
                pipe.send((replace(sifted, lines=list(sifted.lines)), position))
        except UserError as error:
            fault = str(error)
        pipe.send(fault)

"""Plays whole files through a pipeline, from their first byte to their last."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.sieve import Sifted, sift
from rollwatch.daemon.runs.pipeline import Piece, Pipeline
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.whole import CHUNK_BYTES, STDIN, read_whole, written_at
from rollwatch.processors.events import Arrival

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_WORTH_A_PROCESS_BYTES = 32 * 2**20
_SMALLEST_CHUNK_BYTES = 8 * 2**10
_LATEST_FILES = 64


class Read(NamedTuple):
    lines: Sifted
    file_bytes: int
    begins_file: bool = False


_Pieces = Generator[Read, None, None]


def play(
    pipeline: Pipeline, paths: Sequence[str], *, chunk_bytes: int = CHUNK_BYTES, may_fork: bool = False
) -> Generator[int, None, None]:
    """Yields after each round of reads, with the number of bytes that it took."""
    chunk_bytes = max(chunk_bytes // len(paths), _SMALLEST_CHUNK_BYTES)
    with ExitStack() as stack:
        pieces = [
            _sifted_elsewhere(path) if may_fork and _is_worth_a_process(path) else _sifted(path, chunk_bytes)
            for path in paths
        ]
        readers = [stack.enter_context(closing(reader)) for reader in pieces]
        yield from play_from(pipeline, readers, list(map(last_written, paths)))


def play_from(pipeline: Pipeline, readers: Sequence[Iterator[Read]], times: Sequence[float | None]) -> Iterator[int]:
    streams = pipeline.state.streams
    while wanted := [number for number in pipeline.wanted() if streams[number].lane.has_more]:
        pieces, taken = [], 0
        for number in wanted:
            if (read := next(readers[number], None)) is None:
                pieces.append(Piece(number, sift(b""), written_at=times[number]))
            else:
                arrival, taken = Arrival(0.0, read.lines.size_bytes, live=False), taken + read.file_bytes
                pieces.append(Piece(number, read.lines, arrival, times[number], read.begins_file, has_more=True))
        pipeline.feed(pieces)
        yield taken


def last_written(stream: str) -> float | None:
    return max(filter(None, map(written_at, places.files_of(stream)[-_LATEST_FILES:])), default=None)


def _sifted(stream: str, chunk_bytes: int = CHUNK_BYTES) -> _Pieces:
    for path in places.files_of(stream):
        for number, (block, file_bytes) in enumerate(read_whole(path, chunk_bytes)):
            yield Read(sift(own_secrets.removed_from(block)), file_bytes, begins_file=not number)


def _is_worth_a_process(path: str) -> bool:
    """Sifting is a third to a half of the work, and a second core can do it meanwhile."""
    with suppress(OSError):
        return path != STDIN and os.stat(path).st_size > _WORTH_A_PROCESS_BYTES and (os.cpu_count() or 1) > 1  # noqa: PTH116
    return False


def _sifted_elsewhere(path: str) -> _Pieces:
    import multiprocessing

    ours, theirs = multiprocessing.Pipe()
    sifter = multiprocessing.get_context("fork").Process(target=_send_sifted, args=(path, ours, theirs), daemon=True)
    sifter.start()
    theirs.close()
    try:
        while isinstance(piece := ours.recv(), Read):
            yield piece
    except EOFError:
        piece = f"cannot read {path}: the process that reads it has died"
    finally:
        ours.close()
        sifter.join()
    if piece is not None:
        raise UserError(piece)


def _send_sifted(path: str, parents_end: "Connection", pipe: "Connection") -> None:
    """The pieces, and then None or what went wrong."""
    parents_end.close()
    with suppress(OSError, KeyboardInterrupt):  # the parent has gone, or is about to
        fault = None
        try:
            for read in _sifted(path):
                pipe.send(read._replace(lines=replace(read.lines, lines=list(read.lines.lines))))
        except UserError as error:
            fault = str(error)
        pipe.send(fault)

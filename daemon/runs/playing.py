"""Plays whole files through a pipeline, from their first byte to their last."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.sieve import Sifted, sift
from rollwatch.daemon.runs.pipeline import Piece, Pipeline
from rollwatch.daemon.sources.whole import CHUNK_BYTES, STDIN, read_whole, written_at
from rollwatch.processors.events import Arrival

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_WORTH_A_PROCESS_BYTES = 32 * 2**20
_SMALLEST_CHUNK_BYTES = 8 * 2**10

_Pieces = Generator[tuple[Sifted, int], None, None]  # each with the number of the file's bytes that it took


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
        yield from play_from(pipeline, readers, [written_at(path) for path in paths])


def play_from(
    pipeline: Pipeline, readers: Sequence[Iterator[tuple[Sifted, int]]], times: Sequence[float | None]
) -> Iterator[int]:
    streams = pipeline.state.streams
    while wanted := [number for number in pipeline.wanted() if streams[number].lane.has_more]:
        pieces, taken = [], 0
        for number in wanted:
            sifted, file_bytes = next(readers[number], (None, 0))
            taken += file_bytes
            arrival = None if sifted is None else Arrival(0.0, sifted.size_bytes, live=False)
            pieces.append(Piece(number, sifted or sift(b""), arrival, times[number], has_more=sifted is not None))
        pipeline.feed(pieces)
        yield taken


def _sifted(path: str, chunk_bytes: int = CHUNK_BYTES) -> _Pieces:
    for block, file_bytes in read_whole(path, chunk_bytes):
        yield sift(block), file_bytes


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
        while isinstance(piece := ours.recv(), tuple):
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
            for sifted, file_bytes in _sifted(path):
                pipe.send((replace(sifted, lines=list(sifted.lines)), file_bytes))
        except UserError as error:
            fault = str(error)
        pipe.send(fault)

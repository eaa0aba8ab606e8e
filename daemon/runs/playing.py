"""Plays whole files through a pipeline, from their first byte to their last."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from rollwatch.daemon.formats.prefilter import Filtered, prefilter
from rollwatch.daemon.runs.pipeline import Piece, Pipeline
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.whole import CHUNK_BYTES, read_whole, written_at
from rollwatch.processors.events import Arrival

_SMALLEST_CHUNK_BYTES = 8 * 2**10
_LATEST_FILES = 64


class Read(NamedTuple):
    lines: Filtered
    file_bytes: int
    begins_file: bool = False


def play(pipeline: Pipeline, paths: Sequence[str], *, chunk_bytes: int = CHUNK_BYTES) -> Generator[int, None, None]:
    """Yields after each round of reads, with the number of bytes that it took."""
    chunk_bytes = max(chunk_bytes // len(paths), _SMALLEST_CHUNK_BYTES)
    with ExitStack() as stack:
        readers = [stack.enter_context(closing(_sifted(path, chunk_bytes))) for path in paths]
        yield from play_from(pipeline, readers, list(map(last_written, paths)))


def play_from(pipeline: Pipeline, readers: Sequence[Iterator[Read]], times: Sequence[float | None]) -> Iterator[int]:
    streams = pipeline.state.streams
    while wanted := [number for number in pipeline.wanted() if streams[number].lane.has_more]:
        pieces, taken = [], 0
        for number in wanted:
            if (read := next(readers[number], None)) is None:
                pieces.append(Piece(number, prefilter(b""), written_at=times[number]))
            else:
                arrival, taken = Arrival(0.0, read.lines.size_bytes, live=False), taken + read.file_bytes
                pieces.append(Piece(number, read.lines, arrival, times[number], read.begins_file, has_more=True))
        pipeline.feed(pieces)
        yield taken


def last_written(stream: str) -> float | None:
    return max(filter(None, map(written_at, places.files_of(stream)[-_LATEST_FILES:])), default=None)


def _sifted(stream: str, chunk_bytes: int) -> Generator[Read, None, None]:
    for path in places.files_of(stream):
        for number, (block, file_bytes) in enumerate(read_whole(path, chunk_bytes)):
            yield Read(prefilter(block), file_bytes, begins_file=not number)

"""Reads a log once, from start to end, for the commands that do not follow it."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rollwatch.daemon.config import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.decoder import Decoder, DecoderState
from rollwatch.daemon.formats.keys import as_number
from rollwatch.daemon.formats.lines import LineSplitter
from rollwatch.daemon.formats.mappings import clean_text
from rollwatch.daemon.pipeline import OnError, Pipeline, PipelineState
from rollwatch.processors.events import Arrival, EndOfInput, Record, Validation
from rollwatch.processors.ledger import Ledger
from rollwatch.processors.state import RunState

STDIN = Path("-")
_CHUNK_BYTES = 256 * 2**10
_GZIP_MAGIC = b"\x1f\x8b"

OnRead = Callable[[int], None]


def read_blocks(path: Path, on_read: OnRead | None = None) -> Iterator[bytes]:
    """Blocks of whole lines. `on_read` is told how many bytes of the file have been read."""
    splitter = LineSplitter()
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := stream.read(_CHUNK_BYTES):
                yield splitter.feed(chunk)
                if on_read and file.seekable():
                    on_read(file.tell())
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"cannot read {path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    yield splitter.flush()


def replay(
    path: Path,
    name: str,
    config: Config,
    *,
    ledger: Ledger | None = None,
    on_read: OnRead | None = None,
    on_error: OnError | None = None,
) -> Pipeline:
    pipeline = Pipeline(PipelineState(name, clean_text(str(path)), run=RunState(ledger=ledger)), config, on_error)
    for block in read_blocks(path, on_read):
        pipeline.feed(block, Arrival(time=0.0, size_bytes=len(block), live=False))
    pipeline.apply(EndOfInput())
    return pipeline


def logged_rows(path: Path) -> Iterator[tuple[int | None, dict[str, float | None]]]:
    """Each logged line's step, and its values under the trainer's own keys."""
    decoder, previous = Decoder(DecoderState()), None
    for block in read_blocks(path):
        for event in decoder.decode(block):
            # One line can be both a record and a validation.
            if isinstance(event, Record | Validation) and event.fields is not previous:
                previous = event.fields
                yield event.step, {key: as_number(value) for key, value in event.fields.items()}

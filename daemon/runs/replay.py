"""Plays a whole log through the pipeline, for the commands that do not follow it."""

from collections.abc import Iterator
from pathlib import Path

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.decoder import Decoder, DecoderState
from rollwatch.daemon.formats.text.mappings import clean_text
from rollwatch.daemon.runs.pipeline import OnError, Pipeline, PipelineState
from rollwatch.daemon.sources.whole import OnRead, read_whole
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.events import Arrival, EndOfInput, Record, Validation
from rollwatch.processors.ledger import Ledger
from rollwatch.processors.state import RunState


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
    for sifted in read_whole(path, on_read):
        pipeline.feed(sifted, Arrival(time=0.0, size_bytes=sifted.size_bytes, live=False))
    pipeline.apply(EndOfInput())
    return pipeline


def logged_rows(path: Path) -> Iterator[tuple[int | None, dict[str, float | None]]]:
    """Each logged line's step, and its values under the trainer's own keys."""
    decoder, previous = Decoder(DecoderState()), None
    for sifted in read_whole(path):
        for event in decoder.decode(sifted):
            # One line can be both a record and a validation.
            if isinstance(event, Record | Validation) and event.fields is not previous:
                previous = event.fields
                yield event.step, {key: as_number(value) for key, value in event.fields.items()}

"""Finds a decoder's place in a file that is one document, such as a table, whose rows mean nothing without its top."""

import os
from contextlib import ExitStack, suppress
from copy import deepcopy

from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.runs.pipeline import PipelineState, Stream
from rollwatch.daemon.sources.past import open_latest, read_past
from rollwatch.daemon.store.schema import StoredStream
from rollwatch.processors.assembly.items import Row


def find_places(state: PipelineState, stored: list[StoredStream]) -> None:
    """For a run that has lost its memory. What the documents held has been judged already, and is not again."""
    for stream, one in zip(state.streams, stored, strict=True):
        if one.path.startswith(b"/"):
            with suppress(OSError):
                if decoder := _decoder_at(one):
                    stream.decoder = _without_rows_given(decoder, state.run.life.step)


def _decoder_at(stored: StoredStream) -> ParserState | None:
    """None if the file is no document, or is gone."""
    path = os.fsdecode(stored.path)
    decoder = Parser(Stream.of(path, stored.source).decoder, on_error=lambda _: None)  # reported at the time
    with ExitStack() as stack:
        for block, _ in read_past(open_latest(path, stored.cursor, stack)):
            for _ in decoder.decode(prefilter(block)):
                if decoder.state.document is None and not decoder.state.at_start_of_file:
                    return None
    return decoder.state if decoder.state.document else None


def _without_rows_given(decoder: ParserState, last_step: int | None) -> ParserState:
    """A format may hold its last step back until the file pauses, which it may or may not have done by then."""
    paused = deepcopy(decoder)
    steps = {item.step for item in Parser(paused).pause(may_go_on=True) if isinstance(item, Row)}
    return paused if last_step in steps else decoder

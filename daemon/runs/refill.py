"""Gives a run the history that it lacks, by reading its logs again up to where it stands. It announces nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.playing import Read, play_from
from rollwatch.daemon.sources.past import PastFile, read_past
from rollwatch.daemon.store.chunks import FULL_ROWS, Chunk, pack, unpack
from rollwatch.processors.history.entries import Contents, Entry, History, Table
from rollwatch.processors.state import RunState


@dataclass
class Reread:
    state: PipelineState
    chunks: list[Chunk]
    is_whole: bool  # no part of the logs is gone


def reread(state: PipelineState, files: list[list[PastFile]], config: Config) -> Reread:
    """`files` has each stream's. This takes as long as a report would."""
    streams = [Stream(stream.source, replace(stream.info, is_backlog=True)) for stream in state.streams]
    pipeline = Pipeline(PipelineState(state.name, streams), config, lambda *_: None)  # any bug was reported at the time
    readers = [(Read(prefilter(block), size) for block, size in read_past(one)) for one in files]
    chunks, entries, size_bytes = list[Chunk](), list[Entry](), 0
    for taken in play_from(pipeline, readers, [None] * len(files)):
        size_bytes, entries = size_bytes + taken, entries + pipeline.run.take_history()
        if len(entries) >= 4 * FULL_ROWS:
            chunks, entries = chunks + pack(entries), []
    return Reread(pipeline.state, chunks + pack(entries), size_bytes >= state.run.life.bytes_read)


def take_over(state: PipelineState, whole: PipelineState) -> None:
    """Where an older release misread the logs, their count of records and attempts now stands. Alerts stay."""
    run, life, new = state.run, state.run.life, whole.run
    for alert in run.book.alerts:
        is_current = alert.attempt == life.attempt
        alert.attempt = new.life.attempt if is_current else min(alert.attempt, new.life.attempt)
        alert.last_seen += new.observations() - run.observations()
    for name in "records", "attempt_records", "attempt", "step", "step_estimated":
        setattr(life, name, getattr(new.life, name))
    run.signals, run.history, run.trimode, run.samples = new.signals, new.history, new.trimode, new.samples
    run.totals, state.assembly, state.streams = new.totals, whole.assembly, whole.streams


def after_stored(run: RunState, stored: History, part: Reread) -> tuple[Contents, list[Chunk]]:
    """A history of the stored rows that come before what is left of the logs, and then of that."""
    new, attempts = part.state.run, max(run.life.attempt - part.state.run.life.attempt, 0)
    start = min((chunk.attempt + attempts, chunk.first_step) for chunk in part.chunks)
    kept = [row for table in get_args(Table) for row in stored.rows(table) if (row.attempt, row.step) < start]
    before = {table: max(count - new.history.rows.get(table, 0), 0) for table, count in run.history.rows.items()}
    for row in kept:
        before[row.table] = max(before.get(row.table, 0), row.number)

    def shifted(entries: Iterable[Entry]) -> Iterator[Entry]:
        for one in entries:
            attempt = min(one.attempt + attempts, run.life.attempt)
            yield replace(one, number=one.number + before.get(one.table, 0), attempt=attempt)

    rows = before | {table: count + before.get(table, 0) for table, count in new.history.rows.items()}
    chunks = pack(kept) + [packed for chunk in part.chunks for packed in pack(shifted(unpack(chunk)))]
    return Contents(rows, run.history.keys | new.history.keys), chunks

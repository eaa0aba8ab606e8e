"""Reads runs once, for the commands that do not follow them."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.checkpoints import proof
from rollwatch.daemon.checkpoints.search import Search, look
from rollwatch.daemon.config.credentials import secrets_of
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.runs.halves import ReaderFailedError, is_worth_two_processes, play_in_two_processes
from rollwatch.daemon.runs.pipeline import OnError, Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.playing import play
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.whole import read_whole
from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import FULL_ROWS, pack
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.keys import layout_of, step_of
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import Entry, History
from rollwatch.processors.snapshot import RunSnapshot

_DEAD_SECONDS = 3600.0  # a log that has stood still for this long has no time left to speak of

_Player = Callable[[Pipeline, list[str]], Iterator[int]]


@dataclass(frozen=True)
class FoundRun:
    name: str
    paths: list[str]
    streams: list[Stream]


@dataclass(frozen=True)
class Replayed:
    pipeline: Pipeline
    history: History

    def snapshot(self, *, detail: bool) -> RunSnapshot:
        snapshot, state = self.pipeline.snapshot(), self.pipeline.state.run
        written_at = max(stream.info.written_at for stream in self.pipeline.state.streams)
        if written_at and time.time() - written_at > _DEAD_SECONDS:
            snapshot = replace(snapshot, eta_seconds=None)
        if not detail:
            return snapshot
        from rollwatch.processors.history.run_history import take_detail  # most reports never need numpy

        return replace(snapshot, detail=take_detail(self.history, snapshot.signals, state.totals, state.comparisons))


def one_log(path: Path, name: str) -> FoundRun:
    return FoundRun(name, [str(path)], [Stream(clean_text(str(path)), StreamInfo())])


def logged_rows(path: Path) -> Iterator[tuple[int | None, Fields]]:
    """Each row of training or validation, with its own step, in the order of the log."""
    decoder = Parser(ParserState())
    for block, _ in read_whole(str(path)):
        for row in chain.from_iterable(decoder.decode(prefilter(block))):
            if isinstance(row, Row) and ((layout := layout_of(tuple(row.fields))).defining or layout.has_validation):
                yield step_of(row, layout), row.fields


class Replayer:
    """Histories go to a temporary database, so memory stays flat however long a run is."""

    def __init__(self, config: Config, on_error: OnError | None = None, *, keeps_history: bool = True) -> None:
        self._config, self._on_error, self._keeps_history = config, on_error, keeps_history
        self._database = history.temporary_database()
        self._runs = 0
        own_secrets.keep(secrets_of(config))

    def replay(self, run: FoundRun, on_read: Callable[[int], None] | None = None) -> Replayed:
        unread = [
            Stream.of(path, one.source, replace(one.info)) for path, one in zip(run.paths, run.streams, strict=True)
        ]
        replayed = self._replay(run, on_read, keeps_history=self._keeps_history)
        state, jobs = replayed.pipeline.state, [job for job in self._config.jobs if job.is_for(run.name)]
        search = Search.of(state.run, run.paths, jobs, {"run": run.name, "source": state.source})
        if not search.is_empty:
            files = (file for path in run.paths for file in places.files_of(path))  # a pipe cannot be read again
            found, past = look(search), replayed.history
            if found.needs_records and not self._keeps_history and all(Path(file).is_file() for file in files):
                past = self._replay(FoundRun(run.name, run.paths, unread), None, keeps_history=True).history
            replayed.pipeline.apply(proof.judge(search, found, proof.line_of(past) if found.needs_records else []))
        return replayed

    def _replay(self, run: FoundRun, on_read: Callable[[int], None] | None, *, keeps_history: bool) -> Replayed:
        if is_worth_two_processes(run.paths):
            with suppress(ReaderFailedError):
                return self._play(run, partial(play_in_two_processes, config=self._config), on_read, keeps_history)
        return self._play(run, play, on_read, keeps_history)

    def _play(
        self, run: FoundRun, player: _Player, on_read: Callable[[int], None] | None, keeps_history: bool
    ) -> Replayed:
        state = PipelineState(run.name, run.streams)
        pipeline = Pipeline(state, self._config, self._on_error, keeps_history=keeps_history)
        self._runs += 1
        entries: list[Entry] = []
        for file_bytes in player(pipeline, run.paths):
            entries += pipeline.run.take_history()
            if len(entries) >= 4 * FULL_ROWS:
                self._keep(entries)
            if on_read:
                on_read(file_bytes)
        pipeline.end()
        self._keep(entries + pipeline.run.take_history())
        return Replayed(pipeline, history.StoredHistory(self._database, str(self._runs)))

    def _keep(self, entries: list[Entry]) -> None:
        try:
            history.append(self._database, str(self._runs), pack(entries))
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot keep the run's history: {error}; set TMPDIR to a folder with room") from None
        entries.clear()

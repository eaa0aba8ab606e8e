"""Reads runs once, for the commands that do not follow them. It takes the daemon's steps: ingest, group, replay."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.checkpoints import proof
from rollwatch.daemon.checkpoints.search import Search, look
from rollwatch.daemon.config.credentials import secrets_of
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.console.custom import CustomFormat, meanings_of
from rollwatch.daemon.runs.facts import FactFinder, FactsState
from rollwatch.daemon.runs.finding import Findings, last_written
from rollwatch.daemon.runs.grouping import Group, group_logs, name_groups
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.launches import Log
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Read
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.sources.whole import CHUNK_BYTES
from rollwatch.daemon.store import history, stream_log
from rollwatch.daemon.store.chunks import Packer
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.batching import unbatched
from rollwatch.processors.assembly.items import Item, Row
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import History
from rollwatch.processors.incidents.judge import OnError
from rollwatch.processors.key_mapping.layout import layout_of, step_of
from rollwatch.processors.snapshot import RunSnapshot

_DEAD_SECONDS = 3600.0  # a log that has stood still for this long has no time left to speak of
_LONE_CHUNK_BYTES = 4 * CHUNK_BYTES  # fewer, longer batches are quicker, but each of several logs would hold one


@dataclass(frozen=True)
class Replayed:
    pipeline: Pipeline
    history: History
    group: Group | None = None

    def snapshot(self, *, detail: bool) -> RunSnapshot:
        snapshot, state = self.pipeline.snapshot(), self.pipeline.state.run
        written_at = max(stream.written_at for stream in self.pipeline.state.streams)
        if written_at and time.time() - written_at > _DEAD_SECONDS:
            snapshot = replace(snapshot, eta_seconds=None)
        snapshot = replace(snapshot, suggestions=self.group.suggestions if self.group else [])
        if not detail:
            return snapshot
        from rollwatch.processors.history.run_history import take_detail  # most reports never need numpy

        return replace(snapshot, detail=take_detail(self.history, snapshot.signals, state.totals, state.comparisons))


def logged_rows(path: Path) -> Iterator[tuple[int | None, Fields]]:
    """Yield each row of training or validation, with its own step, in the order of the log."""
    for items, _ in Ingest(IngestState()).read_whole(StreamId(str(path))):
        for row in unbatched(items):
            if isinstance(row, Row) and ((layout := layout_of(tuple(row.fields))).defining or layout.has_validation):
                yield step_of(row, layout), row.fields


class Replayer:
    """Reads logs once, through a temporary database, so that memory stays flat however long a run is."""

    def __init__(self, config: Config, on_error: OnError | None = None, *, keeps_history: bool = True) -> None:
        self.on_read: Callable[[int], None] = lambda _: None  # told of the bytes of each read
        self._config, self._on_error, self._keeps_history = config, on_error, keeps_history
        self._database = history.temporary_database()
        self._database.execute(stream_log.TABLE)
        self._stored: dict[StreamId, tuple[str, list[CustomFormat]]] = {}  # each one's key, and how it was parsed
        self._runs = 0
        own_secrets.keep(secrets_of(config))

    def replay_all(self, found: Findings) -> list[Replayed]:
        """Return the runs among these logs, in the order in which the logs were given."""
        runs = self._named(found.logs, found)
        if len(found.logs) > 1:
            runs = self._named([self._with_facts(log, name) for name, group in runs for log in group.logs], found)
        return [self._replay(name, group) for name, group in runs]

    def replay_one(self, path: Path | str, name: str, source: str | None = None) -> Replayed:
        """Read one file as a run of its own."""
        return self._replay(name, group_logs([Log(StreamId(str(path)), source or str(path))])[0])

    def _named(self, logs: list[Log], found: Findings) -> list[tuple[str, Group]]:
        order = {log.id: place for place, log in enumerate(found.logs)}
        groups = sorted(group_logs(logs, self._config.runs), key=lambda one: min(order[log.id] for log in one.logs))
        return list(zip(name_groups(groups, found.kept_folders), groups, strict=True))

    def _with_facts(self, log: Log, name: str) -> Log:
        formats, key, written_at = self._config.formats_for(name), str(len(self._stored)), last_written(log.id)
        finder = FactFinder(FactsState(), log.id, meanings_of(formats))
        for number, items in enumerate(self._parsed(log, formats, CHUNK_BYTES)):
            finder.add(items, written_at or 0.0)
            self._store(stream_log.append, key, {number: stream_log.pack(items)})
        self._stored[log.id] = key, formats
        return replace(log, facts=finder.state.facts)

    def _reads(self, log: Log, name: str) -> Iterator[list[Item]]:
        """Yield a stream's items. A `[[format]]` goes by the run's name, so a join may call for another parse."""
        formats, (key, parsed_with) = self._config.formats_for(name), self._stored.get(log.id, (None, None))
        if key is None or (formats != parsed_with and Path(log.id.path).is_file()):
            return self._parsed(log, formats, CHUNK_BYTES if self._stored else _LONE_CHUNK_BYTES)
        return map(stream_log.unpack, stream_log.read(self._database, key, 0))

    def _parsed(self, log: Log, formats: Sequence[CustomFormat], chunk_bytes: int) -> Iterator[list[Item]]:
        on_error = self._on_error and partial(self._on_error, "decoder")
        ingest = Ingest(IngestState.of(log.id, clean_text(log.source)), formats, on_error)
        for items, size_bytes in ingest.read_whole(log.id, chunk_bytes):
            self.on_read(size_bytes)
            yield items
            del items  # so that the next read reuses their memory

    def _replay(self, name: str, group: Group) -> Replayed:
        replayed, streams = self._judge(name, group, keeps_history=self._keeps_history), [one.id for one in group.logs]
        state, jobs = replayed.pipeline.state, [job for job in self._config.jobs if job.is_for(name)]
        search = Search.of(state.run, streams, jobs, {"run": name, "source": state.source})
        if not search.is_empty:
            found, past = look(search), replayed.history
            can_be_read_again = all(one in self._stored or Path(one.path).is_file() or one.series for one in streams)
            if found.needs_records and not self._keeps_history and can_be_read_again:
                past = self._judge(name, group, keeps_history=True).history
            replayed.pipeline.apply(proof.judge(search, found, proof.line_of(past) if found.needs_records else []))
        return replayed

    def _judge(self, name: str, group: Group, *, keeps_history: bool) -> Replayed:
        state = PipelineState(name, [clean_text(log.source) for log in group.logs], group.streams())
        pipeline = Pipeline(state, self._config, self._on_error, keeps_history=keeps_history)
        reads, times = [self._reads(log, name) for log in group.logs], [last_written(log.id) for log in group.logs]
        self._runs, packer = self._runs + 1, Packer()
        while wanted := [number for number in pipeline.wanted() if state.buffers[number].has_more]:
            taken = ((number, next(reads[number], None)) for number in wanted)
            pipeline.feed([Read(number, items or [], times[number], items is not None) for number, items in taken])
            packer.add(pipeline.run.take_history())
            if packer.chunks:
                self._store(history.append, str(self._runs), packer.take())
        pipeline.end()
        packer.add(pipeline.run.take_history())
        self._store(history.append, str(self._runs), packer.take())
        return Replayed(pipeline, history.StoredHistory(self._database, str(self._runs)), group)

    def _store(self, append: Callable[..., None], key: str, rows: object) -> None:
        try:
            append(self._database, key, rows)
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot keep the run's history: {error}; set TMPDIR to a folder with room") from None

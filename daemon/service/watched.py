"""A run that the daemon watches: its pipeline, and what it takes to bring that back after a crash.

The store holds a snapshot and a journal of the lines read since. A new step costs one small journal entry.
A verdict, or a journal that has grown long, costs a snapshot. So a restart replays little, and no verdict is
left to be reached again under different settings.
"""

from functools import partial

from msgspec import Struct, field

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults, log
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState
from rollwatch.daemon.service.notify.news import Announced
from rollwatch.daemon.sources.reading import Reading
from rollwatch.daemon.store.store import Store, encode
from rollwatch.processors.events import Arrival, EndOfInput, Event, Skipped
from rollwatch.processors.ledger import Ledger
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.state import RunState

_JOURNAL_BYTES = 256 * 2**10


class RunHeader(Struct):
    """The part of a stored run that is read without the rest."""

    name: str
    pattern: bytes  # the source that it was found under
    active_at: float
    is_retired: bool = False  # past retention: only the cursor is left, so that the log is not read again as new


class StoredRun(RunHeader, kw_only=True):
    pipeline: PipelineState
    id: str
    cursor: bytes = b""
    is_history: bool = False  # until we have caught up with a log that was there before us
    announced: Announced = field(default_factory=Announced)

    @classmethod
    def new(cls, run_id: str, name: str, source: str, pattern: bytes, now: float) -> "StoredRun":
        return cls(name, pattern, now, id=run_id, pipeline=PipelineState(name, source, run=RunState(ledger=Ledger())))


class JournalEntry(Struct, frozen=True):
    block: bytes
    arrival: Arrival | None
    begins_file: bool
    lines_cut: int
    cursor: bytes


class WatchedRun:
    def __init__(self, key: str, stored: StoredRun, config: Config, faults: Faults) -> None:
        self.key, self.stored = key, stored
        self.is_caught_up = self.has_been_read = False
        self.behind_bytes = 0
        self.read_error: str | None = None
        self.reading_since: float | None = None
        self._faults = faults
        self._entries: list[bytes] = []
        self._journal_bytes = 0
        self._needs_snapshot = True
        self._snapshot: RunSnapshot | None = None
        self._skips_logged = set(self.state.skipped)
        self.configure(config)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def state(self) -> RunState:
        return self.stored.pipeline.run

    @property
    def is_dirty(self) -> bool:
        return self._needs_snapshot or bool(self._entries)

    def configure(self, config: Config) -> None:
        if self.state.ledger is not None:
            self.state.ledger.most_rows = config.limits.dashboard_rows
        self.pipeline = Pipeline(self.stored.pipeline, config, partial(self._faults.record, run=self.name))
        self.touch()

    def restore(self, entries: list[JournalEntry]) -> None:
        for entry in entries:
            self._play(entry)
        self._needs_snapshot = bool(entries)

    def take(self, reading: Reading, now: float) -> None:
        self.behind_bytes, was_caught_up = reading.behind_bytes, self.is_caught_up
        self.is_caught_up = not reading.behind_bytes
        if reading.error and reading.error != self.read_error:
            log.warning("read_failed", run=self.name, source=self.stored.pipeline.source, error=reading.error)
        self.read_error = reading.error
        self.has_been_read |= reading.written_at is not None
        arrival = None
        if reading.size_bytes or reading.block:
            time = now if was_caught_up else min(reading.written_at or now, now)
            arrival = Arrival(time, reading.size_bytes, live=was_caught_up)
        cursor = reading.cursor or self.stored.cursor
        if arrival or reading.lines_cut or cursor != self.stored.cursor:
            self._record(JournalEntry(reading.block, arrival, reading.begins_file, reading.lines_cut, cursor))
        if reading.ended:
            self.apply(EndOfInput())

    def tick(self, now: float, idle_seconds: float) -> None:
        state, life = self.state, self.state.life
        before = state.book.changes, life.state
        if life.last_arrival is None or now - life.last_arrival < idle_seconds or self.stored.is_history:
            self.pipeline.tick(now, self.read_error)
        if life.last_arrival is not None and now - life.last_arrival >= idle_seconds:
            self.pipeline.run.abandon()
        if (state.book.changes, life.state) != before:
            self.touch()

    def apply(self, event: Event) -> None:
        self.pipeline.apply(event)
        self.touch()

    def touch(self) -> None:
        """Something has changed that replaying the journal would not bring back."""
        self._needs_snapshot, self._snapshot, self._entries = True, None, []

    def stage(self, store: Store) -> None:
        if self._needs_snapshot or (self._entries and store.failure):
            store.put("run", self.key, self.stored)
            self._journal_bytes = 0
        else:
            for entry in self._entries:
                store.append(self.key, entry)
        self._needs_snapshot, self._entries = False, []

    def snapshot(self) -> RunSnapshot:
        self._snapshot = self._snapshot or self.pipeline.snapshot()
        return self._snapshot

    def _record(self, entry: JournalEntry) -> None:
        self._play(entry)
        self._journal_bytes += len(entry.block) + len(entry.cursor)
        if self._journal_bytes > _JOURNAL_BYTES:
            self.touch()
        elif not self._needs_snapshot:
            self._entries.append(encode(entry))
        for reason in self.state.skipped.keys() - self._skips_logged:
            self._skips_logged.add(reason)
            log.warning("line_skipped", run=self.name, reason=reason, note="further ones are only counted")
        if self.state.signals.labels_dropped and "labels" not in self._skips_logged:
            self._skips_logged.add("labels")
            log.warning("label_skipped", run=self.name, reason="too_many_labels", note="further ones are only counted")

    def _play(self, entry: JournalEntry) -> None:
        self.stored.cursor, self._snapshot = entry.cursor, None
        if entry.arrival is not None:
            self.stored.active_at, self.stored.is_retired = max(self.stored.active_at, entry.arrival.time), False
            self.pipeline.feed(entry.block, entry.arrival, begins_file=entry.begins_file)
        self.pipeline.apply(*[Skipped("cut_short")] * entry.lines_cut)

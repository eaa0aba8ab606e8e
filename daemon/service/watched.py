"""A run that the daemon watches. Every change to a run goes through here, so that none is left unsaved."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.logs import log
from rollwatch.daemon.runs import documents, saving
from rollwatch.daemon.runs.pipeline import Piece, Pipeline, PipelineState
from rollwatch.daemon.service.clock import shift_life
from rollwatch.daemon.service.notify.news import News, has_news, is_alive, take_news
from rollwatch.daemon.service.standing import as_behind, with_acknowledgements
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.service.unsaved import Unsaved
from rollwatch.daemon.service.workings import Rest, Workings
from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.store.chunks import Chunk
from rollwatch.daemon.store.schema import (
    Acknowledgement,
    Announced,
    JournalPart,
    RunHeader,
    RunOutline,
    StoredRun,
    StoredStream,
    as_journal_block,
    block_in_journal,
)
from rollwatch.processors.events import Arrival, Event, Skipped
from rollwatch.processors.incidents.alerts import AlertBook
from rollwatch.processors.life import Life
from rollwatch.processors.snapshot import Mute, RunSnapshot
from rollwatch.processors.state import RunState

_PAUSE_SECONDS = 2.0
_BEHIND_SECONDS = 2.0
_VERDICT_SECONDS = 600.0  # an error that has not been judged by then never will be
_EXPECTED_SKIPS = {"repeated", "stray"}  # healthy logs are full of these


class WatchedRun:
    def __init__(
        self, key: str, header: RunHeader, announced: Announced, state: PipelineState | Rest, around: Surroundings
    ) -> None:
        self.key, self.header = key, header
        self.is_caught_up = False
        self.is_delayed = False  # whatever its log says next may have happened long before
        self.behind_bytes = 0
        self.backlog_held_until = 0.0
        self.read_error: str | None = None
        self._witnessed: tuple[int, float] | None = None  # an attempt, and when we last saw it train or end
        self._announced, self._around, self._unsaved = announced, around, Unsaved(around.store, key)
        self._workings = Workings(key, header, state, around, self._changed)
        self._has_been_read = False
        self._behind_since = 0.0
        self._mutes_at_last_news: list[Mute] | None = None
        self._streams_caught_up: set[int] = set()

    @classmethod
    def begin(cls, header: RunHeader, around: Surroundings) -> "WatchedRun":
        run = cls(header.id, header, Announced(), Rest.before_reading(), around)
        run._changed()
        return run

    @classmethod
    async def resume(cls, key: str, known: RunHeader, around: Surroundings) -> "WatchedRun":
        if isinstance(known, RunOutline) and known.view and known.view.conditions == around.conditions:
            run = cls(key, saving.header_of(known), known.announced, Rest.of(known), around)
            run.is_caught_up = True
            return run
        stored, journal = await around.store.load_run(key)
        if stored.memory == saving.NOTHING_READ:
            return cls(key, saving.header_of(stored), stored.announced, Rest.before_reading(), around)
        if (state := saving.remembered(stored)) is None:
            state = await around.store.read_history(key, partial(saving.recalled, stored))
            await asyncio.to_thread(documents.find_places, state, stored.streams)
        run = cls(key, saving.header_of(stored), stored.announced, state, around)
        for parts in journal:
            run._play(parts)
        entries = run.pipeline.run.take_history()
        run._unsaved.add_to_history(entries if stored.memory is None else [])
        run._changed()
        return run

    @property
    def name(self) -> str:
        return self.header.name

    @property
    def source(self) -> str:
        return self._workings.source

    @property
    def pipeline(self) -> Pipeline:
        """Wakes a run that is at rest."""
        return self._workings.pipeline

    @property
    def state(self) -> RunState:
        """For reading. Of a run at rest it is fetched, unlike `life`, `book` and `failed_jobs`."""
        return self._workings.state().run

    @property
    def life(self) -> Life:
        return self._workings.facts.life

    @property
    def book(self) -> AlertBook:
        return self._workings.facts.book

    @property
    def failed_jobs(self) -> dict[str, str]:
        return self._workings.facts.failed_jobs

    @property
    def is_resting(self) -> bool:
        return self._workings.view is not None

    @property
    def is_dirty(self) -> bool:
        return bool(self._unsaved)

    @property
    def witnessed_at(self) -> float | None:
        """When we last saw the latest attempt train or end as it happened. A backlog or a copy shows only the past."""
        return self._witnessed[1] if self._witnessed and self._witnessed[0] == self.life.attempt else None

    @property
    def may_name_a_checkpoint(self) -> bool:
        """Whether the news that is due could name one."""
        has_incident_news = bool(self.book.incidents) and self.book.changes != self._announced.changes
        has_finished = self.life.finishes > self._announced.counts.get("run_finished", 0)
        is_history = self.header.is_backlog and not is_alive(self.life, time.time())
        return (
            self.is_caught_up
            and not is_history
            and (has_incident_news or (has_finished and bool(self.life.saves.whole)))
        )

    def snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        now = time.time()
        snapshot = with_acknowledgements(self._workings.snapshot(is_brief=is_brief), self.header.acknowledged)
        if mutes := self._around.mutes_of(self.name, now):
            snapshot = replace(snapshot, mutes=mutes)
        # A live run is behind for a moment after each burst of lines, which is not worth a word.
        is_behind = not self.is_caught_up and now - self._behind_since > _BEHIND_SECONDS
        return as_behind(snapshot, self.behind_bytes) if is_behind else snapshot

    def rest_if_ended(self, now: float) -> None:
        header, workings = self.header, self._workings
        if not (workings.is_awake and (header.is_retired or _is_over(self.life, now))):
            return
        is_busy = not self.is_caught_up or self.read_error or header.lacks_history or now < workings.awake_until
        if not is_busy and all(stream.path.startswith(b"/") for stream in header.streams):  # a pipe's end is not stored
            self._changed()
            self._report()
            self._stage(workings.rest)

    def is_due_to_wake(self, now: float) -> bool:
        """Whether it rests under another config, or with alerts that its silence should now end."""
        if (view := self._workings.view) is None:
            return False
        has_open_alerts = self._is_idle(now) and (self.book.firing() or self.book.lingering())
        return bool(has_open_alerts) or view.conditions != self._around.conditions

    def wake_briefly(self, now: float) -> None:
        self.revise()
        if not self.header.is_retired:
            self.tick(now)
        self.rest_if_ended(now)

    def acknowledge(self, by_incident: dict[int, Acknowledgement]) -> None:
        kept = {incident.number for incident in self.book.incidents}
        self.header.acknowledged = {n: one for n, one in (self.header.acknowledged | by_incident).items() if n in kept}
        self._changed()
        self._report()

    def shift_clock(self, seconds: float, now: float) -> None:
        if self._workings.is_awake:
            shift_life(self.life, seconds, now)
            self._changed()

    def take(self, readings: Mapping[int, Reading], now: float) -> None:
        """Take one round of reads, by stream."""
        parts = [part for number, reading in readings.items() if (part := self._part(number, reading, now))]
        error = next((reading.error for reading in readings.values() if reading.error), None)
        if error and error != self.read_error:
            log.warning("read_failed", run=self.name, source=self.source, error=error)
        if parts:
            skipped_before = _reasons_skipped(self.pipeline.state.run)
            progress_before = _progress_of(self.state)
            self._play(parts)
            is_live = all(part.is_live for part in parts) and not self.read_error and self._around.is_attentive()
            if is_live and _progress_of(self.state) != progress_before:
                self._witnessed = self.life.attempt, now
            self._unsaved.add_to_journal(parts)
            self._log_skips(_reasons_skipped(self.state) - skipped_before)
        for number, reading in readings.items():
            if reading.unfinished and self.pipeline.glimpse(number, own_secrets.removed_from(reading.unfinished)):
                self._changed()
        if any(reading.ended for reading in readings.values()):
            self.pipeline.end()
            self._changed()
        if not self.is_resting:
            self._unsaved.add_to_history(self.pipeline.run.take_history())
        self._has_been_read |= any(reading.written_at is not None for reading in readings.values())
        self.read_error, self.behind_bytes = error, sum(reading.behind_bytes for reading in readings.values())
        if self.is_caught_up:
            self._behind_since = now
        self.is_caught_up = not any(map(self._lane_has_more, range(len(self.header.streams))))
        if self.is_caught_up and self.header.is_backlog:
            self.tick(now)
        self._report()

    def cannot_be_read(self, error: str) -> None:
        self.read_error, self.is_caught_up = error, True

    def tick(self, now: float, outage: str | None = None) -> None:
        if self.is_resting:
            if self.header.is_backlog or self._announced.held or has_news(self.life, self.book, self._announced):
                self._report()
            return
        book, life = self.pipeline.state.run.book, self.life
        before, is_idle = (book.changes, life.state), self._is_idle(now)
        if now - (life.last_arrival or now) >= _PAUSE_SECONDS and self.pipeline.pause(may_go_on=True):
            self._unsaved.add_to_history(self.pipeline.run.take_history())
            self._changed()
        if not is_idle or self.header.is_backlog:
            self.pipeline.tick(now, self.read_error or outage)
        if is_idle:
            self.pipeline.run.abandon()
        if (book.changes, life.state) != before:
            self._changed()
        self._report()

    def take_news(self, now: float) -> News | None:
        """A backlog is judged once it has all been read."""
        if self.header.is_backlog and now < self.backlog_held_until:
            return None
        ends_backlog = self.header.is_backlog and self._has_been_read
        is_released = bool(self._announced.held) and self._around.mutes_of(self.name, now) != self._mutes_at_last_news
        is_due = ends_backlog or is_released or has_news(self.life, self.book, self._announced)
        if not (self.is_caught_up and is_due):
            return None
        self.header.is_backlog &= not ends_backlog
        mutes = self._mutes_at_last_news = self._around.mutes_of(self.name, now)
        self._changed()
        return take_news(self.state, self._announced, mutes, is_backlog=ends_backlog, now=now)

    def claim_job(self, incident: int, job: str) -> bool:
        """True the first time, since one failure starts a job once."""
        started = self._announced.alert_jobs.setdefault(incident, [])
        if job in started:
            return False
        started.append(job)
        self._changed()
        return True

    def release_job(self, incident: int, job: str) -> None:
        """Let the failure start the job again, since it did not run."""
        if job in (started := self._announced.alert_jobs.get(incident, [])):
            started.remove(job)
            self._changed()

    def note_checkpoints(self, news: Event) -> None:
        was_resting = self.is_resting
        self.pipeline.apply(news)
        self._changed()
        self._report()
        if was_resting:
            self._workings.awake_until = 0.0

    def note_job(self, result: Event, now: float) -> None:
        self.pipeline.apply(result)
        self.header.active_at = now
        self._changed()
        self._report()

    def revise(self, **changes: object) -> None:
        """Change fields of the header, or with none take in a new config. Streams may be added, but never removed."""
        for name, value in changes.items():
            setattr(self.header, name, value)
        self._workings.rebuild()
        self._changed()

    def settle(self) -> None:
        self.header.is_settled = True
        self._changed()

    def absorb(self, other: "WatchedRun") -> None:
        """Another run's logs will be read as part of this one, and what it has announced is no news here."""
        for trigger, count in other._announced.counts.items():
            self._announced.counts[trigger] = self._announced.counts.get(trigger, 0) + count
        self.revise(is_backlog=self.header.is_backlog or other.header.is_backlog or bool(other._announced.incidents))

    def dissolve(self) -> None:
        """Its logs are another run's from now on. Whoever was told of an incident hears that it is closed."""
        self.pipeline.run.close_alerts("run_joined")
        self.is_caught_up = not self.header.is_backlog
        self._report()
        self._around.store.remove_run(self.key)

    def replace_history(self, chunks: list[Chunk] | None) -> None:
        """Take what reading the logs again has given, if anything."""
        if chunks is not None:
            self._unsaved.replace_history(chunks)
        self.revise(lacks_history=False)
        self._report()

    def retire(self, new_id: str) -> None:
        """Forget all but the cursors. Whatever its logs say later is a new run."""
        self._announced = Announced()
        self._workings.rebuild(PipelineState(self.name, []))
        self._unsaved.replace_history([])
        self.revise(id=new_id, acknowledged={}, is_retired=True, is_backlog=False, lacks_history=False)
        self._report()
        self.rest_if_ended(time.time())

    def _is_idle(self, now: float) -> bool:
        return now - (self.life.last_arrival or now) >= self._around.config.limits.idle_hours * 3600

    def _changed(self) -> None:
        self._workings.forget_snapshot()
        self._unsaved.need_document()
        self._around.store.stage_later(self.key, self._stage)

    def _report(self) -> None:
        if self._unsaved:
            self._around.store.stage_later(self.key, self._stage)
        self._around.on_change(self)

    def _stage(self, document: Callable[[Announced], StoredRun] | None = None) -> None:
        if rows_lost := self._unsaved.stage_history():
            self.state.skipped["history_not_saved"] = self.state.skipped.get("history_not_saved", 0) + rows_lost
            self.header.lacks_history = True
            self._workings.forget_snapshot()
        self._unsaved.stage_state(partial(document or self._workings.document, self._announced))

    def _part(self, number: int, reading: Reading, now: float) -> JournalPart | None:
        """None if the read has changed nothing."""
        is_live, has_more = number in self._streams_caught_up and not self.is_delayed, bool(reading.behind_bytes)
        (self._streams_caught_up.discard if has_more else self._streams_caught_up.add)(number)
        has_arrived = bool(reading.size_bytes or reading.block)
        has_moved = reading.cursor not in (b"", self.header.streams[number].cursor)
        if not (has_arrived or has_moved or reading.lines_cut or has_more != self._lane_has_more(number)):
            return None
        return JournalPart(
            stream=number,
            block=as_journal_block(reading.block),
            size_bytes=reading.size_bytes,
            time=None if not has_arrived else now if is_live else min(reading.written_at or now, now),
            is_live=is_live,
            written_at=reading.written_at,
            begins_file=reading.begins_file,
            has_more=has_more,
            lines_cut=reading.lines_cut,
            cursor=reading.cursor if has_moved else None,
        )

    def _lane_has_more(self, number: int) -> bool:
        return not self.is_resting and self.pipeline.state.streams[number].lane.has_more

    def _play(self, parts: list[JournalPart]) -> None:
        header, pieces = self.header, []
        self._workings.forget_snapshot()
        for part in parts:
            stream, arrival = header.streams[part.stream], None
            stream.cursor = part.cursor or stream.cursor
            if part.time is not None:
                arrival = Arrival(part.time, part.size_bytes, part.is_live)
                header.active_at, header.is_retired = max(header.active_at, part.time), False
            lines = prefilter(block_in_journal(part.block))
            pieces.append(Piece(part.stream, lines, arrival, part.written_at, part.begins_file, part.has_more))
        self.pipeline.feed(pieces)
        self.pipeline.apply(*[Skipped("cut_short")] * sum(part.lines_cut for part in parts))

    def _log_skips(self, reasons: set[str]) -> None:
        for reason in reasons - _EXPECTED_SKIPS:
            event = "label_skipped" if reason == "too_many_labels" else "line_skipped"
            log.warning(event, run=self.name, reason=reason, note="further ones are only counted")


def _progress_of(state: RunState) -> tuple[object, ...]:
    """What changes as a run trains or ends, and not while a relaunch loads its model."""
    life = state.life
    return state.observations(), life.bar_step, life.finishes, life.suspect is None


def _reasons_skipped(state: RunState) -> set[str]:
    return {*state.skipped, *["too_many_labels"] * bool(state.signals.labels_dropped)}


def _is_over(life: Life, now: float) -> bool:
    """Whether the run has ended, and time alone will change nothing in it."""
    has_open_error = life.suspect is not None and life.fatal is None
    needed_seconds = _VERDICT_SECONDS if has_open_error else _PAUSE_SECONDS
    return life.state not in ("waiting", "running") and now - (life.last_arrival or now) >= needed_seconds


def open_streams(header: RunHeader) -> dict[str, StoredStream]:
    """The streams that are still the run's, by path."""
    return {os.fsdecode(stream.path): stream for stream in header.streams if not stream.is_closed}

"""A run that the daemon watches: a pipeline over its streams' logs, and a ledger of what people know of it.

The pipeline is most of a run's memory, so a run has none before its first read, and is evicted after its end. Every
change to a run goes through here, so that none is left unsaved.
"""

import time
from collections.abc import Mapping
from copy import deepcopy
from functools import partial

from msgspec.structs import replace

from rollwatch.daemon.logs import log
from rollwatch.daemon.runs import imported, ledger
from rollwatch.daemon.runs.facts import StreamFacts
from rollwatch.daemon.runs.ledger import News, has_news, is_alive, notice_of
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Read
from rollwatch.daemon.service.clock import shift_life
from rollwatch.daemon.service.context import Context
from rollwatch.daemon.service.run_cache import CachedPipeline, RunSummary, pack_snapshot, unpack_snapshot
from rollwatch.daemon.service.stream import WatchedStream
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.chunks import Packer
from rollwatch.daemon.store.schema import Acknowledgement, Ledger, Member, Notice, StoredRun
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import JobResult, Observation
from rollwatch.processors.incidents.alerts import AlertLog
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.lifecycle import Life
from rollwatch.processors.snapshot import Mute, RunSnapshot, Suggestion
from rollwatch.processors.state import RunState

_PAUSE_SECONDS = 2.0
_BEHIND_SECONDS = 2.0
_VERDICT_SECONDS = 600.0  # an error that has not been judged by then never will be
_WAKEFUL_SECONDS = 60.0  # a dead job's children may print on, and each loading costs a cache
_READS_BETWEEN_CACHES = 256  # a restart replays no more than this
_EXPECTED_SKIPS = {"repeated", "stray"}  # healthy logs are full of these
_UNREAD = RunSummary(Life(), AlertLog(), {}, 0, "")


class WatchedRun:
    def __init__(
        self, key: str, stored: StoredRun, streams: list[WatchedStream], summary: RunSummary | None, context: Context
    ) -> None:
        self.key, self.stored, self.streams, self._context = key, stored, streams, context
        self.replays = 0  # how often it has begun again; what was fetched for an earlier one is void
        self.is_grouped = True  # grouping has seen all that its streams have shown
        self.is_joined_by_values = False
        self.suggestions: list[Suggestion] = []
        self.is_delayed = False  # whatever its log says next may have happened long before
        self.read_error: str | None = None
        self._pipeline: Pipeline | None = None
        self._summary = summary if summary and summary.judging == context.judging else None
        self.is_caught_up = self._summary is not None
        self.has_been_read = False  # to its end, since the daemon started; what was cached may be out of date
        self.positions = [stream.stored.reads if self._summary else 0 for stream in streams]
        self._is_in_replay_order = True
        self._is_first_pass = True  # it is taking all its streams side by side from their start
        self._snapshot: bytes | None = None
        self._witnessed: tuple[int, float] | None = None  # an attempt, and when we last saw it train or end
        self._behind_since = self._loaded_until = 0.0
        self._mutes_at_last_news: list[Mute] | None = None
        self._history = Packer()
        self._reads_since_cache = 0
        self._is_changed = False  # in a way that taking the same reads again would not bring back
        self._has_ledger_changed = False
        self._use_formats()

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def speaker(self) -> WatchedStream:
        """The stream that stands for the run."""
        return self.streams[self._pipeline.state.speaker if self._pipeline else (self._summary or _UNREAD).speaker]

    @property
    def source(self) -> str:
        return self.speaker.stored.source

    @property
    def state(self) -> RunState:
        """Return the state, for reading. An evicted run's is fetched, unlike `life`, `alert_log` and `failed_jobs`."""
        if self._pipeline is not None:
            return self._pipeline.state.run
        return cached.run if self._summary and (cached := self._cached()) else RunState()

    @property
    def life(self) -> Life:
        return self._pipeline.state.run.life if self._pipeline else (self._summary or _UNREAD).life

    @property
    def alert_log(self) -> AlertLog:
        return self._pipeline.state.run.alert_log if self._pipeline else (self._summary or _UNREAD).alert_log

    @property
    def failed_jobs(self) -> dict[str, str]:
        return self._pipeline.state.run.failed_jobs if self._pipeline else (self._summary or _UNREAD).failed_jobs

    @property
    def is_evicted(self) -> bool:
        return self._summary is not None

    @property
    def is_backlog(self) -> bool:
        """Whether all its logs were there before us, and have not been judged yet."""
        return all(stream.stored.is_backlog for stream in self.streams)

    @property
    def active_at(self) -> float:
        return max(self.stored.active_at, *(stream.stored.arrived_at for stream in self.streams))

    @property
    def behind_bytes(self) -> int:
        return sum(stream.behind_bytes for stream in self.streams)

    @property
    def witnessed_at(self) -> float | None:
        """When we last saw the latest attempt train or end as it happened. A backlog or a copy shows only the past."""
        return self._witnessed[1] if self._witnessed and self._witnessed[0] == self.life.attempt else None

    @property
    def has_news(self) -> bool:
        return self.is_caught_up and has_news(self.life, self.alert_log, self.stored.ledger)

    @property
    def may_name_a_checkpoint(self) -> bool:
        """Whether the news that is due could name one."""
        told, life = self.stored.ledger, self.life
        has_incident_news = bool(self.alert_log.incidents) and self.alert_log.changes != told.changes
        has_finished = life.finishes > told.counts.get("run_finished", 0) and bool(life.saves.whole)
        is_history = (
            (self.is_backlog or bool(self.stored.inherited))
            and not is_alive(life, time.time())
            and not self._has_unjudged_reads()
        )
        return self._may_announce(time.time()) and not is_history and (has_incident_news or has_finished)

    def snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        """Return the run as the outside sees it, with what only the daemon knows of it."""
        now, snapshot = time.time(), self._own_snapshot(is_brief=is_brief)
        incidents = [_acknowledged(one, self._notices_shown()) for one in snapshot.incidents]
        mutes = self._context.mutes_of(self.name, now)
        snapshot = replace(snapshot, incidents=incidents, mutes=mutes, suggestions=self.suggestions)
        # A live run is behind for a moment after each burst of lines, which is not worth a word.
        is_behind = not self.has_been_read or (not self.is_caught_up and now - self._behind_since > _BEHIND_SECONDS)
        return _as_behind(snapshot, self.behind_bytes) if is_behind else snapshot

    # Reading

    async def prepare(self) -> None:
        """Do what must come before a round of reads: start over, work out lost facts, or bring the pipeline back."""
        if self._pipeline is None and self.stored.imported and not self._summary and await self._are_old_logs_whole():
            for stream in self.streams:
                await stream.start_over()
            self.stored.imported = None
            self.replay(keeps_past=True)
        for stream in list(self.streams):
            if stream.stored.wants_rereading and not self._context.store.failure:
                await self._reread_if_whole(stream)
            await stream.restore_facts()
        if self._pipeline is None and not self._summary and not self._load():
            if self.stored.ledger.run or any(stream.stored.reads for stream in self.streams):
                self.replay(keeps_past=True)
            replays, state = self.replays, self._blank_state()
            if old := self.stored.imported:
                state = await self._context.store.read_history(self.key, partial(imported.restored, state, old))
            if replays == self.replays:
                self._attach(state)

    def wanted(self) -> list[int]:
        """Return the numbers of the streams to read next, in order."""
        return self._pipeline.wanted() if self._pipeline else list(range(len(self.streams)))

    def take(self, fetched: Mapping[int, tuple[list[Item], int]], now: float) -> None:
        """Judge what the streams have just read, and what was fetched from their logs, with the next positions."""
        error = next((stream.error for stream in self.streams if stream.error), None)
        if error and error != self.read_error:
            log.warning("read_failed", run=self.name, source=self.source, error=error)
        was_caught_up, progress_before = self.is_caught_up, self._progress()
        has_read = self._feed(fetched)
        is_live = was_caught_up and all(one.is_live for one in self.streams) and not (fetched or self.read_error)
        if has_read and is_live and self._context.is_attentive() and self._progress() != progress_before:
            self._witnessed = self.life.attempt, now
        self.read_error, self._behind_since = error, now if was_caught_up else self._behind_since
        self.is_caught_up = self.is_evicted or not any(map(self._has_more, range(len(self.streams))))
        self.has_been_read |= not any(stream.is_behind for stream in self.streams) and self.is_caught_up
        if self._is_first_pass and self.is_caught_up:
            self._is_first_pass = False
            self._changed()
        if self.is_caught_up and not was_caught_up and self._pipeline is not None:
            self.state.signals.compact()
        if self.is_caught_up and (self.is_backlog or self.stored.inherited) and not is_wandb(self.source):
            self.tick(now)
        self._report()

    def cannot_be_read(self, error: str) -> None:
        self.read_error, self.is_caught_up = error, self._pipeline is not None or self.is_evicted
        self.has_been_read |= self._pipeline is not None  # its rules will say what is wrong

    def tick(self, now: float, outage: str | None = None) -> None:
        """Let time pass for a run that has been read to its end."""
        if (pipeline := self._pipeline) is None:
            if self.is_evicted and self._is_news_due(now):
                self._report()
            return
        life, alert_log = self.life, self.alert_log
        before, is_idle = (alert_log.changes, life.state), self._is_idle(now)
        if now - (life.last_arrival or now) >= _PAUSE_SECONDS:
            for stream in self.streams:
                stream.pause()
            self._feed({})
            if any(stream.is_pause_due for stream in self.streams):
                self.is_caught_up, self._behind_since = False, now
                return
        if not is_idle or self.is_backlog or self.stored.inherited:
            pipeline.tick(now, self.read_error or outage)
        if is_idle:
            pipeline.run.abandon()
        if (alert_log.changes, life.state) != before:
            self._changed()
        self._report()

    def note(self, observation: Observation, now: float | None = None) -> None:
        """Add what we saw or did to the speaker's log, for any replay. With `now`, it counts as activity."""
        is_routine = isinstance(observation, JobResult) and not (
            observation.failed or observation.job in self.failed_jobs
        )
        if not is_routine:
            was_evicted = self.is_evicted
            self.speaker.append([observation])
            if self._pipeline is not None or was_evicted:
                self._feed({})
            self._loaded_until = 0.0 if was_evicted else self._loaded_until
        self.stored.active_at = now or self.stored.active_at
        self._changed()
        self._report()

    def shift_clock(self, seconds: float, now: float) -> None:
        if self._pipeline is not None:
            shift_life(self.life, seconds, now)
            self._changed()

    # Being worked out again

    def replay(self, *, keeps_past: bool = False) -> None:
        """Forget every verdict, and take the streams' logs again from their start."""
        store, stored = self._context.store, self.stored
        if self._pipeline is not None and not stored.inherited:
            stored.last_snapshot = self._packed_snapshot()
        stored.inherited, stored.ledger = self.ledgers(keeps_past=keeps_past), Ledger()
        self._pipeline = self._summary = None
        self.positions, self._history = [0] * len(self.streams), Packer()
        self.replays, self.is_caught_up, self._is_in_replay_order = self.replays + 1, False, True
        self._behind_since, self._is_first_pass = time.time(), True
        store.cut_history(self.key, stored.imported.history_rows if stored.imported else {})
        store.put_cache("pipeline", self.key, None)
        self._changed()

    def ledgers(self, *, keeps_past: bool = False) -> list[Ledger]:
        """Return copies of all that has been told of this run, for whichever runs take its streams."""
        own = self.stored.ledger
        return deepcopy([*self.stored.inherited, *[replace(own, keeps_past=keeps_past)] * bool(own.run)])

    def regroup(self, streams: list[WatchedStream], members: list[Member], inherited: list[Ledger]) -> None:
        """Become a view of other streams, or of the same ones in another order."""
        self.replay()
        self.streams, self.stored.members, self.stored.inherited = streams, members, inherited
        self.positions = [0] * len(streams)
        self._use_formats()

    def wants_replay(self, now: float) -> bool:
        """Whether live lines of several streams came in an order that may have cost something, and all is quiet now."""
        if self._is_in_replay_order or self._pipeline is None or not self.is_caught_up or self.has_news:
            return False
        is_quiet = now - (self.life.last_arrival or now) >= _PAUSE_SECONDS
        has_late_rows = is_quiet and self._pipeline.state.assembly.has_late_rows
        return has_late_rows or _is_over(self.life, now) or self.life.fell_silent_after_an_error(now)

    def revise(self, **changes: object) -> None:
        """Change fields of the stored run, or with none take in a new config or its streams' new paths."""
        for name, value in changes.items():
            setattr(self.stored, name, value)
        self._use_formats()
        if self._pipeline is not None:
            self._attach(self._pipeline.state)
        elif self.is_evicted:
            self._load()
        self._changed()

    def retire(self, new_id: str) -> None:
        """Forget all but the cursors. Whatever its logs say later is a new run."""
        for stream in self.streams:
            stream.drop_log()
            stream.facts = StreamFacts()
        self.stored.imported = None
        self.replay()
        self.revise(id=new_id, inherited=[], is_retired=True)
        self._attach(self._blank_state())
        self.is_caught_up, self.suggestions = True, []
        self._evict()

    # Eviction

    def evict_if_ended(self, now: float) -> None:
        if self._pipeline is None or not (self.stored.is_retired or _is_over(self.life, now)):
            return
        is_busy = not self.is_caught_up or self.read_error or now < self._loaded_until or not self._is_in_replay_order
        if not is_busy and all(stream.id.is_on_disk for stream in self.streams):  # a pipe must be waited on
            self._evict()

    def is_due_to_load(self, now: float) -> bool:
        """Whether it was evicted under another config, or with alerts that its silence should now end."""
        has_open_alerts = self._is_idle(now) and bool(self.alert_log.firing() or self.alert_log.lingering())
        return self._summary is not None and (has_open_alerts or self._summary.judging != self._context.judging)

    def load_briefly(self, now: float) -> None:
        self.revise()
        self._loaded_until = 0.0
        if not self.stored.is_retired:
            self.tick(now)
        self.evict_if_ended(now)

    def save(self) -> None:
        """Cache the pipeline as it is, so that the next start has nothing to replay."""
        if self._reads_since_cache:
            self._changed()

    # What people know

    def take_news(self, now: float) -> News | None:
        """Return what nobody has been told yet. A backlog or a replay is judged once it has all been read."""
        if not self._may_announce(now):
            return None
        stored, news = self.stored, None
        stored.ledger.run, stored.ledger.streams = self.name, [stream.key for stream in self.streams]
        if self._is_news_due(now):
            orphans = self._carry_over(now) if stored.inherited else []
            mutes = self._mutes_at_last_news = self._context.mutes_of(self.name, now)
            news = ledger.take_news(self.state, stored.ledger, stored.id, mutes, is_backlog=self.is_backlog, now=now)
            news.orphans = orphans
            if self.alert_log.alerts:
                self._changed()
            else:  # the backlogs of a fleet end together, and to cache them all at once would double its memory
                self._has_ledger_changed = True
                self._context.store.stage_later(self.key, self._stage)
        for stream in self.streams:
            ends_backlog = stream.stored.is_backlog and news is not None
            if ends_backlog or stream.stored.judged_until < stream.stored.arrived_at:
                stream.revise(is_backlog=False, judged_until=stream.stored.arrived_at)
        return news

    def notice(self, incident: int) -> Notice:
        return notice_of(self.stored.ledger, self.stored.id, incident)

    def acknowledge(self, by_incident: dict[int, Acknowledgement]) -> None:
        for incident, acknowledgement in by_incident.items():
            self.notice(incident).acknowledgement = acknowledgement
        self._changed()
        self._report()

    def claim_job(self, incident: int, job: str) -> bool:
        """Return True the first time, since one failure starts a job once."""
        if is_first := job not in (started := self.notice(incident).jobs):
            started.append(job)
            self._changed()
        return is_first

    def release_job(self, incident: int, job: str) -> None:
        """Let the failure start the job again, since it did not run."""
        if (notice := self.stored.ledger.notices.get(incident)) and job in notice.jobs:
            notice.jobs.remove(job)
            self._changed()

    def _may_announce(self, now: float) -> bool:
        is_held = self.is_backlog and now < self._context.backlogs_held_until
        return self.is_caught_up and self.is_grouped and not is_held

    def _is_news_due(self, now: float) -> bool:
        ends_backlog = any(one.stored.is_backlog and (one.has_been_opened or self.is_evicted) for one in self.streams)
        is_held = any(notice.is_held for notice in self.stored.ledger.notices.values())
        is_released = is_held and self._context.mutes_of(self.name, now) != self._mutes_at_last_news
        return ends_backlog or is_released or bool(self.stored.inherited) or self.has_news

    def _has_unjudged_reads(self) -> bool:
        return any(not one.is_backlog and one.arrived_at > one.judged_until for one in (s.stored for s in self.streams))

    def _carry_over(self, now: float) -> list[ledger.Orphan]:
        stored, streams = self.stored, [stream.stored for stream in self.streams]
        unjudged = (one.judged_until for one in streams if not one.is_backlog and one.arrived_at > one.judged_until)
        if self.is_evicted:
            self._load()
        judged_until = min(unjudged, default=float("inf"))
        orphans = ledger.carry_over(
            stored.inherited, stored.ledger, stored.id, self.state, judged_until=judged_until, now=now
        )
        self.revise(inherited=[])  # the judge must know of the alerts that were put back
        return orphans

    def _notices_shown(self) -> dict[int, Notice]:
        """Return the notices whose numbers are those of the snapshot's incidents. A replay numbers them afresh."""
        if not self._shows_last_snapshot():
            return {} if self.stored.inherited else self.stored.ledger.notices
        return next((one.notices for one in reversed(self.stored.inherited) if one.run == self.name), {})

    def _shows_last_snapshot(self) -> bool:
        return bool(self.stored.inherited and self.stored.last_snapshot) and not self.is_caught_up

    def _own_snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        if self._pipeline is None or self._shows_last_snapshot():
            snapshot, sources = unpack_snapshot(self.stored.last_snapshot), [one.stored.source for one in self.streams]
            return (
                snapshot
                if self.is_evicted
                else replace(
                    snapshot, name=self.name, source=self.source, sources=snapshot.sources if snapshot.name else sources
                )
            )
        if self._snapshot is not None:
            return unpack_snapshot(self._snapshot)
        snapshot = self._pipeline.snapshot(is_brief=is_brief)
        self._snapshot = None if is_brief else pack_snapshot(snapshot)
        return snapshot

    def _packed_snapshot(self) -> bytes:
        """Return the pipeline's snapshot as it is kept. One copy serves both the page and the store."""
        assert self._pipeline is not None
        self._snapshot = self._snapshot or pack_snapshot(self._pipeline.snapshot())
        return self._snapshot

    def _feed(self, fetched: Mapping[int, tuple[list[Item], int]]) -> bool:
        """Give the pipeline what is fetched and what is fresh. True if there was anything."""
        taken = dict(fetched)
        for number, stream in enumerate(self.streams):
            position = self.positions[number]
            if number not in taken and position < stream.stored.reads and stream.has_fresh_items_from(position):
                taken[number] = stream.take_fresh_items(position), stream.stored.reads
        if self.is_evicted and taken and not self._load():
            self.replay(keeps_past=True)
        if (pipeline := self._pipeline) is None:
            return False
        skipped_before, changes_before = _reasons_skipped(pipeline.state.run), self.alert_log.changes
        for number, (_, position) in taken.items():
            self._reads_since_cache += position - self.positions[number]
            self.positions[number] = position
        pipeline.feed(
            Read(number, taken[number][0] if number in taken else [], stream.stored.written_at, self._has_more(number))
            for number, stream in enumerate(self.streams)
        )
        self._history.add(pipeline.run.take_history())
        if taken or not self.is_caught_up:
            self._snapshot = None
            self._context.store.stage_later(self.key, self._stage)
        if taken:
            is_in_turn = len(self.streams) == 1 or self._is_first_pass or not any(map(_says_more, taken.values()))
            self._is_in_replay_order &= is_in_turn
            self._is_changed |= self.stored.is_retired or self.alert_log.changes != changes_before
            self.stored.is_retired = False
        for reason in _reasons_skipped(pipeline.state.run) - skipped_before - _EXPECTED_SKIPS:
            event = "label_skipped" if reason == "too_many_labels" else "line_skipped"
            log.warning(event, run=self.name, reason=reason, note="further ones are only counted")
        return bool(taken)

    def _has_more(self, number: int) -> bool:
        stream = self.streams[number]
        return stream.is_behind or self.positions[number] < stream.stored.reads

    def _progress(self) -> tuple[object, ...]:
        """Return what changes as a run trains or ends, and not while a relaunch loads its model."""
        life, observations = self.life, self._pipeline.state.run.observations() if self._pipeline else self.life.records
        return observations, life.bar_step, life.finishes, life.suspect is None

    def _is_idle(self, now: float) -> bool:
        return now - (self.life.last_arrival or now) >= self._context.config.limits.idle_hours * 3600

    async def _are_old_logs_whole(self) -> bool:
        """Whether the files still hold all that an earlier release had read of them."""
        assert self.stored.imported is not None
        life, sizes = self.stored.imported.life, [await stream.bytes_still_there() for stream in self.streams]
        read_bytes = life.bytes_read + sum(stream.stored.size_bytes for stream in self.streams)
        # Only the latest checkpoint is read, and it repeats those before it.
        is_repeated = life.attempt == 1 and any(stream.id.series == "checkpoints" for stream in self.streams)
        return None not in sizes and (is_repeated or sum(filter(None, sizes)) >= read_bytes)

    async def _reread_if_whole(self, stream: WatchedStream) -> None:
        size_bytes = None if self.stored.imported else await stream.bytes_still_there()
        if size_bytes is not None and size_bytes >= stream.stored.size_bytes and stream in self.streams:
            await stream.start_over()
            self.replay()
        else:
            stream.revise(wants_rereading=False)

    def _use_formats(self) -> None:
        formats = self._context.config.formats_for(self.name)
        for stream in self.streams:
            stream.use_formats(formats)

    def _blank_state(self) -> PipelineState:
        infos = [
            StreamInfo(member.launch, member.segment, stream.id.kind, member.rank, member.first_attempt)
            for member, stream in zip(self.stored.members, self.streams, strict=True)
        ]
        return PipelineState(self.name, [], infos)

    def _cached(self) -> CachedPipeline | None:
        return self._context.store.cached("pipeline", self.key, CachedPipeline)

    def _load(self) -> bool:
        """Bring the pipeline back from its cache. False if that is void."""
        if (cached := self._cached()) is None:
            return False
        if self.is_evicted:
            self._loaded_until = time.time() + _WAKEFUL_SECONDS
        else:  # the history may have come further than the cache
            self._context.store.cut_history(self.key, cached.run.history.rows)
        self.positions, self._is_in_replay_order = cached.positions, cached.is_in_replay_order
        self._is_first_pass = False
        self._attach(cached.state(self.name, []))
        self._changed()
        return True

    def _attach(self, state: PipelineState) -> None:
        state.name, state.sources = self.name, [stream.stored.source for stream in self.streams]
        self._pipeline = Pipeline(state, self._context.config, partial(self._context.faults.record, run=self.name))
        self._summary = self._snapshot = None

    def _evict(self) -> None:
        assert self._pipeline is not None
        self._changed()
        self._report()
        self._stage()
        run, judging = self._pipeline.state.run, self._context.judging
        self._summary = RunSummary(run.life, run.alert_log, run.failed_jobs, self._pipeline.state.speaker, judging)
        self._context.store.put_cache("summary", self.key, self._summary)
        self._pipeline.let_go()
        self._pipeline = self._snapshot = None
        for stream in self.streams:
            stream.evict()

    def _changed(self) -> None:
        self._is_changed, self._snapshot = True, None
        self._context.store.stage_later(self.key, self._stage)

    def _report(self) -> None:
        self._context.on_change(self)

    def _stage(self) -> None:
        store, pipeline = self._context.store, self._pipeline
        chunks = self._history.take()
        if chunks and pipeline and not store.add_history(self.key, chunks):
            skipped = pipeline.state.run.skipped
            skipped["history_not_saved"] = skipped.get("history_not_saved", 0) + sum(one.rows for one in chunks)
            self.speaker.stored.wants_rereading, self._snapshot = True, None
        is_cache_due = self._is_changed or self._reads_since_cache >= _READS_BETWEEN_CACHES or not self.is_caught_up
        if pipeline is not None and is_cache_due:
            cached = CachedPipeline.of(pipeline.state, self.positions, is_in_replay_order=self._is_in_replay_order)
            store.put_cache("pipeline", self.key, cached)
            self._reads_since_cache = 0
        if self._is_changed:
            if pipeline is not None and self.is_caught_up:
                self.stored.last_snapshot = self._packed_snapshot()
            store.put_cache("summary", self.key, self._summary)
        if self._is_changed or self._has_ledger_changed:
            store.put("run", self.key, self.stored)
        self._is_changed = self._has_ledger_changed = False


def _says_more(taken: tuple[list[Item], int]) -> bool:
    """Whether a read holds anything whose order among other streams' reads could matter."""
    return not all(isinstance(item, Observation) for item in taken[0])


def _acknowledged(incident: IncidentView, notices: dict[int, Notice]) -> IncidentView:
    """Add what people have said of an incident. Its note outlasts an acknowledgement that has lapsed."""
    if (notice := notices.get(incident.number)) is None or (one := notice.acknowledgement) is None:
        return incident
    if one.revision != incident.revision:
        return replace(incident, note=one.note)
    return replace(incident, acknowledged_at=one.time, note=one.note, is_false_alarm=one.is_false_alarm)


def _as_behind(run: RunSnapshot, behind_bytes: int) -> RunSnapshot:
    """What has not been read may hold anything, so the run is not `ok`."""
    run = replace(run, is_behind=True, behind_bytes=behind_bytes)
    if run.health not in ("ok", "unknown"):
        return run
    left = f", with {behind_bytes / 1e6:,.1f} MB to go" if behind_bytes >= 1e5 else ""
    return replace(run, health="unknown", verdict=f"Its logs are still being read{left}.")


def _reasons_skipped(state: RunState) -> set[str]:
    return {*state.skipped, *["too_many_labels"] * bool(state.signals.labels_dropped)}


def _is_over(life: Life, now: float) -> bool:
    """Whether the run has ended, and time alone will change nothing in it."""
    has_open_error = life.suspect is not None and life.fatal is None
    needed_seconds = _VERDICT_SECONDS if has_open_error else _PAUSE_SECONDS
    return life.state not in ("waiting", "running") and now - (life.last_arrival or now) >= needed_seconds

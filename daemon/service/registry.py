"""Every run that the daemon knows: beginning them, regrouping their streams, bringing them back and retiring them."""

import asyncio
import hashlib
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import PurePath

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import log
from rollwatch.daemon.runs.facts import StreamFacts
from rollwatch.daemon.runs.grouping import Group, group_logs, name_groups
from rollwatch.daemon.runs.launches import launch_key
from rollwatch.daemon.runs.naming import folders_below, name_runs
from rollwatch.daemon.service.context import Context
from rollwatch.daemon.service.reader import RunReader
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.service.run_cache import RunSummary
from rollwatch.daemon.service.stream import CachedFacts, WatchedStream
from rollwatch.daemon.sources import past
from rollwatch.daemon.sources.discovery import is_excluded
from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.poller import Followed, in_turn
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.stream_id import STDIN, StreamId
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.schema import Member, StoredRun, StoredStream
from rollwatch.daemon.text import clean_text
from rollwatch.processors.snapshot import RunSnapshot

_SNAPSHOT_TURN_SECONDS = 0.03
_TICKED_AT_ONCE = 200  # of runs in which only a long silence can change anything
_EVICTED_AT_ONCE = 80
_LOADED_AT_ONCE = 40  # a tick; this many take a tenth of a second
_QUIET_SECONDS = 3600.0  # a run that has not ended gives up its place only after this
_REGROUPING_SHARE_OF_TIME = 0.02
_URGENT_SHARE_OF_TIME = 0.2  # when news is waiting for it, as every run's is after an upgrade
_ROUTINE_REGROUPING_SECONDS = 60.0  # any record may bring the proof that a lagging copy lacked
_BACKLOG_HOLD_SECONDS = 30.0
_SEED = "run_id_seed"
_ID_BYTES = 6


class Registry:
    def __init__(self, context: Context, on_rename: Callable[[str, str], None] = lambda *_: None) -> None:
        self.context, self._on_rename = context, on_rename
        self.runs: dict[str, WatchedRun] = {}  # those being watched, by their key in the store
        self.by_stream: dict[StreamId, WatchedRun] = {}
        self.refused: set[StreamId] = set()
        self.unshown: set[str] = set()  # the keys of the runs whose latest snapshot met a bug
        self._readers: dict[str, RunReader] = {}
        self._ticks = count()
        self._seed = context.store.setting(_SEED, b"") or self._new_seed()
        self._seen: dict[str, StreamFacts] = {}  # each stream's facts, with the outline that grouping last saw
        self._has_unseen_records = False
        self._regrouped_at = self._regrouping_seconds = 0.0
        self._is_stale, self._is_urgent = asyncio.Event(), asyncio.Event()
        self._shelved = self._stored_runs()  # those under no source of this config

    @property
    def config(self) -> Config:
        return self.context.config

    def visible(self) -> list[WatchedRun]:
        return [run for run in self.runs.values() if not run.stored.is_retired]

    def named(self, name: str | None) -> WatchedRun | None:
        return next((run for run in self.visible() if run.name == name), None)

    def names(self) -> set[str]:
        return {run.name for run in self.runs.values()}

    async def snapshots(self, runs: list[WatchedRun], *, is_brief: bool = False) -> AsyncIterator[RunSnapshot]:
        turn_ends = time.monotonic() + _SNAPSHOT_TURN_SECONDS
        for run in runs:
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _SNAPSHOT_TURN_SECONDS
            try:
                if run.key in self.runs:
                    self.unshown.discard(run.key)
                    yield run.snapshot(is_brief=is_brief)
            except Exception as error:
                self.unshown.add(run.key)
                self.context.faults.record("exporter", error, run.name)

    async def configure(self, config: Config) -> None:
        """Watch what this config's sources have led to before, and the pipes among them. Shelve the rest."""
        self.context.configure(config)
        patterns = set(map(os.fsencode, config.sources))

        def is_wanted(run: WatchedRun) -> bool:
            return any(
                one.stored.pattern in patterns and not is_excluded(config.exclude, (one.stored.source, one.id.path))
                for one in run.streams
            )

        for run in list(self.runs.values()):
            if not is_wanted(run):
                await self._let_go(run).close()
                self._shelved[run.key] = run
            elif not run.is_evicted:  # those are loaded a few at a time
                run.revise()
        names = self.names()
        for run in list(filter(is_wanted, self._shelved.values())):
            if run.streams[0].id.path == STDIN:
                self._forget(run)
            else:
                self._unshelve(run, names)
        for pattern in config.sources:
            if (name := stream_name(pattern)) and StreamId(pattern) not in self.by_stream:
                pipe = Found(StreamId(pattern), pattern, pattern, time.time(), is_backlog=pattern != STDIN)
                self.begin_alone(name_runs([PurePath(name)], self.names())[0], pipe)
        self._is_stale.set()

    def adopt(self, found: list[Found]) -> None:
        """Begin to watch the streams that a scan has found."""
        self.bring_back({one.stream: one.pattern for one in found})
        if admitted := self._admitted([one for one in found if one.stream not in self.by_stream]):
            if any(one.is_backlog for one in admitted):
                self.context.backlogs_held_until = time.time() + _BACKLOG_HOLD_SECONDS
            self._regroup(list(map(self._new_stream, admitted)))

    def begin_alone(self, name: str, found: Found) -> None:
        """Watch a stream that is never grouped with others, such as a pipe."""
        stream = self._new_stream(found)
        self._begin(name, [stream], [Member(stream.key)])

    def bring_back(self, patterns: Mapping[StreamId, str]) -> None:
        """Watch the shelved runs of these streams again, which other sources have now led to."""
        for run in list(self._shelved.values()) if patterns else ():
            for stream in (one for one in run.streams if one.id in patterns):
                stream.revise(pattern=os.fsencode(patterns[stream.id]))
                if run.key in self._shelved:
                    self._unshelve(run, self.names())

    def note_change(self, run: WatchedRun) -> None:
        """Hold a run's news back until grouping has seen whatever new its streams have shown."""
        if not (run.is_caught_up and self._may_regroup(run)):
            return
        pairs = [(self._seen.get(one.key), one.log.facts) for one in run.streams]
        changes = [(seen, facts) for seen, facts in pairs if seen is not facts]
        self._has_unseen_records |= bool(changes) and not run.is_evicted
        has_shown_more = any(seen is None or seen.outline() != facts.outline() for seen, facts in changes)
        if has_shown_more or (run.is_grouped and self._is_contradicted(run)):
            run.is_grouped = False
        if changes and not has_shown_more:  # their outline is the same, so the old copies need not be kept
            self._seen |= {one.key: one.log.facts for one in run.streams}
        if not run.is_grouped:
            self._is_stale.set()
            if run.has_news and not run.is_backlog:
                self._is_urgent.set()

    async def regroup_when_due(self) -> None:
        """Wait until grouping has something new to see and may take its turn, and then regroup."""
        await self._is_stale.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(
                self._regrouped_at + self._regrouping_seconds / _REGROUPING_SHARE_OF_TIME - time.monotonic()
            ):
                await self._is_urgent.wait()
        await asyncio.sleep(self._regrouped_at + self._regrouping_seconds / _URGENT_SHARE_OF_TIME - time.monotonic())
        self._regroup([])

    async def until_settled(self, most_seconds: float) -> None:
        """Wait until every run has been read and grouped, but no longer than this."""
        deadline = time.monotonic() + most_seconds
        while time.monotonic() < deadline and not all(
            one.has_been_read and one.is_caught_up and one.is_grouped for one in self.runs.values()
        ):
            await asyncio.sleep(0.01)
        self._release_backlogs()

    async def read_to_the_end(self, run: WatchedRun) -> None:
        await self._readers[run.key].read_to_the_end()

    def tick(self, now: float) -> None:
        self.context.poller.pool.relieve()
        self.context.scheduler.admit()
        self._release_backlogs()
        if self._has_unseen_records and time.monotonic() - self._regrouped_at > _ROUTINE_REGROUPING_SECONDS:
            self._is_stale.set()
        turn, runs = next(self._ticks), list(self.runs.values())
        if self._is_stale.is_set() and _has_only_grouping_left(runs):
            self._is_urgent.set()
        loaded = [run for run in runs if not run.is_evicted]
        urgent = (run for run in loaded if (life := run.life).suspect is not None or life.state != "running")
        for run in dict.fromkeys((*in_turn(loaded, turn, _TICKED_AT_ONCE), *urgent)):
            if run.wants_replay(now):
                run.replay()
            self._tick(run, now)
            run.evict_if_ended(now)
        evicted = [run for run in in_turn(runs, turn, _EVICTED_AT_ONCE) if run.is_evicted]
        for run in evicted:
            self._tick(run, now)
        for run in [run for run in evicted if run.is_due_to_load(now)][:_LOADED_AT_ONCE]:
            run.load_briefly(now)

    def marks(self) -> dict[int, list[Fingerprint]]:
        """Return the marks of every file that is, or lately was, ours; by inode."""
        marks: dict[int, list[Fingerprint]] = {}
        for mark in (
            mark for follower in self._followers(self.runs.values()) for mark in follower.marks() if mark.offset
        ):
            marks.setdefault(mark.inode, []).append(mark)
        return marks

    async def note_moves(self, moved: dict[int, Found]) -> None:
        """Follow files that a scan has found under other paths. A run whose whole folder was renamed moves with it."""
        paths = {inode: one.path for inode, one in moved.items()}
        for follower in self._followers(self.runs.values()) if moved else ():
            follower.note_moves(paths)
        for run in list(self.runs.values()) if moved else ():
            for stream in list(run.streams):
                marks = past.current_files(stream.id, stream.stored.cursor).values()
                if found := next((moved[mark.inode] for mark in marks if mark.inode in moved), None):
                    await self._move(stream, found)

    def note_links(self, targets: dict[str, str]) -> None:
        """Note where links lead now. One that has been repointed no longer stands for the file that it led us to."""
        for run in self.runs.values():
            for stream in run.streams:
                if targets.get(stream.stored.source, stream.id.path) != stream.id.path:
                    stream.revise(source=clean_text(stream.id.path))
                    run.revise()

    async def retire(self, now: float) -> None:
        """Drop the data of runs that are past retention. Their cursors stay for as long as any of their files does."""
        oldest, refused = now - self.config.limits.retention_days * 86400, list(self.refused)
        self.refused -= await self.context.in_thread(lambda: {one for one in refused if not os.path.lexists(one.path)})
        for run in [run for run in self._shelved.values() if run.active_at < oldest]:
            self._forget(run)
        for run in [run for run in self.runs.values() if run.stored.is_retired and run.active_at < oldest]:
            if not await self._has_a_source(run) and run.key in self.runs and run.stored.is_retired:
                await self._let_go(run).close()
                self._forget(run)
        for run in self.visible():
            if run.is_caught_up and run.active_at < oldest and run.key in self.runs:
                log.info("run_retired", run=run.name)
                run.retire(self._id_of(run.stored.id))
                await asyncio.sleep(0)

    async def close(self) -> None:
        for run in list(self.runs.values()):
            await self._let_go(run).close()
            run.save()

    def _stored_runs(self) -> dict[str, WatchedRun]:
        context, store = self.context, self.context.store
        context.configure(context.config)
        streams, summaries = store.load("stream", StoredStream), store.all_cached("summary", RunSummary)
        facts = {key: cached.facts for key, cached in store.all_cached("facts", CachedFacts).items()}
        runs = {}
        for key, stored in store.load("run", StoredRun).items():
            its = [
                WatchedStream(one.stream, streams[one.stream], facts.get(one.stream), context) for one in stored.members
            ]
            runs[key] = WatchedRun(key, stored, its, summaries.get(key), context)
        return runs

    def _may_regroup(self, run: WatchedRun) -> bool:
        """Whether the run's streams are files whose facts are all known."""
        is_of_files = run.streams[0].id.is_on_disk and not is_wandb(run.streams[0].stored.source)
        has_facts = not run.stored.imported and all(stream.facts is not None for stream in run.streams)
        return is_of_files and has_facts and not run.stored.is_retired

    def _is_contradicted(self, run: WatchedRun) -> bool:
        return (
            len(run.streams) > 1
            and not run.is_evicted
            and len(group_logs((one.log for one in run.streams), self.config.runs)) > 1
        )

    def _regroup(self, new: list[WatchedStream]) -> None:
        """Sort every stream into its run afresh, and have each run that has changed worked out again."""
        began, runs = time.monotonic(), list(filter(self._may_regroup, self.runs.values()))
        self._is_stale.clear()
        self._is_urgent.clear()
        streams = {stream.id: stream for stream in (*(one for run in runs for one in run.streams), *new)}
        changed = []
        for group in group_logs((stream.log for stream in streams.values()), self.config.runs):
            run, members = self.by_stream.get(group.logs[0].id), _members_of(group, streams)
            if run is None or run.stored.members != members:
                changed.append(group)
            else:
                _note_grouping(run, group)
                if group.name not in (None, run.name):
                    self._rename(run, group.name or "")
        self._rebuild(changed, streams)
        self._seen = {stream.key: stream.log.facts for stream in streams.values()}
        self._regrouped_at, self._has_unseen_records = time.monotonic(), False
        self._regrouping_seconds = self._regrouped_at - began
        for run in [run for run in self.runs.values() if not run.is_grouped]:
            run.is_grouped = True
            self.context.on_change(run)

    def _rebuild(self, groups: list[Group], streams: Mapping[StreamId, WatchedStream]) -> None:
        """Make runs of these groups. Each takes the place of a run whose first stream it has, or else of any."""
        owners = [
            list(dict.fromkeys(filter(None, (self.by_stream.get(one.id) for one in group.logs)))) for group in groups
        ]
        former = {run: (run.name, run.ledgers()) for its_owners in owners for run in its_owners}
        heirs: dict[int, WatchedRun] = {}
        for must_lead in True, False:
            for place, group in enumerate(groups):
                ids = {one.id for one in group.logs}
                free = (run for run in owners[place] if run not in heirs.values())
                if place not in heirs and (
                    heir := next((one for one in free if one.streams[0].id in ids or not must_lead), None)
                ):
                    heirs[place] = heir
        names = self._names(groups, heirs, streams, self.names() - {run.name for run in former})
        for run in former:
            if run in heirs.values():
                self._unindex(run)
            else:
                self._let_go(run).stop()
                self.context.store.remove("run", run.key)
                self._new_seed()
        for place, (group, name) in enumerate(zip(groups, names, strict=True)):
            its_streams, members = [streams[one.id] for one in group.logs], _members_of(group, streams)
            run = heirs.get(place) or self._begin(name, its_streams, members)
            if owners[place]:
                log.info("logs_regrouped", run=name, sources=[one.source for one in group.logs])
                run.regroup(its_streams, members, [one for owner in owners[place] for one in former[owner][1]])
                run.revise(name=name)
                self.by_stream |= {stream.id: run for stream in its_streams}
                self._readers[run.key].nudge()
            for old_name in {former[owner][0] for owner in owners[place]} - {name}:
                self._on_rename(old_name, name)
            _note_grouping(run, group)

    def _names(
        self,
        groups: list[Group],
        heirs: Mapping[int, WatchedRun],
        streams: Mapping[StreamId, WatchedStream],
        taken: set[str],
    ) -> list[str]:
        """Name each group. One that begins with the same log keeps its name, unless its launch has gained a second."""

        def keeps_name(run: WatchedRun, group: Group) -> bool:
            was_alone, logs = sum(not member.launch for member in run.stored.members) == 1, group.launches[0].logs
            is_led_alike = any(one.id == run.streams[0].id for one in logs) and was_alone == (len(logs) == 1)
            return group.name is None and is_led_alike

        kept = {place: run.name for place, run in heirs.items() if keeps_name(run, groups[place])}
        others = [group for place, group in enumerate(groups) if place not in kept]
        firsts = (streams[group.logs[0].id] for group in others)
        folders = {
            one.id: folders_below(os.fsdecode(one.stored.pattern), one.stored.source) + one.id.depth for one in firsts
        }
        new_names = iter(name_groups(others, folders, taken | set(kept.values())))
        return [kept.get(place) or next(new_names) for place in range(len(groups))]

    def _rename(self, run: WatchedRun, name: str) -> None:
        self._on_rename(run.name, name)
        run.revise(name=name)

    def _admitted(self, found: list[Found]) -> list[Found]:
        """Return the newest launches that there is room for, and further logs of those that we watch."""
        room = self.config.limits.runs - len(self.visible())
        launches = {launch_key(stream.id) for run in self.visible() for stream in run.streams} if found else set()
        admitted, may_make_room = list[Found](), True
        for one in sorted(found, key=lambda one: -one.modified):
            key = launch_key(one.stream)
            if key not in launches and room <= 0 and may_make_room:
                may_make_room = self._make_room(newer_than=one.modified)
                room += may_make_room
            if key in launches or room > 0:
                room -= key not in launches
                launches.add(key)
                admitted.append(one)
        taken = {one.stream for one in admitted}
        if refused := {one.stream for one in found} - taken - self.refused:
            log.warning("runs_refused", count=len(refused), remedy="raise limits.runs")
        self.refused = (self.refused | refused) - taken
        return admitted

    def _make_room(self, newer_than: float) -> bool:
        """Retire the run that has been quiet for longest, if it has ended or was last heard before this time."""

        def last_heard(run: WatchedRun) -> float:
            return run.life.last_arrival or run.active_at

        quiet = (run for run in self.visible() if run.is_caught_up and last_heard(run) < newer_than)
        gone = (run for run in quiet if run.life.state != "running" or newer_than - last_heard(run) > _QUIET_SECONDS)
        if (run := min(gone, key=last_heard, default=None)) is not None:
            log.info("run_retired", run=run.name, reason="limits.runs")
            run.retire(self._id_of(run.stored.id))
        return run is not None

    def _new_stream(self, found: Found) -> WatchedStream:
        stored = StoredStream(
            path=os.fsencode(found.path),
            series=found.stream.series,
            part=found.stream.part,
            source=clean_text(found.source),
            pattern=os.fsencode(found.pattern),
            written_at=found.modified,
            is_backlog=found.is_backlog,
        )
        (stream := WatchedStream(secrets.token_hex(8), stored, None, self.context)).revise()
        return stream

    def _begin(self, name: str, streams: list[WatchedStream], members: list[Member]) -> WatchedRun:
        first = streams[0].id
        run_id = (
            secrets.token_hex(_ID_BYTES)
            if first.path == STDIN
            else self._id_of(ascii((first.path, first.series, first.part)))
        )
        while run_id in self.runs or run_id in self._shelved:
            run_id = self._id_of(f"{run_id} again")
        log.info("watching", run=name, source=streams[0].stored.source)
        run = WatchedRun(
            run_id, StoredRun(id=run_id, name=name, members=members, active_at=time.time()), streams, None, self.context
        )
        run.revise()
        self._watch(run, max(stream.stored.written_at for stream in streams))
        return run

    def _unshelve(self, run: WatchedRun, names_taken: set[str]) -> None:
        if any(stream.id in self.by_stream for stream in run.streams):
            return  # an earlier release had let another run take one of its logs
        del self._shelved[run.key]
        if run.name in names_taken:
            run.revise(name=name_runs([PurePath(run.source)], names_taken)[0])
        elif not run.is_evicted:
            run.revise()
        names_taken.add(run.name)
        self._watch(run, run.active_at)

    def _watch(self, run: WatchedRun, written_at: float) -> None:
        self.runs[run.key] = run
        self.by_stream |= {stream.id: run for stream in run.streams}
        reader = self._readers[run.key] = RunReader(run, self.context)
        if run.is_evicted or not run.streams[0].id.is_on_disk:
            reader.begin()
        else:
            self.context.scheduler.enter(reader.begin, written_at)

    def _unindex(self, run: WatchedRun) -> None:
        for stream in run.streams:
            del self.by_stream[stream.id]

    def _let_go(self, run: WatchedRun) -> RunReader:
        del self.runs[run.key]
        self._unindex(run)
        return self._readers.pop(run.key)

    def _forget(self, run: WatchedRun) -> None:
        self._shelved.pop(run.key, None)
        self.context.store.remove("run", run.key)
        for stream in run.streams:
            self.context.store.remove("stream", stream.key)
        self._new_seed()

    async def _move(self, stream: WatchedStream, found: Found) -> None:
        old = stream.id
        new = replace((old.series and StreamId.series_of(found.path)) or found.stream, part=old.part)
        is_gone = not await self.context.in_thread(
            lambda: os.path.lexists(old.path if old.series else PurePath(old.path).parent)
        )
        if is_gone and new not in self.by_stream and old in self.by_stream:
            await stream.move(new, clean_text(new.shown(found.source)), found.pattern)
            run = self.by_stream[new] = self.by_stream.pop(old)
            run.revise()
            self._readers[run.key].nudge()

    def _release_backlogs(self) -> None:
        is_held = self.context.backlogs_held_until > time.time()
        if is_held and all(run.is_caught_up and run.is_grouped for run in self.runs.values() if run.is_backlog):
            self.context.backlogs_held_until = 0.0
            for run in [run for run in self.runs.values() if run.is_backlog]:
                self.context.on_change(run)

    def _tick(self, run: WatchedRun, now: float) -> None:
        self._readers[run.key].check(now)
        if run.is_caught_up and not run.stored.is_retired and not is_wandb(run.source):  # see wandb_sources.py
            run.tick(now)
            if not run.is_caught_up:  # a stream has paused, and has much to give
                self._readers[run.key].nudge()

    async def _has_a_source(self, run: WatchedRun) -> bool:
        followers = self._followers([run])
        return not followers or await self.context.in_thread(lambda: any(one.has_file() for one in followers))

    @staticmethod
    def _followers(runs: Iterable[WatchedRun]) -> list[Followed]:
        return [follower for run in runs for stream in run.streams if (follower := stream.follower)]

    def _id_of(self, key: str) -> str:
        """Return the id that a run's notifications carry.

        A full disk can keep a new run from being saved, but not from being announced. So the id comes from a seed that
        was saved earlier, and a restart arrives at the same one. A machine image can hand that seed to many hosts.
        """
        return hashlib.blake2b(
            f"{socket.gethostname()} {key}".encode(), digest_size=_ID_BYTES, key=self._seed
        ).hexdigest()

    def _new_seed(self) -> bytes:
        """Change the seed of run ids, so that a run that has been forgotten does not get its old id."""
        self._seed = secrets.token_bytes(16)
        self.context.store.put("setting", _SEED, self._seed)
        return self._seed


def _has_only_grouping_left(runs: list[WatchedRun]) -> bool:
    """Whether a backlog has all been read and waits to be grouped, so that to wait longer would save nothing."""
    return all(run.is_caught_up for run in runs) and any(not run.is_grouped and run.is_backlog for run in runs)


def _members_of(group: Group, streams: Mapping[StreamId, WatchedStream]) -> list[Member]:
    pairs = zip(group.logs, group.streams(), strict=True)
    return [
        Member(streams[one.id].key, info.launch, info.segment, info.rank, info.first_attempt) for one, info in pairs
    ]


def _note_grouping(run: WatchedRun, group: Group) -> None:
    run.suggestions, run.is_joined_by_values = group.suggestions, any(link.is_by_values for link in group.links)

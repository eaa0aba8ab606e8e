"""Every run that the daemon knows: beginning them, bringing them back, and retiring them."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator
from itertools import count
from pathlib import PurePath

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults, log
from rollwatch.daemon.runs.naming import name_runs
from rollwatch.daemon.service.reading import RunReader
from rollwatch.daemon.service.renames import are_folders_gone, renamed
from rollwatch.daemon.service.run_ids import RunIds
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.service.turns import Turns
from rollwatch.daemon.service.watched import WatchedRun, open_streams
from rollwatch.daemon.service.workings import conditions_of
from rollwatch.daemon.sources.discovery import is_excluded
from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.pipes import STDIN, stream_name
from rollwatch.daemon.sources.places import path_of
from rollwatch.daemon.sources.poller import BlockingPool, Followed, Poller, in_turn
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.schema import RunHeader, RunOutline, StoredStream
from rollwatch.daemon.text import clean_text
from rollwatch.processors.snapshot import RunSnapshot

_JOBS = "jobs:"  # the source of a run with no log, which carries the failures of jobs that belong to no run
_SNAPSHOTS_AT_ONCE = 100
_TICKED_AT_ONCE = 200  # of runs in which only a long silence can change anything
_WOKEN_AT_ONCE = 40  # a tick; this many take a tenth of a second
_QUIET_SECONDS = 3600.0  # a run that has not ended gives up its place only after this


class Fleet:
    def __init__(self, around: Surroundings) -> None:
        self.runs: dict[str, WatchedRun] = {}  # those being watched, by their key in the store
        self.by_path: dict[str, WatchedRun] = {}
        self.pool = BlockingPool()
        self.poller = Poller(self.pool)
        self.changing = asyncio.Lock()  # held by whoever changes which run has which log
        self._around = around
        # Stored, but under no source of this config.
        self._shelved: dict[str, RunHeader] = {**around.store.load("run", RunOutline)}
        self._ids = RunIds(around.store)
        self._readers: dict[str, RunReader] = {}
        self._turns, self._ticks = Turns(), count()

    @property
    def config(self) -> Config:
        return self._around.config

    @property
    def faults(self) -> Faults:
        return self._around.faults

    def visible(self) -> list[WatchedRun]:
        of_jobs = self.by_path.get(_JOBS)
        shown = (run for run in self.runs.values() if not run.header.is_retired)
        return [run for run in shown if run is not of_jobs or run.failed_jobs]

    async def snapshots(self, runs: list[WatchedRun], *, is_brief: bool = False) -> AsyncIterator[RunSnapshot]:
        for number, run in enumerate(runs, 1):
            if number % _SNAPSHOTS_AT_ONCE == 0:
                await asyncio.sleep(0)
            try:
                if run.key in self.runs:
                    yield run.snapshot(is_brief=is_brief)
            except Exception as error:
                self._around.faults.record("exporter", error, run.name)

    def named(self, name: str | None) -> WatchedRun | None:
        return next((run for run in self.runs.values() if run.name == name), None)

    def names(self) -> set[str]:
        return {run.name for run in self.runs.values()}

    def marks(self) -> dict[int, list[Fingerprint]]:
        """Of every file that is, or lately was, ours; by inode."""
        marks: dict[int, list[Fingerprint]] = {}
        for mark in (mark for follower in self._followers() for mark in follower.marks() if mark.offset):
            marks.setdefault(mark.inode, []).append(mark)
        return marks

    def note_moves(self, moved: dict[int, Found]) -> None:
        paths = {inode: one.path for inode, one in moved.items()}
        for follower in self._followers() if paths else ():
            follower.note_moves(paths)

    async def configure(self, config: Config) -> None:
        """Watch what this config's sources have led to before, and the pipes among them. Shelve the rest."""
        self._around.config, self._around.conditions = config, conditions_of(config)
        patterns = {os.fsencode(pattern) for pattern in (*config.sources, _JOBS)}

        def is_wanted(header: RunHeader) -> bool:
            return any(
                stream.pattern in patterns and not is_excluded(config.exclude, (stream.source, path_of(path)))
                for path, stream in open_streams(header).items()
            )

        async with self.changing:
            for run in list(self.runs.values()):
                if not is_wanted(run.header):
                    await self._let_go(run)
                    self._shelved[run.key] = run.header
                elif not run.is_resting:  # those are woken a few at a time
                    run.revise()
            names = self.names()
            for key in [key for key, header in self._shelved.items() if is_wanted(header)]:
                if STDIN in open_streams(self._shelved[key]):
                    self._forget(key)
                else:
                    await self._resume(key, names)
            for pattern in config.sources:
                if (name := stream_name(pattern)) and pattern not in self.by_path:
                    self._begin_without_file(pattern, name, is_backlog=pattern != STDIN)

    async def unshelve(self, patterns: dict[str, str]) -> None:
        """Bring back the runs of these paths, which other sources have now led to."""
        for key, header in list(self._shelved.items()):
            if not patterns.keys().isdisjoint(open_streams(header)):
                run = await self._resume(key, self.names())
                for path, stream in open_streams(run.header).items():
                    stream.pattern = os.fsencode(patterns.get(path, stream.pattern))
                run.revise()

    def begin(
        self,
        name: str,
        streams: list[StoredStream],
        *,
        is_backlog: bool,
        is_settled: bool = False,
        written_at: float = math.inf,
    ) -> WatchedRun:
        first = os.fsdecode(streams[0].path)
        run_id = self._ids.unrepeatable() if first in (STDIN, _JOBS) else self._ids.of(first)
        while run_id in self.runs or run_id in self._shelved:
            run_id = self._ids.of(f"{run_id} again")
        header = RunHeader(
            id=run_id, name=name, streams=streams, active_at=time.time(), is_backlog=is_backlog, is_settled=is_settled
        )
        log.info("watching", run=name, source=streams[0].source)
        return self._watch(WatchedRun.begin(header, self._around), written_at)

    def set_streams(self, run: WatchedRun, streams: list[StoredStream]) -> None:
        for path in open_streams(run.header):
            del self.by_path[path]
        run.revise(streams=streams)
        self.by_path |= dict.fromkeys(open_streams(run.header), run)
        self._readers[run.key].update_streams()

    def note_links(self, targets: dict[str, str]) -> None:
        """A link that has been repointed no longer stands for the file that it led us to."""
        for run in self.runs.values():
            for path, stream in open_streams(run.header).items():
                if targets.get(stream.source, path_of(path)) != path_of(path):
                    stream.source = clean_text(path_of(path))
                    run.revise()

    async def dissolve(self, run: WatchedRun) -> None:
        await self._let_go(run)
        run.dissolve()
        self._ids.renew()

    def run_of_jobs(self, *, may_begin: bool) -> WatchedRun | None:
        if may_begin and _JOBS not in self.by_path:
            self._begin_without_file(_JOBS, "jobs", is_backlog=False)
        return self.by_path.get(_JOBS)

    def tick(self, now: float) -> None:
        self.pool.relieve()
        self._turns.admit()
        turn, awake, resting = next(self._ticks), list[WatchedRun](), list[WatchedRun]()
        for run in self.runs.values():
            (resting if run.is_resting else awake).append(run)
        urgent = (run for run in awake if (life := run.life).suspect is not None or life.state != "running")
        for run in dict.fromkeys((*in_turn(awake, turn, _TICKED_AT_ONCE), *urgent)):
            self._tick(run, now)
            run.rest_if_ended(now)
        resting = in_turn(resting, turn, _TICKED_AT_ONCE)
        for run in resting:
            self._tick(run, now)
        for run in [run for run in resting if run.is_due_to_wake(now)][:_WOKEN_AT_ONCE]:
            run.wake_briefly(now)

    async def retire(self, now: float) -> None:
        """Past retention a run's data goes. Its cursors stay for as long as any of its files does."""
        oldest = now - self.config.limits.retention_days * 86400
        for key in [key for key, header in self._shelved.items() if header.active_at < oldest]:
            self._forget(key)
        for run in [run for run in self.runs.values() if run.header.is_retired and run.header.active_at < oldest]:
            if not await self._has_a_source(run):
                async with self.changing:
                    if run.key in self.runs and run.header.is_retired:
                        await self._let_go(run)
                        self._forget(run.key)
        for run in [run for run in self.runs.values() if not run.header.is_retired]:
            if run.is_caught_up and run.header.active_at < oldest and run.key in self.runs:
                log.info("run_retired", run=run.name)
                run.retire(self._ids.of(run.header.id))
                await asyncio.sleep(0)

    async def until_caught_up(self, most_seconds: float) -> None:
        deadline = time.monotonic() + most_seconds
        while time.monotonic() < deadline and not all(run.is_caught_up for run in self.runs.values()):
            await asyncio.sleep(0.01)

    def make_room(self, newer_than: float) -> bool:
        """Retire the run that has been quiet for longest, if it has ended or was last heard before this time."""

        def last_heard(run: WatchedRun) -> float:
            return run.life.last_arrival or run.header.active_at

        quiet = (run for run in self.visible() if run.is_caught_up and last_heard(run) < newer_than)
        gone = (run for run in quiet if run.life.state != "running" or newer_than - last_heard(run) > _QUIET_SECONDS)
        if (run := min(gone, key=last_heard, default=None)) is not None:
            log.info("run_retired", run=run.name, reason="limits.runs")
            run.retire(self._ids.of(run.header.id))
        return run is not None

    async def note_renames(self, moved: dict[int, Found]) -> None:
        """A log whose whole folder has been renamed is followed under its new path."""
        for run in list(self.runs.values()) if moved else ():
            streams = [renamed(stream, moved) for stream in run.header.streams]
            paths = [(old.path, new.path) for old, new in zip(run.header.streams, streams, strict=True) if old != new]
            ask = asyncio.get_running_loop().run_in_executor
            has_moved = bool(paths) and await ask(self.pool, are_folders_gone, [os.fsdecode(old) for old, _ in paths])
            if has_moved:
                async with self.changing:
                    if run.key in self.runs and not any(os.fsdecode(new) in self.by_path for _, new in paths):
                        await self._let_go(run)
                        run.revise(streams=[renamed(stream, moved) for stream in run.header.streams])
                        self._watch(run, time.time())

    async def commit(self) -> None:
        await self._around.store.commit()

    async def close(self) -> None:
        for run in list(self.runs.values()):
            await self._let_go(run)

    def _tick(self, run: WatchedRun, now: float) -> None:
        if reader := self._readers.get(run.key):
            reader.check(now)
        if run.is_caught_up and not run.header.is_retired and not is_wandb(run.source):  # see wandb_sources.py
            run.tick(now)

    def _followers(self) -> list[Followed]:
        return [follower for reader in self._readers.values() for follower in reader.followers()]

    async def _has_a_source(self, run: WatchedRun) -> bool:
        followers = reader.followers() if (reader := self._readers.get(run.key)) else []
        is_piped = any(map(stream_name, open_streams(run.header)))
        ask = asyncio.get_running_loop().run_in_executor
        return is_piped or await ask(self.pool, lambda: any(follower.has_file() for follower in followers))

    def _begin_without_file(self, source: str, name: str, *, is_backlog: bool) -> None:
        stream = StoredStream(path=os.fsencode(source), source=clean_text(source), pattern=os.fsencode(source))
        self.begin(name_runs([PurePath(name)], self.names())[0], [stream], is_backlog=is_backlog, is_settled=True)

    async def _resume(self, key: str, names_taken: set[str]) -> WatchedRun:
        run = await WatchedRun.resume(key, self._shelved[key], self._around)
        del self._shelved[key]
        if run.name in names_taken:
            run.revise(name=name_runs([PurePath(run.source)], names_taken)[0])
        names_taken.add(run.name)
        # While it was shelved, another run may have taken one of its logs.
        streams = [
            replace(one, is_closed=True) if os.fsdecode(one.path) in self.by_path else one for one in run.header.streams
        ]
        if streams != run.header.streams:
            run.revise(streams=streams)
        return self._watch(run, run.header.active_at)

    def _watch(self, run: WatchedRun, written_at: float) -> WatchedRun:
        self.runs[run.key] = run
        self.by_path |= dict.fromkeys(open_streams(run.header), run)
        if self.by_path.get(_JOBS) is run:
            run.is_caught_up = True
            return run
        reader = self._readers[run.key] = RunReader(run, self._around, self.poller, self._turns)
        if run.is_resting or not reader.followers():
            reader.begin()
        else:
            self._turns.enter(reader, written_at)
        return run

    async def _let_go(self, run: WatchedRun) -> None:
        del self.runs[run.key]
        for path in open_streams(run.header):
            del self.by_path[path]
        if reader := self._readers.pop(run.key, None):
            await reader.close()

    def _forget(self, key: str) -> None:
        self._shelved.pop(key, None)
        self._around.store.remove_run(key)
        self._ids.renew()

"""Every run that the daemon watches: finding them, reading them in fair turns, and retiring them."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.text.mappings import clean_text
from rollwatch.daemon.logs import Faults, log
from rollwatch.daemon.runs.naming import folders_below, name_runs
from rollwatch.daemon.service.run_ids import RunIds
from rollwatch.daemon.service.watched import JournalEntry, RunHeader, StoredRun, WatchedRun
from rollwatch.daemon.sources.files import FileSource, Poller
from rollwatch.daemon.sources.follower import Follower
from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.pipes import STDIN, JournalSource, StdinSource, stream_name
from rollwatch.daemon.sources.reading import Source
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.threads import BlockingPool
from rollwatch.daemon.store.store import Store
from rollwatch.processors.snapshot import RunSnapshot

JOBS_KEY = "jobs:"  # a run with no log, which carries the failures of jobs that belong to no run
_BLOCKED_SECONDS = 60.0
_BYTES_IN_FLIGHT = 2 * 2**20
_CHUNK_BYTES = (32 * 2**10, 512 * 2**10)


class Fleet:
    def __init__(self, config: Config, store: Store, faults: Faults, on_change: Callable[[WatchedRun], None]) -> None:
        self.config = config
        self.runs: dict[str, WatchedRun] = {}
        self.refused: set[str] = set()
        self.pool = BlockingPool()
        self.poller = Poller(self.pool)
        self._store, self._faults, self._on_change = store, faults, on_change
        self._headers = store.load("run", RunHeader)
        self._ids = RunIds(store)
        self._readers: dict[str, tuple[Source, asyncio.Task[None]]] = {}
        self._turn, self._adopting = asyncio.Lock(), asyncio.Lock()
        self._reading = 0

    def visible(self) -> list[WatchedRun]:
        shown = (run for run in self.runs.values() if not run.stored.is_retired)
        return [run for run in shown if run.key != JOBS_KEY or run.state.failed_jobs]

    def snapshots(self, runs: list[WatchedRun]) -> list[RunSnapshot]:
        taken = []
        for run in runs:
            try:
                taken.append(run.snapshot())
            except Exception as error:
                self._faults.record("exporter", error, run.name)
        return taken

    def named(self, name: str | None) -> WatchedRun | None:
        return next((run for run in self.runs.values() if run.name == name), None)

    def marks(self) -> list[Fingerprint]:
        return [mark for follower in self._followers() for mark in follower.marks() if mark.offset]

    def note_moves(self, paths: dict[int, str]) -> None:
        for follower in self._followers() if paths else ():
            follower.note_moves(paths)

    async def configure(self, config: Config) -> None:
        """Watch what this config's sources have led to before, and the streams among them. Let go of the rest."""
        self.config = config
        patterns = {os.fsencode(pattern) for pattern in config.sources} | {JOBS_KEY.encode()}
        async with self._adopting:
            for run in list(self.runs.values()):
                if run.stored.pattern in patterns:
                    run.configure(config)
                else:
                    await self._let_go(run)
            for key, header in list(self._headers.items()):
                if header.pattern in patterns and key not in self.runs and key != STDIN:
                    await self._resume(key, header.pattern)
            for pattern in config.sources:
                if (name := stream_name(pattern)) and pattern not in self.runs:
                    self._begin(pattern, self._unused({name: name})[0], pattern, is_history=pattern != STDIN)

    async def adopt(self, found: list[Found]) -> None:
        if not found:
            return
        async with self._adopting:
            new = [one for one in found if one.path not in self.runs]
            room = max(self.config.limits.runs - len(self.visible()), 0)
            new.sort(key=lambda one: -one.modified)
            if refused := {one.path for one in new[room:]} - self.refused:
                self.refused |= refused
                log.warning("runs_refused", count=len(refused), remedy="raise limits.runs")
            self.refused -= {one.path for one in new[:room]}
            for one in new[:room]:
                if one.path in self._headers:
                    await self._resume(one.path, os.fsencode(one.pattern))
            unknown = sorted((one for one in new[:room] if one.path not in self.runs), key=lambda one: one.path)
            for one, name in zip(unknown, self._unused({one.path: one.pattern for one in unknown}), strict=True):
                self._begin(one.path, name, one.pattern, is_history=one.is_history)

    def jobs_run(self) -> WatchedRun:
        if JOBS_KEY not in self.runs:
            self._begin(JOBS_KEY, self._unused({"jobs": "jobs"})[0], JOBS_KEY, is_history=False)
        return self.runs[JOBS_KEY]

    def tick(self, now: float) -> None:
        self.pool.relieve()
        for run in self.runs.values():
            if run.reading_since is not None and now - run.reading_since > _BLOCKED_SECONDS:
                run.read_error, run.is_caught_up = "reading it has hung; is its mount alive?", True
            if run.is_caught_up and not run.stored.is_retired:
                run.tick(now, self.config.limits.idle_hours * 3600)
                self._on_change(run)

    async def retire(self, now: float) -> None:
        """Past retention a run's data goes. Its cursor stays for as long as its file does."""
        self.refused = {path for path in list(self.refused) if await self._exists(path)}
        oldest = now - self.config.limits.retention_days * 86400
        for key, header in list(self._headers.items()):
            run = self.runs.get(key)
            if header.active_at >= oldest or (run is not None and not run.is_caught_up):
                continue
            if run is not None and not header.is_retired:
                log.info("run_retired", run=run.name)
                cursor = run.stored.cursor
                run.stored = self._headers[key] = StoredRun.new(
                    self._ids.of(run.stored.id), run.name, clean_text(key), header.pattern, header.active_at
                )
                run.stored.cursor, run.stored.is_retired = cursor, True
                run.configure(self.config)
                self._on_change(run)
            elif run is None or not (stream_name(key) or await self._exists(key)):
                if run is not None:
                    await self._let_go(run)
                del self._headers[key]
                self._store.put("run", key, None)
                self._ids.renew()

    async def close(self) -> None:
        for run in list(self.runs.values()):
            await self._let_go(run)

    def _followers(self) -> list[Follower]:
        return [source.follower for source, _ in self._readers.values() if isinstance(source, FileSource)]

    async def _exists(self, path: str) -> bool:
        source, _ = self._readers.get(path, (None, None))
        follower = source.follower if isinstance(source, FileSource) else Follower(path)
        return await asyncio.get_running_loop().run_in_executor(self.pool, follower.has_file)

    def _unused(self, sources_by_path: dict[str, str]) -> list[str]:
        kept_folders = {PurePath(path): folders_below(source, path) for path, source in sources_by_path.items()}
        return name_runs(list(kept_folders), {run.name for run in self.runs.values()}, kept_folders)

    def _begin(self, key: str, name: str, pattern: str, *, is_history: bool) -> None:
        can_be_read_again = key not in (STDIN, JOBS_KEY)
        run_id = self._ids.of(key) if can_be_read_again else self._ids.unrepeatable()
        stored = StoredRun.new(run_id, name, clean_text(key), os.fsencode(pattern), time.time())
        stored.is_history = is_history
        log.info("watching", run=name, source=stored.pipeline.source)
        self._watch(WatchedRun(key, stored, self.config, self._faults))

    async def _resume(self, key: str, pattern: bytes) -> None:
        if (saved := await self._store.load_run(key)) is None:
            return
        stored = self._store.decode(saved[0], StoredRun)
        if self.named(stored.name):
            stored.name = stored.pipeline.name = self._unused({key: os.fsdecode(pattern)})[0]
        stored.pattern = pattern
        run = WatchedRun(key, stored, self.config, self._faults)
        run.restore([self._store.decode(entry, JournalEntry) for entry in saved[1]])
        self._watch(run)

    def _watch(self, run: WatchedRun) -> None:
        key, cursor = run.key, run.stored.cursor
        self.runs[key], self._headers[key] = run, run.stored
        if key == JOBS_KEY:
            run.is_caught_up = True
            return
        source: Source
        if key == STDIN:
            source = StdinSource(self.pool)
        else:
            source = JournalSource(key, cursor) if stream_name(key) else FileSource(Follower(key, cursor), self.poller)
        self._readers[key] = source, asyncio.create_task(self._read(run, source))

    async def _let_go(self, run: WatchedRun) -> None:
        stored = self.runs.pop(run.key).stored
        self._headers[run.key] = RunHeader(stored.name, stored.pattern, stored.active_at, stored.is_retired)
        run.stage(self._store)
        if reader := self._readers.pop(run.key, None):
            source, task = reader
            task.cancel()
            await asyncio.wait([task])
            await source.close()

    async def _read(self, run: WatchedRun, source: Source) -> None:
        while not run.state.input_ended:
            try:
                await self._read_once(run, source)
                if run.is_caught_up and not run.state.input_ended:
                    await source.wait()
            except Exception as error:
                self._faults.record("source", error, run.name)
                run.read_error, run.is_caught_up = f"internal error: {error!r}", True
                await asyncio.sleep(5)

    async def _read_once(self, run: WatchedRun, source: Source) -> None:
        self._reading += 1
        try:
            run.reading_since = time.time()
            smallest, largest = _CHUNK_BYTES
            reading = await source.read(min(max(_BYTES_IN_FLIGHT // self._reading, smallest), largest))
            run.reading_since = None
            # One chunk per turn of the loop, so that a scrape never queues behind every busy file.
            async with self._turn:
                await asyncio.sleep(0)
                now = time.time()
                run.take(reading, now)
                if run.is_caught_up and run.stored.is_history:
                    run.tick(now, self.config.limits.idle_hours * 3600)
                self._on_change(run)
        finally:
            self._reading -= 1

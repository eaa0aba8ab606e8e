"""Reads one run's streams, in rounds."""

import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial

from rollwatch.daemon.runs import refill
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.service.turns import Turns
from rollwatch.daemon.service.watched import WatchedRun
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.file import Follower
from rollwatch.daemon.sources.file_series import SeriesFollower
from rollwatch.daemon.sources.past import open_past
from rollwatch.daemon.sources.pipes import STDIN, JournalSource, StdinSource, stream_name
from rollwatch.daemon.sources.poller import FileSource, Followed, Poller
from rollwatch.daemon.store.schema import StoredStream

_HUNG_SECONDS = 60.0
_PAUSE_AFTER_BUG_SECONDS = 5.0

Source = FileSource | StdinSource | JournalSource


class RunReader:
    """It has a task only while there is something to read, or a pipe to wait on."""

    def __init__(self, run: WatchedRun, around: Surroundings, poller: Poller, turns: Turns) -> None:
        self._run, self._around, self._poller, self._turns = run, around, poller, turns
        self._sources: dict[int, Source] = {}
        self._reading_since: float | None = None
        self._task: asyncio.Task[None] | None = None
        self._needs_refill = run.header.lacks_history
        self._may_have_news = self._holds_files = self._has_begun = self._is_closed = False
        self.update_streams()

    @property
    def is_resting(self) -> bool:
        return self._run.is_resting

    def followers(self) -> list[Followed]:
        return [source.follower for source in self._sources.values() if isinstance(source, FileSource)]

    def update_streams(self) -> None:
        for number, stream in enumerate(self._run.header.streams):
            if number not in self._sources and not stream.is_closed:
                self._sources[number] = self._source_for(stream)
        self.nudge()

    def begin(self) -> None:
        self._has_begun = True
        if self.is_resting and not self._needs_refill:
            self._watch_files()
        else:
            self.nudge()

    def nudge(self) -> None:
        self._may_have_news = True
        if self._task is None and self._has_begun and not self._is_closed:
            self._task = asyncio.create_task(self._follow())

    def check(self, now: float) -> None:
        if self._reading_since is not None and now - self._reading_since > _HUNG_SECONDS:
            self._run.cannot_be_read("reading it has hung; is its mount alive?")
        if self._holds_files and self.is_resting:
            self.nudge()

    async def close(self) -> None:
        self._is_closed = True
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])
        for source in self._sources.values():
            await source.close()

    def _source_for(self, stream: StoredStream) -> Source:
        path = os.fsdecode(stream.path)
        if path == STDIN:
            return StdinSource(self._poller.pool)
        if stream_name(path):
            return JournalSource(path, stream.cursor)
        if places.is_series(path):
            return FileSource(SeriesFollower(path, stream.cursor), self._poller)
        return FileSource(Follower(places.path_of(path), stream.cursor), self._poller)

    async def _follow(self) -> None:
        run = self._run
        while self._may_have_news or not run.is_caught_up:
            self._may_have_news = False
            try:
                if self._needs_refill:
                    self._needs_refill = False
                    await self._refill()
                if not run.is_caught_up:
                    await self._around.store.give_way()
                await self._read_round()
                if run.is_caught_up:
                    self._turns.leave(self)
                    await self._after_catching_up()
            except Exception as error:
                self._around.faults.record("source", error, run.name)
                run.cannot_be_read(f"internal error: {error!r}")
                await asyncio.sleep(_PAUSE_AFTER_BUG_SECONDS)
                self._may_have_news = True
        self._task = None
        self._watch_files()

    async def _after_catching_up(self) -> None:
        self._holds_files = not self.is_resting
        for source in list(self._sources.values()):
            if isinstance(source, FileSource):
                if not self._holds_files:
                    await source.release()
            elif not self._run.state.input_ended:
                await source.wait()
                self._may_have_news = True

    def _watch_files(self) -> None:
        for follower in self.followers():
            self._poller.watch(follower, self)

    async def _read_round(self) -> None:
        for number in [number for number in self._sources if self._run.header.streams[number].is_closed]:
            await self._sources.pop(number).close()
        in_order = self._sources if self.is_resting else self._run.pipeline.wanted()
        wanted = [number for number in in_order if number in self._sources]
        self._turns.streams_reading += len(wanted)
        try:
            self._reading_since = time.time()
            readings = {number: await self._sources[number].read(self._turns.chunk_bytes()) for number in wanted}
            self._reading_since = None
            async with self._turns.lock:
                await asyncio.sleep(0)
                self._run.take(readings, time.time())
        finally:
            self._turns.streams_reading -= len(wanted)

    async def _refill(self) -> None:
        run, state = self._run, self._run.pipeline.state
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._poller.pool)
        streams = [(os.fsdecode(stream.path), stream.cursor) for stream in run.header.streams]
        with ExitStack() as stack:
            self._reading_since = time.time()
            files = [
                [] if stream_name(one[0]) or "//" in one[0] else await in_thread(open_past, *one, stack)
                for one in streams
            ]
            self._reading_since = None
            again = await in_thread(refill.reread, state, files, self._around.config)
        if again.is_whole:
            refill.take_over(state, again.state)
        elif again.chunks:
            combine = partial(refill.after_stored, state.run, part=again)
            state.run.history, again.chunks = await self._around.store.read_history(run.key, combine)
        run.replace_history(again.chunks or None)

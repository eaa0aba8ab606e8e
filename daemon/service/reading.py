"""Reads each run's streams in rounds, and lets the runs take fair turns."""

import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial

from rollwatch.daemon.runs import refill
from rollwatch.daemon.service.watched import Surroundings, WatchedRun
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.files import FileSource, Followed, Poller
from rollwatch.daemon.sources.follower import Follower
from rollwatch.daemon.sources.past import open_past
from rollwatch.daemon.sources.pipes import STDIN, JournalSource, StdinSource, stream_name
from rollwatch.daemon.sources.reading import Source
from rollwatch.daemon.sources.series import SeriesFollower
from rollwatch.daemon.store.schema import StoredStream

_HUNG_SECONDS = 60.0
_PAUSE_AFTER_BUG_SECONDS = 5.0
_BYTES_IN_FLIGHT = 2 * 2**20
_CHUNK_BYTES = (32 * 2**10, 512 * 2**10)


class Turns:
    """One chunk is judged per turn of the loop, so that a scrape never queues behind every busy file."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.streams_reading = 0

    def chunk_bytes(self) -> int:
        smallest, largest = _CHUNK_BYTES
        return min(max(_BYTES_IN_FLIGHT // max(self.streams_reading, 1), smallest), largest)


class RunReader:
    def __init__(self, run: WatchedRun, around: Surroundings, poller: Poller, turns: Turns) -> None:
        self._run, self._around, self._poller, self._turns = run, around, poller, turns
        self._sources: dict[int, Source] = {}
        self._reading_since: float | None = None
        self._streams_changed = asyncio.Event()
        self.update_streams()
        self._task = asyncio.create_task(self._follow())

    def followers(self) -> list[Followed]:
        return [source.follower for source in self._sources.values() if isinstance(source, FileSource)]

    def update_streams(self) -> None:
        for number, stream in enumerate(self._run.header.streams):
            if number not in self._sources and not stream.is_closed:
                self._sources[number] = self._source_for(stream)
        self._streams_changed.set()

    def check(self, now: float) -> None:
        if self._reading_since is not None and now - self._reading_since > _HUNG_SECONDS:
            self._run.cannot_be_read("reading it has hung; is its mount alive?")

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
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
        run, needs_refill = self._run, self._run.header.lacks_history
        while not run.state.input_ended:
            try:
                if needs_refill:
                    needs_refill = False
                    await self._refill()
                await self._read_round()
                if run.is_caught_up and not run.state.input_ended:
                    await self._wait()
            except Exception as error:
                self._around.faults.record("source", error, run.name)
                run.cannot_be_read(f"internal error: {error!r}")
                await asyncio.sleep(_PAUSE_AFTER_BUG_SECONDS)

    async def _read_round(self) -> None:
        self._streams_changed.clear()
        for number in [number for number in self._sources if self._run.header.streams[number].is_closed]:
            await self._sources.pop(number).close()
        wanted = [number for number in self._run.pipeline.wanted() if number in self._sources]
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

    async def _wait(self) -> None:
        signs = self._streams_changed.wait(), *(source.wait() for source in self._sources.values())
        waits = [asyncio.ensure_future(sign) for sign in signs]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        done.pop().result()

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

"""Drives one run: it reads the run's streams in rounds, and has the run judge each round."""

import asyncio
import time

from rollwatch.daemon.service.context import Context
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.sources.poller import FileSource, Followed

_HUNG_SECONDS = 60.0
_PAUSE_AFTER_BUG_SECONDS = 5.0


class RunReader:
    """Reads a run's streams. It has a task only while there is something to read, or a pipe to wait on."""

    def __init__(self, run: WatchedRun, context: Context) -> None:
        self._run, self._context = run, context
        self._reading_since: float | None = None
        self._task: asyncio.Task[None] | None = None
        self._may_have_news = self._holds_files = self._has_begun = self._is_closed = False

    @property
    def is_resting(self) -> bool:
        return self._run.is_evicted

    def begin(self) -> None:
        self._has_begun = True
        if self._is_closed:
            self._context.scheduler.leave(self.begin)
        elif self._run.is_evicted and not self._wants_rereading():
            self._watch_files(is_unread=True)
        else:
            self.nudge()

    def nudge(self) -> None:
        self._may_have_news = True
        if self._task is None and self._has_begun and not self._is_closed:
            self._task = asyncio.create_task(self._follow())

    async def read_to_the_end(self) -> None:
        """Return once all that has been written so far is judged."""
        self.nudge()
        if self._task is not None:
            await asyncio.wait([self._task])

    def note_unchanged(self) -> None:
        """Trust what was cached of an ended run, once none of its files has changed while no daemon watched."""
        if self._task is None and self._context.poller.unasked.keys().isdisjoint(self._followers()):
            self._run.has_been_read = True

    def check(self, now: float) -> None:
        """Notice a read that hangs, and work that no file's growth will prompt. Call this now and then."""
        run = self._run
        if self._reading_since is not None and any(stream.is_parsing for stream in run.streams):
            self._reading_since = now
        if self._reading_since is not None and now - self._reading_since > _HUNG_SECONDS:
            run.cannot_be_read("reading it has hung; is its mount alive?")
        if (self._holds_files and run.is_evicted) or not run.is_caught_up or self._wants_rereading():
            self.nudge()

    def stop(self) -> None:
        """Read no more, but let a read that is under way reach its stream's log."""
        self._is_closed = True

    async def close(self) -> None:
        self.stop()
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])
        for stream in self._run.streams:
            await stream.close()

    def _wants_rereading(self) -> bool:
        return not self._context.store.failure and any(one.stored.wants_rereading for one in self._run.streams)

    async def _follow(self) -> None:
        run = self._run
        while (self._may_have_news or not run.is_caught_up) and not self._is_closed:
            self._may_have_news = False
            try:
                if not run.is_caught_up:
                    await self._context.store.give_way()
                await self._read_round()
                if run.is_caught_up:
                    self._context.scheduler.leave(self.begin)
                    await self._after_catching_up()
            except Exception as error:
                self._context.faults.record("source", error, run.name)
                run.cannot_be_read(f"internal error: {error!r}")
                await asyncio.sleep(_PAUSE_AFTER_BUG_SECONDS)
                self._may_have_news = True
        self._task = None
        if self._is_closed:
            self._context.scheduler.leave(self.begin)
        else:
            self._watch_files()

    async def _read_round(self) -> None:
        run, scheduler, fetched = self._run, self._context.scheduler, {}
        await run.prepare()
        replays, wanted = run.replays, [(one, run.streams[one], run.positions[one]) for one in run.wanted()]
        # A stream that has had to wait for the others is asked for news once they have caught up.
        self._may_have_news |= len(wanted) < len(run.streams)
        scheduler.streams_reading += len(wanted)
        self._reading_since = time.time()
        try:
            for number, stream, position in wanted:
                if not stream.has_fresh_items_from(position):
                    fetched[number], self._may_have_news = await stream.stored_items(position), True
                elif not self._is_closed:
                    await stream.read(is_delayed=run.is_delayed)
                    self._may_have_news |= stream.is_behind  # an evicted run counts as caught up until items come
        finally:
            scheduler.streams_reading -= len(wanted)
            self._reading_since = None
        async with scheduler.turn():
            if run.replays == replays and not self._is_closed:
                run.take(fetched, time.time())

    async def _after_catching_up(self) -> None:
        self._holds_files = not self._run.is_evicted
        for source in [stream.source for stream in self._run.streams]:
            if isinstance(source, FileSource):
                if not self._holds_files:
                    await source.release()
            elif not self._run.state.input_ended:
                await source.wait()
                self._may_have_news = True

    def _followers(self) -> list[Followed]:
        return [follower for stream in self._run.streams if (follower := stream.follower)]

    def _watch_files(self, *, is_unread: bool = False) -> None:
        followers = self._followers()
        self._run.has_been_read |= is_unread and not followers
        for follower in followers:
            self._context.poller.watch(follower, self, is_unread=is_unread)

"""Files as sources. They are polled, because inotify misses what other hosts write to a shared mount."""

import asyncio
import os
import time

from aiofiles.os import wrap

from rollwatch.daemon.sources.follower import Follower
from rollwatch.daemon.sources.reading import Reading
from rollwatch.daemon.sources.threads import BlockingPool

_SWEEP_PATIENCE_SECONDS = 0.5
_SLOW_POLL_SECONDS = 2.0
_poll = wrap(Follower.poll)


class Poller:
    """Asks every idle file for news in one trip to a thread, since a trip costs far more than a `stat`."""

    def __init__(self, pool: BlockingPool) -> None:
        self.pool = pool
        self._waiting: dict[Follower, asyncio.Event] = {}
        self._slow_folders: dict[str, float] = {}

    async def wait(self, follower: Follower) -> None:
        if self._slow_folders.get(os.path.dirname(follower.path), 0) > time.monotonic():
            await asyncio.sleep(_SLOW_POLL_SECONDS)
            return
        event = self._waiting[follower] = asyncio.Event()
        try:
            await event.wait()
        finally:
            self._waiting.pop(follower, None)

    async def sweep(self) -> None:
        if not self._waiting:
            return
        pending, changed = list(self._waiting), list[Follower]()
        trip = asyncio.get_running_loop().run_in_executor(self.pool, _ask, pending, changed)
        await asyncio.wait([trip], timeout=_SWEEP_PATIENCE_SECONDS)
        if not trip.done() and (stuck := pending[-1:]):
            # Files on a mount that hangs take their own turns for a while, so that only they wait.
            folder = os.path.dirname(stuck[0].path)
            self._slow_folders[folder] = time.monotonic() + 30
            changed += [one for one in self._waiting if os.path.dirname(one.path) == folder]
        for follower in list(changed):
            if event := self._waiting.pop(follower, None):
                event.set()


def _ask(pending: list[Follower], changed: list[Follower]) -> None:
    now = time.time()
    while pending:
        if pending[-1].may_have_news(now):
            changed.append(pending[-1])
        pending.pop()


class FileSource:
    def __init__(self, follower: Follower, poller: Poller) -> None:
        self.follower = follower
        self._poller = poller

    async def wait(self) -> None:
        await self._poller.wait(self.follower)

    async def read(self, most_bytes: int) -> Reading:
        reading: Reading = await _poll(self.follower, most_bytes, time.time(), executor=self._poller.pool)
        return reading

    async def close(self) -> None:
        self._poller.pool.submit(self.follower.close)

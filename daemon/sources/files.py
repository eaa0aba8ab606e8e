"""Files as sources. They are polled, because inotify misses what other hosts write to a shared mount."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from aiofiles.os import wrap

from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.reading import Reading
from rollwatch.daemon.sources.threads import BlockingPool

_PATIENCE_SECONDS = 1.0
_SLOW_POLL_SECONDS = 2.0


class Followed(Protocol):
    """A file, or a series of them. Whatever touches the disk may block, and is not called on the event loop."""

    path: str

    def may_have_news(self, now: float) -> bool: ...
    def poll(self, most_bytes: int, now: float) -> Reading: ...
    def marks(self) -> list[Fingerprint]: ...
    def note_moves(self, paths: dict[int, str]) -> None: ...
    def has_file(self) -> bool: ...
    def close(self) -> None: ...


class Poller:
    """One thread asks every idle file for news, since waking the event loop costs far more than a `stat`."""

    def __init__(self, pool: BlockingPool) -> None:
        self.pool = pool
        self._waiting: dict[Followed, asyncio.Event] = {}
        self._slow_folders: dict[str, float] = {}

    async def wait(self, follower: Followed) -> None:
        if self._slow_folders.get(os.path.dirname(follower.path), 0) > time.monotonic():
            await asyncio.sleep(_SLOW_POLL_SECONDS)
            return
        event = self._waiting[follower] = asyncio.Event()
        try:
            await event.wait()
        finally:
            self._waiting.pop(follower, None)

    async def sweep(self, pause: Callable[[], float]) -> None:
        """Returns once a file has news, or has hung."""
        watch = _Watch(self._waiting)
        trip = asyncio.get_running_loop().run_in_executor(self.pool, watch.until_news, pause)
        stuck = None
        try:
            while not trip.done() and not (stuck := watch.stuck_on()):
                await asyncio.wait([trip], timeout=_PATIENCE_SECONDS)
        finally:
            watch.is_called_off = True
        changed = list(watch.changed)
        if stuck:
            # Files on a mount that hangs take their own turns for a while, so that only they wait.
            folder = os.path.dirname(stuck.path)
            self._slow_folders[folder] = time.monotonic() + 30
            changed += [one for one in self._waiting if os.path.dirname(one.path) == folder]
        for follower in changed:
            if event := self._waiting.pop(follower, None):
                event.set()
        if trip.done():
            trip.result()


class _Watch:
    def __init__(self, followers: Iterable[Followed]) -> None:
        self.changed: list[Followed] = []
        self.is_called_off = False
        self._followers = followers
        self._asking: tuple[Followed, float] | None = None

    def until_news(self, pause: Callable[[], float]) -> None:
        while not (self.changed or self.is_called_off):
            time.sleep(pause())
            now = time.time()
            for follower in list(self._followers):
                if self.is_called_off:
                    return
                self._asking = follower, time.monotonic()
                if follower.may_have_news(now):
                    self.changed.append(follower)
            self._asking = None

    def stuck_on(self) -> Followed | None:
        asking = self._asking
        return asking[0] if asking and time.monotonic() - asking[1] > _PATIENCE_SECONDS else None


class FileSource:
    def __init__(self, follower: Followed, poller: Poller) -> None:
        self.follower = follower
        self._poller = poller

    async def wait(self) -> None:
        await self._poller.wait(self.follower)

    async def read(self, most_bytes: int) -> Reading:
        reading: Reading = await wrap(self.follower.poll)(most_bytes, time.time(), executor=self._poller.pool)
        return reading

    async def close(self) -> None:
        self._poller.pool.submit(self.follower.close)

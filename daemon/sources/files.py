"""Files as sources. They are polled, because inotify misses what other hosts write to a shared mount."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from itertools import count
from typing import Protocol, TypeVar

from aiofiles.os import wrap

from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.reading import Reading
from rollwatch.daemon.sources.threads import BlockingPool

_PATIENCE_SECONDS = 1.0
_SLOW_POLL_SECONDS = 2.0
_LIVE_AT_ONCE, _RESTING_AT_ONCE = 250, 100

Item = TypeVar("Item")


class Followed(Protocol):
    """A file, or a series of them. Whatever touches the disk may block, and is not called on the event loop."""

    path: str

    def may_have_news(self, now: float) -> bool: ...
    def poll(self, most_bytes: int, now: float) -> Reading: ...
    def marks(self) -> list[Fingerprint]: ...
    def note_moves(self, paths: dict[int, str]) -> None: ...
    def has_file(self) -> bool: ...
    def close(self) -> None: ...


class Listener(Protocol):
    @property
    def is_resting(self) -> bool:
        """Its run has ended, so news is unlikely and not urgent."""

    def nudge(self) -> None: ...


class Poller:
    """One thread asks every idle file for news, since waking the event loop costs far more than a `stat`."""

    def __init__(self, pool: BlockingPool) -> None:
        self.pool = pool
        self._live: dict[Followed, Listener] = {}
        self._resting: dict[Followed, Listener] = {}
        self._turns = count()
        self._slow_folders: dict[str, float] = {}

    def watch(self, follower: Followed, listener: Listener) -> None:
        """Nudge the listener, once, when the file may have news."""
        if self._slow_folders.get(os.path.dirname(follower.path), 0) > time.monotonic():
            asyncio.get_running_loop().call_later(_SLOW_POLL_SECONDS, listener.nudge)
        else:
            self.ignore(follower)
            (self._resting if listener.is_resting else self._live)[follower] = listener

    def ignore(self, follower: Followed) -> Listener | None:
        """Returns whoever was waiting for it."""
        return self._live.pop(follower, None) or self._resting.pop(follower, None)

    async def sweep(self, pause: Callable[[], float]) -> None:
        """Returns once a file has news, or has hung."""
        watch = _Watch(self._due)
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
            changed += [one for one in (*self._live, *self._resting) if os.path.dirname(one.path) == folder]
        for follower in changed:
            if listener := self.ignore(follower):
                listener.nudge()
        if trip.done():
            trip.result()

    def _due(self) -> list[Followed]:
        """Past some hundreds, files take turns, so that polling costs little however many there are."""
        turn = next(self._turns)
        return in_turn(list(self._live), turn, _LIVE_AT_ONCE) + in_turn(list(self._resting), turn, _RESTING_AT_ONCE)


def in_turn(items: list[Item], turn: int, most: int) -> list[Item]:
    """At most so many of them, and in successive turns each once."""
    turns = math.ceil(len(items) / most) or 1
    return items[turn % turns :: turns]


class _Watch:
    def __init__(self, due: Callable[[], list[Followed]]) -> None:
        self.changed: list[Followed] = []
        self.is_called_off = False
        self._due = due
        self._asking: tuple[Followed, float] | None = None

    def until_news(self, pause: Callable[[], float]) -> None:
        while not (self.changed or self.is_called_off):
            time.sleep(pause())
            now = time.time()
            for follower in self._due():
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

    async def read(self, most_bytes: int) -> Reading:
        self._poller.ignore(self.follower)
        reading: Reading = await wrap(self.follower.poll)(most_bytes, time.time(), executor=self._poller.pool)
        return reading

    async def release(self) -> None:
        """Close the file until it is next read."""
        await wrap(self.follower.close)(executor=self._poller.pool)

    async def close(self) -> None:
        self._poller.ignore(self.follower)
        self._poller.pool.submit(self.follower.close)

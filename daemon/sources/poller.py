"""Polls files for news and reads them, off the event loop. inotify would miss what other hosts write to a mount."""

import asyncio
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Container
from concurrent.futures import Executor, Future
from functools import partial
from itertools import count
from typing import Any, ParamSpec, Protocol, TypeVar

from aiofiles.os import wrap

from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.sources.open_file import Fingerprint

_PATIENCE_SECONDS = 1.0
_SLOW_POLL_SECONDS = 2.0
_LIVE_AT_ONCE, _RESTING_AT_ONCE = 250, 60
_EAGER_THREADS = 4
_IDLE_SECONDS = 30.0

Item = TypeVar("Item")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class BlockingPool(Executor):
    """Runs calls that may never return, such as a read on a dead NFS mount.

    Unlike the standard pool, it grows when its threads are stuck, and does not hold up the process's exit.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = self._finished = self._finished_before = 0

    def submit(
        self, call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, partial(call, *args, **kwargs)))
        with self._lock:
            self._unfinished += 1
            if self._threads < min(self._unfinished, _EAGER_THREADS):
                self._add_thread()
        return future

    def relieve(self) -> None:
        """Add threads if calls are waiting and none has finished since the last time. Call this now and then."""
        with self._lock:
            if self._finished == self._finished_before:
                for _ in range(self._unfinished - self._threads):
                    self._add_thread()
            self._finished_before = self._finished

    def _add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._work, name="reader", daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                future, call = self._calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            del future, call
            with self._lock:
                self._unfinished -= 1
                self._finished += 1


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
        """Whether its run has ended, so that news is unlikely and not urgent."""

    def nudge(self) -> None: ...
    def note_unchanged(self) -> None:
        """Note that one of its files has been asked for the first time, and has no news."""


class Poller:
    """Asks every idle file for news in one thread, since waking the event loop costs far more than a `stat`."""

    def __init__(self, pool: BlockingPool) -> None:
        self.pool = pool
        self._live: dict[Followed, Listener] = {}
        self._resting: dict[Followed, Listener] = {}
        self.unasked: dict[Followed, Listener] = {}  # these do not wait for their turn
        self._turns = count()
        self._slow_folders: dict[str, float] = {}

    def watch(self, follower: Followed, listener: Listener, *, is_unread: bool = False) -> None:
        """Nudge the listener, once, when the file may have news."""
        if self._slow_folders.get(os.path.dirname(follower.path), 0) > time.monotonic():
            asyncio.get_running_loop().call_later(_SLOW_POLL_SECONDS, listener.nudge)
        else:
            self.ignore(follower)
            (self._resting if listener.is_resting else self._live)[follower] = listener
            if is_unread:
                self.unasked[follower] = listener

    def ignore(self, follower: Followed) -> Listener | None:
        """Stop asking a file for news, and return whoever was waiting for it."""
        self.unasked.pop(follower, None)
        return self._live.pop(follower, None) or self._resting.pop(follower, None)

    async def sweep(self, pause: Callable[[], float]) -> None:
        """Poll until a file has news, has hung or was asked for the first time, and tell its listener."""
        watch = _Watch(self._due, self.unasked)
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
        for follower in list(watch.unchanged):
            if listener := self.unasked.pop(follower, None):
                listener.note_unchanged()
        if trip.done():
            trip.result()

    def _due(self) -> list[Followed]:
        """Return the files to ask. Past some hundreds they take turns, so that polling always costs little."""
        turn = next(self._turns)
        resting = list(self.unasked) or in_turn(list(self._resting), turn, _RESTING_AT_ONCE)
        return in_turn(list(self._live), turn, _LIVE_AT_ONCE) + resting


def in_turn(items: list[Item], turn: int, most: int) -> list[Item]:
    """Return at most so many of them, and in successive turns each once."""
    turns = math.ceil(len(items) / most) or 1
    return items[turn % turns :: turns]


class _Watch:
    """One sweep, as the polling thread and the event loop share it."""

    def __init__(self, due: Callable[[], list[Followed]], unasked: Container[Followed]) -> None:
        self.changed: list[Followed] = []
        self.unchanged: list[Followed] = []  # of the unasked
        self.is_called_off = False
        self._due, self._unasked = due, unasked
        self._asking: tuple[Followed, float] | None = None

    def until_news(self, pause: Callable[[], float]) -> None:
        while not (self.changed or self.unchanged or self.is_called_off):
            time.sleep(pause())
            now = time.time()
            for follower in self._due():
                if self.is_called_off:
                    return
                self._asking = follower, time.monotonic()
                if follower.may_have_news(now):
                    self.changed.append(follower)
                elif follower in self._unasked:
                    self.unchanged.append(follower)
            self._asking = None

    def stuck_on(self) -> Followed | None:
        asking = self._asking
        return asking[0] if asking and time.monotonic() - asking[1] > _PATIENCE_SECONDS else None


class FileSource:
    """Reads a followed file for the event loop."""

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

"""What every watched stream and run shares."""

import asyncio
import hashlib
import heapq
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from msgspec import msgpack

from rollwatch.daemon.checkpoints.search import KnownLaunch
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.sources.poller import BlockingPool, Poller
from rollwatch.daemon.store.store import Store
from rollwatch.processors.snapshot import Mute

if TYPE_CHECKING:
    from rollwatch.daemon.service.run import WatchedRun

Result = TypeVar("Result")

_BYTES_IN_FLIGHT = 2 * 2**20
_CHUNK_BYTES = (32 * 2**10, 896 * 2**10)  # with the line that it completes, the largest is still parsed on the loop
_BEGINNING_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0  # a log that is long, or hangs, then keeps no other from beginning


class Scheduler:
    """Lets the runs take fair turns at reading, and begin a few at a time."""

    def __init__(self) -> None:
        self.streams_reading = 0
        self.long_work = asyncio.Lock()  # one thread at a time, since each slows the loop and may take much memory
        self._lock = asyncio.Lock()
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._arrivals = count()
        self._beginning: dict[Callable[[], None], float] = {}

    def chunk_bytes(self) -> int:
        smallest, largest = _CHUNK_BYTES
        return min(max(_BYTES_IN_FLIGHT // max(self.streams_reading, 1), smallest), largest)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait to work on one chunk. The loop turns between chunks, so that no scrape queues behind every busy file."""
        async with self._lock:
            await asyncio.sleep(0)
            yield

    def enter(self, begin: Callable[[], None], written_at: float) -> None:
        """Queue a run. The newest go first, and ended ones are read and evicted before many more are begun."""
        if not self._queue:
            asyncio.get_running_loop().call_soon(self.admit)
        heapq.heappush(self._queue, (-written_at, next(self._arrivals), begin))

    def leave(self, begin: Callable[[], None]) -> None:
        if self._beginning.pop(begin, None) is not None:
            self.admit()

    def admit(self) -> None:
        """Begin as many runs as there is room for. Call this now and then."""
        now = time.monotonic()
        self._beginning = {one: since for one, since in self._beginning.items() if now - since < _PATIENCE_SECONDS}
        while self._queue and len(self._beginning) < _BEGINNING_AT_ONCE:
            begin = heapq.heappop(self._queue)[2]
            self._beginning[begin] = now
            begin()


@dataclass
class Context:
    config: Config
    store: Store
    faults: Faults
    on_change: Callable[["WatchedRun"], None] = lambda _: None
    mutes_of: Callable[[str, float], list[Mute]] = lambda *_: []
    is_attentive: Callable[[], bool] = lambda: True  # the daemon has not just been paused
    poller: Poller = field(default_factory=lambda: Poller(BlockingPool()))
    scheduler: Scheduler = field(default_factory=Scheduler)
    backlogs_held_until: float = 0.0  # one may be the dead half of a live run, whose other half is still being read
    launch: KnownLaunch | None = None  # under `rollwatch exec`, which has one run
    judging: str = ""  # a digest of all in the config that a snapshot depends on

    def configure(self, config: Config) -> None:
        judging = config.rules, config.overrides, config.checks, config.formats, config.windows, config.metrics
        self.config, self.judging = config, digest_of(judging)

    async def in_thread(self, call: Callable[[], Result]) -> Result:
        """Make a call that may block, as on a dead mount."""
        return await asyncio.get_running_loop().run_in_executor(self.poller.pool, call)


def digest_of(settings: object) -> str:
    return hashlib.blake2b(msgpack.encode(settings), digest_size=8).hexdigest()

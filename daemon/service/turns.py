"""Lets the runs take fair turns at reading, and begin a few at a time."""

import asyncio
import heapq
import time
from itertools import count
from typing import Protocol

_BYTES_IN_FLIGHT = 2 * 2**20
_CHUNK_BYTES = (32 * 2**10, 512 * 2**10)
_BEGINNING_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0  # a log that is long, or hangs, then keeps no other from beginning


class Reader(Protocol):
    def begin(self) -> None: ...


class Turns:
    """One chunk is judged per turn of the loop, so that a scrape never queues behind every busy file."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.streams_reading = 0
        self._queue: list[tuple[float, int, Reader]] = []
        self._arrivals = count()
        self._beginning: dict[Reader, float] = {}

    def chunk_bytes(self) -> int:
        smallest, largest = _CHUNK_BYTES
        return min(max(_BYTES_IN_FLIGHT // max(self.streams_reading, 1), smallest), largest)

    def enter(self, reader: Reader, written_at: float) -> None:
        """The newest logs go first. Those of ended runs are then read and put to rest before many more are begun."""
        if not self._queue:
            asyncio.get_running_loop().call_soon(self.admit)
        heapq.heappush(self._queue, (-written_at, next(self._arrivals), reader))

    def leave(self, reader: Reader) -> None:
        if self._beginning.pop(reader, None) is not None:
            self.admit()

    def admit(self) -> None:
        """Call this now and then."""
        now = time.monotonic()
        self._beginning = {one: since for one, since in self._beginning.items() if now - since < _PATIENCE_SECONDS}
        while self._queue and len(self._beginning) < _BEGINNING_AT_ONCE:
            reader = heapq.heappop(self._queue)[2]
            self._beginning[reader] = now
            reader.begin()

"""Keeps requests within their allowance, and each within its deadline."""

import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rollwatch.daemon.config.wandb import WandbSettings

_GRACE_SECONDS = 3  # so that the client's own timeout, which says more, comes first where it works


class Pace:
    def __init__(self) -> None:
        self._times: deque[float] = deque()  # of the latest requests

    def pay(self, requests: int, settings: WandbSettings) -> None:
        """Wait until these many more fit into the last minute's allowance."""
        for _ in range(requests):
            while len(self._times) >= settings.requests_per_minute:
                time.sleep(max(self._times.popleft() + 60 - time.monotonic(), 0))
            self._times.append(time.monotonic())

    def requests(self, count: int, settings: WandbSettings) -> AbstractContextManager[None]:
        self.pay(count, settings)
        return deadline(settings)


@contextmanager
def deadline(settings: WandbSettings) -> Iterator[None]:
    """The client cannot be interrupted, and a scan ignores its timeout. So SIGALRM ends the whole process."""
    signal.alarm(settings.timeout_seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)

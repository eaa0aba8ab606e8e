"""One deadline over the whole check. The client's own timeout does not cover a history scan."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from rollwatch.daemon.workers.wandb_check.history import CouldNotCheckError


class _Expired(BaseException):
    """Not an Exception, so that no handler on the way out mistakes it for one bad line and carries on."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Interrupt the block after this long. SIGTERM unwinds it too, so that it can clear up. Main thread only."""
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGALRM, signal.SIGTERM)}
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    except _Expired:
        raise CouldNotCheckError(f"the run was not read within {seconds:g} s; --timeout allows longer") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Expired if number == signal.SIGALRM else SystemExit(128 + number)

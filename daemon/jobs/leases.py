"""How `rollwatch exec` tells any daemon that sees its log which duties it has taken on, so that none is done twice.

A lease is a hidden file beside the log. It lapses unless renewed, so a daemon takes over from an `exec` that died.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

Duty = Literal["stop", "keep", "restart"]

RENEWAL_SECONDS = 15.0
_LAPSE_SECONDS = 120.0  # NFS can show an old time for a minute
_MOST_BYTES = 64


def renew(log: Path, duties: Iterable[Duty]) -> None:
    with suppress(OSError):  # a log may lie in a folder that we cannot write to
        path = _lease_of(log)
        if path.exists():
            path.touch()
        else:
            with path.open("x") as lease:
                lease.write(" ".join(duties))


def give_up(log: Path) -> None:
    with suppress(OSError):
        _lease_of(log).unlink()


def is_leased(logs: Iterable[str], duty: Duty) -> bool:
    for path in (_lease_of(Path(log)) for log in logs):
        with suppress(OSError):
            if path.is_file() and time.time() - path.stat().st_mtime < _LAPSE_SECONDS:
                with path.open("rb") as lease:
                    if duty.encode() in lease.read(_MOST_BYTES).split():
                        return True
    return False


def _lease_of(log: Path) -> Path:
    return log.parent / f".{log.name}.rollwatch"

"""Runs one job, and sees that nothing of it outlives the job, its deadline or the daemon.

This is a script, with no imports of ours. Its stdin is a pipe from the daemon: that closes at the deadline, on
shutdown, and when the daemon is killed. As subreaper it inherits even the children that leave their session.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CANNOT_START = 127
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 2.0


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent = stat.read_bytes().rpartition(b") ")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(stat.parent.name))
    family = [os.getpid()]
    for pid in family:
        family += children.get(pid, [])
    return family[1:]


def _end_descendants(group: int) -> None:
    for number in signal.SIGTERM, signal.SIGKILL, signal.SIGKILL:
        with suppress(OSError):
            os.killpg(group, number)
        for pid in _descendants():
            with suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (alive := _descendants()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not alive:
            return


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _become_expendable() -> None:
    """Have this job's process die with its guard, and go before the trainer if memory runs out."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def main(command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    os.nice(19)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_become_expendable)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_START
    try:
        while job.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
    finally:
        _end_descendants(job.pid)
    status = job.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

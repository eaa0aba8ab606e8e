"""The processes that write one attempt of a recording. Each names itself there, in a `begin` or a `join` event.

This runs inside the training job, so it uses only the standard library.
"""

import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_LIFE_EVENT = re.compile(rb'\{"rollwatch": 1, "event": "(begin|join|leave|end|stop|exit|exception)"')


@dataclass
class Attempt:
    """The latest attempt in a recording."""

    writers: dict[str, str | None] = field(default_factory=dict)  # the identity of each, and of its parent
    has_ended: bool = False
    has_lost_a_worker: bool = False
    left: set[str] = field(default_factory=set)  # the writers that have ended well, before the attempt did

    @classmethod
    def of(cls, path: Path) -> "Attempt":
        attempt = cls()
        for line in _life_events(path):
            with suppress(ValueError):
                event = json.loads(line)
                if event["event"] == "leave":
                    attempt.left.add(event.get("process"))
                elif isinstance(process := event.get("process"), str):
                    attempt.writers[process] = event.get("parent")
                elif "worker" in event:
                    attempt.has_lost_a_worker = True
                elif event["event"] != "begin":
                    attempt.has_ended = True
        return attempt

    def is_led_by(self, process: str | None) -> bool:
        """Whether a process began the attempt, or started the one that did, and was itself started by no writer."""
        first, its_parent = next(iter(self.writers.items()), (process, None))
        return process in (first, its_parent) and self.writers.get(process or "") not in self.writers

    def has_lost_a_writer(self) -> bool:
        """Whether a writer has gone without a word. One that another writer started may have been ended by it."""
        peers = (one for one, parent in self.writers.items() if parent not in self.writers)
        return self.has_lost_a_worker or not self.left.union(self.living_writers()).issuperset(peers)

    def living_writers(self) -> list[str]:
        staying = [] if self.has_ended else [one for one in self.writers if one not in self.left]
        return [one for one in staying if identity_of(pid_in(one)) == one]


def identity_of(pid: int) -> str | None:
    """A name that no other process has, on any host or after any reboot. None if it is dead, or outside Linux."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return None if state == b"Z" else f"{pid}-{int(fields[18])}-{boot}"
    return None


def parent_identity() -> str | None:
    """Return the identity of the process that asked for this one, even if a fork server did the starting."""
    multiprocessing = sys.modules.get("multiprocessing")
    asker = multiprocessing and multiprocessing.parent_process()
    return identity_of(asker.pid if asker else os.getppid())


def pid_in(identity: str) -> int:
    pid = identity.partition("-")[0]
    return int(pid) if pid.isdecimal() and len(pid) < 10 else 0


def _life_events(path: Path) -> list[bytes]:
    """The lines since the last `begin` that tell who writes, and who has ended."""
    lines: list[bytes] = []
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait
            with path.open("rb") as file:
                for found in filter(None, map(_LIFE_EVENT.match, file)):
                    if found[1] == b"begin":
                        lines.clear()
                    lines.append(found.string)
    return lines

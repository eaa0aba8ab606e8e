"""One run's mirror, as its writer sees it. `daemon/formats/files/wandb_mirror.py` describes and reads the file."""

import fcntl
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from msgspec import to_builtins

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.formats.files.wandb_history import numbers_in, total_steps
from rollwatch.daemon.formats.files.wandb_mirror import FIRST_LINE
from rollwatch.processors.events import Error
from rollwatch.processors.settings import remember

SUFFIX = ".mirror"  # which no search for logs takes up, should the state folder lie under a source
_NOTES = {"_settings", "_state", "_rewound", "_synced"}
_CARRIED = "_grew_at", "_sync", "_offline", "_timestamp"
_ENDS_OF_A_SYNC = "failed", "finished"  # the second is that of older clients
_LEAST_SILENCE_SECONDS = 300.0
_RAREST_SYNC_SECONDS = 3 * 3600.0  # assumed until a wait has been seen; a longer pause in the rows is a resume


def path_of(folder: Path, project: str, run_id: str) -> Path:
    return folder / quote(project, safe="") / f"{quote(run_id, safe='')}{SUFFIX}"


class Mirror:
    """Each line carries all that must outlast the worker, so only the last is read back."""

    def __init__(self, file: BinaryIO, heartbeat: float) -> None:
        self._file, self._now = file, heartbeat
        last, self._is_cut_short = _last_whole_line(file)
        self.step: int = last["_step"]
        self.state: str = last.get("_state", "running")
        self.heartbeat: float | None = last.get("_heartbeat")  # known only once the run has ended
        self.grew_at: float = last.get("_grew_at", heartbeat)
        self.timestamp: float | None = last.get("_timestamp")  # of the latest row, by the trainer's clock
        # An end that may be only that of a `wandb sync`, and the longest wait for rows since it proved to be.
        self._sync: tuple[str, float] | None = last.get("_sync")
        self._is_offline: bool = last.get("_offline", False)

    def doubted_until(self, state: str) -> float:
        """Return until when this state, with no new rows, may mean only that the next `wandb sync` is yet to come."""
        its_state, wait = self._sync or (None, 0.0)
        if state != its_state and not (its_state and self._is_offline and state == "running"):
            return 0.0
        if wait:
            return self.grew_at + max(2 * wait, _LEAST_SILENCE_SECONDS)
        return min(self.grew_at, self.timestamp or self.grew_at) + _RAREST_SYNC_SECONDS if self._is_offline else 0.0

    def add_row(self, row: Mapping[str, Any]) -> None:
        if (step := int(row["_step"])) <= self.step:
            return
        timestamp = (numbers := dict(numbers_in(row))).get("_timestamp")
        if self._sync is not None:
            (state, longest), wait = self._sync, self._now - self.grew_at
            pause = timestamp - self.timestamp if timestamp and self.timestamp else wait
            self._sync = (state, max(longest, wait, pause, 1.0)) if pause <= _RAREST_SYNC_SECONDS else None
        self.step, self.state, self.grew_at, self.timestamp = step, "running", self._now, timestamp
        self._append(numbers)

    def rewind(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Take the whole history of a run that has been rewound, and add it from the first row that has changed."""
        old, kept_step = dict[int, int](), -1
        self._file.seek(0)
        for line in self._file:
            with suppress(ValueError):
                if not (fields := json.loads(line)).keys() & _NOTES:
                    old[fields["_step"]] = _digest(fields)
        new = iter(rows)
        for row in new:
            if old.get(int(row["_step"])) != _digest(dict(numbers_in(row))):
                new = chain([row], new)
                break
            kept_step = int(row["_step"])
        self.step, self.state, self._sync = kept_step, "running", None
        self._append({"_rewound": True})
        for row in new:
            self.add_row(row)

    def note_config(self, config: Mapping[str, Any]) -> None:
        remember(settings := dict[str, str](), config)  # so that no secret reaches the disk
        self._append({"_settings": settings, "_total_steps": total_steps(config)})

    def note_sync(self) -> None:
        """The run logs offline, and a sync has marked it as failed for want of an exit code."""
        if not (self._is_offline and self._sync):
            self._is_offline, self._sync = True, self._sync or ("failed", 0.0)
            self._append({"_synced": True})

    def note_state(self, state: str, heartbeat: float, causes: Sequence[Error] = ()) -> None:
        self.state, self.heartbeat = state, heartbeat
        if state in _ENDS_OF_A_SYNC and not causes and not self.doubted_until(state):
            self._sync = state, 0.0
        self._append({"_state": state, "_heartbeat": heartbeat, "_causes": to_builtins(causes)})

    def _append(self, fields: dict[str, Any]) -> None:
        """A line that was cut short is ended, not removed: to its reader, a file that shrinks is another file."""
        carried = zip(_CARRIED, (self.grew_at, self._sync, self._is_offline, self.timestamp), strict=True)
        line = json.dumps(fields | {key: one for key, one in carried if one} | {"_step": self.step}).encode()
        self._file.write(b"\n" * self._is_cut_short + line + b"\n")
        self._is_cut_short = False


@contextmanager
def open_mirror(path: Path, heartbeat: float) -> Iterator[Mirror]:
    """A file that grows is dated by the run's heartbeat, which its reader takes for the last sign of life."""
    size_before = path.stat().st_size if path.exists() else 0
    if not size_before:
        write_atomically(path, f"{FIRST_LINE}\n".encode())
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the worker of a daemon that was killed may not have gone yet
        try:
            yield Mirror(file, heartbeat)
        finally:
            file.flush()
            if os.fstat(file.fileno()).st_size != size_before:
                os.utime(path, (heartbeat, heartbeat))


def _last_whole_line(file: BinaryIO) -> tuple[dict[str, Any], bool]:
    """The last line that can be read, and whether the file ends in the middle of one."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data)
        while end > 0:
            start = data.rfind(b"\n", 0, end) + 1
            with suppress(ValueError):
                return json.loads(data[start:end]), data[-1:] != b"\n"
            end = start - 1
    raise ValueError(f"{file.name} is damaged; delete it")


def _digest(numbers: Mapping[str, Any]) -> int:
    """An export may hold 1.0 where the live history had 1."""
    return hash(frozenset((key, repr(float(one))) for key, one in numbers.items() if key not in _CARRIED))

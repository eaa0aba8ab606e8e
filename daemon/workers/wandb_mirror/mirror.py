"""One run's mirror, as its writer sees it. `daemon/formats/files/wandb_mirror.py` describes and reads the file."""

import fcntl
import json
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

from msgspec import to_builtins

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.formats.files.wandb_history import numbers_in, total_steps
from rollwatch.daemon.formats.files.wandb_mirror import FIRST_LINE
from rollwatch.processors.events import Error
from rollwatch.processors.settings import remember

SUFFIX = ".mirror"  # which no search for logs takes up, should the state folder lie under a source
_ENDS_OF_A_SYNC = "failed", "finished"  # the second is that of older clients
_LEAST_SILENCE_SECONDS = 300.0
_RAREST_SYNC_SECONDS = 3 * 3600.0  # assumed until a wait has been seen; a longer pause in the rows is a resume


def path_of(folder: Path, project: str, run_id: str) -> Path:
    return folder / quote(project, safe="") / f"{quote(run_id, safe='')}{SUFFIX}"


class RowId(NamedTuple):
    """Tells a row from one that has taken its place at the same step."""

    step: int
    stamp: float  # when it was logged, or else a checksum of its numbers

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "RowId":
        numbers = dict(numbers_in(row))
        # An export may hold 1.0 where the live history had 1.
        logged = sorted((key, float(one)) for key, one in numbers.items() if not key.startswith("_"))
        return cls(int(row["_step"]), numbers.get("_timestamp") or zlib.crc32(repr(logged).encode()))


_NO_ROW = RowId(-1, 0)


class Mirror:
    """One run's mirror file. Each line carries all that must outlast the worker, so only the last is read back."""

    def __init__(self, file: BinaryIO, heartbeat: float) -> None:
        self._file, self._now = file, heartbeat
        last, self._is_cut_short = _last_whole_line(file)
        self.first = RowId(*last.get("_first", _NO_ROW))
        self.latest = RowId(last["_step"], last.get("_stamp", 0))
        # In shared mode, the server may write new rows over the first ones. Older rows then lie beyond the latest.
        self._highest_step: int = last.get("_highest_step", -1)
        self._held: set[RowId] = set()  # read only when it is needed
        self.state: str = last.get("_state", "running")
        self.heartbeat: float | None = last.get("_heartbeat")  # known only once the run has ended
        self.grew_at: float = last.get("_grew_at", heartbeat)
        self.timestamp: float | None = last.get("_timestamp")  # of the latest row, by the trainer's clock
        # An end that may be only that of a `wandb sync`, and the longest wait for rows since it proved to be.
        self._sync: tuple[str, float] | None = last.get("_sync")
        self._is_offline: bool = last.get("_offline", False)

    @property
    def step(self) -> int:
        return self.latest.step

    @property
    def is_being_overwritten(self) -> bool:
        return self.step < self._highest_step

    def doubted_until(self, state: str) -> float:
        """Return until when this state, with no new rows, may mean only that the next `wandb sync` is yet to come."""
        its_state, wait = self._sync or (None, 0.0)
        if state != its_state and not (its_state and self._is_offline and state == "running"):
            return 0.0
        if wait:
            return self.grew_at + max(2 * wait, _LEAST_SILENCE_SECONDS)
        return min(self.grew_at, self.timestamp or self.grew_at) + _RAREST_SYNC_SECONDS if self._is_offline else 0.0

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Add the next row of the history, unless the mirror has it."""
        if self.is_being_overwritten and not self._held:
            self._held = self._read_ids()
        if (id_ := RowId.of(row)).step <= self.step or (self.is_being_overwritten and id_ in self._held):
            return
        timestamp = (numbers := dict(numbers_in(row))).get("_timestamp")
        if self._sync is not None:
            (state, longest), wait = self._sync, self._now - self.grew_at
            pause = timestamp - self.timestamp if timestamp and self.timestamp else wait
            self._sync = (state, max(longest, wait, pause, 1.0)) if pause <= _RAREST_SYNC_SECONDS else None
        if self.latest == _NO_ROW:
            self.first = id_
        self.latest, self._highest_step = id_, max(self._highest_step, id_.step)
        self.state, self.grew_at, self.timestamp = "running", self._now, timestamp
        self._append(numbers)

    def rewind(self, last_step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Take the whole of a history that has changed, and go on from the first row that the mirror lacks."""
        kept, new, self._held = _NO_ROW, iter(rows), self._read_ids()
        for row in new:
            if (id_ := RowId.of(row)) not in self._held:
                new = chain([row], new)
                break
            kept = id_
        else:
            if last_step >= self.step:
                return  # The server only left a row out.
        if kept.step < self.step:
            self.latest, self._highest_step = kept, min(self._highest_step, last_step)
            self.state, self._sync = "running", None
            self._append({"_rewound": True})
        for row in new:
            self.add_row(row)

    def note_config(self, config: Mapping[str, Any]) -> None:
        remember(settings := dict[str, str](), config)  # so that no secret reaches the disk
        self._append({"_settings": settings, "_total_steps": total_steps(config)})

    def note_sync(self) -> None:
        """Note that a `wandb sync` has marked the run as failed for want of an exit code."""
        if not (self._is_offline and self._sync):
            self._is_offline, self._sync = True, self._sync or ("failed", 0.0)
            self._append({"_synced": True})

    def note_state(self, state: str, heartbeat: float, causes: Sequence[Error] = ()) -> None:
        self.state, self.heartbeat = state, heartbeat
        if state in _ENDS_OF_A_SYNC and not causes and not self.doubted_until(state):
            self._sync = state, 0.0
        self._append({"_state": state, "_heartbeat": heartbeat, "_causes": to_builtins(causes)})

    def _read_ids(self) -> set[RowId]:
        ids = set[RowId]()
        self._file.seek(0)
        for line in self._file:
            with suppress(ValueError):
                ids.add(RowId.of(json.loads(line)))
        return ids

    def _append(self, fields: dict[str, Any]) -> None:
        """Add a line. One that was cut short is ended, not removed: a file that shrinks is another to its reader."""
        carried = {
            "_first": self.first,
            "_stamp": self.latest.stamp,
            "_highest_step": self._highest_step,
            "_grew_at": self.grew_at,
            "_sync": self._sync,
            "_offline": self._is_offline,
            "_timestamp": self.timestamp,
        }
        line = json.dumps(fields | {key: one for key, one in carried.items() if one} | {"_step": self.step}).encode()
        self._file.write(b"\n" * self._is_cut_short + line + b"\n")
        self._is_cut_short = False


@contextmanager
def open_mirror(path: Path, heartbeat: float) -> Iterator[Mirror]:
    """Open and lock a mirror. If it grows it is dated by the run's heartbeat, its reader's last sign of life."""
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

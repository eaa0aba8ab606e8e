"""One run's mirror, as its writer sees it. `daemon/formats/files/wandb_mirror.py` describes and reads the file."""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.formats.files.wandb_history import total_steps
from rollwatch.daemon.formats.files.wandb_mirror import FIRST_LINE
from rollwatch.processors.settings import remember

SUFFIX = ".mirror"  # which no search for logs takes up, should the state folder lie under a source
_NON_FINITE = ("NaN", "Infinity", "-Infinity")  # the server may spell them as strings


def path_of(folder: Path, project: str, run_id: str) -> Path:
    return folder / quote(project, safe="") / f"{quote(run_id, safe='')}{SUFFIX}"


class Mirror:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        last, self._is_cut_short = _last_whole_line(file)
        self.step: int = last["_step"]
        self.state: str = last.get("_state", "running")
        self.heartbeat: float | None = last.get("_heartbeat")  # known only once the run has ended

    def add_row(self, row: Mapping[str, Any]) -> None:
        if (step := int(row["_step"])) > self.step:
            self.step, self.state = step, "running"
            self._append(dict(_numbers(row)))

    def note_config(self, config: Mapping[str, Any]) -> None:
        remember(settings := dict[str, str](), config)  # so that no secret reaches the disk
        self._append({"_settings": settings, "_total_steps": total_steps(config)})

    def note_state(self, state: str, heartbeat: float) -> None:
        self.state, self.heartbeat = state, heartbeat
        self._append({"_state": state, "_heartbeat": heartbeat})

    def _append(self, fields: dict[str, Any]) -> None:
        """A line that was cut short is ended, not removed: to its reader, a file that shrinks is another file."""
        line = json.dumps(fields | {"_step": self.step}).encode()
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
            yield Mirror(file)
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


def _numbers(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Nested keys are joined with dots, as W&B shows them. Exported history has a null for each key not logged."""
    for key, value in row.items():
        if isinstance(value, int | float):
            yield prefix + key, value
        elif value in _NON_FINITE:
            yield prefix + key, float(value)
        elif isinstance(value, dict) and "_type" not in value:  # a table, an image or a histogram has a type
            yield from _numbers(value, f"{prefix}{key}.")

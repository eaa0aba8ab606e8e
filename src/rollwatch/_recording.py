"""`log`, and the file that it shares with the callback. `daemon/formats/files/recording.py` reads that file.

This runs inside the training job, so it uses only the standard library, starts no thread and lets no error out.
"""

import atexit
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any

FILE_NAME = "rollwatch.jsonl"
_MOST_FRAMES = 40
_MOST_LINE_CHARS = 2000

_unended: dict[Path, "Recording"] = {}  # a training that is tried again takes the place of the one that failed
_complaints: set[type] = set()


def log(values: Mapping[str, object], /, *, step: int | None = None, path: str | os.PathLike[str] = FILE_NAME) -> None:
    """Append one step's numbers to a file that `rollwatch run` can follow. It never raises.

    The run ends with the script or the notebook's cell: as crashed if an exception ends that, and else as finished.
    """
    with contained():
        recording = _recording_at(os.fspath(path))
        if recording.path not in _unended:
            recording.begin()
        recording.write("metrics", step=None if step is None else int(step), metrics=dict(numbers_in(values)))


class Recording:
    """One run's file. Every process of a job may report its own exception, and only the first anything else."""

    def __init__(self, path: Path, *, is_first_process: bool, ends_with_script: bool) -> None:
        self.path, self._is_first_process = path.expanduser().absolute(), is_first_process
        self._ends_with_script = ends_with_script
        self._pid = os.getpid()

    def begin(self, **fields: object) -> None:
        _hear_of_endings()
        _unended[self.path] = self
        self.write("begin", **fields)

    def write(self, event: str, **fields: object) -> None:
        if self._is_first_process:
            self._append(event, fields)

    def end(self) -> None:
        _unended.pop(self.path, None)
        self.write("end")

    def outlive_script(self, error: BaseException | None) -> None:
        """The script or the cell is over, and nobody has said that the run is."""
        if os.getpid() != self._pid:  # a forked worker's end is not the run's
            return
        if error is not None:
            text = "".join(traceback.format_exception(error, limit=-_MOST_FRAMES, chain=False))
            lines = [line[:_MOST_LINE_CHARS] for line in text.splitlines()[: 10 * _MOST_FRAMES]]
            self._append("exception", {"traceback": lines, "rank": _rank()})
        else:
            self.write("end" if self._ends_with_script else "exit")

    def _append(self, event: str, fields: Mapping[str, object]) -> None:
        """The file is opened each time, so that it may be rotated or deleted, and nothing waits in a buffer."""
        line = json.dumps({"rollwatch": 1, "event": event, "time": round(time.time(), 3), **fields}).encode()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            was_cut_short = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
            os.write(descriptor, b"\n" * was_cut_short + line + b"\n")
        finally:
            os.close(descriptor)


@contextmanager
def contained() -> Iterator[None]:
    """Each kind of fault is logged once. `warnings` would not do, since a filter can turn it into an exception."""
    try:
        yield
    except Exception as error:
        if type(error) not in _complaints:
            _complaints.add(type(error))
            logging.getLogger("rollwatch").warning("rollwatch could not record this run, which goes on: %s", error)


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """Nested keys are joined with a slash. A tensor or an array counts if it holds one number."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
            continue
        with suppress(Exception):  # whatever its library raises for many numbers
            number = value.item() if hasattr(value, "item") else value
            if number is None or isinstance(number, int | Real):
                yield f"{prefix}{key}", number if number is None or isinstance(number, int) else float(number)


@cache
def _recording_at(path: str) -> Recording:
    """A relative path stays where it first led, should the job change its folder."""
    return Recording(Path(path), is_first_process=not _rank(), ends_with_script=True)


def _rank() -> int | None:
    """As torchrun, Accelerate and DeepSpeed set it."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


@cache
def _hear_of_endings() -> None:
    """Neither a Trainer nor a plain loop tells anyone of an exception, so we ask the interpreter."""
    previous_hook = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _end_all(error)
        previous_hook(kind, error, frames)

    sys.excepthook = excepthook
    atexit.register(lambda: _end_all(getattr(sys, "last_value", None)))  # in case a later hook has replaced ours
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("post_run_cell", lambda result: _end_all(getattr(result, "error_in_exec", None)))


def _end_all(error: BaseException | None) -> None:
    while _unended:
        with contained():
            _unended.popitem()[1].outlive_script(error)

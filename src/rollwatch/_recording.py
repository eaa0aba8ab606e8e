"""`log`, and the file that it shares with the callback. `daemon/formats/files/recording.py` reads that file.

This runs inside the training job, so it uses only the standard library, starts no thread and lets no error out.
"""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

from rollwatch._exits import Exit, ExitHooks, append_by_exit_status, is_a_worker, serves_tasks
from rollwatch._writers import Attempt, identity_of, parent_identity
from rollwatch.processors.masking import mask, names_a_secret
from rollwatch.processors.settings import remember

FILE_NAME = "rollwatch.jsonl"
_NEARLY_ALL = 0.9  # a loop need not log its very last step
_MOST_LINE_CHARS = 2000
_MOST_TRACEBACK_CHARS = 16_000  # escaped and quoted, it must still fit in a command line

_unended: dict[Path, "Recording"] = {}  # a training that is tried again takes the place of the one that failed
_complaints: set[type] = set()
os.register_at_fork(after_in_child=_unended.clear)


def log(
    values: Mapping[str, object],
    /,
    *,
    step: int | None = None,
    total_steps: int | None = None,
    path: str | os.PathLike[str] = FILE_NAME,
) -> None:
    """Append one step's numbers to a file that `rollwatch run` can follow. It never raises.

    The run has finished when `step` reaches `total_steps`, or when the script or the notebook's cell ends well.
    """
    with contained():
        recording = _recording_at(os.fspath(path), os.getpid())
        step, total_steps = (None if one is None else int(one) for one in (step, total_steps))
        recording.take_step(step, total_steps, dict(numbers_in(values)))


class Recording:
    """One process's part in a run's file. Every rank may report its own exception, and only the first anything else."""

    def __init__(self, path: Path, *, is_first_rank: bool, ends_with_script: bool) -> None:
        self.path, self._is_first_rank = path.expanduser().absolute(), is_first_rank
        self._ends_with_script = ends_with_script
        self._worker: dict[str, int] = {}  # its number, if it has joined an attempt that another process began
        self._finished_at: int | None = None
        self._serves_tasks = self._is_short_of_its_plan = False

    def begin(self, **fields: object) -> None:
        self._enter("begin", fields)

    def take_step(self, step: int | None, total_steps: int | None, metrics: Mapping[str, float | None]) -> None:
        is_an_afterword = self._finished_at is not None and (step is None or step >= self._finished_at)
        if self.path not in _unended and not is_an_afterword:
            self._begin_or_join(total_steps)
        _exit_hooks().note_training()
        self.write("metrics", step=step, metrics=metrics, **self._worker)
        if step is not None and total_steps is not None:
            self._is_short_of_its_plan = step < _NEARLY_ALL * total_steps
        has_reached_its_plan = step is not None and total_steps is not None and step >= total_steps
        if (has_reached_its_plan and not self._worker) or is_an_afterword:  # such as a last evaluation
            self._finished_at = self._finished_at or step
            self.end()

    def write(self, event: str, **fields: object) -> None:
        if self._is_first_rank:
            self._append(_line(event, fields))

    def write_settings(self, values: Mapping[str, object]) -> None:
        remember(settings := dict[str, str](), values, _secrets_in_environment())
        self.write("settings", settings=settings)

    def end(self) -> None:
        _unended.pop(self.path, None)
        self.write("end")

    def end_early(self) -> None:
        """Record an end before the last step: by training's own choice, or else because a signal asked for it."""
        if ending := _exit_hooks().cut_short:
            _unended.pop(self.path, None)
            self.outlive(ending)
        else:
            self.end()

    def note_training(self) -> None:
        _exit_hooks().note_training()

    def outlive(self, ending: Exit) -> None:
        """Record that this process or cell is over, though nobody has said that the run is."""
        if not self._is_first_rank:
            if ending.traceback:
                self._append(self._failure(ending.traceback, {}))
            return
        attempt, me = Attempt.of(self.path), identity_of(os.getpid())
        leads = attempt.is_led_by(me) and not is_a_worker()
        others_go_on = not leads and any(one != me for one in attempt.living_writers())
        failure = self._failure(ending.traceback, {"worker": self._worker.get("worker", 0)} if others_go_on else {})
        success = _line("stop" if self._is_short_of_its_plan else "end", {})
        if ending.outcome == "failure" or not self._ends_with_script:
            self._append(failure)
        elif others_go_on or self._serves_tasks or (attempt.has_ended and not leads):
            self.write("leave", process=me)
        elif attempt.has_lost_a_writer() and not leads:
            self._append(failure)
        elif ending.outcome == "success":
            self._append(success)
        else:
            append_by_exit_status(self.path, if_zero=success, otherwise=failure)

    def _begin_or_join(self, total_steps: int | None) -> None:
        """Begin an attempt, or join one. A process that logs beside a living one is its worker, and no restart."""
        attempt = Attempt.of(self.path)
        self._worker = {"worker": len(attempt.writers)} if attempt.living_writers() else {}
        self._enter("join" if self._worker else "begin", {} if total_steps is None else {"total_steps": total_steps})

    def _enter(self, event: str, fields: Mapping[str, object]) -> None:
        _exit_hooks().note_training()
        _unended[self.path], self._finished_at, self._serves_tasks = self, None, serves_tasks()
        self.write(event, **fields, process=identity_of(os.getpid()), parent=parent_identity())

    @staticmethod
    def _failure(traceback: str | None, fields: Mapping[str, object]) -> str:
        if traceback is None:
            return _line("exit", fields)
        # It is masked before it is cut, since half a secret has no shape.
        lines = [line[:_MOST_LINE_CHARS] for line in mask(traceback, _secrets_in_environment()).splitlines()]
        while sum(map(len, lines)) > _MOST_TRACEBACK_CHARS:
            lines.pop()
        return _line("exception", {"traceback": lines, "rank": _rank(), **fields})

    def _append(self, line: str) -> None:
        """Append a line. The file is opened each time, so it may be rotated or deleted, and nothing is buffered."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            was_cut_short = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
            os.write(descriptor, b"\n" * was_cut_short + line.encode() + b"\n")
        finally:
            os.close(descriptor)


@contextmanager
def contained() -> Iterator[None]:
    """Swallow any fault, and log each kind once. `warnings` would not do, since a filter can make it an exception."""
    try:
        yield
    except Exception as error:
        if type(error) not in _complaints:
            _complaints.add(type(error))
            logging.getLogger("rollwatch").warning("rollwatch could not record this run, which goes on: %s", error)


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """Yield each number by its key, with nested keys joined by a slash. A tensor counts if it holds one number."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
            continue
        with suppress(Exception):  # whatever its library raises for many numbers
            number = value.item() if hasattr(value, "item") else value
            if number is None or isinstance(number, int | Real):
                yield f"{prefix}{key}", number if number is None or isinstance(number, int) else float(number)


def _line(event: str, fields: Mapping[str, object]) -> str:
    """Make any line of the file, masked, since it lies in a folder that `push_to_hub` uploads."""
    masked = {name: _masked(value) for name, value in fields.items()}
    return json.dumps({"rollwatch": 1, "event": event, "time": round(time.time(), 3), **masked})


def _masked(value: object) -> object:
    """Mask a text, or a mapping's keys. Settings and tracebacks arrive masked, since they had to be cut."""
    if isinstance(value, Mapping):
        return {_masked_key(key): one for key, one in value.items()}
    return mask(value, _secrets_in_environment()) if isinstance(value, str) else value


@lru_cache(maxsize=8192)  # each step has the same keys
def _masked_key(key: str) -> str:
    """Mask a key. A variable such as `BEST_KEY=eval_loss` holds no secret, and must not cost a metric its name."""
    return mask(key, (one for one in _secrets_in_environment() if not re.fullmatch("[a-z_/]+", one)))


@cache
def _recording_at(path: str, _pid: int) -> Recording:
    """Return this process's recording. A relative path stays where it first led, should the job change its folder."""
    return Recording(Path(path), is_first_rank=not _rank(), ends_with_script=True)


def _rank() -> int | None:
    """Return the rank that a launcher has set. Without a world to be part of, `RANK` may be a LoRA's."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size) else None


def _secrets_in_environment() -> list[str]:
    return sorted((value for name, value in os.environ.items() if names_a_secret(name)), key=len, reverse=True)


@cache
def _exit_hooks() -> ExitHooks:
    return ExitHooks(_end_all)


def _end_all(ending: Exit) -> None:
    while _unended:
        with contained():
            _unended.popitem()[1].outlive(ending)

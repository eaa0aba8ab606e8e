"""Which of several errors is the cause. A dying job prints many: other ranks', the launcher's, and shutdown noise."""

from enum import IntEnum, auto

from msgspec.structs import replace

from rollwatch.processors import lazy
from rollwatch.processors.events import Error, ErrorKind, Reach

_REACHES: tuple[Reach, ...] = ("caught", "thread", "unknown", "process", "main")
_SYMPTOMS: set[ErrorKind] = {"killed", "terminated", "signal", "lost_worker"}
_EXHAUSTED: set[ErrorKind] = {"cuda_oom", "host_oom", "shared_memory", "disk_full", "gpu_fault", "node_failure"}
_SCHEDULED: set[ErrorKind] = {"time_limit", "preempted", "requeued"}


# How the callers of a dead engine fail.
_ECHO = lazy.pattern(r"\b50[0234]\b|Connect|Disconnect|Max retries|[Ee]ngine|Executor failed|Server \d+ failed")


class _Weight(IntEnum):
    CAUGHT_WRAPPER = auto()
    CAUGHT = auto()
    DEAD_THREAD = auto()
    UNEXPLAINED = auto()
    STRAY_TRACEBACK = auto()
    STRAY_SYMPTOM = auto()
    WRAPPER = auto()
    SYMPTOM = auto()
    ENGINE = auto()
    CAUSE = auto()
    ROOT_CAUSE = auto()


def blamed(earlier: Error, later: Error) -> Error:
    """Of two errors with no progress between them, the one that says why, with the further reach of the two."""
    cause = later if _tells_more(later, earlier) else earlier
    return replace(cause, reach=max(earlier.reach, later.reach, key=_REACHES.index))


def explains(later: Error, fatal: Error) -> bool:
    """Whether an error that follows a death gives its cause. Most that follow are the noise of shutting down."""
    is_noise = (
        later.kind in ("interrupt", "terminated")
        or _weight(later) < _Weight.SYMPTOM
        or (later.kind == "exception" and fatal.kind != "unexplained")
    )
    return _completes(later, fatal) or (not is_noise and _tells_more(later, fatal))


def is_schedulers_doing(error: Error) -> bool:
    """Whether the scheduler ended it. Slurm cancels a step in the words of `scancel`, and says why afterwards."""
    return error.reach == "process" and error.kind in {*_SCHEDULED, "host_oom", "node_failure"}


def is_grave(error: Error) -> bool:
    """Whether it can end a run even though something caught it."""
    return error.kind not in ("exception", "unexplained")


def was_caught(error: Error) -> bool:
    return error.reach in ("caught", "thread")


def _tells_more(later: Error, earlier: Error) -> bool:
    if earlier.kind == "interrupt":
        return is_schedulers_doing(later)
    if earlier.kind == "engine" and _ECHO.search(later.text):
        return False
    if later.kind == earlier.kind in _EXHAUSTED and later.traceback and not earlier.traceback:
        return True
    return _completes(later, earlier) or (earlier.kind not in _SCHEDULED and _weight(later) > _weight(earlier))


def _completes(later: Error, earlier: Error) -> bool:
    """Whether the earlier one was the first part of this line, which was wrapped or not yet written out."""
    return later.where == earlier.where and later.text != earlier.text and later.text.startswith(earlier.text)


def _weight(error: Error) -> _Weight:
    is_fatal = error.reach in ("main", "process")
    if error.kind in _EXHAUSTED:
        return _Weight.CAUSE if was_caught(error) else _Weight.ROOT_CAUSE
    if error.kind == "engine":
        return _Weight.ENGINE
    if error.kind in _SYMPTOMS:
        return _Weight.SYMPTOM if is_fatal else _Weight.STRAY_SYMPTOM
    if error.kind == "unexplained" and error.reach == "main" and error.traceback:
        return _Weight.WRAPPER
    if error.kind == "unexplained":
        return _Weight.CAUGHT_WRAPPER if was_caught(error) else _Weight.UNEXPLAINED
    if error.kind != "exception" or is_fatal:
        return _Weight.CAUSE
    return {"caught": _Weight.CAUGHT, "thread": _Weight.DEAD_THREAD}.get(error.reach, _Weight.STRAY_TRACEBACK)

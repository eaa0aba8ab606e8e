"""Our own log, on stderr: readable on a terminal, and JSON anywhere else. It holds no secret, and waits for nobody."""

import atexit
import io
import logging
import os
import select
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from types import SimpleNamespace

import structlog
from structlog.typing import EventDict, Processor

from rollwatch.daemon import own_secrets

MAX_WAITING_BYTES = 2**20
_LAST_WORDS_SECONDS = 1.0
_STDERR = 2

log = structlog.get_logger()


def configure_logs(level: int = logging.INFO, *, is_for_the_owner: bool = False) -> None:
    """Set up our own logging. The owner of a job that `exec` runs gets sentences, among the job's own output."""
    readable = os.isatty(_STDERR)
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
        structlog.processors.format_exc_info,
        _mask_fields,
        _as_sentence
        if is_for_the_owner
        else structlog.dev.ConsoleRenderer(pad_event_to=20, sort_keys=False, repr_native_str=True)
        if readable
        else structlog.processors.JSONRenderer(),
    ]
    as_text = structlog.wrap_logger(structlog.ReturnLogger(), processors, structlog.BoundLogger)
    queue = LineQueue(_STDERR, lambda count: as_text.warning("log_lines_dropped", count=count))
    atexit.register(queue.drain)
    sys.stderr = _LineStream(lambda line: queue.put(own_secrets.mask(line)))
    writer = SimpleNamespace(debug=queue.put, info=queue.put, warning=queue.put, error=queue.put)
    structlog.configure(
        processors, wrapper_class=structlog.make_filtering_bound_logger(level), logger_factory=lambda *_: writer
    )


def _as_sentence(_logger: object, _level: str, fields: EventDict) -> str:
    if message := fields.get("message"):
        return f"{fields['severity'].upper()}. {message}" if "severity" in fields else str(message)
    details = (
        f"{name}: {value}" for name, value in fields.items() if name not in ("event", "level", "timestamp", "run")
    )
    return f"{fields['event'].replace('_', ' ').capitalize()} ({'; '.join(details)})"


def _mask_fields(_logger: object, _level: str, fields: EventDict) -> EventDict:
    """Mask fields before they are rendered, since escapes would disguise a secret, and a mask could break the JSON."""
    return {name: _masked(value) for name, value in fields.items()}


def _masked(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    if isinstance(value, dict):
        return {name: _masked(one) for name, one in value.items()}
    return value if isinstance(value, int | float | None) else own_secrets.mask(str(value))


class Faults:
    """Bugs that were contained. Each is counted, and each kind is logged once."""

    def __init__(self) -> None:
        self.counts = Counter(
            dict.fromkeys(("source", "decoder", "processor", "rule", "exporter", "job", "service"), 0)
        )
        self._logged: set[tuple[str, type]] = set()

    def record(self, part: str, error: Exception, run: str | None = None) -> None:
        self.counts[part] += 1
        if (part, type(error)) not in self._logged:
            self._logged.add((part, type(error)))
            log.error("internal_error", part=part, run=run, exc_info=error)


class LineQueue:
    """Lines wait here for a thread that writes them, since the reader may be a paused pager or a stuck log shipper.

    A line that finds no room, or a full disk, is dropped, and the count is told once writing works again.
    The descriptor stays blocking, since other processes share it and would not expect the change.
    """

    def __init__(self, fd: int, tell_of_dropped: Callable[[int], str]) -> None:
        self._fd, self._tell_of_dropped = fd, tell_of_dropped
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_for_ever, name="stderr", daemon=True).start()

    def put(self, line: str) -> None:
        data = _encoded(line)
        with self._changed:
            if self._waiting_bytes >= MAX_WAITING_BYTES:
                self._dropped += 1
                return
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            self._changed.notify_all()

    def drain(self, seconds: float = _LAST_WORDS_SECONDS) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, seconds)

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                lines = list(self._waiting)
            written = sum(map(self._write, lines))
            with self._changed:
                self._waiting_bytes -= sum(map(len, lines))
                dropped, self._dropped = self._dropped + len(lines) - written, 0
            is_told = dropped > 0 and written > 0 and self._write(_encoded(self._tell_of_dropped(dropped)))
            with self._changed:
                self._dropped += 0 if is_told else dropped
                for _ in lines:
                    self._waiting.popleft()
                self._changed.notify_all()

    def _write(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                select.select([], [self._fd], [])
            except OSError:
                return False
        return True


class _LineStream(io.TextIOBase):
    """Stands in for `sys.stderr`, where libraries and Python itself write, and hands on each whole line."""

    def __init__(self, take_line: Callable[[str], None]) -> None:
        self._take_line = take_line
        self._unfinished = ""

    def write(self, text: str, /) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._take_line(line)
        return len(text)


def _encoded(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")

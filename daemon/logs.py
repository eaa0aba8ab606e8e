"""Our own log, on stderr: readable on a terminal, and JSON anywhere else."""

import logging
import sys
from collections import Counter

import structlog

log = structlog.get_logger()


def configure_logs(level: int = logging.INFO) -> None:
    readable = sys.stderr.isatty()
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(pad_event_to=20, sort_keys=False, repr_native_str=True)
        if readable
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )


class _Stderr:
    """A full disk under our own log is no reason to stop watching."""

    def _write(self, line: str) -> None:
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError:
            return

    debug = info = warning = error = _write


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

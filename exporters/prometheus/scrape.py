"""The text of one scrape. The client library's own writer takes seconds over a thousand runs, so this has templates."""

from functools import lru_cache
from typing import Any, Generic

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.utils import floatToGoString

from rollwatch.exporters.prometheus.metrics import DAEMON_METRICS, RUN_METRICS, Metric, Subject
from rollwatch.exporters.views import DaemonView
from rollwatch.processors.snapshot import RunSnapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class _Family(Generic[Subject]):
    def __init__(self, metric: Metric[Subject], *first_labels: str) -> None:
        name, kind = f"rollwatch_{metric.name}", "counter" if metric.name.endswith("_total") else "gauge"
        places = {label: place for place, label in enumerate((*first_labels, *metric.labels), 1)}
        labels = ",".join(f'{label}="{{{places[label]}}}"' for label in sorted(places))
        self._line = (f"{name}{{{{{labels}}}}} {{0}}\n" if labels else f"{name} {{0}}\n").format
        self._heading = f"# HELP {name} {metric.help}\n# TYPE {name} {kind}\n".encode()
        self._read = metric.read
        self._lines = bytearray()  # a string for each line would take three times the memory

    def add(self, subject: Subject, *first_labels: str) -> None:
        if isinstance(reading := self._read(subject), dict):
            for labels, value in reading.items():
                if value is not None:
                    escaped = map(_escaped, labels) if isinstance(labels, tuple) else (_escaped(labels),)
                    self._lines += self._line(_number(value), *first_labels, *escaped).encode()
        elif reading is not None:
            self._lines += self._line(_number(reading), *first_labels).encode()

    def take_text(self) -> bytes:
        lines, self._lines = self._lines, bytearray()
        return self._heading + lines if lines else b""


class Scrape:
    """Runs are added one by one, so that the caller can pause between them."""

    def __init__(self) -> None:
        self._of_runs = [_Family(metric, "run") for metric in RUN_METRICS]

    def add(self, run: RunSnapshot) -> None:
        name = _escaped(run.name)
        for family in self._of_runs:
            family.add(run, name)

    def pieces(self, daemon: DaemonView) -> list[bytes]:
        """They can be taken only once. Joined, they would be copied whole twice more on their way to the socket."""
        of_daemon = [_Family(metric) for metric in DAEMON_METRICS]
        for family in of_daemon:
            family.add(daemon)
        families: list[_Family[Any]] = [*self._of_runs, *of_daemon]
        ProcessCollector(registry=(registry := CollectorRegistry()))
        return [*filter(None, (one.take_text() for one in families)), generate_latest(registry)]


@lru_cache(maxsize=256)
def _escaped(label: str) -> str:
    return label.translate(_ESCAPES)


def _number(value: Any) -> str:
    return repr(float(value)) if abs(value) < 1e6 else floatToGoString(value)  # type: ignore[no-untyped-call]

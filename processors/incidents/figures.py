"""The numbers behind each incident that stands, for a reader that must not be given text from a log."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from rollwatch.processors.incidents.alerts import Alert
from rollwatch.processors.rules import RULES_BY_NAME
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series

_MOST_FIGURES = 4  # of one incident
_VALUES_BEFORE = 10
_VALUES_NOW = 3


class Figure(Struct, frozen=True):
    incident: int
    name: str  # a signal, or the key of a check
    before: float | None  # None if the fault was there from the start, or its onset has left the window
    now: float | None  # None while it is missing or not finite


def figures_of(state: RunState) -> list[Figure]:
    figures: list[Figure] = []
    for incident in state.alert_log.incidents:
        by_name: dict[str, Figure] = {}
        for alert in state.alert_log.members(incident):
            stands = alert.ending in (None, "run_ended") and alert.attempt == state.life.attempt
            for name, series in _evidence(state, alert) if stands else ():
                by_name.setdefault(name, Figure(incident.number, name, *_before_and_now(alert, name, series)))
        figures += islice(by_name.values(), _MOST_FIGURES)
    return figures


def _evidence(state: RunState, alert: Alert) -> Iterator[tuple[str, Series]]:
    if rule := RULES_BY_NAME.get(alert.rule):
        for name in (alert.subject,) if alert.subject else rule.needs:
            if series := state.signals.get(name):
                yield name, series
    elif alert.subject and (checked := state.signals.keys.checked.get(alert.subject)):
        yield alert.subject, checked.series


def _before_and_now(alert: Alert, name: str, series: Series) -> tuple[float | None, float | None]:
    onset = 0 if alert.onset_step is None else bisect_left(series.steps, alert.onset_step)
    earlier, later = series.values[:onset][-_VALUES_BEFORE:], series.values[onset:][-_VALUES_NOW:]
    now = sum(later) / len(later) if later and not series.gap_streak else None
    if alert.subject == name and alert.baseline is not None:
        return alert.baseline, now
    return sum(earlier) / len(earlier) if earlier else None, now

"""What has happened to a run that nobody has been told yet.

News is found by comparing the run with a record of what was announced, and both are saved together. So reading
the same lines again after a crash announces nothing twice, and a crash before the commit loses nothing.
"""

from msgspec import Struct

from rollwatch.daemon.config.jobs import Trigger
from rollwatch.daemon.store.schema import Announced
from rollwatch.processors.incidents.alerts import Alert
from rollwatch.processors.incidents.verdict import IncidentView, Status, view_incident
from rollwatch.processors.state import RunState

ALIVE_SECONDS = 3600.0  # a log found at start-up that is older than this is no news, whatever it shows
_CLOSED = -1
_MOST_REPEATS = 10


class News(Struct):
    incidents: list[tuple[IncidentView, Status]] = []
    alerts: list[Alert] = []
    milestones: list[Trigger] = []


def _counts(state: RunState) -> dict[Trigger, int]:
    return {
        "validation": state.life.validations,
        "run_finished": state.life.finishes,
        "run_crashed": state.life.crashes,
    }


def has_news(state: RunState, announced: Announced) -> bool:
    has_milestone = any(count > announced.counts.get(trigger, 0) for trigger, count in _counts(state).items())
    return has_milestone or state.book.changes != announced.changes


def take_news(state: RunState, announced: Announced, *, is_backlog: bool, now: float) -> News:
    """Of a backlog, only what is still firing on a run that is still alive is news, and it starts no job."""
    life, book, news = state.life, state.book, News()
    is_alive = life.state in ("waiting", "running") and now - (life.last_arrival or now) < ALIVE_SECONDS
    for incident in book.incidents:
        sent = announced.incidents.get(incident.number)
        announced.incidents[incident.number] = latest = _CLOSED if incident.ending else incident.revision
        if sent == latest:
            continue
        if is_backlog and sent is None and (incident.ending or not is_alive):
            announced.unsent.append(incident.number)
            continue
        if not (incident.ending and incident.number in announced.unsent):
            view = view_incident(incident, book.members(incident))
            if sent is None or not incident.ending:
                news.incidents.append((view, "firing"))
            if incident.ending:
                news.incidents.append((view, "resolved"))
        announced.unsent = [number for number in announced.unsent if number != incident.number]
    if not is_backlog:
        fresh = (alert for alert in book.alerts if announced.alerts.get(alert.number) != alert.severity)
        news.alerts = [alert for alert in fresh if alert.ending in (None, "run_ended")]
        for trigger, count in _counts(state).items():
            news.milestones += [trigger] * min(count - announced.counts.get(trigger, 0), _MOST_REPEATS)
    _catch_up(announced, state)
    return news


def _catch_up(announced: Announced, state: RunState) -> None:
    kept = {incident.number for incident in state.book.incidents}
    announced.changes = state.book.changes
    announced.counts = {
        trigger: max(count, announced.counts.get(trigger, 0)) for trigger, count in _counts(state).items()
    }
    announced.alerts = {alert.number: alert.severity for alert in state.book.alerts}
    announced.incidents = {number: sent for number, sent in announced.incidents.items() if number in kept}
    announced.alert_jobs = {number: jobs for number, jobs in announced.alert_jobs.items() if number in kept}
    announced.unsent = [number for number in announced.unsent if number in kept]

"""What has happened to a run that nobody has been told yet.

News is found by comparing the run with a record of what was announced, and both are saved together. So reading
the same lines again after a crash announces nothing twice, and a crash before the commit loses nothing.
"""

from msgspec import Struct

from rollwatch.daemon.config.jobs import Trigger
from rollwatch.daemon.store.schema import Announced
from rollwatch.exporters.views import is_muted
from rollwatch.processors.incidents.alerts import Alert, AlertBook
from rollwatch.processors.incidents.verdict import IncidentView, Status, view_incident
from rollwatch.processors.life import Life
from rollwatch.processors.snapshot import Mute
from rollwatch.processors.state import RunState

ALIVE_SECONDS = 3600.0  # a log found at start-up that is older than this is no news, whatever it shows
_CLOSED = -1
_MOST_REPEATS = 10


class News(Struct):
    incidents: list[tuple[IncidentView, Status]] = []
    alerts: list[Alert] = []
    milestones: list[Trigger] = []


def _counts(life: Life) -> dict[Trigger, int]:
    return {"validation": life.validations, "run_finished": life.finishes, "run_crashed": life.crashes}


def has_news(life: Life, book: AlertBook, announced: Announced) -> bool:
    has_milestone = any(count > announced.counts.get(trigger, 0) for trigger, count in _counts(life).items())
    return has_milestone or book.changes != announced.changes


def is_alive(life: Life, now: float) -> bool:
    return life.state in ("waiting", "running") and now - (life.last_arrival or now) < ALIVE_SECONDS


def take_news(state: RunState, announced: Announced, mutes: list[Mute], *, is_backlog: bool, now: float) -> News:
    """Of a backlog, only what is still firing on a run that is still alive is news, and it starts no job.

    What a mute holds back stays news, unless it has closed unannounced by the time that the mute ends.
    """
    news, life, book = News(), state.life, state.book
    fresh = [alert for alert in book.alerts if announced.alerts.get(alert.number) != alert.severity]
    was_held, announced.held = announced.held, []
    for incident in book.incidents:
        sent, latest = announced.incidents.get(incident.number), _CLOSED if incident.ending else incident.revision
        if sent == latest and all(alert.incident != incident.number for alert in fresh):
            continue
        view = view_incident(state, incident)
        is_old = is_backlog and (incident.ending or not is_alive(life, now))
        if sent is None and (is_old or (incident.ending and incident.number in was_held)):
            announced.unsent.append(incident.number)
            fresh = [alert for alert in fresh if alert.incident != incident.number]
        elif is_muted(view, mutes):
            announced.held.append(incident.number)
            continue
        elif sent != latest:
            news.incidents += _messages(view, announced, was_sent=sent is not None)
        announced.incidents[incident.number] = latest
    if not is_backlog:
        news.alerts = [one for one in fresh if one.ending in (None, "run_ended") and one.incident not in announced.held]
        for trigger, count in _counts(life).items():
            news.milestones += [trigger] * min(count - announced.counts.get(trigger, 0), _MOST_REPEATS)
    _catch_up(announced, life, book, is_backlog=is_backlog)
    return news


def _messages(view: IncidentView, announced: Announced, *, was_sent: bool) -> list[tuple[IncidentView, Status]]:
    was_withheld = view.number in announced.unsent
    announced.unsent = [number for number in announced.unsent if number != view.number]
    if not view.ending:
        return [(view, "firing")]
    return [] if was_withheld else [(view, "resolved")] if was_sent else [(view, "firing"), (view, "resolved")]


def _catch_up(announced: Announced, life: Life, book: AlertBook, *, is_backlog: bool) -> None:
    kept = {incident.number for incident in book.incidents}
    announced.changes = book.changes
    announced.counts = {
        trigger: max(count, announced.counts.get(trigger, 0)) for trigger, count in _counts(life).items()
    }
    told = (alert for alert in book.alerts if is_backlog or alert.incident not in announced.held)
    announced.alerts = {alert.number: alert.severity for alert in told}
    announced.incidents = {number: sent for number, sent in announced.incidents.items() if number in kept}
    announced.alert_jobs = {number: jobs for number, jobs in announced.alert_jobs.items() if number in kept}
    announced.unsent = [number for number in announced.unsent if number in kept]

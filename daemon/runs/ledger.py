"""What has happened to a run that nobody has been told yet.

News is found by comparing the run with its ledger, and both are saved together. So reading the same lines again after
a crash announces nothing twice, and a crash before the commit loses nothing. A run that is worked out again numbers
its incidents afresh, so its notices are carried over to the incidents that hold the same alerts.
"""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from rollwatch.daemon.config.jobs import Trigger
from rollwatch.daemon.store.schema import Ledger, Notice, StoredAlert, StoredIncident
from rollwatch.exporters.views import is_muted
from rollwatch.processors.incidents.alerts import ACTION_RANK, SEVERITY_RANK, Alert, AlertLog, Ending, Incident
from rollwatch.processors.incidents.verdict import IncidentView, Status, view_incident
from rollwatch.processors.lifecycle import Life
from rollwatch.processors.snapshot import Mute
from rollwatch.processors.state import RunState

ALIVE_SECONDS = 3600.0  # a log that is older than this is no news, whatever it shows
CLOSED = -1
_MOST_REPEATS = 10
_STANDING = None, "run_ended"  # the endings of a fault that was never mended
_OF_THE_CLOCK = "stall"  # a replay has no clock, and so cannot find one again

Stored = TypeVar("Stored", StoredAlert, StoredIncident)


class Orphan(Struct, frozen=True):
    """An incident that people were told of, and that a replay has not found again."""

    notice: Notice
    run: str
    alert: StoredAlert
    ending: Ending


class News(Struct):
    incidents: list[tuple[IncidentView, Status]] = []
    alerts: list[Alert] = []
    calls_to_act: list[Alert] = []  # each has given its incident a stronger action
    milestones: list[Trigger] = []
    orphans: list[Orphan] = []


def has_news(life: Life, alert_log: AlertLog, ledger: Ledger) -> bool:
    has_milestone = any(count > ledger.counts.get(trigger, 0) for trigger, count in _counts(life).items())
    return has_milestone or alert_log.changes != ledger.changes


def is_alive(life: Life, now: float) -> bool:
    return life.state in ("waiting", "running") and _is_recent(life, now)


def notice_of(ledger: Ledger, run_id: str, incident: int) -> Notice:
    """Return an incident's notice, which is made when it is first asked for."""
    if incident not in ledger.notices:
        ledger.issued = max(ledger.issued + 1, incident)
        ledger.notices[incident] = Notice(f"{run_id}-{ledger.issued}")
    return ledger.notices[incident]


def take_news(state: RunState, ledger: Ledger, run_id: str, mutes: list[Mute], *, is_backlog: bool, now: float) -> News:
    """Return the news, and enter it in the ledger.

    Of a backlog, only what is still firing on a run that is still alive is news, and it starts no job. What a mute
    holds back stays news, unless it has closed unannounced by the time that the mute ends.
    """
    news, life, alert_log = News(), state.life, state.alert_log
    fresh = [alert for alert in alert_log.alerts if ledger.seen.get(alert.number) != alert.severity]
    for incident in alert_log.incidents:
        notice, latest = notice_of(ledger, run_id, incident.number), CLOSED if incident.ending else incident.revision
        was_held, notice.is_held = notice.is_held, False
        is_known = notice.revision == latest and notice.action == alert_log.action(incident)
        if is_known and all(alert.incident != incident.number for alert in fresh):
            continue
        view, is_old = view_incident(state, incident), is_backlog and (incident.ending or not is_alive(life, now))
        if notice.revision is None and (is_old or (incident.ending and was_held)):
            notice.is_withheld = True
            fresh = [alert for alert in fresh if alert.incident != incident.number]
        elif is_muted(view, mutes):
            notice.is_held = True
            continue
        elif notice.revision != latest:
            news.incidents += _messages(view, notice)
        notice.revision = latest
    held = {number for number, notice in ledger.notices.items() if notice.is_held and not is_backlog}
    calls_to_act = _take_calls_to_act(alert_log, ledger, held)
    if not is_backlog:
        news.alerts = [one for one in fresh if one.ending in _STANDING and one.incident not in held]
        news.calls_to_act = [one for one in calls_to_act if one.ending in _STANDING]
        for trigger, count in _counts(life).items():
            news.milestones += [trigger] * min(count - ledger.counts.get(trigger, 0), _MOST_REPEATS)
    ledger.counts = {trigger: max(count, ledger.counts.get(trigger, 0)) for trigger, count in _counts(life).items()}
    ledger.seen = {alert.number: alert.severity for alert in alert_log.alerts if alert.incident not in held}
    ledger.notices = {incident.number: ledger.notices[incident.number] for incident in alert_log.incidents}
    ledger.alerts = [_stored(StoredAlert, one) for one in alert_log.alerts]
    ledger.incidents = [_stored(StoredIncident, one) for one in alert_log.incidents]
    ledger.changes = alert_log.changes
    return news


def carry_over(
    inherited: Sequence[Ledger], ledger: Ledger, run_id: str, state: RunState, *, judged_until: float, now: float
) -> list[Orphan]:
    """Enter what was told before a replay in the run's blank ledger, so that only what the replay adds is news.

    `judged_until` is the time up to which every stream had been judged, in one run or another.
    """
    alert_log, orphans, is_regrouped = (
        state.alert_log,
        list[Orphan](),
        any(one.streams != ledger.streams for one in inherited),
    )
    ledger.issued = max(one.issued for one in inherited)
    for old in inherited:
        twins = _twins(old.alerts, [alert for alert in alert_log.alerts if alert.number not in ledger.seen])
        heirs_of = _heirs(old, twins, alert_log, taken=ledger.notices.keys())
        _keep_on_record(old, twins, heirs_of, state, may_keep=set(old.streams) <= set(ledger.streams))
        for before in old.alerts:
            if alert := twins.get(before.number):
                alert.fired_at = before.fired_at
                alert.ended_at = before.ended_at if alert.ending and before.ending else alert.ended_at
                ledger.seen |= {alert.number: old.seen[before.number]} if before.number in old.seen else {}
        for told in (one for one in old.incidents if one.number in old.notices):
            members, notice = [one for one in old.alerts if one.incident == told.number], old.notices[told.number]
            heirs = [
                one
                for one in alert_log.incidents
                if one.number in heirs_of[told.number] and one.number not in ledger.notices
            ]
            for place, heir in enumerate(sorted(heirs, key=lambda one: one.ending is not None)):
                ledger.notices[heir.number] = _passed_on(notice, told, heir, alert_log, members, is_first=not place)
            if not heirs and notice.revision not in (None, CLOSED) and not notice.is_withheld:
                is_joined = set(old.streams) < set(ledger.streams)
                orphans.append(Orphan(notice, old.run, members[0], "run_joined" if is_joined else "withdrawn"))
    _enter_the_past(
        ledger,
        run_id,
        state,
        judged_until,
        is_worth_telling=is_alive(state.life, now) or (is_regrouped and _is_recent(state.life, now)),
    )
    has_unjudged_reads = judged_until < (state.life.last_arrival or 0.0)
    for trigger, count in _counts(state.life).items():
        told_count = sum(one.counts.get(trigger, 0) for one in inherited)
        ledger.counts[trigger] = min(count, told_count) if has_unjudged_reads else count
    return orphans


def alert_of(old: StoredAlert) -> Alert:
    return Alert(**asdict(old))


def incident_of(old: StoredIncident) -> Incident:
    return Incident(**asdict(old))


def _stored(shape: type[Stored], live: Alert | Incident) -> Stored:
    """Return the part of an alert or an incident that the state file keeps."""
    return shape(**{name: getattr(live, name) for name in shape.__struct_fields__})


def _take_calls_to_act(alert_log: AlertLog, ledger: Ledger, held: Collection[int]) -> list[Alert]:
    """Return, for each incident that is new or asks for more than it did, the alert that asks for most."""
    calls = []
    for incident in (one for one in alert_log.incidents if one.number not in held):
        notice, action = ledger.notices[incident.number], alert_log.action(incident)
        if notice.action is None or ACTION_RANK[action] > ACTION_RANK[notice.action]:
            calls.append(next(one for one in reversed(alert_log.members(incident)) if one.action == action))
        notice.action = action
    return calls


def _counts(life: Life) -> dict[Trigger, int]:
    return {"validation": life.validations, "run_finished": life.finishes, "run_crashed": life.crashes}


def _is_recent(life: Life, now: float) -> bool:
    return now - (life.last_arrival or now) < ALIVE_SECONDS


def _messages(view: IncidentView, notice: Notice) -> list[tuple[IncidentView, Status]]:
    was_withheld, notice.is_withheld = notice.is_withheld, False
    if not view.ending:
        return [(view, "firing")]
    if was_withheld:
        return []
    return [(view, "firing"), (view, "resolved")] if notice.revision is None else [(view, "resolved")]


def _twins(old: list[StoredAlert], new: list[Alert]) -> dict[int, Alert]:
    """Find, for each old alert, the new one that is the same finding. A join may have moved its step and attempt."""

    def pairs() -> Iterator[tuple[int, int, int]]:
        for before in old:
            for alert in (one for one in new if one.key == before.key):
                distance = abs((alert.step or 0) - (before.step or 0))
                is_same_place = (
                    not distance or alert.record == before.record or alert.onset_step == before.onset_step is not None
                )
                if is_same_place or before.ending in _STANDING:
                    yield (
                        2 * distance + ((alert.ending is None) != (before.ending is None)),
                        before.number,
                        alert.number,
                    )

    by_number, twins = {alert.number: alert for alert in new}, dict[int, Alert]()
    for _, before, number in sorted(pairs()):
        if before not in twins and number in by_number:
            twins[before] = by_number.pop(number)
    return twins


def _heirs(old: Ledger, twins: dict[int, Alert], alert_log: AlertLog, taken: Collection[int]) -> dict[int, list[int]]:
    """Find the incidents that go on with each old one: those with its alerts, or the same fault under another rule."""
    heirs: dict[int, list[int]] = {one.number: [] for one in old.incidents}
    for before in old.alerts:
        if before.incident in heirs and (alert := twins.get(before.number)) and alert.incident:
            heirs[before.incident or 0].append(alert.incident)
    claimed = {*taken, *(number for numbers in heirs.values() for number in numbers)}
    unclaimed = [one.number for one in alert_log.incidents if one.number not in claimed and _is_a_standing_fault(one)]
    for told in old.incidents:
        if unclaimed and not heirs[told.number] and _is_a_standing_fault(told):
            heirs[told.number].append(unclaimed.pop(0))
    return heirs


def _is_a_standing_fault(incident: Incident | StoredIncident) -> bool:
    return incident.ending in _STANDING and incident.grouping in ("symptom", "cause")


def _keep_on_record(
    old: Ledger, twins: dict[int, Alert], heirs: dict[int, list[int]], state: RunState, *, may_keep: bool
) -> None:
    """Put back the alerts that a replay has not found, where the same streams once gave them."""
    alert_log, incidents = state.alert_log, {one.number: one for one in old.incidents}
    for before in old.alerts if may_keep else ():
        if before.number in twins or not (old.keeps_past or before.rule == _OF_THE_CLOCK):
            continue
        alert = replace(alert_of(before), attempt=min(before.attempt, state.life.attempt), incident=None)
        if alert.ending is None and alert.key in alert_log.firing():
            alert.ending = "withdrawn"
        if before.incident is None:
            alert_log.put_back(alert, None)
        else:
            alert.incident = next(iter(heirs[before.incident]), None)
            alert_log.put_back(alert, incident_of(incidents[before.incident]))
            heirs[before.incident].append(alert.incident or 0)
        twins[before.number] = alert


def _passed_on(
    notice: Notice,
    told: StoredIncident,
    heir: Incident,
    alert_log: AlertLog,
    members: list[StoredAlert],
    *,
    is_first: bool,
) -> Notice:
    """Return the notice for an incident that was known before. It is news again only if it is worse, or has ended."""
    notice, known = deepcopy(notice), {one.rule for one in members}
    has_died = heir.ending is None and any(
        one.rule == "crash" and one.rule not in known for one in alert_log.members(heir)
    )
    is_worse = SEVERITY_RANK[heir.severity] > SEVERITY_RANK[told.severity] or has_died
    heir.revision = told.revision + is_worse
    if notice.revision is not None and (not is_first or (notice.revision == CLOSED and not heir.ending)):
        notice.revision, notice.is_withheld = told.revision, True  # nobody waits to hear of its end
    return notice


def _enter_the_past(
    ledger: Ledger, run_id: str, state: RunState, judged_until: float, *, is_worth_telling: bool
) -> None:
    """Enter what a replay has found in lines that were judged before. It starts no job, and is told if it stands."""
    alert_log = state.alert_log
    past = {alert.number: alert.severity for alert in alert_log.alerts if (alert.fired_at or 0.0) <= judged_until}
    for incident in (one for one in alert_log.incidents if one.number not in ledger.notices):
        is_past = all(alert.number in past for alert in alert_log.members(incident))
        if incident.ending not in _STANDING or (is_past and not is_worth_telling):
            notice = notice_of(ledger, run_id, incident.number)
            notice.revision, notice.is_withheld = CLOSED if incident.ending else incident.revision, True
    for incident in alert_log.incidents:
        notice = notice_of(ledger, run_id, incident.number)
        if notice.action is None and all(alert.number in past for alert in alert_log.members(incident)):
            notice.action = None if notice.is_held else alert_log.action(incident)
    held = {number for number, notice in ledger.notices.items() if notice.is_held}
    ledger.seen |= {
        one.number: one.severity for one in alert_log.alerts if one.number in past and one.incident not in held
    }

"""Alerts, and the incidents that group them: one failure is one incident, however many rules see it."""

from typing import Literal

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.lifecycle import Crash

Severity = Literal["info", "warning", "critical"]
# What to do: `stop` when going on is sure to be waste, `restart` when a relaunch can cure it, and otherwise `look`.
Action = Literal["look", "restart", "stop"]
Ending = Literal[
    "recovered", "escalated", "run_ended", "run_restarted", "run_abandoned", "run_joined", "rule_disabled", "withdrawn"
]
# How an alert relates to others. A `symptom` joins a failure under way. A `cause` is seldom the effect of an older
# failure, so it joins only one that has just begun; so does a `halt`, which nothing joins. A `standalone` stays apart.
Grouping = Literal["symptom", "cause", "halt", "standalone"]

SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "critical": 2}
ACTION_RANK: dict[str, int] = {"look": 0, "restart": 1, "stop": 2}
_SAME_FAILURE_RECORDS = 30
_DIRECT_CAUSE_RECORDS = 3
RESTART_GRACE_RECORDS = 50  # a new attempt's rules need about this many to find an old fault again


class Finding(Struct, frozen=True):
    """What a rule sees right now."""

    severity: Severity
    text: str
    onset_step: int | None
    baseline: float | None = None  # handed back to the rule while its alert fires, so that it cannot drift
    subject: str | None = None  # the signal that the baseline is of
    advice: str | None = None  # in place of the rule's usual advice
    replaces_text: bool = False  # the fault is as plain as ever, so a firing alert takes these newer numbers
    last_good_step: int | None = None  # where that is earlier than the record before the onset
    is_cured_by_restart: bool = False
    due_at: float | None = None  # when a silence became too long, which may be well before anyone looked


class Alert(Struct, kw_only=True):
    number: int = 0
    key: str
    rule: str
    severity: Severity
    text: str
    advice: str
    record: int
    step: int | None
    step_estimated: bool
    onset_step: int | None
    attempt: int
    fired_at: float | None
    due_at: float | None = None
    baseline: float | None = None
    subject: str | None = None
    last_good_step: int | None = None
    sample: str | None = None
    incident: int | None = None
    last_seen: int = 0
    action: Action = "look"
    critical_since: int | None = None  # the record from which its rule has found it critical without a break
    ending: Ending | None = None
    ended_record: int | None = None
    ended_at: float | None = None


class Incident(Struct):
    number: int
    severity: Severity
    grouping: Grouping
    last_joined: int  # the record at which its latest alert fired
    revision: int = 1  # rises when there is news worth a second notification
    ending: Ending | None = None
    worsened_at: float | None = None  # when its revision last rose

    def worsen(self, time: float | None) -> None:
        self.revision, self.worsened_at = self.revision + 1, time


class AlertLog(Struct):
    alerts: list[Alert] = []
    incidents: list[Incident] = []
    incidents_opened: int = 0
    alerts_dropped: int = 0
    changes: int = 0
    crashes: dict[int, Crash] = {}  # by incident; a relaunch may erase them from the log

    def firing(self) -> dict[str, Alert]:
        return {alert.key: alert for alert in self.alerts if alert.ending is None}

    def members(self, incident: Incident) -> list[Alert]:
        return [alert for alert in self.alerts if alert.incident == incident.number]

    def action(self, incident: Incident) -> Action:
        """Return the strongest action that the incident has reached."""
        return max((alert.action for alert in self.members(incident)), key=ACTION_RANK.__getitem__)

    def relapses(self, alert: Alert) -> int:
        """How often this alert's rule had fired before in its incident."""
        same = (one for one in self.alerts if one.incident == alert.incident and one.key == alert.key)
        return sum(one.number < alert.number for one in same) if alert.incident else 0

    def lingering(self) -> list[Incident]:
        """The incidents that are open though none of their alerts fires: faults that are expected back."""
        active = {alert.incident for alert in self.alerts if alert.ending is None}
        return [one for one in self.incidents if one.ending is None and one.number not in active]

    def open(self, alert: Alert, grouping: Grouping, relapse_records: int) -> None:
        self.changes += 1
        self.alerts.append(alert)
        alert.number = self.alerts_dropped + len(self.alerts)
        if alert.severity != "info":
            incident = self._reopened(alert, grouping, relapse_records) or self._incident_for(alert, grouping)
            alert.incident, incident.last_joined = incident.number, alert.record
            self._raise(incident, alert.severity, alert.fired_at)
        if len(self.alerts) > limits.ALERTS:
            self._drop_oldest()

    def put_back(self, alert: Alert, incident: Incident | None) -> None:
        """Add an alert from an earlier judgement. If it is in none of our incidents, its own comes with it."""
        self.changes += 1
        self.alerts.append(alert)
        alert.number = self.alerts_dropped + len(self.alerts)
        if incident is not None and alert.incident is None:
            alert.incident = incident.number = self.incidents_opened = self.incidents_opened + 1
            incident.ending = alert.ending and (incident.ending or alert.ending)
            self.incidents.append(incident)

    def escalate(self, alert: Alert, severity: Severity, text: str, time: float | None) -> None:
        self.changes += 1
        alert.severity, alert.text = severity, text
        for incident in self.incidents:
            if incident.number == alert.incident:
                self._raise(incident, severity, time)

    def renew(self, alert: Alert, time: float | None) -> None:
        """Note that the alert has something new to say, which is worth another notification."""
        self.changes += 1
        for incident in self.incidents:
            if incident.number == alert.incident:
                incident.worsen(time)

    def keep_crash(self, incident: int, crash: Crash) -> None:
        self.crashes[incident] = crash
        if len(self.crashes) > limits.CRASHES:
            del self.crashes[min(self.crashes)]

    def close(self, alert: Alert, ending: Ending, record: int, time: float | None) -> None:
        self.changes += 1
        alert.ending, alert.ended_record, alert.ended_at = ending, record, time
        for incident in self.incidents:
            if incident.number != alert.incident or not all(member.ending for member in self.members(incident)):
                continue
            # A fault that has come back after one restart will hardly be mended by the next.
            has_survived_a_restart = len({member.attempt for member in self.members(incident)}) > 1
            if not (ending == "run_restarted" and has_survived_a_restart):
                incident.ending = ending

    def end(self, incident: Incident, ending: Ending) -> None:
        self.changes += 1
        incident.ending = ending

    def _reopened(self, alert: Alert, grouping: Grouping, relapse_records: int) -> Incident | None:
        """The incident in which this rule stopped firing a short while ago. Each crash or stall is its own news."""
        ended = (one for one in reversed(self.alerts) if one.key == alert.key and one.ending and one.incident)
        last = next(ended, None)
        if last is None or grouping == "halt" or alert.record - (last.ended_record or 0) > relapse_records:
            return None
        incident = next(one for one in self.incidents if one.number == last.incident)
        # To reopen a critical incident is to page, which a mere warning must not do.
        own = [one.severity for one in (alert, *self.members(incident)) if one.key == alert.key]
        if incident.ending and incident.severity == "critical" and "critical" not in own:
            return None
        if incident.ending:
            incident.worsen(alert.fired_at)
        incident.ending = None
        return incident

    def _incident_for(self, alert: Alert, grouping: Grouping) -> Incident:
        for incident in reversed(self.incidents):
            is_apart = incident.grouping in ("halt", "standalone") or grouping == "standalone"
            if incident.ending or is_apart or incident in self.lingering():
                continue
            since = alert.record - incident.last_joined
            is_late = since > (_SAME_FAILURE_RECORDS if grouping == "symptom" else _DIRECT_CAUSE_RECORDS)
            if is_late and (grouping != "symptom" or incident.severity != "critical"):
                continue
            # That the run has died is news, and so is a grave turn long after the last.
            if grouping == "halt" or (is_late and alert.severity == "critical"):
                incident.worsen(alert.fired_at)
            return incident
        self.incidents_opened += 1
        self.incidents.append(Incident(self.incidents_opened, alert.severity, grouping, alert.record))
        return self.incidents[-1]

    @staticmethod
    def _raise(incident: Incident, severity: Severity, time: float | None) -> None:
        if SEVERITY_RANK[severity] > SEVERITY_RANK[incident.severity]:
            incident.severity = severity
            incident.worsen(time)

    def _drop_oldest(self) -> None:
        self.alerts.remove(next(alert for alert in self.alerts if alert.ending))
        self.alerts_dropped += 1
        in_use = {alert.incident for alert in self.alerts}
        self.incidents = [incident for incident in self.incidents if incident.number in in_use]

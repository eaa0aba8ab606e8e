"""Alerts and incidents in the words that an owner reads."""

from typing import Literal

from msgspec import Struct

from rollwatch.processors.assembly.items import Meanings
from rollwatch.processors.events import Checkpoint
from rollwatch.processors.incidents.alerts import SEVERITY_RANK, Action, Alert, Ending, Incident, Severity
from rollwatch.processors.incidents.resume import checkpoint_for, spares_weights
from rollwatch.processors.key_mapping.reward import reward_choice, unseen_reward
from rollwatch.processors.lifecycle import Crash
from rollwatch.processors.rules import RULES_BY_KEY, RULES_BY_NAME
from rollwatch.processors.signals import parse_name
from rollwatch.processors.state import RunState
from rollwatch.processors.wording import counted

Health = Literal["critical", "warning", "unknown", "ok"]
Status = Literal["firing", "resolved"]

NO_CHECKPOINT = "We can find no good checkpoint from before this."
_CAUSE_ORDER = {name: place for place, name in enumerate(RULES_BY_NAME)}
_LONG_START_BYTES = 10**6  # no trainer prints this much before its first step
_CONSEQUENCES_SHOWN = 3
_STANDING = (None, "run_ended", "run_abandoned")  # the end of a run mends nothing


class AlertView(Struct, frozen=True):
    rule: str
    severity: Severity
    status: Status
    record: int
    step: int | None
    onset_step: int | None
    attempt: int
    message: str
    advice: str
    incident: int | None
    ending: Ending | None
    ended_record: int | None


class IncidentView(Struct, frozen=True):
    number: int
    revision: int
    rule: str  # the leading cause
    rules: list[str]
    severity: Severity
    status: Status
    headline: str
    message: str
    record: int
    step: int | None
    onset_step: int | None
    attempt: int
    checkpoint: Checkpoint | None
    sample: str | None
    opened_at: float | None
    ending: Ending | None
    ended_at: float | None
    action: Action = "look"
    worsened_at: float | None = None
    stalled_at: float | None = None
    crash: Crash | None = None
    acknowledged_at: float | None = None
    note: str | None = None
    is_false_alarm: bool = False


def view_alert(alert: Alert) -> AlertView:
    return AlertView(
        rule=alert.rule,
        severity=alert.severity,
        status="resolved" if alert.ending else "firing",
        record=alert.record,
        step=alert.step,
        onset_step=alert.onset_step,
        attempt=alert.attempt,
        message=_sentence(alert),
        advice=alert.advice,
        incident=alert.incident,
        ending=alert.ending,
        ended_record=alert.ended_record,
    )


def view_incident(state: RunState, incident: Incident) -> IncidentView:
    members, checkpoint = state.alert_log.members(incident), checkpoint_for(state, incident)
    lead, *others = sorted(_current(members), key=lead_order)
    past = [alert.rule for alert in sorted(members, key=lead_order)]
    # Two rules may tell of one signal's fall, each with an onset of its own.
    subjects = {topic_of(alert): alert for alert in reversed([lead, *others])}.values()
    consequences = {one.rule: one for one in reversed(others) if one.rule != lead.rule and one in subjects}
    began = min(members, key=lambda alert: (alert.attempt, alert.onset_step is None, alert.onset_step or 0))
    parts = [_sentence(lead), *(_sentence(alert) for alert in [*reversed(consequences.values())][:_CONSEQUENCES_SHOWN])]
    saves, is_dead = state.life.saves, any(alert.rule == "crash" and not alert.ending for alert in members)
    if checkpoint:
        parts += [] if all(map(spares_weights, members)) else [where_to_resume(checkpoint)]
    elif incident.severity == "critical" and incident.grouping != "standalone" and (saves.whole or saves.under_way):
        parts.append(NO_CHECKPOINT)
    return IncidentView(
        number=incident.number,
        revision=incident.revision,
        rule=lead.rule,
        rules=list(dict.fromkeys([lead.rule, *past])),
        severity=incident.severity,
        status="resolved" if incident.ending else "firing",
        headline=parts[0],
        message=" ".join([*parts, lead.advice]),
        record=members[0].record,
        step=members[0].step,
        onset_step=began.onset_step,
        attempt=lead.attempt,
        checkpoint=checkpoint,
        sample=next((alert.sample for alert in (lead, *others) if alert.sample is not None), None),
        opened_at=members[0].fired_at,
        ending=incident.ending,
        ended_at=max((alert.ended_at or 0 for alert in members), default=0) or None if incident.ending else None,
        action=state.alert_log.action(incident),
        worsened_at=incident.worsened_at,
        stalled_at=max(filter(None, (alert.due_at for alert in members)), default=None),
        crash=state.life.crash() if is_dead else state.alert_log.crashes.get(incident.number),
    )


def topic_of(alert: Alert) -> str:
    """Return the signal that an alert is about, whichever of its components or sources showed the fault."""
    return parse_name(alert.subject).signal.name if alert.subject else alert.key


def where_to_resume(checkpoint: Checkpoint) -> str:
    copy = f" A copy is kept at {checkpoint.kept}." if checkpoint.kept not in (None, checkpoint.path) else ""
    return f"Last checkpoint before this: {checkpoint.path or f'step {checkpoint.step}'}.{copy}"


def _current(members: list[Alert]) -> list[Alert]:
    """Those that say what is wrong now or, if none stands, all."""
    return [alert for alert in members if alert.ending in _STANDING] or members


def lead_order(alert: Alert) -> tuple[int, int]:
    """Rank alerts, the gravest and then the likeliest cause first. A stored one's rule may no longer exist."""
    return -SEVERITY_RANK[alert.severity], _CAUSE_ORDER.get(alert.rule, len(_CAUSE_ORDER))


def view_incidents(state: RunState) -> list[IncidentView]:
    return [view_incident(state, incident) for incident in state.alert_log.incidents]


def judge_health(state: RunState, incidents: list[IncidentView], meanings: Meanings = ()) -> tuple[Health, str]:
    """How the latest attempt stands, in a word and a sentence. Ending a failed run does not make it healthy."""
    standing = [one for one in incidents if one.ending is None or _ended_with(one, state.life.attempt)]
    numbers = {one.number for one in standing}
    leads = [
        min(_current(state.alert_log.members(incident)), key=lead_order)
        for incident in state.alert_log.incidents
        if incident.number in numbers
    ]
    asides = [one for one in leads if _is_an_aside(state, one)]
    leads, keys = [one for one in leads if one not in asides], state.names()[0]
    unseen = unseen_reward(keys, [name for name, one in state.signals.series.items() if one.count or one.past.count])
    choice = reward_choice(keys, meanings)
    if leads:
        worst = max(leads, key=lambda one: (SEVERITY_RANK[one.severity], one.rule == "crash", -(one.incident or 0)))
        if worst.rule == "unreadable" and worst.severity != "critical":
            return "unknown", unseen if unseen and not state.observations() else _sentence(worst)
        return "critical" if worst.severity == "critical" else "warning", _joined(_sentence(worst), choice)
    if doubt := state.life.doubt():
        return "unknown", doubt
    if not state.observations():
        if state.input_ended and state.life.bytes_read > _LONG_START_BYTES and not state.comparisons:
            return "unknown", f"No training records were recognised in {state.life.bytes_read:,} bytes of log."
        return "unknown", "Evaluation results only." if state.comparisons else "No training records yet."
    if state.life.state == "crashed":
        return "critical", "The run died."
    if not state.life.attempt_records and state.life.records:
        return "unknown", "Restarted, with no training records yet."
    if unseen:
        return "unknown", unseen
    if asides:
        return "ok", _joined("The run is learning, in spite of this:", *map(_sentence, asides), choice)
    past = f", after {counted(len(incidents), 'earlier incident')}" if incidents else ""
    noun = "sample" if state.answers and not (state.life.records or state.totals) else "record"
    text = f"Nothing wrong{' now' if incidents else ' found'} in {counted(state.observations(), noun)}{past}."
    return "ok", _joined(text, choice)


def _is_an_aside(state: RunState, lead: Alert) -> bool:
    members = (one for one in state.alert_log.alerts if one.incident == lead.incident and one.ending in _STANDING)
    return lead.severity == "warning" and all(
        (rule := RULES_BY_KEY.get(one.key)) and rule.is_an_aside(state, one) for one in members
    )


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def _ended_with(incident: IncidentView, attempt: int) -> bool:
    return incident.ending in _STANDING and incident.attempt == attempt


def _sentence(alert: Alert) -> str:
    about = "about " if alert.step_estimated else ""
    text = alert.text.rstrip(". ")
    if alert.onset_step is not None:
        return f"{text}, from {about}step {alert.onset_step}."
    if alert.rule in ("crash", "stall") and alert.step is not None:
        return f"{text}. The last record was {about}step {alert.step}."
    return f"{text}."

"""Chooses the checkpoint to go back to. Incidents, summaries, the page and jobs all take their answer from here."""

import math

from rollwatch.processors.events import Checkpoint
from rollwatch.processors.incidents.alerts import Alert, Incident
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules import RULES_BY_NAME
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.state import RunState

_MENDED = ("recovered", "escalated", "rule_disabled")


def resume_point(state: RunState, attempt: int | None = None) -> Checkpoint | None:
    """The last checkpoint in an attempt's line from before every fault that the attempt did not recover from."""
    attempt = attempt or state.life.attempt
    before_any = _last_good(state, attempt, last_good_step(state, attempt))
    # An old warning that led to nothing must not leave a run that has now failed with no way back.
    grave = {one.number for one in state.alert_log.incidents if one.severity == "critical"}
    if before_any is None and (failures := [one for one in _standing(state, attempt) if one.incident in grave]):
        return _last_good(state, attempt, _good_until(state, failures))
    return before_any


def checkpoint_for(state: RunState, incident: Incident) -> Checkpoint | None:
    """Return its attempt's resume point if the incident stands, and otherwise the last checkpoint from before it."""
    if incident.grouping == "standalone":
        return None
    members = state.alert_log.members(incident)
    attempt = max(alert.attempt for alert in members)
    if incident.ending not in _MENDED:
        return resume_point(state, attempt)
    steps = (
        one.step if one.last_good_step is None else one.last_good_step for one in members if one.attempt == attempt
    )
    return _last_good(state, attempt, min((step for step in steps if step is not None), default=None))


def last_good_step(state: RunState, attempt: int) -> int | None:
    """The last step before the faults that stand in an attempt. None if there is no such fault."""
    return _good_until(state, _standing(state, attempt))


def spares_weights(alert: Alert) -> bool:
    """Whether the weights from after its onset are as good as any, as when a side reward falls and nothing else."""
    rule, subject = RULES_BY_NAME.get(alert.rule), alert.subject or ""
    is_of_a_side_reward = subject.startswith(COMPONENT_PREFIX) and not scores_the_task(subject)
    return (rule is not None and not rule.concerns_weights) or (is_of_a_side_reward and alert.severity != "critical")


def _standing(state: RunState, attempt: int) -> list[Alert]:
    standing = {one.number for one in state.alert_log.incidents if one.ending not in _MENDED}
    return [alert for alert in state.alert_log.alerts if alert.incident in standing and alert.attempt == attempt]


def _good_until(state: RunState, alerts: list[Alert]) -> int | None:
    if any(alert.severity == "critical" for alert in alerts):
        # A warning that has held from the first step describes the set-up, and has no better past to go back to.
        alerts = [one for one in alerts if one.severity == "critical" or one.onset_step != state.life.first_step]
    return min((step for alert in alerts if (step := _weights_good_until(alert)) is not None), default=None)


def _last_good(state: RunState, attempt: int, last_step: int | None) -> Checkpoint | None:
    # A launcher that resumes from the latest checkpoint carries a collapse into the next attempt.
    good_until = {attempt: math.inf if last_step is None else last_step}
    for alert in state.alert_log.alerts:
        is_an_earlier_failure = alert.attempt < attempt and alert.severity == "critical" and alert.ending not in _MENDED
        if is_an_earlier_failure and (step := _weights_good_until(alert)) is not None:
            good_until[alert.attempt] = min(step, good_until.get(alert.attempt, step))
    good = (
        save
        for save in state.life.saves.whole
        if save.is_in_line(attempt) and save.checkpoint()
        if save.position <= min(good_until[attempt], good_until.get(save.attempt, math.inf))
    )
    last = max(good, key=lambda save: (save.position, save.attempt, save.found_at is not None), default=None)
    return last.checkpoint() if last else None


def _weights_good_until(alert: Alert) -> int | None:
    return None if spares_weights(alert) else alert.last_good_step

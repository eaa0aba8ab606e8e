"""Decides what an alert asks for: to look, to restart the run, or to stop it.

One bad stretch proves nothing, since graders come back and policies recover. So a stop needs a fault that leaves
nothing worth training on, and that has been critical at every record for longer than such faults pass by themselves.
"""

from rollwatch.processors.incidents.alerts import Action, Alert, Finding
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules import RULES_BY_NAME
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.signals import COMPONENT_PREFIX, parse_name
from rollwatch.processors.state import RunState

_CORROBORATED_RECORDS = 10  # are enough where a second rule bears the failure out
_BACKED_RECORDS = 25  # for a fault that may be harmless, such as truncation, once another rule shows the harm
_COLD_START_FACTOR = 3  # a run that begins badly may yet find its feet
_MANY_STEPS = 5

_REASONS: dict[Action, str] = {
    "look": "neither a stop nor a relaunch is sure to be right",
    "restart": "a relaunch from the last good checkpoint can cure this",
    "stop": "going on is waste",
}


def action_sentence(action: Action) -> str:
    return f"Action: {action}, since {_REASONS[action]}."


def action_of(run: RunState, rule: Rule, finding: Finding, alert: Alert) -> Action:
    """Return the action of an alert that its rule has just upheld."""
    if alert.action == "stop" or _is_sure_waste(run, rule, alert):
        return "stop"
    return "restart" if finding.is_cured_by_restart and alert.severity == "critical" else "look"


def _is_sure_waste(run: RunState, rule: Rule, alert: Alert) -> bool:
    if alert.critical_since is None or not _concerns_the_whole_run(alert):
        return False
    others = [
        one for one in run.alert_log.firing().values() if one.incident == alert.incident and one.rule != alert.rule
    ]
    needed = rule.stop_records or (_BACKED_RECORDS if any(map(_shows_waste, others)) else None)
    if needed is None:
        return False
    if alert.onset_step == run.life.first_step:
        return _lasted(run, alert) >= needed and run.life.attempt_records >= _COLD_START_FACTOR * needed
    if rule.stop_records and any(_shows_waste(one) or _lasted(run, one) >= _CORROBORATED_RECORDS for one in others):
        needed = min(needed, _CORROBORATED_RECORDS)
    return _lasted(run, alert) >= needed


def _lasted(run: RunState, alert: Alert) -> int:
    """Return for how many records it has been critical. One that is the mean of many steps counts double."""
    weight = 2 if run.life.cadence >= _MANY_STEPS else 1
    return 0 if alert.critical_since is None else weight * (run.life.records - alert.critical_since)


def _shows_waste(alert: Alert) -> bool:
    rule = RULES_BY_NAME.get(alert.rule)
    return rule is not None and rule.stop_records is not None and _concerns_the_whole_run(alert)


def _concerns_the_whole_run(alert: Alert) -> bool:
    """Whether it is of no mere data source or side reward, without which a run goes on learning."""
    subject = alert.subject or ""
    return scores_the_task(subject) if subject.startswith(COMPONENT_PREFIX) else parse_name(subject).label != "source"

"""Decides what an alert asks for: to look, to restart the run, or to stop it.

One bad stretch proves nothing, since graders come back and policies recover. So a stop needs a fault that leaves
nothing worth training on, and that has been critical at every record for longer than such faults pass by themselves.
"""

from rollwatch.processors.incidents.alerts import Action, Alert, Finding
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.signals import COMPONENT_PREFIX, parse_name
from rollwatch.processors.state import RunState

_CORROBORATED_RECORDS = 10  # are enough where a second rule finds the same failure critical
_COLD_START_FACTOR = 3  # a reward that was never paid may yet be found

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
    if rule.stop_records is None or alert.critical_since is None or not _concerns_the_whole_run(alert):
        return False
    needed = rule.stop_records
    if alert.onset_step == run.life.first_step:
        needed *= _COLD_START_FACTOR
    elif _is_corroborated(run, alert):
        needed = min(needed, _CORROBORATED_RECORDS)
    return run.life.records - alert.critical_since >= needed


def _concerns_the_whole_run(alert: Alert) -> bool:
    """A run goes on learning when it loses one of its data sources, or a side reward."""
    subject = alert.subject or ""
    return scores_the_task(subject) if subject.startswith(COMPONENT_PREFIX) else parse_name(subject).label != "source"


def _is_corroborated(run: RunState, alert: Alert) -> bool:
    others = (one for one in run.alert_log.alerts if one.incident == alert.incident and one.rule != alert.rule)
    return any(
        one.ending is None
        and one.critical_since is not None
        and run.life.records - one.critical_since >= _CORROBORATED_RECORDS
        for one in others
    )

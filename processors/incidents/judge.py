"""Runs the rules, and turns what they find into alerts that fire, escalate and resolve."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import get_args

from rollwatch.processors.events import Records
from rollwatch.processors.incidents.actions import action_of
from rollwatch.processors.incidents.alerts import RESTART_GRACE_RECORDS, SEVERITY_RANK, Alert, Ending, Finding
from rollwatch.processors.incidents.bands import CalmBands
from rollwatch.processors.incidents.evidence import advice_with_cause
from rollwatch.processors.incidents.resume import spares_weights
from rollwatch.processors.rules.base import Rule, Topic
from rollwatch.processors.signals import parse_name
from rollwatch.processors.state import RunState

_RELAPSE_PATIENCE = 4  # each relapse makes an alert wait this many times as long before it resolves
_MOST_RELAPSES = 3

OnError = Callable[[str, Exception], None]


class Judge:
    def __init__(self, state: RunState, rules: Sequence[Rule], on_error: OnError | None) -> None:
        self._state = state
        self._rules = _by_key(tuple(rules))
        self._on_error = on_error
        self._firing = state.alert_log.firing()
        self._applicable: dict[Topic, list[tuple[str, Rule]]] = {}
        self._signal_count = -1
        self._calm: CalmBands | None = None
        self._lingering = state.alert_log.lingering()
        for key in self._firing.keys() - self._rules.keys():
            self._close(key, "rule_disabled")

    @property
    def is_firing(self) -> bool:
        return bool(self._firing)

    def consider(self, topic: Topic) -> None:
        """Have every rule of a topic look at the run."""
        if len(self._state.signals.series) != self._signal_count:
            self._find_applicable()
        self._check(self._applicable[topic])

    def consider_record(self) -> None:
        """Have those rules look at the latest record that are firing, or whose calm band it has left."""
        roused = self._bands().roused()
        if roused or self._firing or self._lingering:
            self._check(
                [(key, rule) for key, rule in self._applicable["record"] if key in roused or key in self._firing]
            )

    def add_calm_rows(self, batch: Records, start: int) -> int:
        """Add a batch's rows to the signals through the first that a rule must look at. Return the next row."""
        return start if self._firing or self._lingering else self._bands().add_calm_rows(batch, start, len(batch.steps))

    def forget_bands(self) -> None:
        self._calm = None

    def _bands(self) -> CalmBands:
        if len(self._state.signals.series) != self._signal_count:
            self._find_applicable()
        if self._calm is None:
            self._calm = CalmBands(self._state, self._applicable["record"])
        return self._calm

    def _check(self, rules: list[tuple[str, Rule]]) -> None:
        state, firing = self._state, self._firing
        for key, rule in rules:
            alert = firing.get(key) if firing else None
            try:
                finding = rule.check(state, alert)
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error(key, error)
                continue
            if finding is not None:
                self._uphold(key, finding, alert)
            elif alert is not None:
                alert.critical_since = None
                if self._is_over(alert):
                    has_died = state.life.state in ("crashed", "stopped") and rule.grouping != "standalone"
                    self._close(key, "run_ended" if has_died else "recovered")
        if self._lingering and state.life.attempt_records > RESTART_GRACE_RECORDS:
            self._end_lingering("run_restarted")

    def close_all(self, ending: Ending) -> None:
        for key in list(self._firing):
            if ending != "run_ended" or not self._rules[key].outlasts_run:
                self._close(key, ending)
        if ending == "run_restarted":
            self._lingering = self._state.alert_log.lingering()
        else:
            self._end_lingering(ending)

    def _end_lingering(self, ending: Ending) -> None:
        for incident in self._state.alert_log.lingering():
            self._state.alert_log.end(incident, ending)
        self._lingering = []

    def _is_over(self, alert: Alert) -> bool:
        quiet, needed = self._state.observations() - alert.last_seen, self._rules[alert.key].clear_records
        if quiet < needed:
            return False
        patience: int = _RELAPSE_PATIENCE ** min(self._state.alert_log.relapses(alert), _MOST_RELAPSES)
        return quiet >= needed * patience

    def _find_applicable(self) -> None:
        logged = {parse_name(name).family for name in self._state.signals.series}
        self._applicable = _by_topic(tuple(self._rules.values()), frozenset(logged))
        self._signal_count, self._calm = len(self._state.signals.series), None

    def _uphold(self, key: str, finding: Finding, alert: Alert | None) -> None:
        state, rule = self._state, self._rules[key]
        if alert is None and state.life.state in ("finished", "abandoned") and not rule.outlasts_run:
            return
        good_until = None if alert is None or spares_weights(alert) else alert.last_good_step
        severity = finding.severity if finding.severity == "info" else rule.severity or finding.severity
        if alert is not None and alert.severity == "info" and severity != "info":
            self._close(key, "escalated")  # a note was no alarm, so the alarm starts here
            alert = None
        if alert is None:
            life = state.life
            alert = self._firing[key] = Alert(
                key=key,
                rule=rule.name,
                severity=severity,
                text=finding.text,
                advice=self._advice(rule, finding),
                record=life.records,
                step=life.step,
                step_estimated=life.step_estimated,
                onset_step=finding.onset_step,
                attempt=life.attempt,
                fired_at=life.now or None,
                due_at=finding.due_at,
                baseline=finding.baseline,
                subject=finding.subject,
                last_good_step=self._last_good_step(finding),
                sample=None if finding.onset_step is None else state.sample_since(finding.onset_step),
            )
            state.alert_log.open(alert, rule.grouping, rule.relapse_records)
        elif SEVERITY_RANK[severity] > SEVERITY_RANK[alert.severity]:
            state.alert_log.escalate(alert, severity, finding.text, state.life.now or None)
            alert.advice = self._advice(rule, finding) if rule.seeks_cause else alert.advice
        elif rule.name == "crash" and (alert.text, alert.advice) != (finding.text, finding.advice or rule.advice):
            alert.text, alert.advice = finding.text, finding.advice or rule.advice  # its cause is often printed later
            state.alert_log.changes += 1
        elif rule.grouping == "standalone" or (finding.replaces_text and severity == alert.severity):
            alert.text = finding.text
        if finding.subject != alert.subject and finding.baseline is not None:
            alert.subject, alert.baseline, alert.onset_step = finding.subject, finding.baseline, finding.onset_step
            steps = (step for step in (good_until, self._last_good_step(finding)) if step is not None)
            alert.last_good_step = min(steps, default=None)
        if rule.name == "crash" and alert.incident and (crash := state.life.crash()):
            state.alert_log.keep_crash(alert.incident, crash)
        alert.last_seen = state.observations()
        self._choose_action(rule, finding, alert)

    def _choose_action(self, rule: Rule, finding: Finding, alert: Alert) -> None:
        state = self._state
        if not finding.severity == alert.severity == "critical":
            alert.critical_since = None
        elif alert.critical_since is None:
            alert.critical_since = state.life.records
        if (action := action_of(state, rule, finding, alert)) != alert.action:
            alert.action = action
            state.alert_log.changes += 1

    def _advice(self, rule: Rule, finding: Finding) -> str:
        advice = finding.advice or rule.advice
        if rule.seeks_cause is None or finding.onset_step is None or finding.severity == "info":
            return advice
        return advice_with_cause(self._state, finding.onset_step, advice, names_movers=rule.seeks_cause == "all")

    def _last_good_step(self, finding: Finding) -> int | None:
        """Return the step before the onset's record. That record is a mean, so any later step may hold the fault."""
        if finding.last_good_step is not None or finding.onset_step is None:
            return finding.last_good_step
        return finding.onset_step - self._state.life.cadence

    def _close(self, key: str, ending: Ending) -> None:
        life = self._state.life
        self._state.alert_log.close(self._firing.pop(key), ending, life.records, life.now or None)


@lru_cache(maxsize=64)  # the runs of a sweep share these tables
def _by_key(rules: tuple[Rule, ...]) -> dict[str, Rule]:
    return {f"{rule.name}/{rule.case}".rstrip("/"): rule for rule in rules if rule.enabled}


@lru_cache(maxsize=64)
def _by_topic(rules: tuple[Rule, ...], logged: frozenset[str]) -> dict[Topic, list[tuple[str, Rule]]]:
    usable = {key: rule for key, rule in _by_key(rules).items() if not rule.needs or logged.intersection(rule.needs)}
    return {topic: [(key, rule) for key, rule in usable.items() if topic in rule.topics] for topic in get_args(Topic)}

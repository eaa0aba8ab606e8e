"""A run in a few lines, for a script or an agent: the verdict, the evidence, the action, the advice, the checkpoint."""

import json
from bisect import bisect_right

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollwatch.exporters.cards import is_standing
from rollwatch.processors.incidents.actions import action_sentence
from rollwatch.processors.incidents.alerts import ACTION_RANK, SEVERITY_RANK, Action
from rollwatch.processors.incidents.verdict import AlertView, Health, IncidentView
from rollwatch.processors.lifecycle import State
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.wording import cut, printable

MOST_BYTES = 2000
_LONGEST_PATH_BYTES = 800
_ALERTS_SHOWN = 3
_SAMPLE_CHARS = 160


class Brief(Struct, frozen=True):
    """What `report --brief --json` gives for a run. A text that had to be cut ends in `…`."""

    name: str
    state: State
    step: int | None
    total_steps: int | None
    health: Health
    verdict: str
    incident: int | None  # the number of the one that the next fields are about; None if none stands
    rule: str | None
    onset_step: int | None
    action: Action | None
    advice: str | None
    evidence: list[str]
    checkpoint: str | None  # never cut, since half a path may be another's: None if it is too long
    checkpoint_step: int | None


def brief_of(run: RunSnapshot, incident: IncidentView | None = None) -> Brief:
    """Return the brief of a run. It is about the given incident, or else the standing one that asks for the most."""
    standing = sorted((one for one in run.incidents if is_standing(run, one)), key=_urgency)
    incident = incident or next(iter(standing), None)
    alerts = _alerts_of(run, [incident, *standing] if incident else [])
    checkpoint = run.resume_from
    path = checkpoint and (checkpoint.kept or checkpoint.path)
    whole = Brief(
        name=run.name,
        state=run.state,
        step=run.step,
        total_steps=run.total_steps,
        health=run.health,
        verdict=run.verdict,
        incident=incident.number if incident else None,
        rule=incident.rule if incident else None,
        onset_step=incident.onset_step if incident else None,
        action=incident.action if incident else None,
        advice=alerts[0].advice if alerts else None,
        evidence=_evidence(run, alerts, incident.sample if incident else None),
        checkpoint=path if path and _bytes(path) <= _LONGEST_PATH_BYTES else None,
        checkpoint_step=checkpoint.step if checkpoint else None,
    )
    return _fitted(whole)


def brief_text(brief: Brief) -> str:
    """Return a brief as lines of text. Nothing from a log can begin a line of its own, or steer a terminal."""
    state = "unfinished" if brief.state == "running" else brief.state
    step = "" if brief.step is None else f" at step {brief.step}" + f" of {brief.total_steps}" * bool(brief.total_steps)
    saved = brief.checkpoint_step
    lines = [
        f"Run: {brief.name} ({state}{step})",
        f"Verdict: {brief.health.upper()}. {brief.verdict}",
        *(f"Evidence: {one}" for one in brief.evidence),
        action_sentence(brief.action) if brief.action else "Action: none.",
        *([f"Advice: {brief.advice}"] if brief.advice else []),
        f"Checkpoint: {brief.checkpoint or ('none known' if saved is None else f'step {saved}')}",
    ]
    return "".join(f"{printable(line)}\n" for line in lines)


def _urgency(incident: IncidentView) -> tuple[int, int, bool, int]:
    return -ACTION_RANK[incident.action], -SEVERITY_RANK[incident.severity], incident.rule != "crash", incident.number


def _alerts_of(run: RunSnapshot, incidents: list[IncidentView]) -> list[AlertView]:
    """Return the latest alert of each of the incidents' rules, beginning with the first one's leading cause."""
    latest = {(alert.incident, alert.rule): alert for alert in run.alerts}
    latest |= {(one.incident, one.rule): one for one in run.alerts if one.ending not in ("recovered", "escalated")}
    wanted = dict.fromkeys((one.number, rule) for one in incidents for rule in one.rules)
    return [latest[key] for key in wanted if key in latest]


def _evidence(run: RunSnapshot, alerts: list[AlertView], sample: str | None) -> list[str]:
    halts_first = sorted(alerts, key=lambda alert: alert.rule not in ("crash", "stall"))
    findings = [
        alert.message + " This has passed." * (alert.ending == "recovered")
        for alert in halts_first
        if alert.message not in run.verdict
    ]
    quoted = [] if sample is None else [f"The model wrote {cut(sample, _SAMPLE_CHARS)!r}."]
    learning = [run.learning.text] if run.train_records and run.learning.text else []
    return [*findings[:_ALERTS_SHOWN], *quoted, *learning]


def _fitted(whole: Brief) -> Brief:
    """Cut the longest texts first, and no more than it takes to fit in either form."""

    def size(most_chars: int) -> int:
        brief = _shortened(whole, most_chars)
        as_json = json.dumps({"runs": [msgspec.to_builtins(brief)]}, indent=2)  # the widest way to write it
        return max(len(as_json) + 1, len(brief_text(brief).encode()) + 1)

    too_many = bisect_right(range(MOST_BYTES), MOST_BYTES, lo=2, key=size)
    return _shortened(whole, too_many - 1)


def _shortened(brief: Brief, most_chars: int) -> Brief:
    return replace(
        brief,
        name=cut(brief.name, most_chars),
        verdict=cut(brief.verdict, most_chars),
        rule=brief.rule and cut(brief.rule, most_chars),
        advice=brief.advice and cut(brief.advice, most_chars),
        evidence=[cut(one, most_chars) for one in brief.evidence],
    )


def _bytes(text: str) -> int:
    return max(len(json.dumps(text)), len(printable(text).encode()))

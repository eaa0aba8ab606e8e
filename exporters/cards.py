"""A run in a few words. The terminal and the page both print these, and so cannot disagree."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from rollwatch.exporters.views import is_muted
from rollwatch.processors.incidents.alerts import ACTION_RANK, Action
from rollwatch.processors.incidents.verdict import Health, IncidentView
from rollwatch.processors.snapshot import HEALTH_ORDER, RunSnapshot, SignalSummary
from rollwatch.processors.wording import duration, number

Group = Literal["attention", "running", "ended"]

GROUPS: tuple[Group, ...] = ("attention", "running", "ended")
NEW_SECONDS = 3600
STALE_SECONDS = 86_400  # with no output and no new trouble for this long, a run is taken to have ended
_MOST_DIGITS = 7
_ENDINGS = {
    "run_ended": "open when the run ended",
    "run_abandoned": "open when the log went quiet",
    "run_restarted": "closed by a restart",
    "rule_disabled": "rule switched off",
}


class Sparkline(Struct, frozen=True):
    signal: str
    latest: str
    shape: list[float]


class Card(Struct, frozen=True):
    name: str
    health: Health
    verdict: str
    action: Action | None
    learning: str | None
    group: Group
    is_new: bool
    state: str
    step: str
    done_ratio: float | None
    time_left: str | None
    flags: list[str]
    score: Sparkline | None
    length: Sparkline | None
    trouble_at: float | None
    last_event_at: float | None
    rules: list[str]
    terms: list[str]  # what else a filter finds it by


def cards_of(runs: Iterable[RunSnapshot], now: float | None) -> list[Card]:
    """What needs attention comes first. `now` is None for logs that are read once."""
    return sorted((card_of(run, now) for run in runs), key=_urgency)


def _urgency(card: Card) -> tuple[int, bool, int, float, str]:
    if card.group == "ended" and card.last_event_at:
        return GROUPS.index(card.group), False, 0, -card.last_event_at, card.name
    return (
        GROUPS.index(card.group),
        not card.is_new,
        HEALTH_ORDER.index(card.health),
        -(card.trouble_at or 0),
        card.name,
    )


def card_of(run: RunSnapshot, now: float | None) -> Card:
    troubles = [one for one in run.incidents if is_standing(run, one)]
    unattended = [one for one in troubles if not _is_attended(run, one)]
    actions = [action for one in unattended if (action := action_due(run, one))]
    latest_trouble_at = None if now is None else _latest_trouble_at(run, unattended or troubles)
    group, state = _group(run, troubles, now), _state(run, is_live=now is not None)
    return Card(
        name=run.name,
        health=run.health,
        verdict=run.verdict,
        action=max(actions, key=ACTION_RANK.__getitem__) if actions else None,
        learning=run.learning.text if run.train_records else None,
        group=group,
        is_new=group == "attention" and now is not None and now - (latest_trouble_at or 0) < NEW_SECONDS,
        state=state,
        step=_step(run),
        done_ratio=min(run.step / run.total_steps, 1) if run.step is not None and run.total_steps else None,
        time_left=f"{duration(run.eta_seconds)} left" if state == "running" and run.eta_seconds else None,
        flags=_flags(run, troubles),
        score=next(filter(None, (_trend(run, signal) for signal in ("reward", "loss"))), None),
        length=_trend(run, "length"),
        trouble_at=latest_trouble_at,
        last_event_at=None if now is None else run.last_event_at,
        rules=sorted({rule for one in run.incidents for rule in one.rules}),
        terms=[*run.formats, run.learning.trend],
    )


def is_standing(run: RunSnapshot, incident: IncidentView) -> bool:
    """Whether an incident still counts in the verdict: the end of a failed run does not put it right."""
    has_ended_with_it = incident.ending in ("run_ended", "run_abandoned") and incident.attempt == run.attempts
    return incident.ending is None or has_ended_with_it


def action_due(run: RunSnapshot, incident: IncidentView) -> Action | None:
    """Return what to do now. An incident keeps the strongest action that it reached, even when the run has ended."""
    if not is_standing(run, incident) or incident.is_false_alarm:
        return None
    is_moot = run.state == "finished" or (incident.action == "stop" and run.state in ("crashed", "stopped"))
    return "look" if is_moot else incident.action


def trouble_at(run: RunSnapshot, incident: IncidentView) -> float | None:
    """Return when an incident began, or last got worse.

    However much later a daemon came to read a log, what that shows had happened by its last line, or by the time that
    its silence became a stall.
    """
    found_at = incident.worsened_at or incident.opened_at
    if not (found_at and run.last_event_at) or incident.rule in ("job_failed", "unreadable"):
        return found_at
    return min(found_at, max(run.last_event_at, incident.stalled_at or 0))


def incident_status(incident: IncidentView) -> str:
    return _ENDINGS.get(incident.ending, incident.ending.replace("_", " ")) if incident.ending else "firing"


def latest(run: RunSnapshot, signal: str) -> str:
    """Word a signal's latest value. The last number must not pass for it once the log has stopped giving any."""
    is_missing = signal == "reward" and run.windows.rewards.missing_ratios.get("total") == 1
    return "missing" if is_missing else in_range(run.signals[signal].last, run.signals[signal])


def unit_note(run: RunSnapshot) -> str | None:
    is_in_words = "length_words" in run.signals and "length" not in run.signals
    note = "This log has no token counts, so lengths are in words, and a one-token answer is one of a single word."
    return note if is_in_words else None


def in_range(value: float, summary: SignalSummary) -> str:
    """Word a value, with more digits where a signal moves only in those, as between 100.25 and 100.45."""
    spread = summary.max - summary.min
    if not 0 < spread < abs(value) / 10:
        return number(value)
    return f"{value:,.{min(math.floor(math.log10(abs(value) / spread)) + 3, _MOST_DIGITS)}g}"


def _latest_trouble_at(run: RunSnapshot, troubles: list[IncidentView]) -> float | None:
    died_at = run.last_event_at if run.state == "crashed" and not troubles else None
    return max(filter(None, [*(trouble_at(run, one) for one in troubles), died_at]), default=None)


def _group(run: RunSnapshot, troubles: list[IncidentView], now: float | None) -> Group:
    is_troubled = run.health in ("critical", "warning")
    if now is None:
        return "attention" if is_troubled else "ended"
    if now - max(filter(None, (run.last_event_at, _latest_trouble_at(run, troubles))), default=now) > STALE_SECONDS:
        return "ended"
    is_wholly_muted = any(mute.rule is None for mute in run.mutes)
    if is_troubled and not (all(_is_attended(run, one) for one in troubles) if troubles else is_wholly_muted):
        return "attention"
    return "running" if run.state in ("waiting", "running") else "ended"


def _is_attended(run: RunSnapshot, incident: IncidentView) -> bool:
    return bool(incident.acknowledged_at) or is_muted(incident, run.mutes)


def _are_acknowledged(troubles: list[IncidentView]) -> bool:
    return bool(troubles) and all(one.acknowledged_at for one in troubles)


def _state(run: RunSnapshot, *, is_live: bool) -> str:
    """Word a run's state. A report cannot know that a run is still going, only that its log has no end."""
    if run.state != "running":
        return run.state
    if not is_live:
        return "unfinished"
    return "stalled" if any(alert.rule == "stall" and alert.status == "firing" for alert in run.alerts) else "running"


def _step(run: RunSnapshot) -> str:
    step = "-" if run.step is None else f"{'~' if run.step_estimated else ''}{run.step:,}"
    return f"{step}/{run.total_steps:,}" if run.total_steps else step


def _flags(run: RunSnapshot, troubles: list[IncidentView]) -> list[str]:
    flags = {
        "behind": run.is_behind,
        "job failed": any(alert.rule == "job_failed" and alert.status == "firing" for alert in run.alerts),
        "acknowledged": _are_acknowledged(troubles),
        "muted": bool(run.mutes),
    }
    return [flag for flag, holds in flags.items() if holds]


def _trend(run: RunSnapshot, signal: str) -> Sparkline | None:
    if not (means := run.sparks.get(signal)):
        return None
    # In a mean, an early collapse would swallow the level that the run began at.
    first = [run.signals[signal].first] if run.signals[signal].count > len(means) else []
    return Sparkline(signal, latest(run, signal), [*first, *means])

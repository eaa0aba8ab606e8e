"""An incident as a notification, and many notifications as one."""

from collections import Counter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors.incidents.alerts import ACTION_RANK, SEVERITY_RANK, Action, Ending, Severity
from rollwatch.processors.incidents.verdict import NO_CHECKPOINT, IncidentView, Status, where_to_resume
from rollwatch.processors.wording import counted, cut

_ENDINGS: dict[Ending | None, str] = {
    "recovered": "The run has recovered.",
    "run_ended": "Closed because the run ended; it had not recovered.",
    "run_restarted": "Closed because the run started again; it had not recovered.",
    "run_abandoned": "Closed because the log has been silent for a long time; the run had not recovered.",
    "run_joined": "Closed because this log turned out to be part of another run, which reports on it from now on.",
    "rule_disabled": "Closed because its rule was switched off.",
    "withdrawn": "Closed because the run's logs have been read again, and do not show this.",
}
# A reader may see only the title and the colour, so only a recovery is called resolved, and only that is green.
_CLOSINGS: dict[Ending | None, str] = {
    "recovered": "resolved",
    "run_ended": "ended unrecovered",
    "run_restarted": "restarted",
    "run_abandoned": "gone silent",
}
_DIGEST_LINES = 12


class Notification(Struct, frozen=True, kw_only=True):
    """The generic webhook's body. A retry has the same `id`; every notification of one failure, the same `incident`."""

    id: str
    incident: str
    status: Status | Literal["finished"]
    run: str
    rule: str
    severity: Severity
    message: str
    host: str
    source: str | None = None
    rules: list[str] = []
    step: int | None = None
    onset_step: int | None = None
    checkpoint: str | None = None
    sample: str | None = None
    ending: Ending | None = None
    stopped_by: str | None = None  # the job of ours that ended the run
    link: str | None = None
    action: Action | None = None


def notification_of(
    incident: IncidentView,
    status: Status,
    incident_id: str,
    run: str,
    source: str,
    host: str,
    stopped_by: str | None,
    is_well: bool,
) -> Notification:
    resolved = status == "resolved"
    stopped_by = stopped_by if resolved and incident.ending == "run_ended" else None
    return Notification(
        # An incident that was sent but never saved leaves its number to the next, which is no repeat of it.
        id=f"{incident_id}-{incident.rule}-{incident.record}-{'resolved' if resolved else incident.revision}",
        incident=incident_id,
        status=status,
        run=run,
        rule=incident.rule,
        severity=incident.severity,
        message=_closing(incident, stopped_by, is_well) if resolved else incident.message,
        host=host,
        source=source,
        rules=incident.rules,
        step=incident.step,
        onset_step=incident.onset_step,
        checkpoint=incident.checkpoint.path if incident.checkpoint else None,
        sample=None if resolved else incident.sample,
        ending=incident.ending if resolved else None,
        stopped_by=stopped_by,
        action=None if resolved else incident.action,
    )


def closing_notification(
    incident_id: str, run: str, rule: str, severity: Severity, headline: str, ending: Ending, host: str
) -> Notification:
    """Tell of the end of an incident that no run has any longer."""
    return Notification(
        id=f"{incident_id}-{rule}-resolved",
        incident=incident_id,
        status="resolved",
        run=run,
        rule=rule,
        severity=severity,
        message=f"{_ENDINGS[ending]} It was: {headline.rstrip('.')}.",
        host=host,
        rules=[rule],
        ending=ending,
    )


def _closing(incident: IncidentView, stopped_by: str | None, is_well: bool) -> str:
    how = _ENDINGS.get(incident.ending, "")
    if incident.ending == "recovered" and not is_well:
        how = "This has cleared, but the run has another fault that has not."
    if stopped_by is not None:
        how = f"rollwatch stopped the run, with its job {stopped_by}; it had not recovered."
    sentences = [how, f"It was: {incident.headline}"]
    if incident.ending in ("run_ended", "run_abandoned"):
        sentences += [where_to_resume(incident.checkpoint)] if incident.checkpoint else []
        sentences += [NO_CHECKPOINT] if NO_CHECKPOINT in incident.message else []
    return " ".join(sentences)


def digest_of(notes: list[Notification]) -> Notification:
    """One chat message in place of many, with the worst first."""
    in_order = sorted(notes, key=_urgency)
    kinds = Counter(f"{state_of(note)} {note.rule}".removesuffix(" finished") for note in in_order)
    lines = [_digest_line(note) for note in in_order[:_DIGEST_LINES]]
    more = [f"And {len(notes) - len(lines):,} more."] * (len(notes) > len(lines))
    summary = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8)) + "."
    return replace(
        in_order[0],
        id=f"{notes[0].id}-and-{len(notes) - 1}",
        run=counted(len({note.run for note in notes}), "run"),
        rule=counted(len(notes), "message"),
        message="\n".join([summary, *lines, *more]),
        source=None,
        sample=None,
        action=None,  # each line has its own
        link=notes[0].link and notes[0].link.partition("#")[0],
    )


def _urgency(note: Notification) -> tuple[bool, bool, int, int]:
    is_closed, is_good_news = note.status != "firing", note.ending == "recovered"
    return is_closed, is_good_news, -ACTION_RANK[note.action or "look"], -SEVERITY_RANK[note.severity]


def _digest_line(note: Notification) -> str:
    action = f" (action: {note.action})" if note.action else ""
    return " ".join(f"{note.run}{action}: {cut(note.message, 140)}".split())


def state_of(note: Notification) -> str:
    """Return the word for a notification's title, which also decides its colour."""
    if note.status == "resolved":
        return "stopped" if note.stopped_by is not None else _CLOSINGS.get(note.ending, "closed")
    if note.status == "finished" and note.severity == "critical":
        return "ended unrecovered"
    return note.severity if note.status == "firing" else note.status

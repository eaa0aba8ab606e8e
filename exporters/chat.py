"""An incident as a notification: plain JSON, Slack or Discord. Text from a log can neither mention nor mark up."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors.incidents.alerts import SEVERITY_RANK, Action, Ending, Severity
from rollwatch.processors.incidents.verdict import NO_CHECKPOINT, IncidentView, Status, where_to_resume
from rollwatch.processors.wording import counted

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
_COLOURS = {"critical": 0xD92D20, "warning": 0xF79009, "resolved": 0x12B76A, "finished": 0x2E90FA}
_GREY = 0x667085
_DIGEST_LINES = 12
_DISCORD_MARKUP = re.compile(r"[\\*_~`|>#\[\]()<:@-]")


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
    in_order = sorted(
        notes, key=lambda note: (note.status != "firing", note.ending == "recovered", -SEVERITY_RANK[note.severity])
    )
    kinds = Counter(f"{_state(note)} {note.rule}".removesuffix(" finished") for note in in_order)
    lines = [f"{note.run}: {_cut(note.message, 140)}" for note in in_order[:_DIGEST_LINES]]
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
        link=notes[0].link and notes[0].link.partition("#")[0],
    )


def _state(note: Notification) -> str:
    if note.status == "resolved":
        return "stopped" if note.stopped_by is not None else _CLOSINGS.get(note.ending, "closed")
    if note.status == "finished" and note.severity == "critical":
        return "ended unrecovered"
    return note.severity if note.status == "firing" else note.status


def _title(note: Notification) -> str:
    if note.rule == "finished":
        return f"{_state(note).upper()}: {note.run}"
    return f"{_state(note).upper()}: {note.rule} in {note.run}"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _slack(note: Notification) -> dict[str, Any]:
    def plain(text: str, most: int) -> dict[str, Any]:
        escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return {"type": "plain_text", "text": _cut(escaped, most), "emoji": False}

    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": plain(_title(note), 150)},
        {"type": "section", "text": plain(note.message, 3000)},
    ]
    if note.sample is not None:
        blocks.append({"type": "section", "text": plain(f"Sample completion: {note.sample or '(empty)'}", 1000)})
    if note.link:  # the run's name in it is percent-encoded, so it holds no markup
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": f"<{note.link}|Open in rollwatch>"}})
    blocks.append({"type": "context", "elements": [plain(f"{note.host} {note.source or ''}", 500)]})
    fallback = plain(f"{_title(note)}. {note.message}", 3000)["text"]
    return {"text": fallback, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False, "blocks": blocks}


def _discord(note: Notification) -> dict[str, Any]:
    def plain(text: str, most: int) -> str:
        return _cut(_DISCORD_MARKUP.sub(r"\\\g<0>", text).replace("@", "@\u200b"), most)

    embed: dict[str, Any] = {
        "title": plain(_title(note), 256),
        "description": plain(note.message, 3500),
        "color": _COLOURS.get(_state(note), _GREY),
        "footer": {"text": _cut(f"{note.host} {note.source or ''}", 500)},
    }
    if note.link:
        embed["url"] = note.link
    if note.sample is not None:
        embed["fields"] = [{"name": "Sample completion", "value": plain(note.sample.strip() or "(empty)", 1024)}]
    return {"embeds": [embed], "allowed_mentions": {"parse": []}}


FORMATTERS: dict[str, Callable[[Notification], Any]] = {"json": lambda note: note, "slack": _slack, "discord": _discord}

"""What `rollwatch wait` has to say of some runs, given a cursor that stands for what it has said before.

A cursor is a digest of each thing that is known, so it needs no stored state, and outlives any daemon.
"""

import hashlib
from typing import Literal

from msgspec import Struct

from rollwatch.exporters.brief import Brief, brief_of
from rollwatch.exporters.cards import is_standing
from rollwatch.exporters.views import is_muted, worst_first
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import RunSnapshot

_MARK = "c"  # so that a cursor is never empty
_DIGEST_BYTES = 4
_MOST_RUNS = 20


class WaitOutcome(Struct, frozen=True):
    outcome: Literal["incident", "finished", "ended", "timeout"]  # `ended` is any end of all the runs but a good one
    cursor: str
    runs: list[Brief]  # those with news if there is an incident, and otherwise all
    runs_left_out: int


def read_cursor(cursor: str) -> set[bytes] | None:
    """Return the digests in a cursor, or None if there is no cursor. Raises ValueError."""
    if not cursor:
        return None
    digests = bytes.fromhex(cursor.removeprefix(_MARK))
    if not cursor.startswith(_MARK) or len(digests) % _DIGEST_BYTES:
        raise ValueError(cursor)
    return {digests[place : place + _DIGEST_BYTES] for place in range(0, len(digests), _DIGEST_BYTES)}


def outcome_of(runs: list[RunSnapshot], told: set[bytes] | None, *, is_late: bool) -> WaitOutcome | None:
    """Return None to go on waiting."""
    runs = worst_first(runs)
    news = [(run, new) for run in runs if (new := [one for one in run.incidents if _is_news(run, one, told)])]
    have_ended = bool(runs) and all(run.state not in ("waiting", "running") for run in runs)
    ends = {_digest(run.source, run.attempts, run.state) for run in runs} if have_ended else set()
    # A run that has crashed may be relaunched, so whoever knows of that goes on waiting.
    is_over = have_ended and (not ends <= (told or set()) or all(run.state == "finished" for run in runs))
    if not (news or is_over or is_late):
        return None
    untold = {_digest_of(run, one) for run, new in news[_MOST_RUNS:] for one in new}
    known = {_digest_of(run, one) for run in runs for one in run.incidents if _counts(run, one)} - untold
    cursor = _MARK + b"".join(sorted(known | ends if runs else told or ())).hex()
    if news:
        briefs = [brief_of(run, max(new, key=lambda one: one.severity == "critical")) for run, new in news[:_MOST_RUNS]]
        return WaitOutcome("incident", cursor, briefs, len(news) - len(briefs))
    briefs = list(map(brief_of, runs[:_MOST_RUNS]))
    is_well = all(run.state == "finished" and not any(_stands(run, one) for one in run.incidents) for run in runs)
    return WaitOutcome(
        "timeout" if not is_over else "finished" if is_well else "ended", cursor, briefs, len(runs) - len(briefs)
    )


def _is_news(run: RunSnapshot, incident: IncidentView, told: set[bytes] | None) -> bool:
    """Whether to wake for an incident. A critical one that came and went between two waits is news too."""
    if told is None:
        return _stands(run, incident) and _counts(run, incident)
    return _counts(run, incident) and _digest_of(run, incident) not in told


def _stands(run: RunSnapshot, incident: IncidentView) -> bool:
    return is_standing(run, incident) and not incident.is_false_alarm


def _counts(run: RunSnapshot, incident: IncidentView) -> bool:
    is_wanted = not incident.is_false_alarm and not is_muted(incident, run.mutes)
    return is_wanted and (is_standing(run, incident) or incident.severity == "critical")


def _digest_of(run: RunSnapshot, incident: IncidentView) -> bytes:
    has_died = "crash" in incident.rules
    return _digest(run.source, incident.record, incident.severity, incident.action, has_died)


def _digest(*facts: object) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=_DIGEST_BYTES).digest()

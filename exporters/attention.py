"""What is kept from people's attention, and where they are sent to give it."""

from collections.abc import Iterable
from urllib.parse import urlencode

from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import Mute

_HALTS = {"crash", "stall"}


def is_muted(incident: IncidentView, mutes: Iterable[Mute]) -> bool:
    """Muting a rule covers what follows from its fault, but not the death of the run."""
    halts = _HALTS.intersection(incident.rules)
    return any(mute.rule is None or (mute.rule == incident.rule and halts <= {mute.rule}) for mute in mutes)


def link_to(public_url: str | None, run: str) -> str | None:
    return public_url and f"{public_url.rstrip('/')}/#{urlencode({'run': run})}"

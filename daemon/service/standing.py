"""What only the daemon knows of a run, added to its snapshot."""

from collections.abc import Mapping

from msgspec.structs import replace

from rollwatch.daemon.store.schema import Acknowledgement
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import RunSnapshot


def with_acknowledgements(run: RunSnapshot, acknowledged: Mapping[int, Acknowledgement]) -> RunSnapshot:
    def seen(incident: IncidentView) -> IncidentView:
        one = acknowledged.get(incident.number)
        if one is None or one.revision != incident.revision:
            return incident
        return replace(incident, acknowledged_at=one.time, note=one.note, is_false_alarm=one.is_false_alarm)

    return replace(run, incidents=list(map(seen, run.incidents))) if acknowledged else run


def as_behind(run: RunSnapshot, behind_bytes: int) -> RunSnapshot:
    """What has not been read may hold anything, so the run is not `ok`."""
    run = replace(run, is_behind=True, behind_bytes=behind_bytes)
    if run.health not in ("ok", "unknown"):
        return run
    left = f", with {behind_bytes / 1e6:,.1f} MB to go" if behind_bytes >= 1e5 else ""
    return replace(run, health="unknown", verdict=f"Its logs are still being read{left}.")

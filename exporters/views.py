"""What every exporter shares: the daemon's jobs and health, the order of runs, mutes, links and JSON."""

import re
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import HEALTH_ORDER, Mute, RunSnapshot

MOST_COMPARED = 32
_HALTS = {"crash", "stall"}
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|[(-+]?[0-~])")

JobOutcome = Literal["ok", "failed", "could_not_check", "skipped", "dry_run"]


class JobView(Struct, kw_only=True):
    """One triggered run of a job, as `/api/jobs` gives it."""

    id: str
    name: str
    kind: str
    run: str | None
    trigger: str
    status: Literal["queued", "running"] | JobOutcome = "queued"
    attempts: int = 0
    queued_at: float
    started_at: float | None = None
    finished_at: float | None = None
    exit_status: int | None = None
    summary: str = ""
    output: str = ""


class MuteView(Struct, frozen=True):
    runs: str  # a glob
    rule: str | None
    until: float
    spared: list[str]  # globs of the runs for which it has been lifted


class Watching(Struct, frozen=True):
    """What a list of runs leaves unsaid."""

    problems: list[str] = []
    mutes: list[MuteView] = []
    passed_over: dict[str, str] = {}  # the first of the files that are not read, each with the reason
    passed_over_count: int = 0


class RunList(Watching, frozen=True, kw_only=True):
    """The answer of `/api/runs`."""

    runs: list[RunSnapshot]


class DaemonView(Struct, frozen=True):
    version: str
    ready: bool
    behind_bytes: dict[str, int]
    runs_refused: int
    sources_unreadable: int
    commit_failures: int
    reload_failures: int
    internal_errors: dict[str, int]
    outbox_depth: int
    outbox_oldest: float | None
    notifications: dict[str, int]
    job_outcomes: dict[str, dict[str, int]]
    jobs: list[JobView]
    public_url: str | None = None


def urgency(run: RunSnapshot) -> tuple[int, bool, str]:
    """Rank runs, the most urgent lowest. A live run comes before one that has ended, since it can still be saved."""
    return HEALTH_ORDER.index(run.health), run.state != "running", run.name


def worst_first(runs: Iterable[RunSnapshot]) -> list[RunSnapshot]:
    return sorted(runs, key=urgency)


def to_json(document: Any, *, indent: bool = False) -> bytes:
    """Encode strict JSON, in which NaN and infinity are null."""
    encoded = msgspec.json.encode(document)
    return (msgspec.json.format(encoded, indent=2) if indent else encoded) + b"\n"


def as_seen(output: str) -> str:
    """Return output as a terminal shows it: without colour codes, and with only a progress bar's last drawing."""
    lines = _TERMINAL_CODE.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


class JobViews(Struct, frozen=True):
    """The answer of `/api/jobs`."""

    jobs: list[JobView]


def is_muted(incident: IncidentView, mutes: Iterable[Mute]) -> bool:
    """Whether a mute covers it. A rule's mute covers what follows from its fault, but not the death of the run."""
    halts = _HALTS.intersection(incident.rules)
    return any(mute.rule is None or (mute.rule == incident.rule and halts <= {mute.rule}) for mute in mutes)


def link_to(public_url: str | None, run: str) -> str | None:
    return public_url and f"{public_url.rstrip('/')}/#{urlencode({'run': run})}"

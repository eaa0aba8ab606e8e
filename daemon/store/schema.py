"""The stored format. Everything that users must be able to open with a later release is declared here.

Documents are msgpack maps. A change to anything in `STORED` needs a new `VERSION` and a function in `migrations`,
and `tests/daemon/store/test_schema.py` fails until it has them. Caches are no part of the format; see `cache.py`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from rollwatch.daemon.config.jobs import Trigger
from rollwatch.daemon.sources.database import DatabaseCursor
from rollwatch.daemon.sources.file import FileCursor
from rollwatch.daemon.sources.file_series import SeriesCursor
from rollwatch.daemon.sources.pipes import JournalCursor
from rollwatch.daemon.sources.stream_id import SeriesName
from rollwatch.daemon.store.chunks import Chunk, ChunkColumn, ChunkDirectory
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.views import JobView
from rollwatch.processors.events import ErrorKind, Reach, StopRequested
from rollwatch.processors.history.entries import Table
from rollwatch.processors.incidents.alerts import Action, Ending, Grouping, Severity
from rollwatch.processors.lifecycle import State
from rollwatch.processors.saves import Saves

VERSION = 3
APPLICATION_ID = 0x524F4C4C  # "ROLL"

Kind = Literal["stream", "run", "notification", "job", "setting"]


class UnparsedRead(Struct, frozen=True):
    """A read that version 1 or 2 had saved as it came. It is taken before the stream's source is asked for more."""

    lines: bytes = b""
    frames: tuple[str, list[bytes], int] | None = None  # binary records: their kind, themselves, and how many were torn
    size_bytes: int = 0
    time: float | None = None
    is_live: bool = False
    begins_file: bool = False
    lines_cut: int = 0
    cursor: bytes = b""


class StoredStream(Struct, kw_only=True):
    """Where a stream is, and how far it has been read. What it said is in its stream log."""

    path: bytes
    series: SeriesName | None = None
    part: str | None = None
    source: str  # as it is shown
    pattern: bytes  # the source in the config that led to it
    cursor: bytes = b""  # a `FileCursor`, a `SeriesCursor`, a `DatabaseCursor` or a `JournalCursor`
    reads: Annotated[int, Meta(ge=0)] = 0  # the length of its log
    size_bytes: int = 0  # of all that its log was parsed from
    formats: str = ""  # a digest of the `[[format]]` tables that it was parsed with
    written_at: float = 0.0
    arrived_at: float = 0.0  # when it last gave anything
    judged_until: float = 0.0  # whatever arrived by then has been announced, if it was news
    is_backlog: bool = False  # it was there before us, and has not been judged yet
    is_paused: bool = False  # its parser has given up what it held back
    wants_rereading: bool = False  # its file would give a better log, if all of it is still there
    unparsed: list[UnparsedRead] = []


class Member(Struct, frozen=True):
    """A stream's place in its run."""

    stream: str  # its key
    launch: int = 0  # streams of one launch were written side by side
    segment: int = 0
    rank: int | None = None
    first_attempt: int = 1


class StoredAlert(Struct, kw_only=True):
    number: int
    key: str
    rule: str  # which may no longer exist
    severity: Severity
    text: str
    advice: str
    record: int
    step: int | None
    step_estimated: bool
    onset_step: int | None
    attempt: int
    fired_at: float | None
    baseline: float | None
    subject: str | None
    last_good_step: int | None
    sample: str | None
    incident: int | None
    last_seen: int
    ending: Ending | None
    ended_record: int | None
    ended_at: float | None
    action: Action = "look"


class StoredIncident(Struct, kw_only=True):
    number: int
    severity: Severity
    grouping: Grouping
    last_joined: int
    revision: int
    ending: Ending | None


class Acknowledgement(Struct, frozen=True):
    time: float
    revision: int  # it lapses when the incident gets worse, and is 0 once undone; the note stays
    note: str | None
    is_false_alarm: bool


class Notice(Struct):
    """What people were told of one incident, and what was done about it."""

    id: str  # in every notification of it, whichever run it is part of by then
    revision: int | None = None  # the incident's when it was last dealt with, or -1 once its end has been
    is_withheld: bool = False  # it was found in the past, so its end is no news either
    is_held: bool = False  # a mute holds back its news
    action: Action | None = None  # the strongest that has had its chance to start jobs
    jobs: list[str] = []  # that it has started, since one failure starts a job once
    acknowledgement: Acknowledgement | None = None


class Ledger(Struct, kw_only=True):
    """What has been told of a run. When the run is worked out again, its notices go to the same failures."""

    run: str = ""  # its name then; empty until it has been judged
    streams: list[str] = []
    alerts: list[StoredAlert] = []  # as they stood then
    incidents: list[StoredIncident] = []
    notices: dict[int, Notice] = {}  # by incident
    seen: dict[int, Severity] = {}  # the alerts that have had their chance to start jobs
    counts: dict[Trigger, int] = {}
    changes: int = 0
    issued: int = 0  # the highest number in a notice's id
    keeps_past: bool = False  # its alerts stay on record even if a replay does not find them again

    def __post_init__(self) -> None:
        if not {alert.incident for alert in self.alerts}.issuperset(one.number for one in self.incidents):
            raise ValueError("an incident has no alert")


class StoredSignal(Struct, kw_only=True):
    """All the finite values of one signal."""

    count: int
    first: float
    last: float
    low: float
    high: float
    terms: list[float]  # these add up to their sum


class StoredError(Struct, kw_only=True):
    kind: ErrorKind
    reach: Reach
    text: str
    rank: int | None
    where: str | None
    traceback: str = ""


class StoredSuspect(Struct, kw_only=True):
    error: StoredError
    time: float
    bytes_after: int


class StoredLife(Struct, kw_only=True):
    state: State
    attempt: int
    records: int
    attempt_records: int
    validations: int
    finishes: int
    crashes: int
    step: int | None
    step_estimated: bool
    bar_step: int | None
    total_steps: int | None
    bar_step_seconds: float | None
    record_bytes: int
    first_step: int | None
    cadence: int
    saves: Saves
    suspect: StoredSuspect | None
    errors_outlived: int
    fatal: StoredError | None
    crashed_at: float | None
    bytes_read: int
    first_arrival: float | None
    last_arrival: float | None
    last_progress: float | None
    record_gaps: list[float]
    longest_pause: float
    routine_errors: list[str] = []
    last_lines: list[str] = []
    why_unreadable: str | None = None
    stop: StopRequested | None = None
    stopped_by: str | None = None


class ImportedRun(Struct, kw_only=True):
    """A run as version 1 or 2 left it. With its history, it stands for the stream logs that those did not keep."""

    life: StoredLife
    alerts: list[StoredAlert]
    incidents: list[StoredIncident]
    incidents_opened: int
    alerts_dropped: int
    signals: dict[str, StoredSignal]
    labels_dropped: int
    totals: dict[str, int]
    skipped: dict[str, int]
    history_rows: dict[Table, int]
    history_keys: dict[str, bool]
    formats: list[str]
    roles: list[str]
    phase: str | None
    settings: dict[str, str]
    comparisons: list[dict[str, Any]]
    failed_jobs: dict[str, str]
    time_ranges: list[tuple[str, str] | None]  # of each member
    segments: dict[str, int]  # the latest that had been begun, of each kind


class StoredRun(Struct, kw_only=True):
    """Which streams make a run, and what people know of it. Its verdicts are worked out from the streams' logs."""

    id: str
    name: str
    members: Annotated[list[Member], Meta(min_length=1)]
    active_at: float
    ledger: Ledger = field(default_factory=Ledger)
    inherited: list[Ledger] = []  # from before a replay that has not come to its end yet
    last_snapshot: bytes = b""  # shown during a replay, if it still decodes
    imported: ImportedRun | None = None
    is_retired: bool = False  # past retention: only the cursors are left, so that the logs are not read again as new


class StoredMute(Struct, frozen=True):
    runs: str
    rule: str | None
    until: float
    spared: list[str] = []  # globs of the runs for which it has been lifted


class StoredLetter(Struct, frozen=True):
    receiver: str
    note: Notification
    queued_at: float
    order: int


class JobTarget(Struct, frozen=True):
    """The run that a job is for, as it was when the job was triggered."""

    run: str  # its key
    attempt: int | None  # None if an older release did not note it
    incident: int | None = None


class StoredJob(Struct):
    view: JobView
    values: dict[str, str]
    not_before: float = 0.0
    failures: int = 0
    target: JobTarget | None = None


SETTINGS: dict[str, Any] = {
    "watched_until": dict[bytes, float],  # by source
    "wandb_watched_since": dict[str, float],  # by source
    "run_id_seed": bytes,
    "mutes": list[StoredMute],
    "acknowledged_jobs": list[str],  # failures that are in no run's incident
    "job_outcomes": dict[str, dict[str, int]],
    "failed_jobs": dict[str, str],  # those of no run, each with the id of its notification
    "last_intervals": dict[str, float],
}

STORED: dict[str, Any] = {
    "stream": StoredStream,
    "run": StoredRun,
    "notification": StoredLetter,
    "job": StoredJob,
    "file cursor": FileCursor,
    "series cursor": SeriesCursor,
    "database cursor": DatabaseCursor,
    "journal cursor": JournalCursor,
    "chunk": Chunk,
    "chunk directory": ChunkDirectory,
    "chunk column": ChunkColumn,
    **SETTINGS,
}

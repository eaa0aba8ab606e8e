"""The stored format. Everything that users must be able to open with a later release is declared here.

Documents are msgpack maps. A change to anything in `STORED` needs a new `VERSION` and a function in `upgrades.py`,
and `tests/daemon/store/test_schema.py` fails until it has them.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, msgpack

from rollwatch.daemon.config.jobs import Trigger
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.file import FileCursor
from rollwatch.daemon.sources.file_series import SeriesCursor
from rollwatch.daemon.sources.framing import Block
from rollwatch.daemon.sources.pipes import JournalCursor
from rollwatch.daemon.store.chunks import Chunk, ChunkColumn, ChunkDirectory
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.views import JobView
from rollwatch.processors.events import ErrorKind, Reach, StopRequested
from rollwatch.processors.history.entries import Table
from rollwatch.processors.incidents.alerts import Ending, Grouping, Severity
from rollwatch.processors.life import State
from rollwatch.processors.saves import Saves

VERSION = 3
APPLICATION_ID = 0x524F4C4C  # "ROLL"

Kind = Literal["run", "notification", "job", "setting"]


class StoredStream(Struct, kw_only=True):
    path: bytes  # as `sources/places.py` names it, with no link in it; or the source, for one that is no file
    source: str  # as it is shown
    pattern: bytes  # the source in the config that led to it
    cursor: bytes = b""  # a `FileCursor`, a `SeriesCursor` or a `JournalCursor`
    launch: str = ""
    track: str = "console"
    turn: int = 0
    rank: int | None = None
    is_closed: bool = False  # it has gone on as a run of its own
    time_range: tuple[str, str] | None = None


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


class StoredIncident(Struct, kw_only=True):
    number: int
    severity: Severity
    grouping: Grouping
    last_joined: int
    revision: int
    ending: Ending | None


class StoredBook(Struct, kw_only=True):
    alerts: list[StoredAlert]
    incidents: list[StoredIncident]
    incidents_opened: int
    alerts_dropped: int
    changes: int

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


class Announced(Struct):
    """What has been told of a run, so that nothing is told twice."""

    changes: int = 0
    incidents: dict[int, int] = {}  # the revision that was sent
    unsent: list[int] = []  # incidents found in a backlog, whose end is no news either
    alerts: dict[int, Severity] = {}
    alert_jobs: dict[int, list[str]] = {}  # by incident, since one failure starts a job once
    counts: dict[Trigger, int] = {}
    held: list[int] = []  # incidents with news that a mute holds back


class Acknowledgement(Struct, frozen=True):
    time: float
    revision: int  # it lapses when the incident gets worse
    note: str | None
    is_false_alarm: bool


class StoredMute(Struct, frozen=True):
    runs: str
    rule: str | None
    until: float


class RunHeader(Struct, kw_only=True):
    """What the daemon knows of a run, as against what its logs have said."""

    id: str
    name: str
    streams: Annotated[list[StoredStream], Meta(min_length=1)]
    active_at: float
    acknowledged: dict[int, Acknowledgement] = {}  # by incident
    is_backlog: bool = False  # until we have caught up with logs that were there before us
    is_settled: bool = False  # enough of it has been seen to know whether it resumes another run
    lacks_history: bool = False  # its logs may give a fuller history than the stored one
    is_retired: bool = False  # past retention: only the cursors are left, so that the logs are not read again as new


class Memory(Struct):
    """The windows, and whatever the formats and the assembler had in mind.

    It needs no upgrades: a release that has changed its `shape` works it out again from the history.
    Both fields are empty for a run of which nothing has been read.
    """

    shape: str
    body: bytes


class View(Struct, frozen=True):
    """How a run at rest is shown. It needs no upgrades: under other `conditions` it is taken again."""

    conditions: str
    source: str
    snapshot: bytes


class RunOutline(RunHeader, kw_only=True):
    """The part of a stored run that is read at start-up. Of a run at rest, no more is needed."""

    announced: Announced
    life: StoredLife
    book: StoredBook
    failed_jobs: dict[str, str]
    view: View | None = None  # only while the run is at rest, and then it has no journal


class StoredRun(RunOutline, kw_only=True):
    signals: dict[str, StoredSignal]
    labels_dropped: int
    totals: dict[str, int]
    skipped: dict[str, int]
    history_rows: dict[Table, int]
    history_keys: dict[str, bool]
    formats: list[str]
    roles: list[str]
    phase: str | None
    settings: dict[str, str] = {}
    comparisons: list[dict[str, Any]]
    memory: Memory | None  # None after the upgrade from version 1, whose journal has added nothing to the history


class JournalPart(Struct, frozen=True, omit_defaults=True):
    """What one read of one stream gave. A journal entry is a list of these, to be played on the run's document."""

    stream: Annotated[int, Meta(ge=0)]
    block: bytes = b""
    size_bytes: int = 0
    time: float | None = None  # None if nothing arrived
    is_live: bool = False
    written_at: float | None = None
    begins_file: bool = False
    has_more: bool = False
    lines_cut: int = 0
    cursor: bytes | None = None  # None if it has not moved


_HOLDS_FRAMES = b"\0\0"  # no block of lines begins so


def as_journal_block(block: Block) -> bytes:
    return block if isinstance(block, bytes) else _HOLDS_FRAMES + msgpack.encode(block)


def block_in_journal(stored: bytes) -> Block:
    """Return the lines, or the binary records, that a `JournalPart` holds."""
    packed = stored.removeprefix(_HOLDS_FRAMES)
    return msgpack.decode(packed, type=Frames) if stored.startswith(_HOLDS_FRAMES) else stored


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
    "job_outcomes": dict[str, dict[str, int]],
    "last_intervals": dict[str, float],
}

STORED: dict[str, Any] = {
    "run": StoredRun,
    "notification": StoredLetter,
    "job": StoredJob,
    "journal entry": list[JournalPart],
    "file cursor": FileCursor,
    "series cursor": SeriesCursor,
    "journal cursor": JournalCursor,
    "chunk": Chunk,
    "chunk directory": ChunkDirectory,
    "chunk column": ChunkColumn,
    **SETTINGS,
}

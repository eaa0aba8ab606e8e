"""What happens to a run. The assembler and the clock produce these events, and `Run.apply` consumes them.

A value that a trainer printed as `None` stays `None`, NaN stays NaN, and a key it did not print is absent.
"""

from typing import Any, Literal, final

from msgspec import Struct

from rollwatch.processors.batch import Columns

Fields = dict[str, Any]  # under the trainer's own keys
Signals = dict[str, float | None]  # in our vocabulary
ErrorKind = Literal[
    "cuda_oom",
    "host_oom",
    "shared_memory",
    "disk_full",
    "gpu_fault",
    "node_failure",
    "time_limit",
    "preempted",
    "requeued",
    "nccl",
    "lost_worker",
    "engine",  # an inference engine's own exception
    "killed",
    "terminated",
    "signal",  # any other than those two, such as a segmentation fault
    "exception",
    "unexplained",  # an exit status, or an exception that only wraps another
    "interrupt",
]
Reach = Literal["process", "main", "unknown", "thread", "caught"]


class Event(Struct, frozen=True, gc=False):
    pass


class Observation(Event, frozen=True):
    """What rollwatch itself saw or did, as against what a log said."""


class Record(Event, frozen=True):
    """One training step, as soon as its first row has been read."""

    step: int
    estimated: bool
    signals: Signals
    fields: Fields
    size_bytes: int = 0
    is_whole: bool = True  # false while further rows of the step are expected, so an absent signal may yet come
    predates_error: bool = False  # read after an error in another stream, but written before it


class Records(Event, frozen=True):
    """A batch of whole training steps that follow a record of the same kind. Every signal is a finite number."""

    steps: list[int]
    estimated: bool
    signals: Columns
    fields: Columns
    size_bytes: int = 0  # of the latest
    is_at_the_bar: bool = False  # the training bar was drawn at each of the steps


class Amendment(Event, frozen=True):
    """More of a step that is already a record: only what is new or has changed."""

    step: int
    records_back: int | None  # 0 for the latest record, and None for one too old to be found
    signals: Signals
    fields: Fields
    withdrawn: tuple[str, ...] = ()  # signals that were inferred from part of the step, and that the rest belies
    completes: tuple[str, ...] = ()  # all the step's signals, if it is now whole


class Validation(Event, frozen=True):
    step: int
    signals: Signals
    fields: Fields


class Extra(Event, frozen=True):
    """Values logged at a step that has no record. They go to the history, and no rule reads them."""

    step: int
    fields: Fields


class RewardBatch(Event, frozen=True):
    """A role log's account of one call to the reward function."""

    count: float
    mean_reward: float | None
    invalid_payloads: float
    invalid_actions: float
    fields: Fields


class Comparison(Event, frozen=True):
    """A role log's `eval_result`."""

    fields: Fields


PHASES = ("sft", "grpo")


class Identity(Event, frozen=True):
    """The role and training phase that a role log claims."""

    role: str | None
    phase: str | None


class Settings(Event, frozen=True):
    """Some of the run's configuration, as the trainer logged it. It may be nested, and may hold secrets."""

    values: Fields


class Recognised(Event, frozen=True):
    format: str


class Sample(Event, frozen=True):
    """A completion as the log shows it. The text is model output, and is never to be trusted."""

    step: int
    text: str
    tokens: int | None = None


class Rollout(Struct, frozen=True, gc=False, array_like=True):
    """One sample: an answer, with whatever else the log says of it. The order of these fields is stored."""

    text: str
    prompt: str | None = None
    reward: float | None = None
    components: dict[str, float] = {}
    solution: str | None = None
    source: str | None = None
    group: int | None = None  # a hash of the prompt
    advantage: float | None = None
    is_extreme: bool = False  # kept only as its step's best or worst, and so no part of any share


class GroupResult(Struct, frozen=True, gc=False, array_like=True):
    """How one prompt's answers fared at one step. The order of these fields is stored."""

    group: int
    samples: int
    paid: int
    prompt: str | None  # only if all were paid or none


class Rollouts(Event, frozen=True):
    """Samples that were logged together. All are counted, and some are kept."""

    step: int | None
    count: int
    kept: list[Rollout]  # any first few of them are a fair selection
    groups: list[GroupResult] = []
    is_validation: bool = False
    is_printed: bool = False  # in a console, which may repeat what a dump holds
    follows_a_pause: bool = False  # so it may be of another launch


class Restarted(Event, frozen=True):
    """A new attempt begins."""


class Progress(Event, frozen=True):
    """The training bar moved, or the trainer said how far it will go."""

    step: int | None
    total_steps: int | None
    step_seconds: float | None = None


class Busy(Event, frozen=True):
    """Some other bar moved: evaluation, generation or loading."""


class Checkpoint(Event, frozen=True, omit_defaults=True):
    """A checkpoint. As an event, it says only that a save has begun."""

    step: int
    path: str | None
    kept: str | None = None  # where a job of ours has put a copy


class CheckpointLoaded(Event, frozen=True):
    """The attempt resumes from this checkpoint."""

    step: int
    path: str | None


class CheckpointWritten(Event, frozen=True):
    """The trainer says that the latest save has ended well."""


class CheckpointDeleted(Event, frozen=True):
    step: int | None
    path: str | None = None


class CheckpointKept(Observation, frozen=True):
    original: str
    copy: str


class Weights(Struct, frozen=True):
    """Enough of a checkpoint's weight files to tell that one has since been lost or written again."""

    files: int
    modified_ns: int  # of the newest


class Sighting(Struct, frozen=True):
    """What the disk shows of one checkpoint. The fields are those of a `Save`."""

    key: tuple[int, int, str | None]
    position: int
    found_at: str | None
    weights: Weights | None
    is_usable: bool
    lost_copy: bool = False


class CheckpointsSeen(Observation, frozen=True):
    """The outcome of a look at the disk, which was taken during this attempt."""

    attempt: int
    sightings: list[Sighting]


class Finished(Event, frozen=True):
    """Training reached its normal end."""

    unless_dead: bool = False  # all that says so is an exit status


class Error(Event, frozen=True):
    """An error in the log. Whether it killed the run is decided by what follows.

    `reach` is how far it is known to have travelled: a launcher reported a dead process (`process`), it
    unwound the main script (`main`), nothing says (`unknown`), it ended a thread, a task or a child process
    (`thread`), or a logger or worker printed it (`caught`). Its texts are masked.
    """

    kind: ErrorKind
    reach: Reach
    text: str
    rank: int | None = None
    where: str | None = None
    traceback: str = ""


class Complaint(Event, frozen=True):
    """A line that tells of a failure which the run survives, masked. It may stand for several."""

    text: str
    count: int = 1


class LastLines(Event, frozen=True):
    """How the log ends, masked. It is sent for a while after each error."""

    lines: list[str]


@final
class Skipped(Event, frozen=True):
    reason: str


LATE, STRAY = Skipped("late"), Skipped("stray")


class Unreadable(Event, frozen=True):
    """A format knows why this file cannot be read. The reason's first sentence is the cause, and the rest a remedy."""

    reason: str


class Arrival(Observation, frozen=True):
    """Bytes came in. While we catch up, `live` is false and `time` is when the file was last written."""

    time: float
    size_bytes: int
    live: bool


class Tick(Observation, frozen=True):
    """Time has passed, and everything written so far has been read."""

    time: float
    read_error: str | None = None


class EndOfInput(Observation, frozen=True):
    """Nothing more will come."""


class StopRequested(Observation, frozen=True):
    """A job that may stop the run has begun or ended."""

    time: float
    job: str | None  # None if nothing says that it is a stop, so that it gets no blame for one
    is_certain: bool  # the job is known to be a stop
    ended_at: float | None = None
    has_failed: bool = False  # so it has stopped nothing


class JobResult(Observation, frozen=True):
    job: str
    failed: bool
    summary: str

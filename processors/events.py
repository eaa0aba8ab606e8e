"""What a log can tell us. Decoders produce these events, and `Run.apply` consumes them.

A value that a trainer printed as `None` stays `None`, NaN stays NaN, and a key it did not print is absent.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=10**9)]
Signals = dict[str, float | None]
ErrorKind = Literal["cuda_oom", "nccl", "signal", "exception", "interrupt"]
Reach = Literal["process", "main", "unknown", "caught"]


class _Event(Struct, frozen=True, gc=False):
    pass


class Record(_Event, frozen=True):
    """One logged training step."""

    step: int
    estimated: bool
    signals: Signals  # in our vocabulary
    fields: dict[str, Any]  # under the trainer's own keys
    line_bytes: int = 0


class Validation(_Event, frozen=True):
    step: int
    signals: Signals
    fields: dict[str, Any]


class RewardBatch(_Event, frozen=True):
    """A role log's account of one call to the reward function."""

    count: float
    mean_reward: float | None
    invalid_payloads: float
    invalid_actions: float
    fields: dict[str, Any]


class Comparison(_Event, frozen=True):
    """A role log's `eval_result`."""

    fields: dict[str, Any]


class Identity(_Event, frozen=True):
    """The role and training phase that a role log claims."""

    role: str | None
    phase: str | None


class Sample(_Event, frozen=True):
    """A completion as the log shows it. The text is model output, and is never to be trusted."""

    step: int
    text: str
    tokens: int | None = None


class Probe(_Event, frozen=True):
    """TriMode's summary of one generated batch."""

    step: int
    training: bool = True
    batch_size: Count | None = None
    effective_tokens_mean: float | None = None
    one_token_count: Count | None = None
    paren_then_eos_count: Count | None = None
    repeat_loop_count: Count | None = None
    eos_terminated_rate: float | None = None


class Routing(_Event, frozen=True):
    """Where rank 0 sent the samples of one batch."""

    step: int
    counts: dict[str, int]
    mask_ratio: float | None = None
    has_correct: str | None = None


class RankRouting(_Event, frozen=True):
    """Where one rank, of any, sent its samples. Only debug logs have these."""

    counts: dict[str, int]


class RewardStats(_Event, frozen=True):
    step: int
    zero_rates: dict[str, float]
    sums: dict[str, float]
    weighted_mean: float | None = None


class SampleReward(_Event, frozen=True):
    step: int
    rewards: dict[str, float]


class GenerationStats(_Event, frozen=True):
    step: int
    batch_size: Count | None = None
    effective_tokens_mean: float | None = None
    eos_terminated_rate: float | None = None
    at_max_length_rate: float | None = None


class Losses(_Event, frozen=True):
    """TriMode's loss breakdown for one micro-batch."""

    step: int
    grpo: float | None = None
    opsd: float | None = None


class Started(_Event, frozen=True):
    """A trainer began, or began again."""


class Progress(_Event, frozen=True):
    """The training bar moved, or the trainer said how far it will go."""

    step: int | None
    total_steps: int | None
    step_seconds: float | None = None


class Busy(_Event, frozen=True):
    """Some other bar moved: evaluation, generation or loading."""


class Checkpoint(_Event, frozen=True):
    step: int
    path: str | None


class Finished(_Event, frozen=True):
    """Training reached its normal end."""


class Error(_Event, frozen=True):
    """An error in the log. Whether it killed the run is decided by what follows.

    `reach` is how far it is known to have travelled: a launcher reported a dead process (`process`), it
    unwound the main script (`main`), nothing says (`unknown`), or a logger or worker printed it (`caught`).
    """

    kind: ErrorKind
    reach: Reach
    text: str
    rank: int | None = None
    where: str | None = None


class Skipped(_Event, frozen=True):
    reason: str


class Arrival(_Event, frozen=True):
    """Bytes came in. While we catch up, `live` is false and `time` is when the file was last written."""

    time: float
    size_bytes: int
    live: bool


class Tick(_Event, frozen=True):
    """Time has passed, and everything written so far has been read."""

    time: float
    ranks_behind: tuple[int, ...] = ()
    waiting_at: str | None = None
    read_error: str | None = None


class EndOfInput(_Event, frozen=True):
    """Nothing more will come."""


class JobResult(_Event, frozen=True):
    job: str
    failed: bool
    summary: str


Event = (
    Record
    | Validation
    | RewardBatch
    | Comparison
    | Identity
    | Sample
    | Probe
    | Routing
    | RankRouting
    | RewardStats
    | SampleReward
    | GenerationStats
    | Losses
    | Started
    | Progress
    | Busy
    | Checkpoint
    | Finished
    | Error
    | Skipped
    | Arrival
    | Tick
    | EndOfInput
    | JobResult
)

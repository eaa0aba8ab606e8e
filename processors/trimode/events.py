"""What TriMode's diagnostics say. All but `RankRouting` and `SyncPoints` are rows of the public `detail`."""

from typing import Annotated, final

from msgspec import Meta

from rollwatch.processors.events import Event

Count = Annotated[int, Meta(ge=0, le=10**9)]


class Probe(Event, frozen=True):
    """TriMode's summary of one generated batch."""

    step: int
    training: bool = True
    batch_size: Count | None = None
    effective_tokens_mean: float | None = None
    one_token_count: Count | None = None
    paren_then_eos_count: Count | None = None
    repeat_loop_count: Count | None = None
    eos_terminated_rate: float | None = None

    @property
    def is_odd(self) -> bool:
        """Whether any of its answers is degenerate."""
        return bool(self.one_token_count or self.paren_then_eos_count or self.repeat_loop_count)


class Routing(Event, frozen=True):
    """Where rank 0 sent the samples of one batch."""

    step: int
    counts: dict[str, int]
    mask_ratio: float | None = None
    has_correct: str | None = None


@final
class RankRouting(Event, frozen=True):
    """Where one rank, of any, sent its samples. Only debug logs have these."""

    counts: dict[str, int]


class RewardStats(Event, frozen=True):
    step: int
    zero_rates: dict[str, float]
    sums: dict[str, float]
    weighted_mean: float | None = None


class SampleReward(Event, frozen=True):
    step: int
    rewards: dict[str, float]


class GenerationStats(Event, frozen=True):
    step: int
    batch_size: Count | None = None
    effective_tokens_mean: float | None = None
    eos_terminated_rate: float | None = None
    at_max_length_rate: float | None = None


class Losses(Event, frozen=True):
    """TriMode's loss breakdown for one micro-batch."""

    step: int
    grpo: float | None = None
    opsd: float | None = None


class SyncPoints(Event, frozen=True):
    """The last collective that each of some ranks has reached, as a step's label and a name. The latest is first."""

    points: dict[int, tuple[str, str]]
    ranks: int

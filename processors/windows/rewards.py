"""What the reward functions pay, and how often they pay nothing."""

from msgspec import Struct

from rollwatch.processors.vocabulary import COMPONENT_PREFIX
from rollwatch.processors.windows.signals import SignalSet

ZERO_RATE_PREFIX = "reward_zero/"


class RewardWindow(Struct, frozen=True):
    """Dictionaries are by component, with `total` for the whole reward."""

    means: dict[str, float]
    zero_ratios: dict[str, float]  # of samples: a mean cannot give this, so most logs have none
    zero_record_ratios: dict[str, float]
    missing_ratios: dict[str, float]
    tied_groups_ratio: float | None
    tied_groups_lower_bound_ratio: float | None  # for logs that do not count groups
    invalid_payload_ratio: float | None
    invalid_action_ratio: float | None


def reward_window(signals: SignalSet, last: int) -> RewardWindow:
    means, zero_records, missing = {}, {}, {}
    for name in signals.rewards:
        series = signals[name]
        label = "total" if name == "reward" else name.removeprefix(COMPONENT_PREFIX)
        observed = min(last, series.count + series.gap_count)
        gaps = series.recent_gaps(last)
        missing[label] = gaps / observed
        # Only values inside the window count: a reward that went missing has no current mean.
        if present := observed - gaps:
            means[label] = series.mean(present)
            zero_records[label] = series.values[-present:].count(0) / present
    if (rollouts := signals.mean("reward_missing", last)) is not None:
        missing["total"] = max(rollouts, missing.get("total", 0.0))
    return RewardWindow(
        means=means,
        zero_ratios={label: series.mean(last) for label, series in signals.labelled(ZERO_RATE_PREFIX).items()},
        zero_record_ratios=zero_records,
        missing_ratios=missing,
        tied_groups_ratio=signals.mean("tied", last),
        tied_groups_lower_bound_ratio=signals.mean("all_tied", last),
        invalid_payload_ratio=signals.mean("invalid_payloads", last),
        invalid_action_ratio=signals.mean("invalid_actions", last),
    )

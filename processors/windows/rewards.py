"""What the reward functions pay, and how often they pay nothing."""

from msgspec import Struct, field

from rollwatch.processors.events import RewardBatch, RewardStats, SampleReward
from rollwatch.processors.thinning import Table
from rollwatch.processors.vocabulary import COMPONENT_PREFIX
from rollwatch.processors.windows.signals import SignalSet

ZERO_RATE_PREFIX = "reward_zero/"


class PaidSamples(Struct, frozen=True):
    """Of the samples that a step printed, how many each component paid."""

    step: int
    samples: int
    paid: dict[str, int]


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


class RewardProcessor(Struct):
    batches: int = 0
    invalid_payloads: int = 0
    invalid_actions: int = 0
    table: Table[RewardStats] = field(default_factory=Table)
    paid_samples: Table[PaidSamples] = field(default_factory=Table)

    def add_stats(self, stats: RewardStats, batch_size: int, signals: SignalSet) -> None:
        self.table.add(stats)
        for component, rate in stats.zero_rates.items():
            signals.observe_share(ZERO_RATE_PREFIX + component, rate, batch_size, stats.step)

    def add_sample(self, sample: SampleReward) -> None:
        paid = {component: int(reward > 0) for component, reward in sample.rewards.items()}
        last = self.paid_samples.last
        if last is None or last.step != sample.step:
            self.paid_samples.add(PaidSamples(sample.step, 1, paid))
        else:
            both = {component: count + last.paid.get(component, 0) for component, count in paid.items()}
            self.paid_samples.replace_last(PaidSamples(sample.step, last.samples + 1, both))

    def add_batch(self, batch: RewardBatch, step: int, signals: SignalSet) -> None:
        self.batches += 1
        self.invalid_payloads += int(batch.invalid_payloads)
        self.invalid_actions += int(batch.invalid_actions)
        signals.observe({"batch_reward": batch.mean_reward}, step)
        if batch.count:
            signals.observe_share("invalid_payloads", batch.invalid_payloads / batch.count, batch.count, step)
            signals.observe_share("invalid_actions", batch.invalid_actions / batch.count, batch.count, step)

    def window(self, signals: SignalSet, last: int) -> RewardWindow:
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

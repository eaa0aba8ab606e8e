"""The rolling windows that a run shows: what the model writes, what it is paid, and how the optimiser fares."""

from msgspec import Struct

from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.statistics.signal_set import SignalSet


class GenerationWindow(Struct, frozen=True):
    length_tokens: float | None
    eos_ratio: float | None
    truncated_ratio: float | None
    one_token_ratio: float | None
    bracket_then_eos_ratio: float | None
    repetition_ratio: float | None


def generation_window(signals: SignalSet, last: int) -> GenerationWindow:
    probed_eos = signals.mean("probe_eos", last)
    loop_shares = [signals.mean(name, last) for name in ("repetition", "repeat_loop")]
    return GenerationWindow(
        length_tokens=signals.mean("length", last),
        eos_ratio=signals.mean("eos", last) if probed_eos is None else probed_eos,
        truncated_ratio=signals.mean("truncated", last),
        one_token_ratio=signals.mean("one_token", last),
        bracket_then_eos_ratio=signals.mean("bracket_then_eos", last),
        repetition_ratio=max((share for share in loop_shares if share is not None), default=None),
    )


class RewardWindow(Struct, frozen=True):
    """The latest rewards. Dictionaries are by component, with `total` for the whole reward."""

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
        zero_ratios={
            label: series.mean(last) for label, series in signals.labelled("reward_zero", "component").items()
        },
        zero_record_ratios=zero_records,
        missing_ratios=missing,
        tied_groups_ratio=signals.mean("tied", last),
        tied_groups_lower_bound_ratio=signals.mean("all_tied", last),
        invalid_payload_ratio=signals.mean("invalid_payloads", last),
        invalid_action_ratio=signals.mean("invalid_actions", last),
    )


class OptimisationWindow(Struct, frozen=True):
    loss: float | None
    grpo_loss: float | None
    opsd_loss: float | None
    grad_norm: float | None
    entropy: float | None
    kl: float | None


def optimisation_window(signals: SignalSet, last: int) -> OptimisationWindow:
    return OptimisationWindow(*(signals.mean(name, last) for name in OptimisationWindow.__struct_fields__))


class SourceWindow(Struct, frozen=True):
    """One data source or environment, over the latest records that had it."""

    reward: float | None
    zero_ratio: float | None  # of samples
    failed_ratio: float | None
    validation: float | None  # the latest score


def source_windows(signals: SignalSet, last: int) -> dict[str, SourceWindow]:
    figures = [
        {source: series.mean(records) for source, series in signals.labelled(signal, "source").items()}
        for signal, records in (("reward", last), ("reward_zero", last), ("failed", last), ("validation", 1))
    ]
    return {name: SourceWindow(*(one.get(name) for one in figures)) for name in sorted(set[str]().union(*figures))}


def failed_shares(signals: SignalSet, last: int) -> dict[str, float]:
    """Return the share of rollouts or tool calls that are lost, by the key that counts them."""
    shares = {key: series.mean(last) for key, series in signals.labelled("failed", "key").items()}
    return shares | ({} if (tools := signals.mean("tool_failures", last)) is None else {"tool_failures": tools})

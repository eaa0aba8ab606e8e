"""Turns TriMode's diagnostics into signals, totals and rows of the history."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from rollwatch.processors import limits
from rollwatch.processors.events import Fields, Signals
from rollwatch.processors.history.entries import Table
from rollwatch.processors.signals import ZERO_RATE_PREFIX
from rollwatch.processors.statistics.signal_set import SignalSet
from rollwatch.processors.trimode import events

RANK_ZERO_PREFIX = "routing/"
ALL_RANKS_PREFIX = "routing_all_ranks/"
# The trainer leaves out modes with no samples, which is a count of zero and not a missing one.
USUAL_MODES = ("OPSD", "GRPO", "SFT")

Keep = Callable[[Table, int, Fields, Signals, bool], None]  # the last says that the row amends the one before


class RoutingWindow(Struct, frozen=True):
    shares: dict[str, float]
    all_ranks_shares: dict[str, float]
    mask_ratio: float | None


class TriModeState(Struct, gc=False):
    modes: list[str] = []
    batch_size: int = 1
    this_step: dict[str, int] = {}  # where all ranks have sent their samples since the last record
    paid_step: int | None = None
    paid_samples: int = 0
    paid: dict[str, int] = {}
    losses_step: int | None = None
    sync_points: dict[int, tuple[str, str]] = {}
    ranks: int = 0

    def laggards(self) -> tuple[list[int], str] | None:
        """The ranks that have not reached the latest collective, and its name. No rank can be past it."""
        frontier = next(iter(self.sync_points.values()), None)
        behind = sorted(rank for rank, point in self.sync_points.items() if point != frontier and rank < self.ranks)
        return (behind, frontier[1]) if frontier and behind else None

    def window(self, signals: SignalSet, last: int) -> RoutingWindow:
        def shares(prefix: str) -> dict[str, float]:
            return {mode: series.mean(last) for mode, series in signals.labelled(prefix.rstrip("/"), "mode").items()}

        pending = sum(self.this_step.values())
        modes = dict.fromkeys([*USUAL_MODES, *self.this_step]) if pending else {}
        all_ranks = shares(ALL_RANKS_PREFIX) or {mode: self.this_step.get(mode, 0) / pending for mode in modes}
        return RoutingWindow(shares(RANK_ZERO_PREFIX), all_ranks, signals.mean("mask_ratio", last))


class Diagnostics:
    def __init__(self, state: TriModeState, signals: SignalSet, totals: dict[str, int], keep: Keep | None) -> None:
        """Without `keep`, nobody wants the rows."""
        self._state, self._signals, self._totals, self._keep = state, signals, totals, keep

    def add_probe(self, probe: events.Probe) -> None:
        one_token, bracket = probe.one_token_count, probe.paren_then_eos_count
        totals = self._totals
        for name, more in ("probes", 1), ("one_token", one_token), ("paren_then_eos", bracket):
            totals[name] = totals.get(name, 0) + (more or 0)
        shares: Signals = {}
        if probe.training:
            size = self._state.batch_size = probe.batch_size or self._state.batch_size
            shares = {"probe_eos": probe.eos_terminated_rate}
            counts = ("one_token", one_token), ("bracket_then_eos", bracket), ("repeat_loop", probe.repeat_loop_count)
            for name, count in counts if probe.batch_size else ():
                shares[name] = None if count is None else count / size
            shares = self._signals.observe_shares(shares, size, probe.step)
        if self._keep:
            self._keep("probes", probe.step, _fields(probe), shares, False)

    def add_generation(self, stats: events.GenerationStats) -> None:
        self._state.batch_size = stats.batch_size or self._state.batch_size
        if self._keep:
            self._keep("generation", stats.step, _fields(stats), {}, False)

    def add_rewards(self, stats: events.RewardStats) -> None:
        rates: Signals = {ZERO_RATE_PREFIX + component: rate for component, rate in stats.zero_rates.items()}
        observed = self._signals.observe_shares(rates, self._state.batch_size, stats.step)
        if self._keep:
            fields = _fields(stats) | {f"{name}_sum": total for name, total in stats.sums.items()}
            fields |= {f"{name}_zero_rate": rate for name, rate in stats.zero_rates.items()}
            self._keep("reward_stats", stats.step, fields, observed, False)

    def add_sample_reward(self, sample: events.SampleReward) -> None:
        state = self._state
        is_same_step = sample.step == state.paid_step
        before = state.paid if is_same_step else {}
        state.paid = {name: before.get(name, 0) + (reward > 0) for name, reward in sample.rewards.items()}
        state.paid_step, state.paid_samples = sample.step, state.paid_samples * is_same_step + 1
        if self._keep:
            self._keep("paid_samples", sample.step, {"printed": [state.paid_samples, state.paid]}, {}, is_same_step)

    def add_losses(self, losses: events.Losses) -> None:
        """Add a step's losses. The last micro-batch stands for its step."""
        signals = {"grpo_loss": losses.grpo, "opsd_loss": losses.opsd}
        self._signals.observe(signals, losses.step)
        if self._keep:
            self._keep("losses", losses.step, {}, signals, losses.step == self._state.losses_step)
        self._state.losses_step = losses.step

    def add_routing(self, routing: events.Routing) -> None:
        counts = self._admitted(routing.counts)
        self._add("", {"routing_snapshots": 1})
        self._add(RANK_ZERO_PREFIX, counts)
        self._add("snapshots_with/", {mode: 1 for mode, count in counts.items() if count})
        size = sum(routing.counts.values())
        shares = self._shares(RANK_ZERO_PREFIX, routing.counts, size) | {"mask_ratio": routing.mask_ratio}
        observed = self._signals.observe_shares(shares, size, routing.step)
        if self._keep:
            self._keep("routing", routing.step, _fields(routing), observed, False)

    def add_rank_routing(self, routing: events.RankRouting) -> None:
        totals, this_step = self._totals, self._state.this_step
        totals["all_ranks_lines"] = totals.get("all_ranks_lines", 0) + 1
        for mode, count in routing.counts.items():
            if mode in this_step:
                this_step[mode] += count
            elif len(this_step) < limits.LABELS:
                this_step[mode] = count

    def add_sync_points(self, later: events.SyncPoints) -> None:
        state = self._state
        earlier = {rank: point for rank, point in state.sync_points.items() if rank not in later.points}
        state.sync_points, state.ranks = later.points | earlier, later.ranks or state.ranks

    def close_step(self, step: int) -> None:
        """Pool the ranks, so that a window spans as many steps on 64 GPUs as on one."""
        counts, self._state.this_step = self._state.this_step, {}
        self._add(ALL_RANKS_PREFIX, self._admitted(counts))
        size = sum(counts.values())
        observed = self._signals.observe_shares(self._shares(ALL_RANKS_PREFIX, counts, size), size, step)
        if self._keep:
            self._keep("routing_all_ranks", step, {}, observed, False)

    def _admitted(self, counts: dict[str, int]) -> dict[str, int]:
        modes = self._state.modes
        if modes and all(map(modes.__contains__, counts)):
            return counts
        modes += [mode for mode in dict.fromkeys([*USUAL_MODES, *counts]) if mode not in modes]
        del modes[limits.LABELS :]
        return {mode: count for mode, count in counts.items() if mode in modes}

    def _shares(self, prefix: str, counts: dict[str, int], size: int) -> Signals:
        return {prefix + mode: counts.get(mode, 0) / size for mode in self._state.modes} if size else {}

    def _add(self, prefix: str, counts: dict[str, int]) -> None:
        totals = self._totals
        for name, count in counts.items():
            key = prefix + name
            totals[key] = totals.get(key, 0) + count


def by_mode(totals: dict[str, int], prefix: str) -> dict[str, int]:
    counted = {name.removeprefix(prefix): count for name, count in totals.items() if name.startswith(prefix)}
    return dict.fromkeys(USUAL_MODES, 0) | counted


def public_totals(totals: dict[str, int], state: TriModeState) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    if "routing_snapshots" in totals:
        shown["routing"] = by_mode(totals, RANK_ZERO_PREFIX)
    if "all_ranks_lines" in totals:
        closed = by_mode(totals, ALL_RANKS_PREFIX)
        shown["routing_all_ranks"] = closed | {mode: closed.get(mode, 0) + n for mode, n in state.this_step.items()}
    return shown | {name: totals[name] for name in ("probes", "one_token", "paren_then_eos") if name in totals}


def _fields(diagnostic: Struct) -> Fields:
    fields = asdict(diagnostic)
    del fields["step"]
    return {key: value for key, value in fields.items() if value is not None} if None in fields.values() else fields

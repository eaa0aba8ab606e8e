"""Where TriMode sends its samples: to OPSD, GRPO or SFT."""

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.events import RankRouting, Routing
from rollwatch.processors.thinning import Table
from rollwatch.processors.windows.signals import SignalSet

RANK_ZERO_PREFIX = "routing/"
ALL_RANKS_PREFIX = "routing_all_ranks/"


def _no_samples() -> dict[str, int]:
    # The trainer leaves out modes with no samples, which is a count of zero and not a missing one.
    return {"OPSD": 0, "GRPO": 0, "SFT": 0}


class RoutingWindow(Struct, frozen=True):
    shares: dict[str, float]
    all_ranks_shares: dict[str, float]
    mask_ratio: float | None


class RoutingProcessor(Struct):
    totals: dict[str, int] = field(default_factory=_no_samples)
    snapshots_with: dict[str, int] = field(default_factory=_no_samples)
    first_steps_with: dict[str, list[int]] = {}
    all_ranks_totals: dict[str, int] = field(default_factory=_no_samples)
    all_ranks_lines: int = 0
    this_step: dict[str, int] = {}
    table: Table[Routing] = field(default_factory=Table)

    def add(self, routing: Routing, signals: SignalSet) -> None:
        self.table.add(routing)
        _tally(self.totals, routing.counts)
        used = {mode: 1 for mode, count in routing.counts.items() if count and mode in self.totals}
        _tally(self.snapshots_with, used)
        for mode in used:
            if self.snapshots_with.get(mode, 0) <= 5:
                self.first_steps_with.setdefault(mode, []).append(routing.step)
        _observe(signals, RANK_ZERO_PREFIX, self.totals, routing.counts, routing.step)
        signals.observe_share("mask_ratio", routing.mask_ratio, sum(routing.counts.values()), routing.step)

    def add_rank(self, routing: RankRouting) -> None:
        self.all_ranks_lines += 1
        _tally(self.this_step, routing.counts)

    def close_step(self, step: int, signals: SignalSet) -> None:
        """Pool the ranks, so that a window spans as many steps on 64 GPUs as on one."""
        _tally(self.all_ranks_totals, self.this_step)
        _observe(signals, ALL_RANKS_PREFIX, self.all_ranks_totals, self.this_step, step)
        self.this_step = {}

    def all_ranks(self) -> dict[str, int]:
        totals = dict(self.all_ranks_totals)
        _tally(totals, self.this_step)
        return totals

    def window(self, signals: SignalSet, last: int) -> RoutingWindow:
        def shares(prefix: str) -> dict[str, float]:
            return {mode: series.mean(last) for mode, series in signals.labelled(prefix).items()}

        pending = sum(self.this_step.values())
        first_step = {mode: self.this_step.get(mode, 0) / pending for mode in self.all_ranks()} if pending else {}
        all_ranks = shares(ALL_RANKS_PREFIX) or first_step
        return RoutingWindow(shares(RANK_ZERO_PREFIX), all_ranks, signals.mean("mask_ratio", last))


def _tally(totals: dict[str, int], counts: dict[str, int]) -> None:
    for mode, count in counts.items():
        if mode in totals:
            totals[mode] += count
        elif len(totals) < limits.LABELS:
            totals[mode] = count


def _observe(signals: SignalSet, prefix: str, modes: dict[str, int], counts: dict[str, int], step: int) -> None:
    if batch_size := sum(counts.values()):
        for mode in modes:
            signals.observe_share(prefix + mode, counts.get(mode, 0) / batch_size, batch_size, step)

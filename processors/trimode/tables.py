"""TriMode's tables in a run's `detail`, read back from its history."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

import msgspec
from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import Entry, History, Table, spread
from rollwatch.processors.trimode.diagnostics import by_mode
from rollwatch.processors.trimode.events import GenerationStats, Losses, Probe, RewardStats, Routing

_EDGE_PROBES = 10  # how many count as early, or as late
_PROBES_SEARCHED = 1000  # from either end, since evaluation's probes lie among training's
_FIRST_STEPS = 5

Diagnostic = TypeVar("Diagnostic")


class PaidSamples(Struct, frozen=True):
    """Of the samples that a step printed, how many each component paid."""

    step: int
    samples: int
    paid: dict[str, int]


class TriModeTables(Struct, frozen=True):
    """Evenly spaced rows, with the first and the last."""

    routing: list[Routing]
    routing_snapshots: int
    snapshots_with: dict[str, int]
    first_steps_with: dict[str, list[int]]
    all_ranks_lines: int
    rewards: list[RewardStats]
    paid_samples: list[PaidSamples]
    generation: list[GenerationStats]
    probes: list[Probe]
    early_probes: list[Probe]
    late_probes: list[Probe]
    losses: list[Losses]


def trimode_tables(history: History, totals: dict[str, int]) -> TriModeTables | None:
    def some(table: Table) -> Iterable[Entry]:
        return history.rows(table, spread(history.count(table), limits.TABLE_ROWS))

    def training_probes(numbers: range) -> list[Probe]:
        return [probe for probe in _as(Probe, history.rows("probes", numbers)) if probe.training]

    tables: tuple[Table, ...] = ("routing", "probes", "reward_stats", "generation")
    if "all_ranks_lines" not in totals and not any(map(history.count, tables)):
        return None
    probes, snapshots_with = history.count("probes"), by_mode(totals, "snapshots_with/")
    return TriModeTables(
        routing=_as(Routing, some("routing")),
        routing_snapshots=totals.get("routing_snapshots", 0),
        snapshots_with=snapshots_with,
        first_steps_with={mode: _first_steps(history, mode) for mode, count in snapshots_with.items() if count},
        all_ranks_lines=totals.get("all_ranks_lines", 0),
        rewards=_as(RewardStats, some("reward_stats")),
        paid_samples=[PaidSamples(row.step, *row.fields.get("printed", (1, {}))) for row in some("paid_samples")],
        generation=_as(GenerationStats, some("generation")),
        probes=_as(Probe, some("probes")),
        early_probes=training_probes(range(1, _PROBES_SEARCHED))[:_EDGE_PROBES],
        late_probes=training_probes(range(probes - _PROBES_SEARCHED, probes + 1))[-_EDGE_PROBES:],
        losses=[Losses(row.step, row.signals.get("grpo_loss"), row.signals.get("opsd_loss")) for row in some("losses")],
    )


def _as(shape: type[Diagnostic], rows: Iterable[Entry]) -> list[Diagnostic]:
    # A row can lack a key if the history had no room for it.
    blank: Fields = {"counts": {}, "zero_rates": {}, "sums": {}}
    return [msgspec.convert(blank | row.fields | {"step": row.step}, shape) for row in rows]


def _first_steps(history: History, mode: str) -> list[int]:
    used = (row.step for row in history.rows("routing") if row.fields.get("counts", {}).get(mode))
    return list(islice(used, _FIRST_STEPS))

"""The text report's sections for a TriMode log: routing, reward learning, generation, probes and losses."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, TypeVar

from rich.console import Group, RenderableType

from rollwatch.exporters.terminal.text import figure, safe, share, table
from rollwatch.processors.trimode.events import Probe
from rollwatch.processors.trimode.tables import TriModeTables

Row = TypeVar("Row")
_ROWS_SHOWN = 13


def trimode_sections(tables: TriModeTables, totals: dict[str, Any]) -> Iterator[RenderableType]:
    if tables.routing:
        yield _routing(tables, totals["routing"])
    if all_ranks := totals.get("routing_all_ranks"):
        yield safe(f"All ranks, from {tables.all_ranks_lines:,} debug lines: {_shares(all_ranks)}")
    if tables.rewards:
        yield _rewards(tables)
    if tables.paid_samples:
        yield _paid_samples(tables)
    if tables.generation:
        yield table(
            "Generation length (rank 0)",
            ("step", "tokens", "ended on EOS", "at the cap"),
            (
                [
                    str(g.step),
                    figure(g.effective_tokens_mean),
                    share(g.eos_terminated_rate),
                    share(g.at_max_length_rate),
                ]
                for g in _few(tables.generation)
            ),
        )
    if tables.probes:
        yield _probes(tables, totals)
    if tables.losses:
        rows = ([str(losses.step), figure(losses.grpo), figure(losses.opsd)] for losses in _few(tables.losses))
        yield table("Loss (rank 0, last micro-batch of the step)", ("step", "GRPO", "OPSD"), rows)


def _few(rows: Sequence[Row]) -> list[Row]:
    return list(rows) if len(rows) <= _ROWS_SHOWN else [*rows[:-1:2], rows[-1]]


def _shares(counts: dict[str, int]) -> str:
    total = sum(counts.values()) or 1
    return ", ".join(f"{mode} {share(count / total)} ({count:,})" for mode, count in counts.items())


def _routing(tables: TriModeTables, totals: dict[str, int]) -> RenderableType:
    rows = (
        [
            str(row.step),
            *(share(row.counts.get(mode, 0) / (sum(row.counts.values()) or 1)) for mode in totals),
            share(row.mask_ratio),
            row.has_correct or "-",
        ]
        for row in _few(tables.routing)
    )
    span = f"steps {tables.routing[0].step} to {tables.routing[-1].step}"
    notes = [f"All {tables.routing_snapshots:,} snapshots, {span}: {_shares(totals)}"]
    for mode in ("GRPO", "SFT"):
        first = ", ".join(map(str, tables.first_steps_with.get(mode, [])))
        notes.append(
            f"Snapshots with any {mode}: {tables.snapshots_with[mode]:,}" + (first and f", first at steps {first}")
        )
    return Group(table("Routing (rank 0)", ("step", *totals, "mask", "has correct"), rows), *map(safe, notes))


def _rewards(tables: TriModeTables) -> RenderableType:
    first, last = tables.rewards[0], tables.rewards[-1]
    components = list(first.zero_rates)
    rows = (
        [
            str(row.step),
            *(share(row.zero_rates.get(name)) for name in components),
            *(figure(row.sums.get(name)) for name in components),
            figure(row.weighted_mean),
        ]
        for row in _few(tables.rewards)
    )
    headings = ("step", *(f"{name} zero" for name in components), *(f"{name} sum" for name in components), "mean")
    changes = (
        f"{name}, step {first.step} → {last.step}: zero rate {share(first.zero_rates[name])} → "
        f"{share(last.zero_rates.get(name))}, sum {figure(first.sums.get(name))} → {figure(last.sums.get(name))}"
        for name in components
    )
    return Group(table("Reward and format learning (rank 0)", headings, rows), *map(safe, changes))


def _paid_samples(tables: TriModeTables) -> RenderableType:
    components = list(tables.paid_samples[0].paid)
    rows = (
        [
            str(row.step),
            *(f"{(n := row.paid.get(name, 0))}/{row.samples} ({n / row.samples:.0%})" for name in components),
        ]
        for row in _few(tables.paid_samples)
    )
    return table("Printed samples with a reward above 0 (rank 0)", ("step", *components), rows)


def _probes(tables: TriModeTables, totals: dict[str, Any]) -> RenderableType:
    rows = (
        [
            str(probe.step),
            *map(figure, (probe.effective_tokens_mean, probe.paren_then_eos_count, probe.one_token_count)),
            figure(probe.repeat_loop_count),
            share(probe.eos_terminated_rate),
        ]
        for probe in _few(tables.probes)
    )
    notes = [
        f"All {totals['probes']:,} probes, steps {tables.probes[0].step} to {tables.probes[-1].step}: "
        f"{totals['paren_then_eos']:,} bracket-then-EOS, {totals['one_token']:,} one-token",
        *(
            _edge(name, probes)
            for name, probes in (("Early", tables.early_probes), ("Late", tables.late_probes))
            if probes
        ),
    ]
    headings = ("step", "tokens", "bracket, EOS", "one token", "loops", "ended on EOS")
    return Group(table("Degeneration probes", headings, rows), *map(safe, notes))


def _edge(name: str, probes: list[Probe]) -> str:
    def mean(field: str) -> float | None:
        values = [value for probe in probes if (value := getattr(probe, field)) is not None]
        return fmean(values) if values else None

    span = f"steps {probes[0].step} to {probes[-1].step}"
    tokens, eos = figure(mean("effective_tokens_mean")), share(mean("eos_terminated_rate"))
    return f"{name} ({span}): {tokens} tokens, {eos} ended on EOS"

"""A run as the outside sees it. These structs are the public JSON, field for field."""

import math
from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any

from msgspec import Meta, Struct

from rollwatch.processors import events, limits
from rollwatch.processors.incidents.verdict import (
    AlertView,
    Health,
    IncidentView,
    judge_health,
    view_alert,
    view_incidents,
)
from rollwatch.processors.life import State
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode.routing import RoutingWindow
from rollwatch.processors.vocabulary import CORE_SIGNALS
from rollwatch.processors.windows.generation import GenerationWindow
from rollwatch.processors.windows.optimisation import OptimisationWindow
from rollwatch.processors.windows.rewards import PaidSamples, RewardWindow
from rollwatch.processors.windows.series import Series

SPARK_POINTS = 24
HEALTH_ORDER: tuple[Health, ...] = ("critical", "warning", "unknown", "ok")

WindowSize = Annotated[int, Meta(ge=1, le=limits.WINDOW_VALUES)]


class Origin(Struct, frozen=True):
    """What the reader knows about a run's log."""

    name: str
    source: str
    formats: tuple[str, ...] = ()
    time_range: tuple[str, str] | None = None  # as the log prints it, in its own time zone


class SignalSummary(Struct, frozen=True):
    """Over the finite values of all attempts."""

    first: float
    last: float
    min: float
    max: float
    mean: float
    count: int


class Windows(Struct, frozen=True):
    """Over the latest observations of this attempt. What the log cannot give is None, or left out."""

    routing: RoutingWindow
    rewards: RewardWindow
    generation: GenerationWindow
    optimisation: OptimisationWindow


class WindowSizes(Struct, frozen=True, forbid_unknown_fields=True):
    routing: WindowSize = 20
    rewards: WindowSize = 20
    generation: WindowSize = 20
    optimisation: WindowSize = 20


class TriModeTables(Struct, frozen=True):
    """Evenly spaced rows, with the first and the last."""

    routing: list[events.Routing]
    routing_snapshots: int
    snapshots_with: dict[str, int]
    first_steps_with: dict[str, list[int]]
    all_ranks_lines: int
    rewards: list[events.RewardStats]
    paid_samples: list[PaidSamples]
    generation: list[events.GenerationStats]
    probes: list[events.Probe]
    early_probes: list[events.Probe]
    late_probes: list[events.Probe]
    losses: list[events.Losses]


class Detail(Struct, frozen=True):
    series: dict[str, list[tuple[int, float]]]  # (step, value); steps rewind where an attempt begins
    samples: list[events.Sample]
    comparisons: list[dict[str, Any]]
    trimode: TriModeTables | None


class RunSnapshot(Struct, frozen=True, omit_defaults=True):
    name: str
    source: str
    state: State
    health: Health
    verdict: str
    formats: tuple[str, ...]
    train_records: int
    validation_records: int
    attempts: int
    step: int | None
    step_estimated: bool
    total_steps: int | None
    eta_seconds: float | None
    time_range: tuple[str, str] | None
    last_event_at: float | None
    last_crash_at: float | None
    signals: dict[str, SignalSummary]
    not_logged: list[str]
    sparks: dict[str, list[float]]
    windows: Windows
    totals: dict[str, Any]
    alerts: list[AlertView]
    incidents: list[IncidentView]
    checkpoints: list[events.Checkpoint]
    skipped: dict[str, int]
    detail: Detail | None = None


def take_snapshot(state: RunState, origin: Origin, sizes: WindowSizes, *, detail: bool = False) -> RunSnapshot:
    life, signals = state.life, state.signals
    logged = {name: series for name, series in signals.series.items() if series.count or series.trace.counts}
    incidents = view_incidents(state)
    health, verdict = judge_health(state, incidents)
    dropped = {"too_many_labels": signals.labels_dropped, "too_many_alerts": state.book.alerts_dropped}
    return RunSnapshot(
        name=origin.name,
        source=origin.source,
        state=life.state,
        health=health,
        verdict=verdict,
        formats=origin.formats,
        train_records=life.records,
        validation_records=life.validations,
        attempts=life.attempt,
        step=life.step,
        step_estimated=life.step_estimated,
        total_steps=life.total_steps,
        eta_seconds=_eta_seconds(state),
        time_range=origin.time_range,
        last_event_at=life.last_arrival or None,
        last_crash_at=life.crashed_at or None,
        signals={name: _summarise(series) for name, series in logged.items()},
        not_logged=[
            name for name in CORE_SIGNALS if name not in signals.series and f"all_{name}" not in signals.series
        ],
        sparks={name: spark(_points(logged[name])) for name in ("reward", "length", "loss") if name in logged},
        windows=Windows(
            state.routing.window(signals, sizes.routing),
            state.rewards.window(signals, sizes.rewards),
            state.generation.window(signals, sizes.generation),
            state.optimisation.window(signals, sizes.optimisation),
        ),
        totals=_totals(state),
        alerts=[view_alert(alert) for alert in state.book.alerts],
        incidents=incidents,
        checkpoints=list(life.checkpoints),
        skipped=state.skipped | {reason: count for reason, count in dropped.items() if count},
        detail=_detail(state, logged) if detail else None,
    )


def spark(points: list[tuple[int, float]], most: int = SPARK_POINTS) -> list[float]:
    """The shape of a series in a few means. Older points stand for more steps, and weigh more."""
    if len(points) <= most:
        return [value for _, value in points]
    positions = list(accumulate((max(after[0] - before[0], 1) for before, after in pairwise(points)), initial=0))
    bins = groupby(zip(positions, points, strict=True), key=lambda placed: placed[0] * most // (positions[-1] + 1))
    groups = ([value for _, (_, value) in group] for _, group in bins)
    return [sum(values) / len(values) for values in groups]


def _points(series: Series) -> list[tuple[int, float]]:
    return [*series.trace.points(), *zip(series.steps, series.values, strict=True)]


def _summarise(series: Series) -> SignalSummary:
    trace, values = series.trace, series.values
    count = sum(trace.counts) + len(values)
    return SignalSummary(
        first=values[0] if trace.first is None else trace.first,
        last=values[-1] if values or trace.last is None else trace.last,
        min=min(trace.low, min(values, default=math.inf)),
        max=max(trace.high, max(values, default=-math.inf)),
        mean=(sum(trace.sums) + sum(values)) / count,
        count=count,
    )


def _eta_seconds(state: RunState) -> float | None:
    life = state.life
    step_seconds = life.bar_step_seconds or state.signals.mean("step_seconds", 20)
    done = max(life.step or 0, life.bar_step or 0)
    is_moving = life.state == "running" and "stall" not in state.book.firing()
    if not is_moving or not step_seconds or not life.total_steps or done > life.total_steps:
        return None
    return (life.total_steps - done) * step_seconds


def _totals(state: RunState) -> dict[str, Any]:
    routing, generation, rewards = state.routing, state.generation, state.rewards
    totals: dict[str, Any] = {}
    if routing.table.count:
        totals["routing"] = dict(routing.totals)
    if routing.all_ranks_lines:
        totals["routing_all_ranks"] = routing.all_ranks()
    if generation.probes.count:
        totals["probes"] = generation.probes.count
        totals["one_token"] = generation.one_token
        totals["paren_then_eos"] = generation.paren_then_eos
    if rewards.batches:
        totals["reward_batches"] = rewards.batches
        totals["invalid_payloads"] = rewards.invalid_payloads
        totals["invalid_actions"] = rewards.invalid_actions
    return totals


def _detail(state: RunState, logged: dict[str, Series]) -> Detail:
    routing, generation, rewards = state.routing, state.generation, state.rewards
    tables = TriModeTables(
        routing=routing.table.rows(),
        routing_snapshots=routing.table.count,
        snapshots_with=dict(routing.snapshots_with),
        first_steps_with=dict(routing.first_steps_with),
        all_ranks_lines=routing.all_ranks_lines,
        rewards=rewards.table.rows(),
        paid_samples=rewards.paid_samples.rows(),
        generation=generation.table.rows(),
        probes=generation.probes.rows(),
        early_probes=list(generation.early_probes),
        late_probes=list(generation.late_probes),
        losses=state.optimisation.table.rows(),
    )
    is_trimode = tables.routing or tables.probes or tables.rewards or tables.generation or tables.all_ranks_lines
    return Detail(
        series={name: _points(series) for name, series in logged.items()},
        samples=[sample for step in generation.samples.rows() for sample in step],
        comparisons=list(state.comparisons),
        trimode=tables if is_trimode else None,
    )

"""A run as the outside sees it. These structs are the public JSON, field for field."""

from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any

from msgspec import Meta, Struct

from rollwatch.processors import events, limits
from rollwatch.processors.answers.summary import AnswersView, view_answers
from rollwatch.processors.assembly.items import Meanings
from rollwatch.processors.incidents.figures import Figure, figures_of
from rollwatch.processors.incidents.resume import resume_point
from rollwatch.processors.incidents.verdict import (
    AlertView,
    Health,
    IncidentView,
    judge_health,
    view_alert,
    view_incidents,
)
from rollwatch.processors.learning import Learning, judge_learning
from rollwatch.processors.lifecycle import Crash, State
from rollwatch.processors.phases import phase_shares
from rollwatch.processors.signals import SIGNALS, VALIDATION_SIGNALS
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.trimode.diagnostics import RoutingWindow, public_totals
from rollwatch.processors.trimode.tables import TriModeTables
from rollwatch.processors.windows import (
    GenerationWindow,
    OptimisationWindow,
    RewardWindow,
    SourceWindow,
    failed_shares,
    generation_window,
    optimisation_window,
    reward_window,
    source_windows,
)

SPARK_POINTS = 24
_CORE_SIGNALS = [name for name, signal in SIGNALS.items() if signal.is_core]
_SPARKED = [name for name, signal in SIGNALS.items() if signal.has_spark]
HEALTH_ORDER: tuple[Health, ...] = ("critical", "warning", "unknown", "ok")

WindowSize = Annotated[int, Meta(ge=1, le=limits.WINDOW_VALUES)]


class Origin(Struct, frozen=True):
    """What the reader knows about a run's logs."""

    name: str
    source: str
    sources: list[str]
    time_range: tuple[str, str] | None = None  # as the log prints it, in its own time zone
    meanings: Meanings = ()  # the keys that the config names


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


class Detail(Struct, frozen=True):
    series: dict[str, list[tuple[int, float]]]  # (step, value); steps rewind where an attempt begins
    samples: list[events.Sample]
    comparisons: list[dict[str, Any]]
    trimode: TriModeTables | None


class Mute(Struct, frozen=True):
    rule: str | None  # None for every rule
    until: float


class Suggestion(Struct, frozen=True):
    """Logs that may be one run, which nothing proves."""

    message: str
    config: str  # the `[[run]]` that would confirm it


class RunSnapshot(Struct, frozen=True, omit_defaults=True):
    name: str
    source: str
    state: State
    health: Health
    verdict: str
    learning: Learning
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
    resume_from: events.Checkpoint | None
    stopped_by: str | None
    skipped: dict[str, int]
    sources: list[str] = []
    suggestions: list[Suggestion] = []
    data_sources: dict[str, SourceWindow] = {}
    failed_ratios: dict[str, float] = {}
    phases: dict[str, float] = {}  # each one's share of the time
    answers: AnswersView | None = None
    crash: Crash | None = None
    figures: list[Figure] = []
    values: dict[str, float] = {}  # of the keys in `metrics.keys`
    values_left_out: int | None = None
    behind_bytes: int = 0
    is_behind: bool = False
    mutes: list[Mute] = []
    detail: Detail | None = None


def take_snapshot(state: RunState, origin: Origin, sizes: WindowSizes, *, is_brief: bool = False) -> RunSnapshot:
    """Describe a run. A brief one lacks what is slow and is no metric: the learning, the sparks and most summaries."""
    life, signals = state.life, state.signals
    summarised = signals.series.keys() & VALIDATION_SIGNALS if is_brief else signals.series
    logged = {name: one for name in summarised if (one := signals.series[name]).count or one.past.count}
    incidents = view_incidents(state)
    health, verdict = judge_health(state, incidents, origin.meanings)
    dropped = {"too_many_labels": signals.labels_dropped, "too_many_alerts": state.alert_log.alerts_dropped}
    return RunSnapshot(
        name=origin.name,
        source=origin.source,
        sources=origin.sources,
        state=life.state,
        health=health,
        verdict=verdict,
        learning=Learning("unknown", "") if is_brief else judge_learning(state),
        formats=tuple(state.formats),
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
            name for name in _CORE_SIGNALS if name not in signals.series and f"all_{name}" not in signals.series
        ],
        sparks={name: spark(_points(logged[name])) for name in _SPARKED if name in logged},
        windows=Windows(
            state.trimode.window(signals, sizes.routing),
            reward_window(signals, sizes.rewards),
            generation_window(signals, sizes.generation),
            optimisation_window(signals, sizes.optimisation),
        ),
        totals=_totals(state),
        alerts=[view_alert(alert) for alert in state.alert_log.alerts],
        incidents=incidents,
        data_sources=source_windows(signals, sizes.rewards),
        failed_ratios=failed_shares(signals, sizes.rewards),
        phases=phase_shares(signals, sizes.optimisation),
        answers=view_answers(state.answers, state.alert_log.alerts) if state.answers and not is_brief else None,
        crash=life.crash(),
        figures=figures_of(state),
        checkpoints=life.saves.available(),
        resume_from=resume_point(state),
        stopped_by=life.stopped_by,
        skipped=state.skipped | {reason: count for reason, count in dropped.items() if count},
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
    return [*(series.outline.points() if series.outline else ()), *zip(series.steps, series.values, strict=True)]


def _summarise(series: Series) -> SignalSummary:
    whole = series.summary()
    return SignalSummary(whole.first, whole.last, whole.low, whole.high, whole.mean(), whole.count)


def _eta_seconds(state: RunState) -> float | None:
    life = state.life
    step_seconds = life.bar_step_seconds or state.signals.mean("step_seconds", 20)
    done = max(life.step or 0, life.bar_step or 0)
    is_moving = life.state == "running" and "stall" not in state.alert_log.firing() and not life.doubt()
    if not is_moving or not step_seconds or not life.total_steps or done > life.total_steps:
        return None
    return (life.total_steps - done) * step_seconds


def _totals(state: RunState) -> dict[str, Any]:
    of_role_logs = ("reward_batches", "invalid_payloads", "invalid_actions")
    counted = {name: state.totals[name] for name in of_role_logs if name in state.totals}
    return public_totals(state.totals, state.trimode) | counted

"""Rules about what a run uses more and more of. They warn of a crash while there is time to save."""

import math
from bisect import bisect_left
from statistics import median
from typing import ClassVar

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.phases import phase_that_grew
from rollwatch.processors.rules.base import ALWAYS_CALM, Band, Factor, Rule, below
from rollwatch.processors.rules.progress import is_supervised
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import best_of, keeps_worsening, watch
from rollwatch.processors.statistics.levels import upper_line
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, trailing
from rollwatch.processors.wording import number

_JUMP, _JUMP_RECORDS = 1.7, 8  # a save or a validation slows one step, and a few long answers several
_WORK = ("length", "tool_calls", "sampling_rounds")  # each makes a step longer with nothing wrong
_LOAD_GROWN = 1.5


class _Climb(Rule, frozen=True):
    """A rise that is still going on. One jump to a new level, as when a cache fills, is none."""

    concerns_weights = False
    title: ClassVar[str]
    unit: ClassVar[str] = ""
    least: ClassVar[float] = 2.0  # any less counts as this: a second round, gigabyte or second is routine

    factor: Factor = 2.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (best := best_of(series)) is None else below(self.factor * max(best, self.least))

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        series = run.signals.get(self.needs[0])
        if series is None or (lowest := best_of(series)) is None:
            return None
        if not firing and series.values[-1] <= self.factor * lowest:
            return None
        line = self.factor * max(lowest, self.least) * self.allowance(run)
        change = watch(series, line, firing)
        if change is None or not (firing or keeps_worsening(series, change)):
            return None
        text = f"{self.title} has climbed from {number(change.before)} to {number(change.after)}{self.unit}"
        return change.finding("warning", text + self.detail(run, change.onset_step))

    def detail(self, run: RunState, onset_step: int) -> str:
        return ""

    def allowance(self, run: RunState) -> float:
        """How many times over something harmless explains the growth."""
        return 1.0


class HostMemoryGrowth(_Climb, frozen=True):
    name = "host_memory_growth"
    precedence = 270
    fires_when = "Host memory keeps climbing."
    needs = ("host_memory",)
    advice = "Save a checkpoint before the node runs out, and look for a leak in reward functions, tools and workers."
    title = "Host memory"
    unit = " GB"

    factor: Factor = 1.75


class GpuMemoryGrowth(_Climb, frozen=True):
    name = "gpu_memory_growth"
    precedence = 280
    fires_when = "GPU memory keeps climbing."
    needs = ("gpu_memory",)
    advice = "Save a checkpoint before it runs out. Look for tensors that outlive their step, or for longer answers."
    title = "GPU memory"
    unit = " GB"

    factor: Factor = 1.4


class SamplingStarvation(_Climb, frozen=True):
    name = "sampling_starvation"
    precedence = 290
    fires_when = "Dynamic sampling needs ever more rounds to fill a batch."
    needs = ("sampling_rounds",)
    advice = "Ever more groups are tied, and the trainer stops at its limit of rounds: add harder prompts, or raise it."
    title = "The number of sampling rounds a step"


class Slowdown(_Climb, frozen=True):
    name = "slowdown"
    precedence = 300
    fires_when = "Steps keep getting slower, or jump to a slower pace that lasts, by more than longer answers explain."
    needs = ("step_seconds",)
    advice = "Look for a slow node, a tool or reward service that is backing up, or memory that is running short."
    title = "The time a step takes"
    unit = " s"

    def allowance(self, run: RunState) -> float:
        length = run.signals.get("length")
        return max(length.mean(KNOWN_PAST) / max(length.opening, 1), 1) if length else 1.0

    def detail(self, run: RunState, onset_step: int) -> str:
        """Name the phase that grew, and the experts' load if that grew with it."""
        text = ""
        if grown := phase_that_grew(run.signals, onset_step, KNOWN_PAST):
            text = f", most of all {grown[0]} ({number(grown[1])} to {number(grown[2])} s)"
        load = run.signals.get("expert_load")
        if load and load.mean(FEW) > _LOAD_GROWN * max(load.opening, 1):
            text += (
                f", as the busiest expert's excess load went from {number(load.opening)} to {number(load.mean(FEW))}"
            )
        return text


class SlowdownAtOnce(Slowdown, frozen=True):
    """One jump to a slower pace, which then lasts."""

    case = "jump"

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (best := best_of(series)) is None else below(_JUMP * max(best, self.least))

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        seconds = run.signals.get("step_seconds")
        if seconds is None or (best := best_of(seconds)) is None or "slowdown" in run.alert_log.firing():
            return None
        if firing and firing.baseline is not None:
            is_slow = median(seconds.values[-FEW:]) > upper_line(_JUMP * firing.baseline, firing, firing.baseline)
            return Finding(firing.severity, firing.text, firing.onset_step) if is_slow else None
        now, earlier = min(seconds.values[-_JUMP_RECORDS:]), seconds.values[:-_JUMP_RECORDS][-2 * KNOWN_PAST :]
        if len(earlier) < KNOWN_PAST or now < _JUMP * max(best, usual := median(earlier), self.least):
            return None
        onset = seconds.step_of(trailing(seconds, lambda value: value > (usual + now) / 2))
        if now < _JUMP * usual * max(_growth(run, name, onset) for name in _WORK):
            return None
        text = f"Steps take {number(seconds.mean(_JUMP_RECORDS))} s, where they took {number(usual)} s"
        may_be_longer_answers = run.signals.get("length") is None and not is_supervised(run)
        return Finding("info" if may_be_longer_answers else "warning", text + self.detail(run, onset), onset, usual)


def _growth(run: RunState, name: str, step: int) -> float:
    """Return how many times over a signal has grown since a step, or 1."""
    series = run.signals.get(name)
    before = series.values[: bisect_left(series.steps, step)][-2 * KNOWN_PAST :] if series else []
    return max(series.mean(_JUMP_RECORDS) / (median(before) or math.inf), 1.0) if series and before else 1.0


class _Rise(Rule, frozen=True):
    """A rise to a multiple of the lowest level, at any pace."""

    titles: ClassVar[dict[str, tuple[str, float]]]  # each signal's name, and the level that any lower one counts as

    factor: Factor = 3.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return (
            ALWAYS_CALM if (best := best_of(series)) is None else below(self.factor * max(best, self.titles[name][1]))
        )

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        for name, (title, least) in self.titles.items():
            if (series := run.signals.get(name)) and (lowest := best_of(series)) is not None:
                its_alert = firing if firing and firing.subject == name else None
                if change := watch(series, self.factor * max(lowest, least), its_alert):
                    text = f"{title} rose from {number(change.before)} to {number(change.after)}"
                    return change.finding("warning", text, name)
        return None


class ExpertImbalance(_Rise, frozen=True):
    name = "expert_imbalance"
    precedence = 235
    fires_when = "An MoE's router sends ever more tokens to a few experts."
    needs = ("expert_load", "balance_loss")
    advice = (
        "Switch on or raise the load-balancing loss, or freeze the router. The busiest expert sets the step's pace."
    )
    titles: ClassVar = {
        "expert_load": ("The busiest expert's excess load", 1.0),
        "balance_loss": ("The experts' load-balancing loss", 0.0),
    }


class StaleRollouts(_Rise, frozen=True):
    name = "stale_rollouts"
    precedence = 225
    fires_when = "Rollouts come from ever older weights."
    needs = ("staleness",)
    advice = (
        "The sampler is falling behind, or gets no new weights. Give it more GPUs, or lower the limit on staleness."
    )
    titles: ClassVar = {"staleness": ("The age of the rollouts' weights, in steps,", 2.0)}


RULES = (
    HostMemoryGrowth,
    GpuMemoryGrowth,
    SamplingStarvation,
    Slowdown,
    SlowdownAtOnce,
    ExpertImbalance,
    StaleRollouts,
)

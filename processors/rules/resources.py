"""Rules about what a run uses more and more of. They warn of a crash while there is time to save."""

from typing import ClassVar

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import ALWAYS_CALM, Band, Factor, Rule, below
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import best_of, keeps_worsening, watch
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import KNOWN_PAST
from rollwatch.processors.wording import number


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
        return change.finding("warning", text)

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
    fires_when = "Steps keep getting slower, by more than longer answers explain."
    needs = ("step_seconds",)
    advice = "Look for a slow node, a tool or reward service that is backing up, or memory that is running short."
    title = "The time a step takes"
    unit = " s"

    def allowance(self, run: RunState) -> float:
        length = run.signals.get("length")
        return max(length.mean(KNOWN_PAST) / max(length.opening, 1), 1) if length else 1.0


RULES = (HostMemoryGrowth, GpuMemoryGrowth, SamplingStarvation, Slowdown)

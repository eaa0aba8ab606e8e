"""The rule about a sampler that has drifted from the trainer."""

from functools import partial
from operator import lt
from typing import NamedTuple

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import Band, Factor, Positive, Records, Rule, below
from rollwatch.processors.rules.progress import reward_trend
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.levels import count_needed
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import KNOWN_PAST, trailing
from rollwatch.processors.wording import number

_STEADY_GAP = 2.0  # a steady gap stays within this factor of its opening


class _Gap(NamedTuple):
    """One unit in which trainers measure how far the sampler is from them."""

    wording: str
    line: float  # times `gap`; a fault at any time, by the trainers' own docs
    floor: float  # times `gap`; growth counts only over this


_GAPS = {
    "sampler_gap": _Gap("Sampler and trainer probabilities differ by {} on average", 1, 1),
    "sampler_logp_gap": _Gap("Sampler and trainer log-probabilities differ by {} on average", 10, 5),
    "sampler_kl": _Gap("The KL between the sampler and the trainer is {}", 10, 0.5),
}


class SamplerMismatch(Rule, frozen=True):
    name = "sampler_mismatch"
    precedence = 220
    fires_when = "The sampler drifts from the trainer, in any unit, or the importance ratio is far from 1."
    needs = (*_GAPS, "importance_ratio")
    advice = "Check that the inference engine gets fresh weights, and uses the same precision and temperature."

    gap: Positive = 0.01
    ratio: Factor = 2.0
    factor: Positive = 8.0
    records: Records = 5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.gap * _GAPS[name].floor) if name in _GAPS else (1 / self.ratio, self.ratio)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        needed = count_needed(self.records, firing)
        for name, unit in _GAPS.items():
            if (gap := run.signals.get(name)) is None:
                continue
            line = min(self.gap * unit.line, max(self.gap * unit.floor, self.factor * gap.opening))
            if (streak := trailing(gap, partial(lt, line))) >= needed:
                now = gap.mean(min(streak, KNOWN_PAST))
                usual = f" (baseline {number(gap.opening)})" if streak < gap.count else ""
                return Finding("warning", unit.wording.format(number(now)) + usual, gap.step_of(streak), subject=name)
        ratio = run.signals.get("importance_ratio")
        if ratio and (streak := trailing(ratio, lambda value: not 1 / self.ratio <= value <= self.ratio)) >= needed:
            text = f"The mean importance ratio is {number(ratio.mean(streak))}, where 1 is expected"
            return Finding("warning", text, ratio.step_of(streak), subject="importance_ratio")
        return None

    @classmethod
    def is_an_aside(cls, run: RunState, alert: Alert) -> bool:
        """Whether the gap has always been there, does not grow, and has not kept this run from learning."""
        gap = run.signals.get(alert.subject or "")
        is_steady = gap is not None and gap.opening / _STEADY_GAP <= gap.mean(KNOWN_PAST) <= gap.opening * _STEADY_GAP
        return is_steady and reward_trend(run) == "rose"


RULES = (SamplerMismatch,)

"""The rules about the reward and validation, for each data source or environment.

A source that is absent from a batch is not missing. Each test is made stricter by the number of sources, so that
twenty of them raise no more false alarms than one.
"""

import math
from collections.abc import Callable
from statistics import fmean

from msgspec.structs import replace

from rollwatch.processors.incidents.alerts import SEVERITY_RANK, Alert, Finding
from rollwatch.processors.rules.base import ALWAYS_CALM, Band, above, below
from rollwatch.processors.rules.losses import ValidationRegression
from rollwatch.processors.rules.progress import fall_that_matters
from rollwatch.processors.rules.regressions import RewardCollapse
from rollwatch.processors.rules.rewards import RewardZero
from rollwatch.processors.rules.ties import NoSignal
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import SIGMAS, find_change, follow_change
from rollwatch.processors.statistics.levels import upper_line
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import CHANCE, FEW, KNOWN_PAST, Streak, trailing
from rollwatch.processors.statistics.trend import robust_noise
from rollwatch.processors.wording import listed, number

_EXTRA_SIGMAS = 1.0  # a source has few samples a step, so its noise has long tails
_SMALL_FALL = 0.3  # of the range of its values; a source may be traded against the others by less
_SOLVED = 0.9  # of the best reward of any source
_SOURCE_FALL = 4.0  # times the total's `fall`, since one test set is small
_DEAD_EVALUATIONS = 2
_SCORE_WORTH_LOSING = 0.1
_LEAST_FALL = 0.15  # four questions of AIME's thirty can go either way
_LEAST_NOISE = 0.05  # of its best; a few evaluations can agree by chance

_Judge = Callable[[str, Series, Alert | None], Finding | None]


def _worst(run: RunState, signal: str, firing: Alert | None, judge: _Judge) -> Finding | None:
    """Judge each source. The one that the alert is about leads, and the others that fail are named after it."""
    found = {}
    for name, source, series in run.signals.each(signal, "source"):
        if finding := judge(source, series, firing if firing and firing.subject == name else None):
            found[source] = replace(finding, subject=name)
    if not found:
        return None
    known = firing and firing.subject
    lead = max(found, key=lambda one: (SEVERITY_RANK[found[one].severity], found[one].subject == known))
    others = [source for source in found if source != lead]
    also = f", as for {listed(others)}" if others else ""
    return replace(found[lead], text=found[lead].text + also, replaces_text=found[lead].replaces_text or bool(others))


def _count(run: RunState, signal: str) -> int:
    return len(run.signals.each(signal, "source"))


def _sigmas(run: RunState, signal: str) -> float:
    return math.sqrt(SIGMAS**2 + 2 * math.log(max(_count(run, signal), 1))) + _EXTRA_SIGMAS


class SourceZero(RewardZero, frozen=True):
    case = "source"
    stop_records = None  # the other sources go on teaching
    needs = ("reward{source}",)
    topics = ("record",)
    advice = "The total hides this. Run that source's grader by hand on a recent answer, and check its environment."

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if (total := run.signals.get("reward")) and not any(total.values[-FEW:]):
            return None  # the fault is in no one source

        def judge(source: str, series: Series, firing: Alert | None) -> Finding | None:
            if any(series.values[-FEW:]) or series.low() < 0:
                return None
            streak = Streak.of(series, lambda value: value == 0)
            if series.high() > 0 and (firing or streak.is_unlikely(CHANCE / _count(run, "reward"))):
                usual = fmean(series.values[: streak.past][-2 * KNOWN_PAST :] or [series.high()])
                text = f"Source {source} stopped paying: its reward is stuck at 0 (it was {number(usual)})"
                return Finding("critical", text, streak.onset_step)
            if series.high() == 0 and series.count >= self.critical_records:
                return Finding("warning", f"Source {source} has never paid in {series.count} records", None)
            return None

        return _worst(run, "reward", firing, judge)


class SourceCollapse(RewardCollapse, frozen=True):
    case = "source"
    stop_records = None  # the other sources go on teaching
    needs = ("reward{source}",)
    advice = "The total hides this. Read that source's recent answers, and check its grader and its environment."

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        best = series.trend.best if series.trend else None
        return ALWAYS_CALM if best is None else above(best.height - fall_that_matters(series, self.fall))

    def is_roused(self, series: Series) -> bool:
        return True

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if not firing and "reward_collapse" in run.alert_log.firing():
            return None
        sigmas = _sigmas(run, "reward")

        def judge(source: str, series: Series, firing: Alert | None) -> Finding | None:
            if series.trend is None or (best := series.trend.best) is None or series.count < 2 * KNOWN_PAST:
                return None
            margin = fall_that_matters(series, self.fall)
            if not firing and series.values[-1] >= best.height - margin:
                return None
            margin = max(margin, _SMALL_FALL * (series.high() - series.low()), _SMALL_FALL * abs(best.height))
            if firing and firing.baseline is not None:
                change = follow_change(series, firing.baseline, firing.baseline - margin, firing.onset_step)
            else:
                change = find_change(series, best.height - margin, sigmas)
            text = (
                change and f"The reward of source {source} fell from {number(change.before)} to {number(change.after)}"
            )
            return change.finding("warning", text) if change and text else None

        return _worst(run, "reward", firing, judge)


class SourceNoSignal(NoSignal, frozen=True):
    case = "source"
    needs = ("tied{source}",)
    advice = "Nothing is learned from that source. Check that its grader's score reaches the trainer as a reward."

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(1.0)

    def is_roused(self, series: Series) -> bool:
        return min(series.values[-KNOWN_PAST:]) >= 1

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        rewards = run.signals.labelled("reward", "source")
        top = max((one.high() for one in rewards.values()), default=0.0)

        def judge(source: str, tied: Series, firing: Alert | None) -> Finding | None:
            if (reward := rewards.get(source)) is None or not self.is_roused(tied):
                return None
            streak, level = Streak.of(tied, lambda share: share >= 1), reward.mean(KNOWN_PAST)
            is_believed = streak.is_unlikely(CHANCE / len(rewards)) if streak.past else True
            # A source that pays nothing is `reward_zero`'s, and one that pays in full has been learned.
            if not (firing or (is_believed and streak.length >= self.critical_records and 0 < level < _SOLVED * top)):
                return None
            text = f"Every advantage of source {source} is 0, though its mean score is {number(level)}"
            return Finding("warning", text, streak.onset_step)

        return _worst(run, "tied", firing, judge)


class SourceValidation(ValidationRegression, frozen=True):
    case = "source"
    needs = ("validation{source}",)
    advice = "The mean hides this. Check that set's grader, and whether training on the other sources has displaced it."

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if not firing and "validation_regression" in run.alert_log.firing():
            return None

        def judge(source: str, score: Series, firing: Alert | None) -> Finding | None:
            zeros = trailing(score, lambda value: value == 0)
            earlier = score.values[: len(score.values) - zeros][-KNOWN_PAST:]
            if zeros >= _DEAD_EVALUATIONS and len(earlier) >= FEW and min(earlier) >= _SCORE_WORTH_LOSING:
                text = f"Validation on source {source} is stuck at 0 (it was {number(fmean(earlier[-FEW:]))})"
                return Finding("warning", text, score.step_of(zeros), replaces_text=True)
            return self._fall(source, score, firing, _sigmas(run, "validation"))

        return _worst(run, "validation", firing, judge)

    def _fall(self, source: str, score: Series, firing: Alert | None, sigmas: float) -> Finding | None:
        """Find a fall in one test set. A small one is noisy, so means of several evaluations are compared."""
        span, earlier = self.evaluations, score.values[: -self.evaluations]
        if len(earlier) < span:
            return None
        best = max(fmean(earlier[start : start + span]) for start in range(len(earlier) - span + 1))
        fall = best - max(score.values[-span:])
        margin = max(_SOURCE_FALL * self.fall * abs(best), _LEAST_FALL)
        error = max(robust_noise(score.values), _LEAST_NOISE * abs(best)) * math.sqrt(2 / span)
        if fall < upper_line(margin, firing) or not (firing or best - score.mean(span) > sigmas * error):
            return None
        text = f"Validation on source {source} fell from {number(best)} to {number(score.mean(span))}"
        onset = score.step_of(trailing(score, lambda value: value < best - margin / 2))
        return Finding("warning", text, onset, replaces_text=True)


RULES = (SourceZero, SourceCollapse, SourceNoSignal, SourceValidation)

"""Rules about what serves the rollouts: environments, tools and graders, and the filters that throw rollouts away."""

import math
import re
from itertools import pairwise
from statistics import fmean
from typing import ClassVar

from msgspec.structs import replace

from rollwatch.processors import lazy
from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.incidents.evidence import is_a_running_total
from rollwatch.processors.rules.base import ALWAYS_CALM, Band, Positive, Rule, Share, above, below
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.levels import upper_line
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import CHANCE, FEW, KNOWN_PAST, Streak, trailing
from rollwatch.processors.statistics.trend import robust_noise
from rollwatch.processors.wording import number, percent

_CLEAR_RISE = 2.0  # times the usual share
_ALWAYS_HIGH = 2.0  # times `share`; a run that was never lower may have been set up that way
_ALWAYS_HIGH_RECORDS = 20
_IMPROVING = 0.8  # of the first share, under which the policy is learning to avoid the failure
_GRAVE_SHARE, _NEARLY_ALL = 0.5, 0.9
_HICCUP_RECORDS, _OUTAGE_RECORDS = 5, 8  # a service that restarts is back within the first
_SURGE_RECORDS = 5
_USUAL_RECORDS = 15
_PERCENT = 100.0
_FATES = {
    "stale|evict|off.?policy|requeu": "are thrown away as too stale",
    "mask": "are masked out of the loss",
    "time[d_ ]{0,2}out": "time out",
    "abort|cancel": "are aborted",
    "reject|dropp|discard": "are thrown away",
    "": "end in an error",
}
_ABOUT_ROLLOUTS = lazy.pattern(
    r"rollout|trajector|episode|\btraces?\b|\bsamples?\b|\bgroups?\b|reward comput", re.IGNORECASE
)
_STUCK_RECORDS = 5
_LEAP_SIGMAS = 4.0
_STEADY_LENGTH = 2.0  # times; past this the answers themselves have changed, which can explain a constant score


def _fate_in(text: str) -> str:
    return next(fate for words, fate in _FATES.items() if re.search(words, text, re.IGNORECASE))


def _as_shares(series: Series) -> Series:
    return replace(series, values=[one / _PERCENT for one in series.values]) if series.high() > 1 else series


def _high_share(
    series: Series, line: float, firing: Alert | None, chance: float
) -> tuple[float, float | None, int] | None:
    """Return a failing share, its usual level if that was lower, and its onset."""
    limit = upper_line(line, firing)
    if series.values[-1] < limit:
        return None
    streak = Streak.of(series, lambda share: share >= limit)
    now, earlier = series.mean(min(streak.length, KNOWN_PAST)), series.values[: streak.past]
    if firing:
        return now, firing.baseline, firing.onset_step or streak.onset_step
    has_risen = bool(earlier) and now >= _CLEAR_RISE * fmean(earlier)
    is_sudden = streak.length > _HICCUP_RECORDS and streak.is_unlikely(chance)
    if has_risen and (is_sudden or (streak.is_from_the_start and streak.length >= KNOWN_PAST)):
        return now, fmean(earlier), streak.onset_step
    is_lasting = streak.length >= _ALWAYS_HIGH_RECORDS and now >= _IMPROVING * fmean(series.values[:KNOWN_PAST])
    if is_lasting and (has_risen or now >= _ALWAYS_HIGH * line):
        return now, fmean(earlier) if has_risen else None, streak.onset_step
    return None


def _usually(share: float | None) -> str:
    return "" if share is None else f" (baseline {percent(share)})"


def _about(firing: Alert | None, subject: str) -> Alert | None:
    return firing if firing and firing.subject == subject else None


class RolloutsFailing(Rule, frozen=True):
    name = "rollouts_failing"
    precedence = 25
    stop_records = 25
    fires_when = (
        "Many rollouts end in an error, time out, or are aborted, masked or too stale, in all or in one source."
    )
    needs: ClassVar[tuple[str, ...]] = ("failed{key}", "failed{source}", "failed_count{key}")
    advice = (
        "Trainers score these 0 or leave them out, so the reward no longer measures the policy. "
        "Check the environment's services, the time limits, and the sampler's weights."
    )
    seeks_cause = "lines"

    share: Share = 0.2
    factor: Positive = 4.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.factor if name.startswith("failed_count") else self.share)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        signals = run.signals
        shares = [*signals.each("failed", "source"), *signals.each("failed", "key")]
        for name, label, series in shares:
            if found := _high_share(_as_shares(series), self.share, _about(firing, name), CHANCE / len(shares)):
                now, usual, onset = found
                is_of_a_source = name.startswith("failed{source")
                what = f"in source {label} fail" if is_of_a_source else f"{_fate_in(label)}, by {label}"
                has_lasted = min(_as_shares(series).values[-_OUTAGE_RECORDS:]) >= self.share and not is_of_a_source
                is_grave = usual is not None and now >= (_GRAVE_SHARE if has_lasted else _NEARLY_ALL)
                text = f"{percent(now)} of rollouts {what}{_usually(usual)}"
                return Finding("critical" if is_grave else "warning", text, onset, usual, name, replaces_text=True)
        for name, key, series in signals.each("failed_count", "key"):
            if is_a_running_total(series):
                rises = [after - before for before, after in pairwise(series.values)]
                series = Series(rises, series.steps[1:], count=len(rises))
            if finding := self._surge(series, name, f"Ever more rollouts {_fate_in(key)}: {key} is", firing):
                return finding
        return None

    def _surge(self, counts: Series, subject: str, what: str, firing: Alert | None) -> Finding | None:
        """Find a rise in a count. It does not say what share of the batch it is, so only its rise can be judged."""
        firing = _about(firing, subject)
        usual = firing.baseline if firing and firing.baseline is not None else fmean(counts.values[:_USUAL_RECORDS])
        if not firing and counts.count < _USUAL_RECORDS + _SURGE_RECORDS:
            usual = fmean(counts.values[: max(counts.count - _SURGE_RECORDS, 1)])
        line = upper_line(self.factor * (usual + 1), firing, usual)
        streak = trailing(counts, lambda count: count > line)
        if not (streak and firing) and (streak < _SURGE_RECORDS or counts.count - streak < _SURGE_RECORDS):
            return None
        text = f"{what} {number(counts.mean(min(streak, KNOWN_PAST)))} a record (baseline {number(usual)})"
        return Finding("warning", text, counts.step_of(streak), usual, subject, replaces_text=True)


class RolloutsFailingByLines(RolloutsFailing, frozen=True):
    """Some trainers count lost rollouts nowhere, and only print a line for each."""

    case = "lines"
    needs = ()
    topics = ("complaint",)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if not firing and "rollouts_failing" in run.alert_log.firing():
            return None
        for tally, counts in run.complaint_series(_ABOUT_ROLLOUTS):
            what = f"Ever more rollouts {_fate_in(tally.text)}: the log says so"
            if finding := self._surge(counts, "complaints", what, firing):
                return replace(finding, text=finding.text.replace(" a record", " times a record"))
        return None


class ToolFailures(Rule, frozen=True):
    name = "tool_failures"
    precedence = 27
    fires_when = "Many tool calls fail: far more than did, or most of them, with no improvement."
    needs = ("tool_failures",)
    advice = "Call the tool by hand, and check its sandbox or service: the policy may learn to do without it."
    seeks_cause = "lines"

    share: Share = 0.25

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.share)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        series = run.signals.get("tool_failures")
        if series is None or not (found := _high_share(_as_shares(series), self.share, firing, CHANCE)):
            return None
        now, usual, onset = found
        is_grave = usual is not None and now >= _NEARLY_ALL
        text = f"{percent(now)} of tool calls fail{_usually(usual)}"
        return Finding("critical" if is_grave else "warning", text, onset, usual, "tool_failures", replaces_text=True)


class GraderStuck(Rule, frozen=True):
    name = "grader_stuck"
    precedence = 35
    fires_when = "A reward component that told answers apart suddenly gives every answer one and the same score."
    needs = ("reward_std",)
    advice = "That is how a grader that is down returns its default. Run it by hand on a good answer and a bad one."
    seeks_cause = "lines"

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        if name == "reward_std":
            return ALWAYS_CALM
        return above(0.0) if any(series.values[-_STUCK_RECORDS - 1 :]) else below(math.ulp(0.0))

    def is_roused(self, series: Series) -> bool:
        return trailing(series, lambda value: value == 0) == _STUCK_RECORDS

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        for name, component, spread in run.signals.each("reward_std", "component"):
            mean, streak = run.signals.get(COMPONENT_PREFIX + component), trailing(spread, lambda value: value == 0)
            if mean is None or not mean.values[-1]:  # `reward_zero` tells of a default of 0
                continue
            if (streak and _about(firing, name)) or (streak == _STUCK_RECORDS and self._is_sudden(run, mean, spread)):
                text = f"Reward component {component} gives every answer exactly {number(mean.values[-1])}"
                return Finding("warning", text, spread.step_of(streak), subject=name)
        return None

    @staticmethod
    def _is_sudden(run: RunState, mean: Series, spread: Series) -> bool:
        """Whether it stuck at once. A mastered component creeps up to its top, and touches it before it stays there."""
        score, before = mean.values[-1], mean.values[:-_STUCK_RECORDS][-2 * KNOWN_PAST :]
        if len(before) < KNOWN_PAST or not all(spread.values[:-_STUCK_RECORDS][-len(before) :]):
            return False
        if length := run.signals.get("length"):
            usual, now = fmean(length.values[:-_STUCK_RECORDS][-KNOWN_PAST:] or [0.0]), length.mean(FEW)
            if not usual / _STEADY_LENGTH <= now <= usual * _STEADY_LENGTH:
                return False
        is_a_leap = score - max(before) > _LEAP_SIGMAS * robust_noise(before)
        return set(mean.values[-_STUCK_RECORDS:]) == {score} and (score < max(before) or is_a_leap)


RULES = (RolloutsFailing, RolloutsFailingByLines, ToolFailures, GraderStuck)

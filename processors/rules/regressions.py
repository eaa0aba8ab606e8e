"""Rules about a run that loses what it had gained: in its reward, in an accuracy, or across a resume."""

import math
from bisect import bisect_left
from itertools import accumulate, groupby
from statistics import fmean
from typing import ClassVar

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    NEVER_CALM,
    Band,
    Rule,
    Share,
    above,
)
from rollwatch.processors.rules.progress import (
    SMALL_FALL,
    fall_that_matters,
    gain_of,
    harms_the_run,
    has_small_batches,
    is_supervised,
    sample_spread,
    shift,
)
from rollwatch.processors.rules.rewards import title_of
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import (
    SIGMAS,
    Change,
    best_of,
    find_change,
    follow_change,
    may_have_changed,
    watch,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, TWICE
from rollwatch.processors.statistics.trend import Level, robust_noise
from rollwatch.processors.wording import number

_SIGMAS_AFTER_A_GAIN = 4.0
_PLAIN_FALL = 3.0  # times the noise of one record: a fall that anyone sees in the raw curve
_PLAIN_FALL_ALONE = 8.0  # the same where noise is all that there is to measure it by
_LARGE_FALL = 0.8
_COMPONENT_MARGIN = 2.0  # times the total's, since a component may be traded away
_LEAST_COMPONENT_FALL = 0.1  # of its level, however steady that was
_SAME_DEPTH, _LONGER_DIP = 0.25, 1.5
_FLOOR_RECORDS, _FLOOR_SIGMAS = 30, 4.5
_ON_THE_FLOOR, _OFF_THE_FLOOR = 0.7, 0.35  # of the records
_GAMED_SHARE = 0.3  # of its best level, which an accuracy must lose
_RESUME_RECORDS = range(3, 13)  # later than this, a low level is no longer the resume's doing


def _may_be_a_tooth(series: Series, change: Change) -> bool:
    """Whether this may be the sawtooth that data in a fixed order gives: a dip like the last, one period later."""
    depth, values = change.before - change.after, series.values
    middle, floor = change.before - depth / 2, change.after + _SAME_DEPTH * depth
    spells = groupby(range(len(values)), key=lambda place: values[place] < middle)
    *dips, now = [list(places) for is_low, places in spells if is_low] or [[0]]
    if len(dips) < TWICE:  # it may be too young to have shown a period
        climb, is_young = values[: now[0]], series.count * series.steps_per_record() < 2 * KNOWN_PAST
        is_back_at_the_start = bool(climb) and climb == sorted(climb) and climb[0] <= floor
        return is_young and is_back_at_the_start and depth < _SAME_DEPTH * abs(change.before)
    period, last = dips[-1][0] - dips[-2][0], dips[-1]
    is_on_time = period > FEW and abs(now[0] - last[0] - period) <= _SAME_DEPTH * period
    return is_on_time and len(now) <= _LONGER_DIP * len(last) and min(values[place] for place in last) <= floor


class RewardCollapse(Rule, frozen=True):
    name = "reward_collapse"
    precedence = 190
    stop_records: ClassVar[int | None] = 25
    fires_when = "The reward or a component gives back much of what it had gained, suddenly or slowly."
    needs: ClassVar[tuple[str, ...]] = ("reward",)
    advice = "Compare the answers from just before the onset with those after it, and see how each was scored."
    seeks_cause = "all"

    fall: Share = 0.4

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        if series.trend is None or (best := series.trend.best) is None:
            return ALWAYS_CALM
        is_component = name != "reward" and run.signals.get("reward") is not None
        spread = run.signals.get("reward_std")
        least = (
            SMALL_FALL * (_COMPONENT_MARGIN if is_component else 1) * spread.opening
            if spread and spread.has_opened
            else 0.0
        )
        return above(best.height - max(self._own_margin(series, is_component=is_component), least))

    def is_roused(self, series: Series) -> bool:
        """Whether the latest two values are low. Even a slow fall has that often, so the rest can be skipped."""
        best = series.trend.best if series.trend else None
        is_low = best is not None and max(series.values[-2:]) < best.height - best.noise / 2
        return is_low and may_have_changed(series, _SIGMAS_AFTER_A_GAIN)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        signals = run.signals
        if firing and firing.subject and firing.baseline is not None and firing.subject != "reward":
            # The total says more than a component, so it takes the alert over.
            return self._fresh(run, "reward") or self._followed(run, firing.subject, firing.baseline, firing)
        if firing and firing.baseline is not None:
            return self._followed(run, "reward", firing.baseline, firing)
        for name in signals.rewards:
            if finding := self._fresh(run, name):
                return finding
        return None

    def _fresh(self, run: RunState, name: str) -> Finding | None:
        series = run.signals.series.get(name)
        if series is None or (trend := series.trend) is None or (best := trend.best) is None:
            return None
        if not self.is_roused(series):
            return None
        latest = series.values[-1]
        if latest >= (line := best.height - self._margin(run, name)):
            return None
        change = find_change(series, line, self._sigmas(series, name))
        # The first few records of a small batch can all be lucky, and say little of its noise.
        if change is None or (series.count * series.steps_per_record() < 2 * KNOWN_PAST and has_small_batches(run)):
            return None
        return None if _may_be_a_tooth(series, change) else self._finding(run, name, change)

    def _followed(self, run: RunState, name: str, before: float, firing: Alert) -> Finding | None:
        series = run.signals[name]
        if series.trend is None or series.trend.best is None:
            return None
        change = follow_change(series, before, before - self._margin(run, name), firing.onset_step)
        return self._finding(run, name, change) if change else None

    @staticmethod
    def _sigmas(series: Series, name: str) -> float:
        """Return the evidence needed: less after a sure gain, since the line then lies well outside the noise."""
        return _SIGMAS_AFTER_A_GAIN if name == "reward" and gain_of(series) else SIGMAS

    def _margin(self, run: RunState, name: str) -> float:
        """Return the fall that counts. A component's must matter to the total, and be larger: it may be traded away."""
        series, total = run.signals[name], run.signals.get("reward")
        least = SMALL_FALL * sample_spread(run)
        if name != "reward" and total is not None:
            return max(
                self._own_margin(series, is_component=True), _COMPONENT_MARGIN * least, self.fall * gain_of(total)
            )
        return max(self._own_margin(series, is_component=False), least)

    def _own_margin(self, series: Series, *, is_component: bool) -> float:
        assert series.trend is not None and series.trend.best is not None
        margin = fall_that_matters(series, self.fall)
        if is_component:
            return max(_COMPONENT_MARGIN * margin, _LEAST_COMPONENT_FALL * abs(series.trend.best.height))
        # A quick start can be most of the gain, so in a calm run half the usual share is reason to warn.
        return min(margin, max(fall_that_matters(series, self.fall / 2), _PLAIN_FALL_ALONE * series.trend.best.noise))

    def _finding(self, run: RunState, name: str, change: Change) -> Finding:
        fall = change.before - change.after
        text = f"{title_of(name)} fell from {number(change.before)} to {number(change.after)}"
        if name != "reward" and (total := run.signals.mean("reward", FEW)) is not None:
            text += f", with the total at {number(total)}"
        is_harmless = name != "reward" and not harms_the_run(run, name, change.onset_step)
        series = run.signals[name]
        # A few hard prompts in a row can look like a collapse, so with small batches it must last.
        good_records = sum(value > change.before - fall / 2 for value in series.values[-KNOWN_PAST:])
        may_pass = (change.onset_step > series.step_of(KNOWN_PAST) or good_records > 1) and has_small_batches(run)
        is_grave = self._is_grave(run, series, fall) and not (is_harmless or may_pass)
        is_a_penalty = name != "reward" and series.high() < 0  # if it matters, the total falls too
        severity: Severity = "info" if is_a_penalty else "critical" if is_grave else "warning"
        return change.finding(severity, text, name)

    def _is_grave(self, run: RunState, series: Series, fall: float) -> bool:
        """Whether most of what was learned is gone, and that is a lot by the run's own measures."""
        assert series.trend is not None and series.trend.best is not None
        gain, noise, spread = gain_of(series), series.trend.best.noise, sample_spread(run)
        if fall < (1 + self.fall) / 2 * gain:
            return False
        if spread:
            return fall >= _LARGE_FALL * spread and fall >= (noise if gain else _PLAIN_FALL * noise)
        return fall >= (_PLAIN_FALL if gain >= _PLAIN_FALL * noise else _PLAIN_FALL_ALONE) * noise


class RewardOnTheFloor(RewardCollapse, frozen=True):
    """A reward that never gained has nothing to give back, and can be too noisy for its mean to show a fall."""

    case = "floor"

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(series.low()) if name == "reward" else ALWAYS_CALM

    def is_roused(self, series: Series) -> bool:
        latest = series.values[-_FLOOR_RECORDS:]
        return latest.count(lowest := min(latest)) >= _ON_THE_FLOOR * _FLOOR_RECORDS and lowest == series.low()

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        reward = run.signals.get("reward")
        if reward is None or reward.count < 2 * _FLOOR_RECORDS:
            return None
        floor, latest = reward.low(), reward.values[-_FLOOR_RECORDS:]
        now = latest.count(floor) / _FLOOR_RECORDS
        if firing:
            return Finding("warning", firing.text, firing.onset_step) if now > _OFF_THE_FLOOR else None
        if (
            latest[-1] > floor
            or now < _ON_THE_FLOOR
            or {"reward_collapse", "reward_zero"} & run.alert_log.firing().keys()
        ):
            return None
        earlier = reward.values[: max(len(reward.values) // 2, _FLOOR_RECORDS)]
        usual = earlier.count(floor) / len(earlier)
        pooled = (earlier + latest).count(floor) / (len(earlier) + len(latest))
        error = math.sqrt(pooled * (1 - pooled) * (1 / len(earlier) + 1 / len(latest)))
        if usual > _OFF_THE_FLOOR or now - usual <= _FLOOR_SIGMAS * error:
            return None
        text = f"Reward has sunk from {number(fmean(earlier))} to its floor, {number(floor)}"
        shortfalls = list(accumulate((fmean(earlier) + floor) / 2 - value for value in reversed(reward.values)))
        return Finding("warning", text, reward.step_of(shortfalls.index(max(shortfalls)) + 1), subject="reward")


class ProxyGamed(Rule, frozen=True):
    name = "proxy_gamed"
    precedence = 185
    fires_when = "The total reward rises while an accuracy falls."
    needs = ("reward",)
    also_reads = ("accuracy",)
    advice = "The policy may be gaming the reward. Read the best-paid recent answers, and check that they are right."

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(self._line(series)) if scores_the_task(name) else ALWAYS_CALM

    def is_roused(self, series: Series) -> bool:
        return may_have_changed(series)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        total = run.signals.get("reward")
        for name in filter(scores_the_task, (*run.signals.rewards, "accuracy")) if total else ():
            series, its_alert = run.signals.get(name), firing if firing and firing.subject == name else None
            if series is None or not (its_alert or self.is_roused(series)):
                continue
            change = watch(series, self._line(series), its_alert)
            if total and change and (its_alert or shift(total, change.onset_step) == "rose"):
                before = total.values[: bisect_left(total.steps, change.onset_step)][-KNOWN_PAST:] or [total.opening]
                text = (
                    f"Reward rose from {number(fmean(before))} to {number(total.mean(FEW))} while "
                    f"{name.removeprefix(COMPONENT_PREFIX)} fell from {number(change.before)} to {number(change.after)}"
                )
                return change.finding("warning", text, name)
        return None

    @staticmethod
    def _line(series: Series) -> float:
        best = best_of(series)
        return (
            -math.inf if best is None else best - max(_GAMED_SHARE * abs(best), fall_that_matters(series, _GAMED_SHARE))
        )


class ResumeRegression(Rule, frozen=True):
    name = "resume_regression"
    precedence = 50
    fires_when = "A resumed run comes back far worse than it was at its checkpoint."
    needs = ("reward", "loss")
    advice = "Check that the checkpoint's weights were loaded, by the sampler too, and that the data is the same."
    grouping = "cause"

    fall: Share = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        is_early = series.count < _RESUME_RECORDS.stop and name in self.needs
        return (
            NEVER_CALM
            if is_early and series.trend and len(series.trend.before(series.steps[0])) >= FEW
            else ALWAYS_CALM
        )

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if run.life.attempt == 1:
            return None
        name = "loss" if is_supervised(run) else "reward"
        series = run.signals.get(name)
        if series is None or series.trend is None or not (firing or series.count in _RESUME_RECORDS):
            return None
        scale, start = series.trend.scale, series.trend.earlier[:1]
        if firing and firing.baseline is not None and start:
            line = scale.height(firing.baseline) - self.fall * (scale.height(firing.baseline) - start[0].height)
            change = follow_change(series, firing.baseline, scale.value(line), firing.onset_step)
        else:
            change = self._setback(series)
        if change is None:
            return None
        text = f"The run resumed with its {name} at {number(change.after)}, where it had been {number(change.before)}"
        return change.finding("warning", text, name)

    def _setback(self, series: Series) -> Change | None:
        assert series.trend is not None
        scale, resumed_at = series.trend.scale, series.steps[0]
        earlier = series.trend.before(resumed_at)
        if len(earlier) < FEW:
            return None  # it began again from scratch, or had no time to learn
        start, saved = earlier[0], Level.pooled(earlier[-2:])
        heights = scale.heights(series.values)
        now = Level.of(heights, resumed_at, max(saved.noise, robust_noise(heights)))
        line = saved.height - max(self.fall * (saved.height - start.height), _PLAIN_FALL * saved.noise)
        if max(heights[:FEW]) >= line or saved.height - now.height <= SIGMAS * now.error_from(saved):
            return None
        return Change(scale.value(saved.height), scale.value(now.height), resumed_at)


RULES = (ResumeRegression, ProxyGamed, RewardCollapse, RewardOnTheFloor)

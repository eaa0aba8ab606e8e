"""Rules about the reward: that it is there, that it pays, and that it keeps what it has gained."""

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
    Records,
    Rule,
    Share,
    Topic,
    above,
    away_from_zero,
    below,
)
from rollwatch.processors.rules.progress import (
    fall_that_matters,
    gain_of,
    harms_the_run,
    has_small_batches,
    is_distillation,
    is_supervised,
    patience,
    reward_trend,
    sample_spread,
    shift,
)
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
from rollwatch.processors.statistics.levels import (
    upper_line,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import CHANCE, FEW, KNOWN_PAST, TWICE, Streak, rate_of, trailing
from rollwatch.processors.statistics.trend import Level, robust_noise
from rollwatch.processors.wording import listed, number, percent

# How unlikely a run of gaps must be. A total that has had gaps before, and a component that has not, need less.
_GAP_CHANCE_OF_TOTAL, _GAP_CHANCE_OF_STEADY_COMPONENT = 1e-4, 1e-3
_NEVER_RETURNED_FACTOR = 5  # times `records`
_VALUES_QUOTED = 20
_MOSTLY_TIED = 0.5
_COMPONENT_MARGIN = 2.0  # times the total's, since a component may be traded away
_MATERIAL_SHARE = 0.15  # of the total reward, under which a component is a detail
_ROLLOUT_SHARES = {
    "reward_missing": "rollouts came back without a reward",
    "trace_missing": "rollouts came back without a trace",
    "validation_missing": "validation rollouts came back without a reward or a trace",
}


def title_of(name: str) -> str:
    return f"Reward component {name.removeprefix(COMPONENT_PREFIX)}" if "/" in name else "Reward"


def _is_material(run: RunState, component: Series) -> bool:
    total = run.signals.get("reward")
    best, best_total = best_of(component), best_of(total) if total else None
    return best is None or best_total is None or best >= _MATERIAL_SHARE * abs(best_total)


def _is_zero_sum(run: RunState) -> bool:
    """Whether single rewards differ, so that a mean of 0 comes from wins and losses that have always cancelled."""
    spread, best, tied = (run.signals.mean(name, FEW) for name in ("reward_std", "reward_max", "tied"))
    differ = spread or best or (tied is not None and tied < _MOSTLY_TIED)
    return bool(differ) and run.signals["reward"].high() <= _SMALL_FALL * (spread or best or 1.0)


class RewardMissing(Rule, frozen=True):
    name = "reward_missing"
    precedence = 30
    stop_records = 10
    fires_when = "The reward or a component is None, NaN or gone, or rollouts come back without reward or trace."
    needs = ("reward", "reward_missing", "trace_missing", "validation_missing")
    advice = "Check the reward function and whatever it calls: the policy is training without it."
    topics = ("record", "validation")
    grouping = "cause"
    seeks_cause = "lines"

    records: Records = 3
    rollout_share: Share = 0.25

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.rollout_share) if name in _ROLLOUT_SHARES else ALWAYS_CALM

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        series = run.signals.series
        for name in run.signals.rewards:
            if series[name].gap_streak and (finding := self._gone(name, series[name], firing)):
                return finding
        for name in _ROLLOUT_SHARES:
            if name in series and (finding := self._rollouts(name, series[name], firing)):
                return finding
        return None

    def _gone(self, name: str, series: Series, firing: Alert | None) -> Finding | None:
        streak, earlier_gaps = series.gap_streak, series.gap_count - series.gap_streak
        past = series.count + earlier_gaps
        # In a multi-task run a component is None whenever its task is not in the batch.
        rate = rate_of(earlier_gaps, past)
        if name == "reward":
            proven = not earlier_gaps or rate**streak <= _GAP_CHANCE_OF_TOTAL or streak >= KNOWN_PAST
        else:
            proven = rate**streak <= (CHANCE if earlier_gaps else _GAP_CHANCE_OF_STEADY_COMPONENT) and series.count > 0
        if streak >= self.records and (proven or (firing and firing.subject == name)):
            before = f" (it was {number(series.mean(KNOWN_PAST))})" if series.count else ""
            text = f"{title_of(name)} is missing{before}"
            return Finding("critical", text, series.gap_since, subject=name)
        if not series.count and streak >= _NEVER_RETURNED_FACTOR * self.records:
            text = f"{title_of(name)} has never returned anything"
            return Finding("warning", text, series.gap_since, subject=name)
        return None

    def _rollouts(self, name: str, series: Series, firing: Alert | None) -> Finding | None:
        limit = upper_line(self.rollout_share, firing)
        streak = trailing(series, lambda share: share >= limit)
        if streak < (1 if name == "validation_missing" else TWICE):
            return None
        share = series.mean(min(streak, FEW))
        grave = share >= min(2 * self.rollout_share, 1) or (streak >= FEW and series.opening < limit / 2)
        text = f"{percent(share)} of {_ROLLOUT_SHARES[name]}"
        return Finding("critical" if grave else "warning", text, series.step_of(streak), subject=name)


class RewardZero(Rule, frozen=True):
    name = "reward_zero"
    precedence = 170
    stop_records: ClassVar[int | None] = 10
    fires_when = "The reward or a component stopped paying, or has never paid."
    needs: ClassVar[tuple[str, ...]] = ("reward", "batch_reward")
    advice = "Run the reward function by hand on a recent completion; check its parser and any service behind it."
    topics: ClassVar[tuple[Topic, ...]] = ("record", "reward_batch")
    seeks_cause = "all"

    warning_records: Records = 16
    critical_records: Records = 40
    component_records: Records = 30

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return away_from_zero(series)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        for name in run.signals.rewards or ("batch_reward",):
            series = run.signals.series.get(name)
            if series is None or not series.count or series.values[-1] != 0:
                continue
            if finding := self._stuck(run, name, series, firing):
                return finding
        return None

    def _stuck(self, run: RunState, name: str, series: Series, firing: Alert | None) -> Finding | None:
        if any(series.values[-FEW:]) or series.count < FEW or series.gap_streak:
            return None
        is_total, high = "/" not in name, series.high()
        if high <= 0 and (series.low() < 0 or not is_total):
            return None  # a penalty that has gone is good news, and `ComponentNeverPaid` has the other case
        if not is_total and (best_of(series) or 0) <= 0:
            return None
        if name == "reward" and _is_zero_sum(run):
            return None
        streak = Streak.of(series, lambda value: value == 0)
        if streak.is_unlikely() or (firing and firing.subject == name and high > 0):
            before = series.values[max(streak.past - _VALUES_QUOTED, 0) : streak.past] or [high]
            usual = number(sum(before) / len(before))
            text = f"{title_of(name)} stopped paying: it is stuck at 0 (it was {usual})"
            grave = streak.is_unlikely() and (
                is_total or (_is_material(run, series) and harms_the_run(run, name, streak.onset_step))
            )
            return Finding("critical" if grave else "warning", text, streak.onset_step, subject=name)
        # With no past to compare, a sparse reward that is yet to be found looks the same for a while.
        wait = patience(run, self.warning_records, streak) if high > 0 else self.warning_records
        if is_total and streak.is_from_the_start and streak.length >= wait and not is_distillation(run):
            grave = streak.length >= patience(run, self.critical_records, streak)
            text = "Reward is stuck at 0" if high > 0 else "Reward has been 0 in every record"
            return Finding("critical" if grave else "warning", text, streak.onset_step, subject=name)
        return None


class ComponentNeverPaid(RewardZero, frozen=True):
    """A standing fault of the set-up, which must not hide a failure that comes later."""

    case = "never_paid"
    precedence = 180
    advice = "Try it on an answer that should pass: its pattern may be impossible to meet."
    grouping = "standalone"

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        signals = run.signals
        unpaid = [name for name in signals.rewards if not signals.series[name].opening and self._unpaid(signals[name])]
        # When the total is zero too, the fault is not in one component.
        if not unpaid or "reward" in unpaid:
            return None
        names = listed([name.removeprefix(COMPONENT_PREFIX) for name in unpaid])
        subject = f"Reward component {names} has" if len(unpaid) == 1 else f"Reward components {names} have"
        return Finding("warning", f"{subject} never paid in {signals[unpaid[0]].count} records", None)

    @classmethod
    def is_an_aside(cls, run: RunState, alert: Alert) -> bool:
        """Whether the run learns anyway. A format reward's rise does not make up for an accuracy that never pays."""
        tasks = (run.signals[name] for name in run.signals.rewards if scores_the_task(name))
        return reward_trend(run) == "rose" and all(task.count and task.high() > 0 for task in tasks)

    def _unpaid(self, series: Series) -> bool:
        return series.count >= self.component_records and not any(series.values) and series.low() == series.high()


_SIGMAS_AFTER_A_GAIN = 4.0
_PLAIN_FALL = 3.0  # times the noise of one record: a fall that anyone sees in the raw curve
_PLAIN_FALL_ALONE = 8.0  # the same where noise is all that there is to measure it by
_SMALL_FALL = 0.25  # of the spread of single rewards; for right-or-wrong rewards, about ten points
_LARGE_FALL = 0.8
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
            _SMALL_FALL * (_COMPONENT_MARGIN if is_component else 1) * spread.opening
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
        least = _SMALL_FALL * sample_spread(run)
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


RULES = (RewardMissing, ResumeRegression, RewardZero, ComponentNeverPaid, ProxyGamed, RewardCollapse, RewardOnTheFloor)

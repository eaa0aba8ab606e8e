"""Rules about the reward: that it is there, and that it pays."""

from typing import ClassVar

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    Band,
    Records,
    Rule,
    Share,
    Topic,
    away_from_zero,
    below,
)
from rollwatch.processors.rules.progress import (
    SMALL_FALL,
    harms_the_run,
    is_distillation,
    patience,
    reward_trend,
)
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import (
    best_of,
)
from rollwatch.processors.statistics.levels import (
    upper_line,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import CHANCE, FEW, KNOWN_PAST, TWICE, Streak, rate_of, trailing
from rollwatch.processors.wording import listed, number, percent

# How unlikely a run of gaps must be. A total that has had gaps before, and a component that has not, need less.
_GAP_CHANCE_OF_TOTAL, _GAP_CHANCE_OF_STEADY_COMPONENT = 1e-4, 1e-3
_NEVER_RETURNED_FACTOR = 5  # times `records`
_VALUES_QUOTED = 20
_MOSTLY_TIED = 0.5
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
    return bool(differ) and run.signals["reward"].high() <= SMALL_FALL * (spread or best or 1.0)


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


RULES = (RewardMissing, RewardZero, ComponentNeverPaid)

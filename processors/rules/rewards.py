"""Rules about what the reward functions return."""

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    Band,
    Records,
    Rule,
    Share,
    away_from_zero,
    below,
)
from rollwatch.processors.rules.change import best_of
from rollwatch.processors.rules.progress import harms_the_run, is_distillation, patience
from rollwatch.processors.rules.streaks import KNOWN_PAST, Streak, rate_of, trailing
from rollwatch.processors.state import RunState
from rollwatch.processors.vocabulary import COMPONENT_PREFIX
from rollwatch.processors.windows.series import Series
from rollwatch.processors.wording import listed, number, percent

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


class RewardMissing(Rule, frozen=True):
    name = "reward_missing"
    fires_when = "The reward or a component is None, NaN or gone, or rollouts come back without reward or trace."
    needs = ("reward", "reward_missing", "trace_missing", "validation_missing")
    advice = "Check the reward function and whatever it calls: the policy is training without it."
    topics = ("record", "validation")
    grouping = "cause"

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
            proven = not earlier_gaps or rate**streak <= 1e-4 or streak >= KNOWN_PAST
        else:
            proven = rate**streak <= (1e-6 if earlier_gaps else 1e-3) and series.count > 0
        if streak >= self.records and (proven or (firing and firing.subject == name)):
            before = f" (it was {number(series.mean(10))})" if series.count else ""
            text = f"{title_of(name)} is missing{before}"
            return Finding("critical", text, series.gap_since, subject=name)
        if not series.count and streak >= 5 * self.records:
            text = f"{title_of(name)} has never returned anything"
            return Finding("warning", text, series.gap_since, subject=name)
        return None

    def _rollouts(self, name: str, series: Series, firing: Alert | None) -> Finding | None:
        limit = self.rollout_share / 2 if firing else self.rollout_share
        streak = trailing(series, lambda share: share >= limit)
        if streak < (1 if name == "validation_missing" else 2):
            return None
        share = series.mean(min(streak, 3))
        grave = share >= min(2 * self.rollout_share, 1) or (streak >= 3 and series.opening < limit / 2)
        text = f"{percent(share)} of {_ROLLOUT_SHARES[name]}"
        return Finding("critical" if grave else "warning", text, series.step_of(streak), subject=name)


class RewardZero(Rule, frozen=True):
    name = "reward_zero"
    fires_when = "The reward or a component stopped paying, or has never paid."
    needs = ("reward", "batch_reward")
    advice = "Run the reward function by hand on a recent completion; check its parser and any service behind it."
    topics = ("record", "reward_batch")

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
        if any(series.values[-3:]) or series.count < 3 or series.gap_streak:
            return None
        is_total, high = "/" not in name, series.high()
        if high <= 0 and (series.low() < 0 or not is_total):
            return None  # a penalty that has gone is good news, and `ComponentNeverPaid` has the other case
        if not is_total and (best_of(series) or 0) <= 0:
            return None
        streak = Streak.of(series, lambda value: value == 0)
        if streak.is_unlikely() or (firing and firing.subject == name and high > 0):
            before = series.values[max(streak.past - 20, 0) : streak.past] or [high]
            usual = number(sum(before) / len(before))
            text = f"{title_of(name)} stopped paying: it is stuck at 0 (it was {usual})"
            grave = streak.is_unlikely() and (
                is_total or (_is_material(run, series) and harms_the_run(run, name, streak.onset_step))
            )
            return Finding("critical" if grave else "warning", text, streak.onset_step, subject=name)
        # With no past to compare, a sparse reward that is yet to be found looks the same for a while.
        if is_total and streak.is_from_the_start and streak.length >= self.warning_records and not is_distillation(run):
            grave = streak.length >= patience(run, self.critical_records, streak)
            text = "Reward is stuck at 0" if high > 0 else "Reward has been 0 in every record"
            return Finding("critical" if grave else "warning", text, streak.onset_step, subject=name)
        return None


class ComponentNeverPaid(RewardZero, frozen=True):
    """A standing fault of the set-up, which must not hide a failure that comes later."""

    case = "never_paid"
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

    def _unpaid(self, series: Series) -> bool:
        return series.count >= self.component_records and not any(series.values) and series.low() == series.high()

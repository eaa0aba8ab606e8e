"""Rules about what the reward functions return."""

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import Records, Rule, Share
from rollwatch.processors.rules.statistics import KNOWN_PAST, Streak, fall_below, rate_of, trailing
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


def _title(name: str) -> str:
    return f"Reward component {name.removeprefix(COMPONENT_PREFIX)}" if "/" in name else "Reward"


def _is_material(run: RunState, component: Series) -> bool:
    total = run.signals.get("reward")
    if component.best is None or total is None or total.best is None:
        return True
    return component.best.mean >= _MATERIAL_SHARE * abs(total.best.mean)


def _is_on_floor(reward: float, floor: float) -> bool:
    return -1e-9 <= floor - reward <= 0.05 * abs(floor)


class RewardMissing(Rule, frozen=True):
    name = "reward_missing"
    fires_when = "The reward or a component is None, NaN or gone, or rollouts come back without reward or trace."
    needs = ("reward", "reward_missing", "trace_missing", "validation_missing")
    advice = "Check the reward function and whatever it calls: the policy is training without it."
    topics = ("record", "validation")
    grouping = "cause"

    records: Records = 3
    rollout_share: Share = 0.25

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
            text = f"{_title(name)} is missing{before}"
            return Finding("critical", text, series.gap_since, subject=name)
        if not series.count and streak >= 5 * self.records:
            text = f"{_title(name)} has never returned anything"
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
        if not is_total and (series.best is None or series.best.mean <= 0):
            return None
        streak = Streak.of(series, lambda value: value == 0)
        if streak.is_unlikely() or (firing and firing.subject == name and high > 0):
            before = series.values[max(streak.past - 20, 0) : streak.past] or [high]
            usual = number(sum(before) / len(before))
            text = f"{_title(name)} stopped paying: it is stuck at 0 (it was {usual})"
            grave = streak.is_unlikely() and (is_total or _is_material(run, series))
            return Finding("critical" if grave else "warning", text, streak.onset_step, subject=name)
        # With no past to compare, a sparse reward that is yet to be found looks the same for a while.
        if is_total and streak.past < KNOWN_PAST and streak.length >= self.warning_records:
            grave = streak.length >= self.critical_records * (2 if high > 0 else 1)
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


class RewardCollapse(Rule, frozen=True):
    name = "reward_collapse"
    fires_when = "The reward or a component falls far below its best level, beyond the run's own noise."
    needs = ("reward",)
    advice = "Read recent completions, and check what changed at the onset: data, reward function or learning rate."

    fall: Share = 0.5

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if firing and firing.subject and firing.baseline is not None:
            series = run.signals[firing.subject]
            halfway_back = firing.baseline - self.fall * self._scale(run, firing.subject, firing.baseline) / 2
            if series.count and series.mean(3) < halfway_back:
                return self._finding(run, firing.subject, series.mean(3), firing.baseline, firing.onset_step)
            return None
        for name in run.signals.rewards:
            series = run.signals.series[name]
            best = series.best
            if best is None or series.values[-1] >= best.mean - self.fall * abs(best.mean):
                continue
            if name != "reward" and not (best.mean > 0 and _is_material(run, series)):
                continue
            if fall := fall_below(series, best.mean - self.fall * self._scale(run, name, best.mean), best):
                return self._finding(run, name, fall.level, best.mean, fall.onset_step)
        return None

    @staticmethod
    def _scale(run: RunState, name: str, best: float) -> float:
        """What a fall is measured against. A reward near zero may just be passing through it."""
        spread = run.signals.get("reward_std") if name == "reward" else None
        return max(abs(best), best - run.signals[name].opening, spread.best.mean if spread and spread.best else 0.0)

    @staticmethod
    def _finding(run: RunState, name: str, now: float, best: float, onset: int | None) -> Finding:
        text = f"{_title(name)} fell from {number(best)} to {number(now)}"
        if name != "reward" and (total := run.signals.mean("reward", 3)) is not None:
            text += f", with the total at {number(total)}"
        return Finding("critical", text, onset, best, name)


class NoSignal(Rule, frozen=True):
    name = "no_signal"
    fires_when = "Every group is tied or the gradient is exactly 0, and the task is not simply solved."
    needs = ("tied", "all_tied", "grad_norm")
    advice = "With no difference inside a group nothing is learned: check the task's difficulty and the temperature."

    warning_records: Records = 16
    critical_records: Records = 40

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        tied, gradient = run.signals.get("tied") or run.signals.get("all_tied"), run.signals.get("grad_norm")
        if firing and firing.baseline is not None and _is_on_floor(run.signals["reward"].mean(3), firing.baseline):
            return (tied and self._all_tied(run, tied, firing)) or Finding("warning", firing.text, firing.onset_step)
        if tied and tied.values[-1] >= 1:
            return self._all_tied(run, tied, firing)
        if gradient and gradient.values[-1] == 0:
            return self._no_gradient(run, gradient, tied, firing)
        return None

    def _all_tied(self, run: RunState, tied: Series, firing: Alert | None) -> Finding | None:
        reward = run.signals.get("reward")
        if (
            reward is None
            or sum(tied.values[-4:]) < 3
            or self._is_solved(run, reward, trailing(tied, lambda share: share >= 1))
        ):
            return None
        streak, floor = Streak.of(tied, lambda share: share >= 1), reward.values[-1]
        if floor < 0:
            # Below a negative floor there are often worse penalties, and a stray one is no learning signal.
            on_floor = Streak.of(reward, lambda value: _is_on_floor(value, floor))
            streak = on_floor if on_floor.length > streak.length else streak
        length = streak.length
        from_start = streak.past < KNOWN_PAST and length >= self.warning_records
        if length < 3 or not (firing or from_start or streak.is_unlikely()):
            return None
        if not all(_is_on_floor(value, floor) for value in reward.values[-length:]):
            text = f"Every group is tied, at a mean reward of {number(reward.mean(length))}"
            return Finding("warning", text, streak.onset_step) if length >= self.warning_records else None
        grave = streak.is_unlikely() or length >= self.critical_records * (2 if streak.past else 1)
        text = f"Reward is stuck at {number(floor)} with every group tied"
        return Finding("critical" if grave else "warning", text, streak.onset_step, floor)

    def _no_gradient(
        self, run: RunState, gradient: Series, tied: Series | None, firing: Alert | None
    ) -> Finding | None:
        if gradient.count < 3 or any(gradient.values[-3:]):
            return None
        streak = Streak.of(gradient, lambda norm: norm == 0)
        reward = run.signals.get("reward")
        # The tied share can be held at 0 by rounding, so a reward that never moves is the better witness.
        steady = reward is not None and len(set(reward.values[-streak.length :])) == 1
        if (
            reward
            and self._is_solved(run, reward, streak.length)
            and (steady or not tied or tied.mean(streak.length) > 0.3)
        ):
            return None
        explained = reward is not None and (steady or tied is None or tied.mean(streak.length) > 0.3)
        enough = self.warning_records if explained else self.warning_records // 2
        if not (firing or streak.is_unlikely() or (streak.past < KNOWN_PAST and streak.length >= enough)):
            return None
        text = "The gradient is exactly 0 at every step"
        if explained:
            grave = streak.length >= self.critical_records and (steady or not streak.past)
            return Finding("critical" if grave else "warning", text, streak.onset_step)
        advice = "Check that some parameters are trainable, and that the loss is not masked out or detached."
        return Finding(
            "critical", text + (", though rewards differ" if reward else ""), streak.onset_step, advice=advice
        )

    @staticmethod
    def _is_solved(run: RunState, reward: Series, records: int) -> bool:
        """Ties are harmless near the top of the reward's range. Nobody tops out below zero."""
        now, best_sample = reward.mean(records), run.signals.get("reward_max")
        top = max(reward.high(), best_sample.high() if best_sample and reward.low() < 0 else now)
        return now >= 0.75 * top if top > 0 else now == 0 and reward.low() < 0

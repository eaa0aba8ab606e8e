"""The rule about runs that have nothing to learn from."""

from functools import partial
from typing import ClassVar, Literal

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.rules.base import Band, Records, Rule, away_from_zero, below
from rollwatch.processors.rules.progress import is_distillation, patience
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, Streak, trailing
from rollwatch.processors.wording import number, percent

_NEAR_THE_TOP = 0.75  # of the highest reward seen, and of 1, which is the least that a right answer is usually paid
_NEARLY_ALL = 0.95
_STILL_MOST = 0.85
_ROUNDING = 1e-9
_PLATEAU_STEPS = 100  # one prompt a step can tie for dozens of steps by chance
_TIES_EXPLAIN_NO_GRADIENT = 0.3  # the trainer's figure runs low, since rounding hides ties
_FLOOR_WIDTH = 0.05  # below a negative floor there are often worse penalties, and a stray one teaches nothing
_NOT_TRAINABLE = "Check that some parameters are trainable, and that the loss is not masked out or detached."
_MAY_BE_SOLVED = (
    "No answer has earned more. If this is full marks, the task is solved. "
    "Otherwise the model has settled for partial credit, so read some answers."
)


class NoSignal(Rule, frozen=True):
    name = "no_signal"
    precedence = 200
    stop_records = 10
    fires_when = "Nearly every group is tied or the gradient is exactly 0, with no evidence that the task is solved."
    needs: ClassVar[tuple[str, ...]] = ("tied", "all_tied", "grad_norm")
    advice = "With no difference inside a group nothing is learned: check the task's difficulty and the temperature."

    warning_records: Records = 16
    critical_records: Records = 40

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return away_from_zero(series) if name == "grad_norm" else below(_NEARLY_ALL)

    def is_roused(self, series: Series) -> bool:
        return _is_mostly_tied(series) or not any(series.values[-FEW:])

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        signals = run.signals
        tied, gradient = signals.get("tied") or signals.get("all_tied"), signals.get("grad_norm")
        is_tied = tied is not None and (firing is not None or _is_mostly_tied(tied))
        has_no_gradient = gradient is not None and not gradient.values[-1] and not any(gradient.values[-FEW:])
        if not (is_tied or has_no_gradient):
            return None
        reward, finding = signals.get("reward"), None
        if tied and reward and is_tied and not is_distillation(run):
            finding = self._stuck(run, tied, reward, firing) or self._dead_plateau(run, tied, reward, firing)
        if gradient and has_no_gradient and not finding:
            finding = self._no_gradient(run, gradient, tied, firing)
        return finding

    def _stuck(self, run: RunState, tied: Series, reward: Series, firing: Alert | None) -> Finding | None:
        """Find that every answer gets one and the same reward."""
        floor = max(reward.values[-FEW:])
        on_floor = partial(_is_on_floor, floor=floor)
        has_stray_penalties = floor < 0 and _is_mostly_tied(tied)
        if has_stray_penalties or trailing(reward, on_floor) < trailing(tied, _is_all):
            streak = Streak.of(reward, on_floor)
        else:
            streak = Streak.of(tied, _is_all)
        if not self._is_believed(streak, self.warning_records, firing):
            return None
        # A reward that was never earned is dead. One that is partly earned may be the most that this model can do.
        is_grave = self._has_lasted(run, streak) or (streak.is_unlikely() and floor <= reward.opening)
        text = f"Reward is stuck at {number(floor)} with every group tied"
        return _unless_solved(run, streak, Finding("critical" if is_grave else "warning", text, streak.onset_step))

    def _dead_plateau(self, run: RunState, tied: Series, reward: Series, firing: Alert | None) -> Finding | None:
        """Find that next to nothing is left to learn from, though rewards differ or a stray group is untied."""
        records = max(self.warning_records, _PLATEAU_STEPS // tied.steps_per_record())
        if not firing and tied.mean(self.warning_records) < _STILL_MOST:
            return None
        streak, latest = Streak.of(tied, _is_all), reward.values[-records:]
        # A sparse reward ties most groups too, but its mean keeps changing.
        is_still = 2 * latest.count(latest[-1]) > len(latest)
        is_long = tied.count >= records and tied.mean(records) >= _NEARLY_ALL and is_still
        is_total = streak.length >= self.warning_records and self._is_believed(streak, self.warning_records, None)
        is_unchanged = firing is not None and tied.mean(self.warning_records) >= _STILL_MOST
        if not (is_long or is_total or is_unchanged):
            return None
        share, level = tied.mean(self.warning_records), reward.mean(self.warning_records)
        text = f"{percent(share)} of groups are tied, at a mean reward of {number(level)}"
        onset_step = tied.step_of(max(streak.length, records if is_long else 0))
        return _unless_solved(run, streak, Finding("warning", text, onset_step))

    def _no_gradient(self, run: RunState, norm: Series, tied: Series | None, firing: Alert | None) -> Finding | None:
        streak, reward = Streak.of(norm, lambda value: value == 0), run.signals.get("reward")
        text = "The gradient is exactly 0 at every step"
        is_steady = reward is not None and len(set(reward.values[-streak.length :])) == 1
        may_be_tied = tied is None or tied.mean(streak.length) > _TIES_EXPLAIN_NO_GRADIENT
        if reward and (is_steady or may_be_tied):
            if not self._is_believed(streak, self.warning_records, firing):
                return None
            is_grave = self._has_lasted(run, streak) and (is_steady or not streak.past)
            return _unless_solved(run, streak, Finding("critical" if is_grave else "warning", text, streak.onset_step))
        if not self._is_believed(streak, self.warning_records // 2, firing):
            return None
        text += ", though rewards differ" if reward else ""
        return Finding("critical", text, streak.onset_step, advice=_NOT_TRAINABLE)

    @staticmethod
    def _is_believed(streak: Streak, records: int, firing: Alert | None) -> bool:
        has_always_been = streak.is_from_the_start and streak.length >= records
        return streak.length >= FEW and (firing is not None or has_always_been or streak.is_unlikely())

    def _has_lasted(self, run: RunState, streak: Streak) -> bool:
        return streak.length >= patience(run, self.critical_records, streak)


def _is_mostly_tied(tied: Series) -> bool:
    """Whether the last few records are tied. It is cheap, since a run with one prompt a step asks on most records."""
    return tied.values[-1] >= _NEARLY_ALL and sum(tied.values[-FEW - 1 :]) >= FEW * _NEARLY_ALL


def _is_all(share: float) -> bool:
    return share >= 1


def _is_on_floor(reward: float, floor: float) -> bool:
    return -_ROUNDING <= floor - reward <= _FLOOR_WIDTH * abs(floor)


def _unless_solved(run: RunState, streak: Streak, finding: Finding) -> Finding | None:
    """Return the finding, or none if the task is solved. If it may be, that is no ground for a stop."""
    if (solved := _solved(run, streak)) == "maybe":
        return Finding("warning", finding.text, finding.onset_step, advice=_MAY_BE_SOLVED)
    return finding if solved == "no" else None


def _solved(run: RunState, streak: Streak) -> Literal["yes", "maybe", "no"]:
    """Say whether the run has had something to learn from, and now gets full marks."""
    signals, records = run.signals, max(streak.length, FEW)
    reward, best_sample = signals["reward"], signals.get("reward_max")
    whole, now = reward.summary(), reward.mean(records)
    tied = signals.get("tied") or signals.get("all_tied")
    was_always_tied = tied.summary().low >= 1 if tied else whole.low == whole.high
    gave_up_a_component = any(
        component.count and component.mean(records) == 0 < component.high()
        for component in (signals[name] for name in signals.rewards if name != "reward")
    )
    if was_always_tied or gave_up_a_component:
        return "no"
    top = max(reward.high(), best_sample.high() if best_sample else now)
    if top <= 0:  # where all rewards are penalties, full marks are 0
        return "yes" if whole.low < 0 and now >= _FLOOR_WIDTH * whole.low else "no"
    if now >= _NEAR_THE_TOP * max(top, 1):
        return "yes"
    if now < _NEAR_THE_TOP * top or now <= reward.opening:
        return "no"
    # A small reward may be full marks, or the credit for a format alone. Only a score of the task can tell.
    tasks = [one for name in (*signals.rewards, "accuracy") if scores_the_task(name) and (one := signals.get(name))]
    if any(task.mean(records) <= 0 or task.mean(records) < _NEAR_THE_TOP * task.high() for task in tasks):
        return "no"
    return "yes" if tasks and all(_NEAR_THE_TOP <= task.mean(records) <= 1 for task in tasks) else "maybe"


RULES = (NoSignal,)

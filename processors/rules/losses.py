"""Rules about losses that measure progress, as in SFT, DPO and PPO's value model, and about evaluations."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import ClassVar

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    Band,
    Factor,
    Positive,
    Records,
    Rule,
    Share,
    above,
    away_from_zero,
    below,
)
from rollwatch.processors.rules.progress import is_supervised, reward_trend
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import best_of, find_change, start_of, watch
from rollwatch.processors.statistics.levels import (
    upper_line,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, Streak, trailing
from rollwatch.processors.statistics.trend import robust_noise
from rollwatch.processors.wording import counted, number

_FAR_PAST = 1.5  # times the line
_FAR_WORSE = 4.0  # times the best loss, which matters however high the loss began
_NEGLIGIBLE_LOSS = 0.05  # nats; under this, a loss moves by multiples for no reason
_LASTING_RECORDS, _LASTING_STEPS = 5, 20
_ROUNDS_TO_ZERO = 0.01  # trainers print four decimals, and a loss this low can reach them by learning


class LossDivergence(Rule, frozen=True):
    name = "loss_divergence"
    precedence = 110
    stop_records = 100
    fires_when = "A supervised loss rises far over its best level, and stays there."
    needs = ("loss",)
    advice = "Resume from before the onset with a lower learning rate, and check the clipping and the data there."

    factor: Factor = 1.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (best := best_of(series)) is None else below(self.factor * best)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        loss = run.signals.series.get("loss")
        if loss is None or loss.trend is None or (best := best_of(loss)) is None:
            return None
        best = firing.baseline if firing and firing.baseline is not None else best
        if not (firing or loss.values[-1] > self.factor * best) or not is_supervised(run):
            return None
        halfway_to_the_start = (best + start_of(loss)) / 2
        line = max(self.factor * best, min(halfway_to_the_start, _FAR_WORSE * best), best + 2 * _NEGLIGIBLE_LOSS)
        if "preference_margin" in run.signals.series:
            line = max(line, self.factor * start_of(loss))  # a few wrongly ranked pairs take a batch back to the start
        if (change := watch(loss, line, firing)) is None:
            return None
        if "preference_margin" in run.signals.series and not firing and loss.mean(_LASTING_STEPS) < line:
            return None  # and one of them costs without limit, so that a few small batches in a row may be far off
        # A spike that passes is a warning.
        far_past = trailing(loss, lambda value: value > _FAR_PAST * line)
        is_grave = far_past >= _LASTING_RECORDS and far_past * loss.steps_per_record() >= _LASTING_STEPS
        text = f"The loss rose from {number(change.before)} to {number(change.after)}"
        severity: Severity = "critical" if is_grave else "warning"
        return change.finding(severity, text)


class LossZero(Rule, frozen=True):
    name = "loss_zero"
    precedence = 40
    stop_records = 10
    fires_when = "A supervised loss is stuck at exactly 0."
    needs = ("loss",)
    advice = (
        "Check that the labels are not all masked or cut off. The Hugging Face Trainer also prints a NaN loss as 0."
    )
    grouping = "cause"

    records: Records = 8

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return away_from_zero(series) if series.trend else ALWAYS_CALM

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        loss = run.signals.get("loss")
        if loss is None or loss.values[-1] != 0 or not is_supervised(run):
            return None
        streak = Streak.of(loss, lambda value: value == 0)
        before = loss.values[max(streak.past - FEW, 0) : streak.past]
        is_sudden = len(before) == FEW and min(before) > _ROUNDS_TO_ZERO
        if streak.length < (min(FEW, self.records) if is_sudden else self.records):
            return None
        if is_sudden:
            return Finding("critical", f"The loss dropped from {number(before[-1])} to exactly 0", streak.onset_step)
        has_learned = loss.high() > _NEGLIGIBLE_LOSS and streak.past >= FEW and firing is None
        if has_learned or (firing and firing.severity == "info"):
            advice = "The data is fitted perfectly, so further steps teach nothing."
            return Finding("info", "The loss has come down to 0", streak.onset_step, advice=advice)
        # An RL loss is 0 too, and a log that holds nothing else may be of either kind.
        is_grave = streak.past > 0 and streak.length >= 2 * self.records
        return Finding("critical" if is_grave else "warning", "The loss is stuck at exactly 0", streak.onset_step)


class LikelihoodCollapse(Rule, frozen=True):
    name = "likelihood_collapse"
    precedence = 120
    stop_records = 25
    fires_when = "In DPO and its kin, the chosen answers' reward plunges: the model is unlearning them too."
    needs = ("chosen_reward",)
    advice = "Add an SFT term on the chosen answers, raise beta or lower the learning rate, and read some generations."

    drop: Positive = 10.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(-self.drop)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        chosen = run.signals.get("chosen_reward")
        if chosen is None or (chosen.values[-1] > -self.drop and not firing):
            return None
        # DPO's reward starts at 0. With no reference model it starts lower, and moves in proportion.
        start = min(start_of(chosen), 0.0)
        drop = max(self.drop, -2 * start)
        if (change := watch(chosen, start - drop, firing)) is None:
            return None
        text = f"The chosen answers' reward fell from {number(change.before)} to {number(change.after)}"
        severity: Severity = "critical" if change.after < start - 2 * drop else "warning"
        return change.finding(severity, text)


class ValueDivergence(Rule, frozen=True):
    name = "value_divergence"
    precedence = 130
    fires_when = "PPO's value loss rises to many times its best level, and past where it began."
    needs = ("value_loss",)
    advice = "Lower the critic's learning rate, and check the scale of the rewards and the value clipping."

    factor: Factor = 10.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (best := best_of(series)) is None else below(self.factor * best)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        loss = run.signals.get("value_loss")
        if loss is None or (best := best_of(loss)) is None:
            return None
        # A critic that met only zeros has a tiny loss, which rightly grows once rewards are found.
        line = max(self.factor * best, 2 * start_of(loss), _NEGLIGIBLE_LOSS * self.factor)
        if (change := watch(loss, line, firing)) is None:
            return None
        text = f"The value loss rose from {number(change.before)} to {number(change.after)}"
        severity: Severity = "critical" if reward_trend(run) == "fell" else "warning"
        return change.finding(severity, text)


_LUCK_SIGMAS = 4.0  # the best of many noisy evaluations is a lucky one
_EVALUATIONS_A_SIGMA = 20  # and it is the luckier, the more there have been
_NEGLIGIBLE_RISE = 0.01
_BEGUN_SHARE = 0.25  # of the whole fall


def _regression(run: RunState, series: Series, evaluations: int, margin: float, firing: Alert | None) -> str | None:
    """Say how the latest `evaluations` are all worse than the best by `margin`, if noise cannot explain it."""
    assert series.trend is not None
    scale = series.trend.scale
    heights = scale.heights(series.values)
    best = max(heights)
    if max(heights[-evaluations:]) >= best - upper_line(margin, firing):
        return None
    # Evaluations are far enough apart for a trend to pass as noise, so second differences measure it.
    noise = robust_noise([after - before for before, after in pairwise(heights)]) / math.sqrt(3)
    is_plain = max(heights[-evaluations:]) < best - (_LUCK_SIGMAS + len(heights) / _EVALUATIONS_A_SIGMA) * noise
    if not (firing or is_plain or find_change(series, scale.value(best - margin))):
        return None
    step, streak = (
        series.steps[heights.index(best)],
        trailing(series, lambda value: scale.height(value) < best - margin / 2),
    )
    return (
        f"from its best, {number(scale.value(best))} at step {step}, "
        f"to {number(series.values[-1])}, and has been worse for {counted(streak, 'evaluation')}"
    )


def _finding(text: str, series: Series, best: float) -> Finding:
    """Make the finding. The fault lies after the best evaluation, and shows at the first that is clearly worse."""
    place = series.values.index(best)
    fall = abs(series.values[-1] - best)
    worse = trailing(series, lambda value: abs(value - best) > _BEGUN_SHARE * fall)
    onset = series.steps[min(max(place + 1, len(series.steps) - worse), len(series.steps) - 1)]
    return Finding("warning", text, onset, replaces_text=True, last_good_step=series.steps[place])


class ValidationRegression(Rule, frozen=True):
    name = "validation_regression"
    precedence = 250
    fires_when = "Several evaluations in a row score under the best, beyond noise."
    needs: ClassVar[tuple[str, ...]] = ("validation",)
    advice = "The policy may be overfitting or gaming the reward: go back to the best evaluation."
    topics = ("validation",)
    clear_records = 0

    evaluations: Records = 3
    fall: Share = 0.1

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        score = run.signals.get("validation")
        if score is None or score.count <= self.evaluations + 1:
            return None
        best = max(score.values)
        margin = self.fall * max(abs(best), best - score.low())
        if (how := _regression(run, score, self.evaluations, margin, firing)) is None:
            return None
        reward, best_step = run.signals.get("reward"), score.steps[score.values.index(best)]
        if reward is None or reward_trend(run) != "rose":
            return _finding(f"Validation fell {how}", score, best)
        then = reward.values[: bisect_right(reward.steps, best_step)][-KNOWN_PAST:] or [start_of(reward)]
        before, now = sum(then) / len(then), reward.mean(KNOWN_PAST)
        rose = f"Training reward rose from {number(before if before < now else start_of(reward))} to {number(now)}"
        return _finding(f"{rose} while validation fell {how}", score, best)


class Overfitting(Rule, frozen=True):
    name = "overfitting"
    precedence = 260
    fires_when = "In supervised training, the validation loss climbs away from its best."
    needs = ("validation_loss",)
    advice = "Go back to the best evaluation, and train for fewer epochs or on more data."
    topics = ("validation",)
    clear_records = 0

    evaluations: Records = 2
    rise: Share = 0.15

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        loss = run.signals.get("validation_loss")
        if loss is None or loss.count <= self.evaluations or not is_supervised(run):
            return None
        best = min(loss.values)
        margin = max(self.rise * best, _NEGLIGIBLE_RISE)
        if (how := _regression(run, loss, self.evaluations, margin, firing)) is None:
            return None
        training = run.signals["loss"]
        has_fitted = training.mean(KNOWN_PAST) < start_of(training)
        text = f"The validation loss rose {how}{' while the training loss fell' if has_fitted else ''}"
        return _finding(text, loss, best)


RULES = (LossZero, LossDivergence, LikelihoodCollapse, ValueDivergence, ValidationRegression, Overfitting)

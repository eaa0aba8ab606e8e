"""Rules about evaluations that get worse."""

import math
from itertools import pairwise

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import Records, Rule, Share
from rollwatch.processors.rules.change import find_change, start_of
from rollwatch.processors.rules.progress import is_supervised, reward_trend
from rollwatch.processors.rules.streaks import KNOWN_PAST, trailing
from rollwatch.processors.state import RunState
from rollwatch.processors.windows.series import Series
from rollwatch.processors.windows.trend import robust_noise
from rollwatch.processors.wording import counted, number

_LUCK_SIGMAS = 4.0  # the best of many noisy evaluations is a lucky one
_NEGLIGIBLE_LOSS = 0.01


def _regression(run: RunState, series: Series, evaluations: int, margin: float, firing: Alert | None) -> str | None:
    """Says how the latest `evaluations` are all worse than the best by `margin`, if noise cannot explain it."""
    assert series.trend is not None
    scale = series.trend.scale
    heights = scale.heights(series.values)
    best = max(heights)
    if max(heights[-evaluations:]) >= best - (margin / 2 if firing else margin):
        return None
    # Evaluations are far enough apart for a trend to pass as noise, so second differences measure it.
    noise = robust_noise([after - before for before, after in pairwise(heights)]) / math.sqrt(3)
    is_plain = max(heights[-evaluations:]) < best - _LUCK_SIGMAS * noise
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
    """The fault lies somewhere after the best evaluation, and shows at the next."""
    place = series.values.index(best)
    onset = series.steps[min(place + 1, len(series.steps) - 1)]
    return Finding("warning", text, onset, replaces_text=True, last_good_step=series.steps[place])


class ValidationRegression(Rule, frozen=True):
    name = "validation_regression"
    fires_when = "Several evaluations in a row score under the best, beyond noise."
    needs = ("validation",)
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
        text = f"Validation fell {how}{' while training reward rose' if reward_trend(run) == 'rose' else ''}"
        return _finding(text, score, best)


class Overfitting(Rule, frozen=True):
    name = "overfitting"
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
        margin = max(self.rise * best, _NEGLIGIBLE_LOSS)
        if (how := _regression(run, loss, self.evaluations, margin, firing)) is None:
            return None
        training = run.signals["loss"]
        has_fitted = training.mean(KNOWN_PAST) < start_of(training)
        text = f"The validation loss rose {how}{' while the training loss fell' if has_fitted else ''}"
        return _finding(text, loss, best)

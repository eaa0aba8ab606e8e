"""Rules about progress that is lost: within an attempt, and from one attempt to the next."""

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
from rollwatch.processors.rules.base import ALWAYS_CALM, NEVER_CALM, Band, Rule, Share, above
from rollwatch.processors.rules.change import SIGMAS, Change, find_change, follow_change, may_have_changed
from rollwatch.processors.rules.progress import (
    fall_that_matters,
    gain_of,
    harms_the_run,
    has_small_batches,
    is_supervised,
    sample_spread,
)
from rollwatch.processors.rules.rewards import title_of
from rollwatch.processors.rules.streaks import KNOWN_PAST
from rollwatch.processors.state import RunState
from rollwatch.processors.windows.series import Series
from rollwatch.processors.windows.trend import Level, robust_noise
from rollwatch.processors.wording import number

_SIGMAS_AFTER_A_GAIN = 4.0
_PLAIN_FALL = 3.0  # times the noise of one record: a fall that anyone sees in the raw curve
_PLAIN_FALL_ALONE = 8.0  # the same where noise is all that there is to measure it by
_SMALL_FALL = 0.25  # of the spread of single rewards; for right-or-wrong rewards, about ten points
_LARGE_FALL = 0.8
_RESUME_RECORDS = range(3, 13)  # later than this, a low level is no longer the resume's doing


class RewardCollapse(Rule, frozen=True):
    name = "reward_collapse"
    fires_when = "The reward or a component gives back much of what it had gained, suddenly or slowly."
    needs = ("reward",)
    advice = "Read recent completions, and check what changed at the onset: data, reward function or learning rate."

    fall: Share = 0.4

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        if series.trend is None or (best := series.trend.best) is None:
            return ALWAYS_CALM
        is_component = name != "reward" and run.signals.get("reward") is not None
        spread = run.signals.get("reward_std")
        least = _SMALL_FALL * (1 + is_component) * spread.opening if spread and spread.has_opened else 0.0
        return above(best.height - max(self._own_margin(series, is_component=is_component), least))

    def is_roused(self, series: Series) -> bool:
        """Even a slow fall has its latest two values low every so often, so the other records can be skipped."""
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
        return self._finding(run, name, change)

    def _followed(self, run: RunState, name: str, before: float, firing: Alert) -> Finding | None:
        series = run.signals[name]
        if series.trend is None or series.trend.best is None:
            return None
        change = follow_change(series, before, before - self._margin(run, name), firing.onset_step)
        return self._finding(run, name, change) if change else None

    @staticmethod
    def _sigmas(series: Series, name: str) -> float:
        """After a sure gain the line itself lies well outside the noise, so less further evidence is needed."""
        return _SIGMAS_AFTER_A_GAIN if name == "reward" and gain_of(series) else SIGMAS

    def _margin(self, run: RunState, name: str) -> float:
        """A component must fall by enough to matter to the total, and for itself by more, as it may be traded away."""
        series, total = run.signals[name], run.signals.get("reward")
        least = _SMALL_FALL * sample_spread(run)
        if name != "reward" and total is not None:
            return max(self._own_margin(series, is_component=True), 2 * least, self.fall * gain_of(total))
        return max(self._own_margin(series, is_component=False), least)

    def _own_margin(self, series: Series, *, is_component: bool) -> float:
        assert series.trend is not None and series.trend.best is not None
        margin = fall_that_matters(series, self.fall)
        if is_component:
            return 2 * margin
        # A quick start can be most of the gain, so in a calm run half the usual share is reason to warn.
        return min(margin, max(fall_that_matters(series, self.fall / 2), _PLAIN_FALL_ALONE * series.trend.best.noise))

    def _finding(self, run: RunState, name: str, change: Change) -> Finding:
        fall = change.before - change.after
        text = f"{title_of(name)} fell from {number(change.before)} to {number(change.after)}"
        if name != "reward" and (total := run.signals.mean("reward", 3)) is not None:
            text += f", with the total at {number(total)}"
        is_harmless = name != "reward" and (
            run.signals[name].high() < 0 or not harms_the_run(run, name, change.onset_step)
        )
        series = run.signals[name]
        # A few hard prompts in a row can look like a collapse, so with small batches it must last.
        may_pass = change.onset_step > series.step_of(KNOWN_PAST) and has_small_batches(run)
        is_grave = self._is_grave(run, series, fall) and not (is_harmless or may_pass)
        severity: Severity = "critical" if is_grave else "warning"
        return change.finding(severity, text, name)

    def _is_grave(self, run: RunState, series: Series, fall: float) -> bool:
        """Most of what was learned is gone, and that is a lot by the run's own measures."""
        assert series.trend is not None and series.trend.best is not None
        gain, noise, spread = gain_of(series), series.trend.best.noise, sample_spread(run)
        if fall < (1 + self.fall) / 2 * gain:
            return False
        if spread:
            return fall >= _LARGE_FALL * spread and fall >= (noise if gain else _PLAIN_FALL * noise)
        return fall >= (_PLAIN_FALL if gain >= _PLAIN_FALL * noise else _PLAIN_FALL_ALONE) * noise


class ResumeRegression(Rule, frozen=True):
    name = "resume_regression"
    fires_when = "A resumed run comes back far worse than it was at its checkpoint."
    needs = ("reward", "loss")
    advice = "Check that the checkpoint's weights were loaded, by the sampler too, and that the data is the same."
    grouping = "cause"

    fall: Share = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        is_early = series.count < _RESUME_RECORDS.stop and name in self.needs
        return (
            NEVER_CALM if is_early and series.trend and len(series.trend.before(series.steps[0])) >= 3 else ALWAYS_CALM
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
        if len(earlier) < 3:
            return None  # it began again from scratch, or had no time to learn
        start, saved = earlier[0], Level.pooled(earlier[-2:])
        heights = scale.heights(series.values)
        now = Level.of(heights, resumed_at, max(saved.noise, robust_noise(heights)))
        line = saved.height - max(self.fall * (saved.height - start.height), _PLAIN_FALL * saved.noise)
        if max(heights[:3]) >= line or saved.height - now.height <= SIGMAS * now.error_from(saved):
            return None
        return Change(scale.value(saved.height), scale.value(now.height), resumed_at)

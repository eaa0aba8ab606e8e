"""Rules about the updates to the policy: gradients, KL, entropy and the learning rate."""

import math
from bisect import bisect
from statistics import median

from msgspec.structs import replace

from rollwatch.processors import limits
from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    NEVER_CALM,
    Band,
    Positive,
    Records,
    Rule,
    above,
    below,
)
from rollwatch.processors.rules.progress import reward_trend
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.levels import (
    ORDER_OF_MAGNITUDE,
    baseline,
    count_needed,
    lower_line,
    spell_of,
    upper_line,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, TWICE, trailing
from rollwatch.processors.wording import number

_SCALER_STEPS = 4  # a float16 loss scaler overflows on so many first steps by design
_BACK_TO_THE_START = 1.5  # times the first entropy; a climb back to where it began is a recovery
_FAR_OVER, _GRAVELY_OVER = 2.0, 3.0  # times the line
_LASTING_RECORDS = 5
_HUGE_SPIKE = 100.0  # times the line
_USUAL_GRADIENT_QUANTILE = 0.8  # tied batches have next to no gradient, so the baseline is what the others have
_SMALLEST_BURST = 10.0  # gradients are clipped at about 1
_ROOM_FOR_LOWS = 1.25
_SPIKE_MEMORY_RECORDS = 50
_ABSURD_KL = 1000.0  # too high for any run, even one that has never been lower
_SPIKES_RECUR_RECORDS = 1000  # an unstable run spikes every few hundred records, from one cause
_FAR_DRIFT = 25.0  # times the floor; PPO sums KL over an answer, and healthy runs reach 10 or 20
_HUGE_LOSS = 10.0  # a policy loss is of order 1 at most
_MOST_TOKEN_ENTROPY = 13.0  # of a uniform choice among 400,000 tokens
_ROUNDS_TO_ZERO, _DECIMALS_PRINTED = 5e-5, 4
_PATIENCE_WITH_ROUNDING = 4  # times `records`
_SCHEDULE_TAIL, _LONGEST_TAIL_RECORDS = 0.05, 100
_NO_KL_YET = 0.01  # any KL is many times this
_NO_GRADIENT = 0.01  # what is left when every group is tied
_SMOOTH_FACTOR = 2.0  # a KL that grows smoothly stays within this of its recent median
_MILD_ENTROPY = 1.0  # a run that explores more as it learns levels off under this


class NonFinite(Rule, frozen=True):
    name = "non_finite"
    precedence = 10
    stop_records = 5
    fires_when = "The gradient or a loss is NaN or infinite more than once, or once just before the run dies."
    needs = ("grad_norm", "loss", "value_loss")
    advice = "Go back to before the onset, and check the precision, the learning rate and the batch at the onset."
    topics = ("record", "life")
    grouping = "cause"

    within_records: Records = 20

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        for name, title in (
            ("grad_norm", "The gradient norm"),
            ("loss", "The loss"),
            ("value_loss", "The critic's loss"),
        ):
            series = run.signals.series.get(name)
            if series is None or not series.gaps:
                continue
            streak = series.gap_streak
            if streak and run.life.state == "crashed":
                return Finding("critical", f"{title} was NaN or infinite just before the run died", series.gap_since)
            warming_up = name == "grad_norm" and not series.count and streak <= _SCALER_STEPS
            if streak >= TWICE and not warming_up:
                return Finding("critical", f"{title} is NaN or infinite at every step", series.gap_since)
            scaler_steps = sum(place == position for place, position in enumerate(series.gaps[:_SCALER_STEPS], 1))
            recent = min(series.recent_gaps(self.within_records), series.gap_count - scaler_steps)
            if recent >= TWICE and (streak or firing):
                text = f"{title} was NaN or infinite in {recent} of the last {self.within_records} records"
                return Finding("warning", text, series.gap_since)
        return None


def _near_lowest(series: Series, factor: float, floor: float) -> Band:
    """Return a band in which no value is both over `floor` and `factor` times another, even as new lows come."""
    lowest = series.low() / _ROOM_FOR_LOWS
    return (lowest, factor * lowest) if factor * lowest > floor else below(floor)


def _entropy_per_token(run: RunState) -> Series | None:
    """Return the entropy per token. verl can sum it over each answer, and then it grows with their length."""
    entropy, length = run.signals.get("entropy"), run.signals.get("length")
    if entropy is None or length is None or entropy.opening <= _MOST_TOKEN_ENTROPY:
        return entropy
    lengths = (length.values[max(bisect(length.steps, step) - 1, 0)] for step in entropy.steps)  # either may skip steps
    values = [total / max(tokens, 1) for total, tokens in zip(entropy.values, lengths, strict=True)]
    return replace(entropy, values=values, settled_opening=entropy.opening / max(length.opening, 1))


class EntropyExplosion(Rule, frozen=True):
    name = "entropy_explosion"
    precedence = 90
    fires_when = "Entropy passes both a multiple of its baseline and a fixed rise over it."
    needs = ("entropy",)
    advice = "The policy is turning to noise: lower the learning rate or the entropy bonus, and check the clipping."

    factor: Positive = 3.0
    rise: Positive = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return NEVER_CALM if series.high() > _MOST_TOKEN_ENTROPY else _near_lowest(series, self.factor, self.rise)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        entropy = _entropy_per_token(run)
        if entropy is None or (now := entropy.values[-1]) <= self.rise or entropy.count <= FEW:
            return None
        usual = baseline(entropy, firing, TWICE) or 0.0
        usual = usual if firing else min(usual, entropy.opening)  # a slow climb takes the baseline up with it
        first = entropy.values[0] if entropy.count == len(entropy.values) else entropy.opening
        line = max(self.factor * usual, usual + self.rise, _BACK_TO_THE_START * first)
        streak = trailing(entropy, lambda value: value > upper_line(line, firing, usual))
        if streak < (TWICE if now > _FAR_OVER * line else FEW):
            return None
        trend = reward_trend(run)
        if trend == "rose" and entropy.mean(FEW) < _MILD_ENTROPY:
            return None
        grave = trend == "fell" or min(entropy.values[-FEW:]) > _GRAVELY_OVER * line
        text = f"Entropy rose to {number(now)} (baseline {number(usual)})"
        return Finding("critical" if grave else "warning", text, entropy.step_of(streak), usual)


class EntropyCollapse(Rule, frozen=True):
    name = "entropy_collapse"
    precedence = 240
    fires_when = "Entropy is near zero while reward does not improve. A note, unless reward has fallen."
    needs = ("entropy",)
    advice = "The policy has stopped exploring: consider a higher temperature, an entropy bonus or a KL penalty."

    floor: Positive = 0.01

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(self.floor)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        entropy = run.signals.get("entropy")
        limit = lower_line(self.floor, firing)
        if entropy is None or entropy.values[-1] >= limit:
            return None
        streak = trailing(entropy, lambda value: value < limit)
        # A trainer that does not measure entropy logs a constant 0.
        if streak < _LASTING_RECORDS or entropy.high() <= 0 or (trend := reward_trend(run)) in ("rose", None):
            return None
        text = f"Entropy is down to {number(entropy.values[-1])}"
        return Finding("warning" if trend == "fell" else "info", text, entropy.step_of(streak))


def _spikes(series: Series, line: float) -> list[int]:
    """Return the steps at which the series lately passed `line`."""
    recent = zip(series.steps[-_SPIKE_MEMORY_RECORDS:], series.values[-_SPIKE_MEMORY_RECORDS:], strict=True)
    return [step for step, value in recent if value > line]


def _burst(title: str, series: Series, usual: float, steps: list[int], line: float) -> str:
    span = min(series.count, _SPIKE_MEMORY_RECORDS)
    peak, compared = max(series.values[-span:]), f" (baseline {number(usual)})" if usual < line else ""
    return f"{title} reached {number(peak)}{compared}, spiking in {len(steps)} of the last {span} records"


class KlBlowup(Rule, frozen=True):
    name = "kl_blowup"
    precedence = 100
    fires_when = "KL is orders of magnitude over its baseline more than once, or keeps overflowing into a huge loss."
    needs = ("kl",)
    advice = "Lower the learning rate or raise the KL coefficient, and check the gradient clipping."
    relapse_records = _SPIKES_RECUR_RECORDS

    factor: Positive = 50.0
    floor: Positive = 2.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return NEVER_CALM if series.recent_gaps(KNOWN_PAST) else below(self.floor)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        kl = run.signals.series["kl"]
        if kl.gap_count and (overflow := self._overflow(run, kl)):
            return overflow
        if not kl.count or (kl.values[-1] <= self.floor and not firing):
            return None
        if (usual := self._baseline(run, kl, firing)) is None:
            return None
        line = max(min(self.factor * usual, _ABSURD_KL), self.floor * (ORDER_OF_MAGNITUDE if usual < _NO_KL_YET else 1))
        steps = _spikes(kl, line)
        # Two modest spikes happen in healthy runs; two of which one is huge do not.
        huge = max(kl.values[-_SPIKE_MEMORY_RECORDS:]) > _HUGE_SPIKE * line
        if len(steps) < (TWICE if huge or firing else FEW):
            return None
        trend, text = reward_trend(run), _burst("KL", kl, usual, steps, line)
        if (huge and len(steps) >= FEW) or trend == "fell":
            return Finding("critical", text, steps[0], usual)
        is_smooth = max(latest := kl.values[-KNOWN_PAST:]) < min(
            _SMOOTH_FACTOR * median(latest), _FAR_DRIFT * self.floor
        )
        is_harmless = not huge and trend == "rose" and (len(steps) < KNOWN_PAST or is_smooth)
        return Finding("info" if is_harmless else "warning", text, steps[0], usual)

    def _baseline(self, run: RunState, kl: Series, firing: Alert | None) -> float | None:
        """Return the usual KL. A slow climb takes the recent baseline with it, which is harmless while reward rises."""
        usual, lately = (
            baseline(kl, firing, min(spell_of(kl), len(kl.values) - 1) or 1),
            min(kl.values[-_LASTING_RECORDS:]),
        )
        has_drifted = not firing and kl.count > 2 * KNOWN_PAST and lately > self.floor
        if usual is not None and has_drifted and (lately > _FAR_DRIFT * self.floor or reward_trend(run) != "rose"):
            return min(usual, max(kl.opening, 0.0))
        return usual

    @staticmethod
    def _overflow(run: RunState, kl: Series) -> Finding | None:
        """Find a KL term too large to print: NaN beside a huge loss. NaN in KL alone is harmless."""
        loss, gaps = run.signals.get("loss"), kl.recent_gaps(KNOWN_PAST)
        if loss is None or gaps < FEW or (usual := median(map(abs, loss.values[-KNOWN_PAST:]))) < _HUGE_LOSS:
            return None
        records = min(kl.count + kl.gap_count, KNOWN_PAST)
        text = (
            f"KL was NaN or infinite in {gaps} of the last {records} records, while the loss is about {number(usual)}"
        )
        return Finding("warning", text, loss.step_of(records))


def _was_mostly_tied(run: RunState) -> bool:
    tied = run.signals.get("tied") or run.signals.get("all_tied")
    return tied is not None and median(tied.values) >= 1


class GradientBurst(Rule, frozen=True):
    name = "gradient_burst"
    precedence = 210
    fires_when = "The gradient norm is orders of magnitude over its baseline, again and again."
    needs = ("grad_norm",)
    advice = "Check the gradient clipping and the learning rate, and look at the batches where it spikes."
    relapse_records = _SPIKES_RECUR_RECORDS

    factor: Positive = 100.0
    spikes: Records = 3

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return _near_lowest(series, self.factor, 1.0)

    def is_roused(self, series: Series) -> bool:
        return max(series.values[-_SPIKE_MEMORY_RECORDS:]) > _SMALLEST_BURST

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        gradient = run.signals.get("grad_norm")
        if gradient is None or (gradient.values[-1] <= 1 and not firing):
            return None
        if not firing and gradient.values[-1] <= self.factor * min(gradient.values[-KNOWN_PAST:]):
            return None
        usual = baseline(gradient, firing, spell_of(gradient), _USUAL_GRADIENT_QUANTILE)
        if usual is not None and usual < _NO_GRADIENT and _was_mostly_tied(run):
            untied = [value for value in gradient.values[:-1] if value >= _NO_GRADIENT]
            usual = median(untied) if len(untied) >= FEW else None
        if not usual:
            return None
        line = max(
            self.factor * usual, ORDER_OF_MAGNITUDE * min(gradient.opening, self.factor * usual), _SMALLEST_BURST
        )
        steps = _spikes(gradient, line)
        if len(steps) < (min(TWICE, self.spikes) if firing else self.spikes):
            return None
        text = _burst("The gradient norm", gradient, usual, steps, line)
        return Finding("critical" if reward_trend(run) == "fell" else "warning", text, steps[0], usual)


class KlNegative(Rule, frozen=True):
    name = "kl_negative"
    precedence = 105
    fires_when = "KL stays far below 0, so that its penalty pays the policy."
    needs = ("kl",)
    advice = (
        "Sample from the plain distribution: top-k, top-p, a minimum length and forced EOS all bias the estimate. "
        "Or use an estimator that cannot be negative, such as k3."
    )

    depth: Positive = 2.0

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(-self.depth)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        kl, line = run.signals.get("kl"), -upper_line(self.depth, firing)
        if kl is None or trailing(kl, lambda value: value <= line) < count_needed(_LASTING_RECORDS, firing):
            return None
        text = f"KL has gone negative, to {number(kl.mean(FEW))}, so its penalty now pays"
        return Finding("warning", text, kl.step_of(trailing(kl, lambda value: value < line / 2)), replaces_text=True)


class LearningRateZero(Rule, frozen=True):
    name = "learning_rate_zero"
    precedence = 45
    stop_records = 10
    fires_when = "The learning rate stays 0, and the rest of the log agrees that nothing is being updated."
    needs = ("learning_rate",)
    advice = "Check the schedule's total steps, and whether a resume or an offset has wound it to its end."
    grouping = "cause"

    records: Records = 10

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        if series.values[-1] or series.count < limits.WINDOW_VALUES or any(series.values):
            return above(0)
        return below(math.ulp(0))  # a whole window of zeros has been judged

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        rate, kl = run.signals.get("learning_rate"), run.signals.get("kl")
        if rate is None or rate.values[-1]:
            return None
        streak = trailing(rate, lambda value: value == 0)
        if firing:
            return Finding(firing.severity, firing.text, firing.onset_step)
        # A schedule's last steps round to 0, and a long run has more of them.
        tail = min(_SCHEDULE_TAIL * (rate.count - streak), _LONGEST_TAIL_RECORDS)
        if not max(self.records, tail) <= streak < limits.WINDOW_VALUES:
            return None
        was_printed_small = any(0 < value < _ROUNDS_TO_ZERO for value in rate.values)
        is_still = kl is not None and kl.count >= streak and len(set(kl.values[-streak:])) == 1
        # Older verl and SkyRL print 1e-6 as 0, and a small KL with it.
        is_exact = any(
            value != round(value, _DECIMALS_PRINTED) for value in _latest(run, "grad_norm", "entropy", "loss")
        )
        has_waited = streak >= _PATIENCE_WITH_ROUNDING * self.records and reward_trend(run) == "flat"
        if was_printed_small or (is_still and is_exact):
            return Finding("critical", "The learning rate is 0, so the weights are not updated", rate.step_of(streak))
        if has_waited and (is_still or (is_exact and kl is None)):
            advice = f"The log may only be rounding it, so look at the config first. {self.advice}"
            text = "The learning rate is logged as 0, and nothing shows that the weights change"
            return Finding("warning", text, rate.step_of(streak), advice=advice)
        return None


def _latest(run: RunState, *names: str) -> list[float]:
    return [value for name in names if (series := run.signals.get(name)) for value in series.values[-FEW:]]


RULES = (NonFinite, EntropyExplosion, KlBlowup, KlNegative, LearningRateZero, GradientBurst, EntropyCollapse)

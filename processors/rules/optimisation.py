"""Rules about the optimiser and the sampler."""

from statistics import median

from msgspec.structs import replace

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
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, trailing
from rollwatch.processors.wording import number

_TWICE = 2  # once may be an accident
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
_MILD_ENTROPY = 1.0  # a run that explores more as it learns levels off under this


class NonFinite(Rule, frozen=True):
    name = "non_finite"
    precedence = 10
    fires_when = "The gradient or the loss is NaN or infinite more than once, or once just before the run dies."
    needs = ("grad_norm", "loss")
    advice = "Go back to before the onset, and check the precision, the learning rate and the batch at the onset."
    topics = ("record", "life")
    grouping = "cause"

    within_records: Records = 20

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        for name, title in (("grad_norm", "The gradient norm"), ("loss", "The loss")):
            series = run.signals.series.get(name)
            if series is None or not series.gaps:
                continue
            streak = series.gap_streak
            if streak and run.life.state == "crashed":
                return Finding("critical", f"{title} was NaN or infinite just before the run died", series.gap_since)
            warming_up = name == "grad_norm" and not series.count and streak <= _SCALER_STEPS
            if streak >= _TWICE and not warming_up:
                return Finding("critical", f"{title} is NaN or infinite at every step", series.gap_since)
            scaler_steps = sum(place == position for place, position in enumerate(series.gaps[:_SCALER_STEPS], 1))
            recent = min(series.recent_gaps(self.within_records), series.gap_count - scaler_steps)
            if recent >= _TWICE and (streak or firing):
                text = f"{title} was NaN or infinite in {recent} of the last {self.within_records} records"
                return Finding("warning", text, series.gap_since)
        return None


def _near_lowest(series: Series, factor: float, floor: float) -> Band:
    """Return a band in which no value is both over `floor` and `factor` times another, even as new lows come."""
    lowest = series.low() / _ROOM_FOR_LOWS
    return (lowest, factor * lowest) if factor * lowest > floor else below(floor)


def _entropy_per_token(run: RunState) -> Series | None:
    """verl can sum entropy over each answer, and then it grows with their length."""
    entropy, length = run.signals.get("entropy"), run.signals.get("length")
    if entropy is None or length is None or entropy.opening <= _MOST_TOKEN_ENTROPY:
        return entropy
    pairs = zip(reversed(entropy.values), reversed(length.values), strict=False)
    values = [total / max(tokens, 1) for total, tokens in pairs][::-1]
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
        usual = baseline(entropy, firing, _TWICE) or 0.0
        usual = usual if firing else min(usual, entropy.opening)  # a slow climb takes the baseline up with it
        first = entropy.values[0] if entropy.count == len(entropy.values) else entropy.opening
        line = max(self.factor * usual, usual + self.rise, _BACK_TO_THE_START * first)
        streak = trailing(entropy, lambda value: value > upper_line(line, firing, usual))
        if streak < (_TWICE if now > _FAR_OVER * line else FEW):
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
    """The steps at which the series lately passed `line`."""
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
        line = max(min(self.factor * usual, _ABSURD_KL), self.floor)
        steps = _spikes(kl, line)
        # Two modest spikes happen in healthy runs; two of which one is huge do not.
        huge = max(kl.values[-_SPIKE_MEMORY_RECORDS:]) > _HUGE_SPIKE * line
        if len(steps) < (_TWICE if huge or firing else FEW):
            return None
        trend, text = reward_trend(run), _burst("KL", kl, usual, steps, line)
        if (huge and len(steps) >= FEW) or trend == "fell":
            return Finding("critical", text, steps[0], usual)
        is_harmless = not huge and trend == "rose" and len(steps) < KNOWN_PAST
        return Finding("info" if is_harmless else "warning", text, steps[0], usual)

    def _baseline(self, run: RunState, kl: Series, firing: Alert | None) -> float | None:
        """A slow climb takes the recent baseline up with it. That is harmless while reward rises."""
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
        """NaN in KL alone is harmless. Beside a huge loss, it is a KL term too large to print."""
        loss, gaps = run.signals.get("loss"), kl.recent_gaps(KNOWN_PAST)
        if loss is None or gaps < FEW or (usual := median(map(abs, loss.values[-KNOWN_PAST:]))) < _HUGE_LOSS:
            return None
        records = min(kl.count + kl.gap_count, KNOWN_PAST)
        text = (
            f"KL was NaN or infinite in {gaps} of the last {records} records, while the loss is about {number(usual)}"
        )
        return Finding("warning", text, loss.step_of(records))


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
        if not usual:
            return None
        line = max(
            self.factor * usual, ORDER_OF_MAGNITUDE * min(gradient.opening, self.factor * usual), _SMALLEST_BURST
        )
        steps = _spikes(gradient, line)
        if len(steps) < (min(_TWICE, self.spikes) if firing else self.spikes):
            return None
        text = _burst("The gradient norm", gradient, usual, steps, line)
        return Finding("critical" if reward_trend(run) == "fell" else "warning", text, steps[0], usual)


class SamplerMismatch(Rule, frozen=True):
    name = "sampler_mismatch"
    precedence = 220
    fires_when = "The sampler's probabilities drift from the trainer's, or the importance ratio is far from 1."
    needs = ("sampler_gap", "importance_ratio")
    advice = "Check that the inference engine gets fresh weights, and uses the same precision and temperature."

    gap: Positive = 0.01
    ratio: Positive = 2.0
    records: Records = 5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.gap) if name == "sampler_gap" else (1 / self.ratio, self.ratio)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        needed = count_needed(self.records, firing)
        gap, ratio = run.signals.get("sampler_gap"), run.signals.get("importance_ratio")
        if gap and (streak := trailing(gap, lambda value: value > self.gap)) >= needed:
            text = f"Sampler and trainer probabilities differ by {number(gap.mean(streak))} on average"
            return Finding("warning", text, gap.step_of(streak))
        if ratio and (streak := trailing(ratio, lambda value: not 1 / self.ratio <= value <= self.ratio)) >= needed:
            text = f"The mean importance ratio is {number(ratio.mean(streak))}, where 1 is expected"
            return Finding("warning", text, ratio.step_of(streak))
        return None


RULES = (NonFinite, EntropyExplosion, KlBlowup, GradientBurst, SamplerMismatch, EntropyCollapse)

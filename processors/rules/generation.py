"""Rules about the figures logged for the answers, from length to routing. `answers.py` judges their text."""

import math

from msgspec.structs import replace

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
from rollwatch.processors.key_mapping.layout import layout_of
from rollwatch.processors.rules.base import (
    ALWAYS_CALM,
    Band,
    Positive,
    Records,
    Rule,
    Share,
    above,
    below,
)
from rollwatch.processors.rules.progress import has_small_batches, reward_trend, shift
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import best_of, watch
from rollwatch.processors.statistics.levels import (
    ORDER_OF_MAGNITUDE,
    baseline,
    lower_line,
    upper_line,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, KNOWN_PAST, TWICE, Streak, trailing
from rollwatch.processors.statistics.trend import noise, robust_noise
from rollwatch.processors.trimode.diagnostics import ALL_RANKS_PREFIX, RANK_ZERO_PREFIX
from rollwatch.processors.wording import counted, number, percent

_ROOM_FOR_AN_ANSWER_TOKENS = 2.0
_SHORT_TASK_FACTOR = 3  # times `tokens`; under this, the task's answers were always short
_SHRUNK_SHARE = 0.25  # of the usual length, under which a collapse has begun
_MOST = 0.5
_NEARLY_ALL, _ALL = 0.95, 0.99
_EARLY_RECORDS = 5  # until then, only a share that is nearly all counts
_LASTING_MAJORITY = 0.8  # of `share`, which is enough once it has lasted
_CALM_SHARE_NOISE = 0.1  # over this, a few records cannot show that most answers are cut off
_SMALL_BATCH = 32  # samples, taken for the noise of a share
_DOUBT_OF_A_SHORT_PAST = 0.3
_LENGTH_SLACK = 0.85  # for rounding, and for a cap that differs from batch to batch
_LASTING_PIN_RECORDS = 15
_PRINTED_SAMPLES = 8  # that show a loop; twice as many make it grave
_GRAVE_LOOP_SHARE = 0.9
_INVALID_CHANCE = 1e-4  # looser than the usual, since a batch of invalid answers is rare in itself
_LEARNING_THE_FORMAT, _NEVER_LEARNING_IT = 4, 10  # times `batches`
_MIXED_SHARE = 0.8  # a route that always took more than this has not taken over
_ROUTING_CHANCE = 1e-3  # routing is logged only every few steps
_EOS_ALONE_TOKENS = 1.5
_MANY_FAILED = 0.1
_SPARSE_STEPS = 5  # a record that is the mean of so many steps holds many prompts, and a short run has few of them
_TRUNCATION_SIGMAS = 8.0  # a share of a few samples has long tails
_NO_TOOL_LEVELS = (2, 1, 0)  # with no tool, verl counts two turns, others one turn, and TRL no calls
_FEWEST_TOOL_CALLS = 0.3  # a model that made fewer never relied on its tools


class EosCollapse(Rule, frozen=True):
    name = "eos_collapse"
    precedence = 60
    stop_records = 10
    fires_when = "Answers fall to EOS alone or a few tokens, or most are one token or a bracket and EOS."
    needs = ("length", "one_token")
    also_reads = ("bracket_then_eos",)
    advice = "Check the length penalty, the reward for an empty answer, and EOS handling."
    topics = ("record", "probe")

    tokens: Positive = 3.5
    share: Share = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return above(self.tokens) if name == "length" else below(self.share / 2)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        return self._from_probes(run, firing) or self._from_length(run, firing)

    def _from_probes(self, run: RunState, firing: Alert | None) -> Finding | None:
        one_token, bracket = run.signals.get("one_token"), run.signals.get("bracket_then_eos")
        if one_token is None:
            return None
        limit = upper_line(self.share, firing)
        brackets = bracket.values if bracket else [0.0, 0.0]
        if one_token.values[-1] + brackets[-1] <= limit:
            return None
        shares = [a + b for a, b in zip(one_token.values[::-1][:TWICE], brackets[::-1], strict=False)]
        if len(shares) < TWICE or min(shares) <= limit:
            return None
        if _asks_for_a_word(run) or (one_token.opening > self.share and one_token.low() > limit and _is_paid(run)):
            return None  # the task's answers were always this short
        text = f"{percent(min(shares[0], 1))} of answers are one token, or one bracket and EOS"
        return Finding("critical", text, one_token.step_of(TWICE))

    def _from_length(self, run: RunState, firing: Alert | None) -> Finding | None:
        length = run.signals.get("length")
        limit = lower_line(self.tokens, firing)
        if length is None or (now := length.values[-1]) > limit:
            return None
        streak = Streak.of(length, lambda value: value <= limit)
        usual = best_of(length) or length.high()
        if usual < _SHORT_TASK_FACTOR * self.tokens:
            return self._short_from_the_start(run, length)
        never_before = min(length.values[: streak.past], default=0) > limit
        proven = never_before and streak.length >= self._records_needed(run, length, usual)
        if not (firing or proven or streak.is_unlikely() or streak.length >= 2 * KNOWN_PAST):
            return None
        # A few tokens can still be a right answer, so that alone wakes nobody.
        still_paid = now > _ROOM_FOR_AN_ANSWER_TOKENS and reward_trend(run) != "fell" and _is_paid(run)
        text = f"Answers collapsed to {counted(now, 'token')} (baseline {number(usual)})"
        onset = length.step_of(trailing(length, lambda value: value < _SHRUNK_SHARE * usual))
        return Finding("warning" if still_paid else "critical", text, onset)

    def _records_needed(self, run: RunState, length: Series, usual: float) -> int:
        """Return how many records are proof. One is only if it has many prompts: one prompt may get an empty answer."""
        tied, is_calm = run.signals.get("tied"), not has_small_batches(run)
        has_many_prompts = is_calm and (tied is None or any(0 < share < 1 for share in tied.values))
        if usual < ORDER_OF_MAGNITUDE * self.tokens:
            return FEW
        is_bare = length.values[-1] <= _EOS_ALONE_TOKENS and length.count > FEW
        is_sparse = length.steps_per_record() >= _SPARSE_STEPS and length.count <= KNOWN_PAST
        is_all_but_bare = length.values[-1] < _ROOM_FOR_AN_ANSWER_TOKENS + 0.5
        return 1 if (is_sparse and is_all_but_bare) or (is_bare and has_many_prompts) else TWICE if is_calm else FEW

    @staticmethod
    def _short_from_the_start(run: RunState, length: Series) -> Finding | None:
        """Find a bare EOS that earns nothing. Some tasks always had short answers, so only that is a fault there."""
        bare = trailing(length, lambda value: value <= _EOS_ALONE_TOKENS)
        if bare < FEW or (_is_paid(run) and length.high() <= 2 * _EOS_ALONE_TOKENS):
            return None
        text = f"Answers are {counted(length.values[-1], 'token')} long, which leaves room for EOS alone"
        return Finding("critical", text, length.step_of(bare))


def _asks_for_a_word(run: RunState) -> bool:
    """Whether answers of one word were paid from the start, and some answers still are."""
    is_still_paid = (run.signals.mean("reward", 2 * KNOWN_PAST) or 0.0) > 0
    return run.answers is not None and run.answers.asks_for_a_word and is_still_paid


def _is_paid(run: RunState) -> bool:
    """Whether any reward is positive, or still differs from batch to batch."""
    recent = [run.signals[name].values[-FEW:] for name in run.signals.rewards]
    return any(max(values) > 0 or min(values) < max(values) for values in recent if values)


class LengthCollapse(Rule, frozen=True):
    name = "length_collapse"
    precedence = 150
    fires_when = "Length falls under a share of its baseline, beyond the run's own noise."
    needs = ("length", "length_words")
    advice = "Check whether short answers are rewarded: a length penalty, or a format reward that needs no reasoning."

    share: Share = 0.25

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (usual := best_of(series)) is None else above(self.share * usual)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        length, unit = run.signals.get("length"), "token"
        if length is None:
            length, unit = run.signals.get("length_words"), "word"
        if length is None or (usual := best_of(length)) is None or _asks_for_a_word(run):
            return None
        line = self.share * (firing.baseline if firing and firing.baseline else usual)
        if (length.values[-1] >= line and not firing) or (change := watch(length, line, firing)) is None:
            return None
        text = f"Answers shrank to {counted(change.after, unit)} (baseline {number(change.before)})"
        finding = change.finding("warning", text)
        trend = reward_trend(run)
        if change.after >= length.opening / 2 and (reward := run.signals.get("reward")) and trend == "fell":
            trend = "fell" if shift(reward, change.onset_step) == "fell" else "rose"  # or it is over a blow-up
        if trend == "fell":
            return replace(finding, severity="critical", text=f"{text} while reward fell")
        if trend == "rose" or (trend == "flat" and _is_paid(run) and change.after > change.before / ORDER_OF_MAGNITUDE):
            return replace(finding, severity="info", advice="Shorter answers are no fault unless the reward suffers.")
        return finding


class ToolUseCollapse(Rule, frozen=True):
    name = "tool_use_collapse"
    precedence = 140
    fires_when = "An agent that used its tools has all but stopped calling them."
    needs = ("tool_calls",)
    advice = "Check that the tools still work, and whether an answer without them is paid as well as one with them."

    share: Share = 0.15

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return ALWAYS_CALM if (usual := best_of(series)) is None else above(max(_NO_TOOL_LEVELS) + self.share * usual)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        calls = run.signals.get("tool_calls")
        if calls is None or (usual := best_of(calls)) is None:
            return None
        if any(one.mean(FEW) > _MANY_FAILED for one in run.signals.labelled("failed", "key").values()):
            return None  # a rollout that fails makes no calls
        key = dict(layout_of(tuple(run.recent_keys.keys)).training).get("tool_calls", "")
        none = 0 if "call" in key.lower() else next((level for level in _NO_TOOL_LEVELS if level <= calls.low()), 0)
        if usual - none < _FEWEST_TOOL_CALLS or not (
            change := watch(calls, none + self.share * (usual - none), firing)
        ):
            return None
        text = (
            "The model has all but stopped calling its tools: "
            f"calls or turns fell from {number(change.before)} to {number(change.after)} an answer"
        )
        return change.finding("critical" if reward_trend(run) == "fell" else "warning", text)


class Truncation(Rule, frozen=True):
    name = "truncation"
    precedence = 160
    fires_when = "Most answers hit the length cap, or the share that do rises well over its baseline."
    needs = ("truncated", "length")
    advice = "Check the length cap, whether the model still emits EOS, and whether longer answers are rewarded."

    share: Share = 0.8
    rise: Share = 0.3

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        if name == "truncated":
            return below(min(self.rise, self.share))
        return ALWAYS_CALM if run.signals.get("truncated") else below(series.high())

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        truncated = run.signals.get("truncated")
        if truncated is None:
            return self._from_pinned_length(run, firing)
        if truncated.values[-1] < min(self.rise, self.share) or truncated.count < FEW:
            return None
        if self._is_far_under_the_cap(run):
            return None
        finding = self._from_share(truncated, firing)
        return finding and (self._second_eos(run, truncated, finding) or finding)

    def _from_share(self, truncated: Series, firing: Alert | None) -> Finding | None:
        now = truncated.mean(FEW)
        if firing:
            usual, onset = firing.baseline, firing.onset_step
            if usual is not None and now < upper_line(usual + self.rise, firing, usual):
                return None
        elif (usual := self._risen_from(truncated)) is not None:
            onset = truncated.step_of(trailing(truncated, lambda share: share > (usual or 0) + self.rise / 2))
        elif self._high_all_along(truncated):
            onset = truncated.step_of(trailing(truncated, lambda share: share >= _MOST))
        else:
            return None
        if usual is None:
            # Many runs start at the cap and learn to finish, so only a total loss is critical from the start.
            if truncated.mean(KNOWN_PAST) < _MOST:
                return None
            grave = truncated.count >= KNOWN_PAST and truncated.mean(2 * KNOWN_PAST) >= _ALL
            return Finding("critical" if grave else "warning", f"{percent(now)} of answers hit the length cap", onset)
        grave = truncated.mean(FEW if robust_noise(truncated.values) < _CALM_SHARE_NOISE else KNOWN_PAST) >= self.share
        text = f"{percent(now)} of answers hit the length cap (baseline {percent(usual)})"
        return Finding("critical" if grave else "warning", text, onset, usual)

    @staticmethod
    def _is_far_under_the_cap(run: RunState) -> bool:
        """Whether no answer nears the cap. verl's V1 trainer counts those as long as the batch's longest."""
        length, longest = run.signals.get("length"), run.signals.get("max_length")
        return bool(length and longest and longest.high() / 2 > longest.values[-1] <= 2 * length.values[-1])

    def _high_all_along(self, truncated: Series) -> bool:
        """Whether most answers have always been cut. The longer it has lasted, the smaller the majority that counts."""
        if truncated.count < _EARLY_RECORDS:
            return min(truncated.values[-FEW:]) >= max(self.share, _NEARLY_ALL)
        return truncated.mean(2 * KNOWN_PAST) >= (
            self.share if truncated.count < 2 * KNOWN_PAST else _LASTING_MAJORITY * self.share
        )

    def _risen_from(self, truncated: Series) -> float | None:
        for span in (FEW, KNOWN_PAST):
            earlier = truncated.values[:-span]
            if len(earlier) < FEW:
                break
            usual = sum(earlier) / len(earlier)
            # With few samples per batch a share jumps about, however calm its past has been.
            of_a_batch = math.sqrt(max(usual * (1 - usual) / _SMALL_BATCH, 0))
            error = max(noise(earlier), of_a_batch, _DOUBT_OF_A_SHORT_PAST / len(earlier)) / math.sqrt(span)
            if (
                min(truncated.values[-FEW:]) > usual + self.rise
                and truncated.mean(span) - usual > _TRUNCATION_SIGMAS * error
            ):
                return usual
        return None

    @staticmethod
    def _second_eos(run: RunState, truncated: Series, finding: Finding) -> Finding | None:
        """Blame a second EOS if the mean length is too low for that many answers to have reached the cap."""
        length, longest = run.signals.get("length"), run.signals.get("max_length")
        if length is None:
            return None
        cap = max(length.values[-FEW:]) if longest is None else min(longest.values[-FEW:])
        if length.mean(FEW) >= _LENGTH_SLACK * truncated.mean(FEW) * cap:
            return None
        text = (
            f"{percent(truncated.mean(FEW))} of answers count as clipped, yet they average "
            f"{counted(length.mean(FEW), 'token')} and the longest has {number(cap)}"
        )
        advice = "They probably end on a second EOS id that the trainer does not know; add it to the generation config."
        return Finding("info", text, finding.onset_step, finding.baseline, advice=advice)

    @staticmethod
    def _from_pinned_length(run: RunState, firing: Alert | None) -> Finding | None:
        """Find a mean length stuck at its maximum, which can only be the cap. Older trainers log no truncation."""
        length = run.signals.get("length")
        if (
            length is None
            or length.count < TWICE
            or (now := length.values[-1]) != length.values[-2]
            or now < length.high()
        ):
            return None
        streak = Streak.of(length, lambda value: value == now)
        if not (firing or streak.is_unlikely() or (streak.past and streak.length >= _LASTING_PIN_RECORDS)):
            return None
        text = f"Every answer is exactly {counted(now, 'token')} long"
        return Finding("critical" if streak.length >= KNOWN_PAST else "warning", text, streak.onset_step)


class Repetition(Rule, frozen=True):
    name = "repetition"
    precedence = 80
    stop_records = 25
    fires_when = "The trainer's loop counts, or the completions that it prints, show answers looping."
    needs = ("repetition", "repeat_loop", "looping_samples")
    advice = "Read some completions, then check the learning rate, the KL penalty and the sampling temperature."
    topics = ("record", "probe", "sample")

    share: Share = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.share)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = upper_line(self.share, firing)
        for name in ("repetition", "repeat_loop"):
            series = run.signals.get(name)
            if (
                series
                and series.values[-1] >= limit
                and (streak := trailing(series, lambda share: share >= limit)) >= TWICE
            ):
                severity: Severity = "critical" if streak >= FEW else "warning"
                onset = series.step_of(trailing(series, lambda share: share >= self.share / 2))
                return Finding(severity, f"{percent(series.values[-1])} of answers loop", onset)
        printed = run.signals.get("looping_samples")
        if (
            printed
            and printed.values[-1]
            and printed.count >= _PRINTED_SAMPLES
            and (share := printed.mean(_PRINTED_SAMPLES)) > limit
        ):
            text = f"{share * _PRINTED_SAMPLES:.0f} of the last {_PRINTED_SAMPLES} printed completions loop"
            grave = printed.count >= 2 * _PRINTED_SAMPLES and printed.mean(2 * _PRINTED_SAMPLES) >= _GRAVE_LOOP_SHARE
            return Finding("critical" if grave else "warning", text, printed.step_of(_PRINTED_SAMPLES))
        return None


class InvalidOutputs(Rule, frozen=True):
    name = "invalid_outputs"
    precedence = 70
    stop_records = 10
    fires_when = "Most payloads or actions are invalid."
    needs = ("invalid_payloads", "invalid_actions")
    advice = "Compare a completion with what the parser expects, and check that answers are not cut off."
    topics = ("reward_batch",)

    share: Share = 0.5
    batches: Records = 3

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = upper_line(self.share, firing)
        for name, noun in (("invalid_payloads", "payloads"), ("invalid_actions", "actions")):
            series = run.signals.get(name)
            if series is None or series.values[-1] <= limit:
                continue
            streak = Streak.of(series, lambda share: share > limit)
            # A model that is still learning the format starts out invalid, and gets longer to mend.
            sudden = streak.length >= self.batches and streak.is_unlikely(_INVALID_CHANCE)
            if firing or sudden or streak.length >= _LEARNING_THE_FORMAT * self.batches:
                grave = sudden or streak.length >= _NEVER_LEARNING_IT * self.batches
                text = f"{percent(series.mean(min(streak.length, KNOWN_PAST)))} of {noun} are invalid"
                if (usual := baseline(series, None, streak.length)) is not None:
                    text += f" (baseline {percent(usual)})"
                return Finding("critical" if grave else "warning", text, streak.onset_step)
        return None


class RoutingCollapse(Rule, frozen=True):
    name = "routing_collapse"
    precedence = 230
    fires_when = "One route takes nearly every sample, after a mixed past."
    needs = ("routing", "routing_all_ranks")
    advice = "Check the accuracy reward and the router's inputs: the other losses have stopped training."
    topics = ("routing",)

    share: Share = 0.95

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = upper_line(self.share, firing, _MIXED_SHARE)
        prefix = ALL_RANKS_PREFIX if "all_ranks_lines" in run.totals else RANK_ZERO_PREFIX
        for mode in run.trimode.modes:
            series = run.signals.get(prefix + mode)
            if series is None or series.values[-1] < limit:
                continue
            streak = Streak.of(series, lambda share: share >= limit)
            usual = baseline(series, firing, streak.length)
            if (
                usual is None
                or usual > _MIXED_SHARE
                or not (firing or (streak.length >= FEW and streak.rate**streak.length < _ROUTING_CHANCE))
            ):
                continue
            text = f"{mode} takes {percent(series.values[-1])} of samples (baseline {percent(usual)})"
            # GRPO takes the samples that are right, so its taking over is what success looks like.
            earned = mode == "GRPO" and reward_trend(run) == "rose"
            return Finding("info" if earned else "warning", text, streak.onset_step, usual)
        return None


RULES = (EosCollapse, InvalidOutputs, Repetition, ToolUseCollapse, LengthCollapse, Truncation, RoutingCollapse)

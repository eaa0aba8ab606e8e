"""Rules about what the model writes."""

from msgspec.structs import replace

from rollwatch.processors.incidents.alerts import Alert, Finding, Severity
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
from rollwatch.processors.rules.change import best_of, watch
from rollwatch.processors.rules.progress import has_small_batches, reward_trend
from rollwatch.processors.rules.streaks import KNOWN_PAST, Streak, baseline, trailing
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode.diagnostics import ALL_RANKS_PREFIX, RANK_ZERO_PREFIX
from rollwatch.processors.windows.series import Series
from rollwatch.processors.windows.trend import noise, robust_noise
from rollwatch.processors.wording import counted, number, percent

_EOS_ALONE_TOKENS = 1.5
_TRUNCATION_SIGMAS = 8.0  # a share of a few samples has long tails
_NO_TOOL_LEVELS = (2, 1, 0)  # with no tool, verl counts two turns, others one turn, and TRL no calls
_FEWEST_TOOL_CALLS = 0.3  # a model that made fewer never relied on its tools


class EosCollapse(Rule, frozen=True):
    name = "eos_collapse"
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
        limit = self.share / 2 if firing else self.share
        brackets = bracket.values if bracket else [0.0, 0.0]
        if one_token.values[-1] + brackets[-1] <= limit:
            return None
        shares = [a + b for a, b in zip(one_token.values[:-3:-1], brackets[:-3:-1], strict=False)]
        if len(shares) < 2 or min(shares) <= limit:
            return None
        if one_token.opening > self.share and one_token.low() > limit and _is_paid(run):
            return None  # the task's answers were always this short
        text = f"{percent(min(shares[0], 1))} of answers are one token, or one bracket and EOS"
        return Finding("critical", text, one_token.step_of(2))

    def _from_length(self, run: RunState, firing: Alert | None) -> Finding | None:
        length = run.signals.get("length")
        limit = 2 * self.tokens if firing else self.tokens
        if length is None or (now := length.values[-1]) > limit:
            return None
        streak = Streak.of(length, lambda value: value <= limit)
        usual = best_of(length) or length.high()
        if usual < 3 * self.tokens:
            return self._short_from_the_start(run, length)
        never_before = min(length.values[: streak.past], default=0) > limit
        proven = never_before and streak.length >= self._records_needed(run, length, usual)
        if not (firing or proven or streak.is_unlikely() or streak.length >= 2 * KNOWN_PAST):
            return None
        # A few tokens can still be a right answer, so that alone wakes nobody.
        still_paid = now > _EOS_ALONE_TOKENS + 0.5 and reward_trend(run) != "fell" and _is_paid(run)
        text = f"Answers collapsed to {counted(now, 'token')} (baseline {number(usual)})"
        onset = length.step_of(trailing(length, lambda value: value < usual / 4))
        return Finding("warning" if still_paid else "critical", text, onset)

    def _records_needed(self, run: RunState, length: Series, usual: float) -> int:
        """One record is proof only if it stands for many prompts: a single prompt may well get an empty answer."""
        tied, is_calm = run.signals.get("tied"), not has_small_batches(run)
        has_many_prompts = is_calm and (tied is None or any(0 < share < 1 for share in tied.values))
        if usual < 10 * self.tokens:
            return 3
        is_bare = length.values[-1] <= _EOS_ALONE_TOKENS and length.count > 3
        return 1 if is_bare and has_many_prompts else 2 if is_calm else 3

    @staticmethod
    def _short_from_the_start(run: RunState, length: Series) -> Finding | None:
        """Some tasks always had short answers. Only a bare EOS that earns nothing is a fault there."""
        bare = trailing(length, lambda value: value <= _EOS_ALONE_TOKENS)
        if bare < 3 or (_is_paid(run) and length.high() <= 2 * _EOS_ALONE_TOKENS):
            return None
        text = f"Answers are {counted(length.values[-1], 'token')} long, which leaves room for EOS alone"
        return Finding("critical", text, length.step_of(bare))


def _is_paid(run: RunState) -> bool:
    """Whether any reward is positive, or still differs from batch to batch."""
    recent = [run.signals[name].values[-3:] for name in run.signals.rewards]
    return any(max(values) > 0 or min(values) < max(values) for values in recent if values)


class LengthCollapse(Rule, frozen=True):
    name = "length_collapse"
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
        if length is None or (usual := best_of(length)) is None:
            return None
        line = self.share * (firing.baseline if firing and firing.baseline else usual)
        if (length.values[-1] >= line and not firing) or (change := watch(length, line, firing)) is None:
            return None
        text = f"Answers shrank to {counted(change.after, unit)} (baseline {number(change.before)})"
        finding = change.finding("warning", text)
        trend = reward_trend(run)
        if trend == "fell":
            return replace(finding, severity="critical", text=f"{text} while reward fell")
        if trend == "rose" or (trend == "flat" and _is_paid(run) and change.after > change.before / 10):
            return replace(finding, severity="info", advice="Shorter answers are no fault unless the reward suffers.")
        return finding


class ToolUseCollapse(Rule, frozen=True):
    name = "tool_use_collapse"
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
        none = next((level for level in _NO_TOOL_LEVELS if level <= calls.low()), 0)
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
        if truncated.values[-1] < min(self.rise, self.share) or truncated.count < 3:
            return None
        if self._is_far_under_the_cap(run):
            return None
        finding = self._from_share(truncated, firing)
        return finding and (self._second_eos(run, truncated, finding) or finding)

    def _from_share(self, truncated: Series, firing: Alert | None) -> Finding | None:
        now = truncated.mean(3)
        if firing:
            usual, onset = firing.baseline, firing.onset_step
            if usual is not None and now < usual + self.rise / 2:
                return None
        elif (usual := self._risen_from(truncated)) is not None:
            onset = truncated.step_of(trailing(truncated, lambda share: share > (usual or 0) + self.rise / 2))
        elif self._high_all_along(truncated):
            onset = truncated.step_of(trailing(truncated, lambda share: share >= 0.5))
        else:
            return None
        if usual is None:
            # Many runs start at the cap and learn to finish, so only a total loss is critical from the start.
            if truncated.mean(KNOWN_PAST) < 0.5:
                return None
            grave = truncated.count >= KNOWN_PAST and truncated.mean(2 * KNOWN_PAST) >= 0.99
            return Finding("critical" if grave else "warning", f"{percent(now)} of answers hit the length cap", onset)
        grave = truncated.mean(3 if robust_noise(truncated.values) < 0.1 else KNOWN_PAST) >= self.share
        text = f"{percent(now)} of answers hit the length cap (baseline {percent(usual)})"
        return Finding("critical" if grave else "warning", text, onset, usual)

    @staticmethod
    def _is_far_under_the_cap(run: RunState) -> bool:
        """verl's V1 trainer counts the answers that are as long as the batch's longest, however short that is."""
        length, longest = run.signals.get("length"), run.signals.get("max_length")
        return bool(length and longest and longest.high() / 2 > longest.values[-1] <= 2 * length.values[-1])

    def _high_all_along(self, truncated: Series) -> bool:
        """The longer it has lasted, the smaller the majority that counts."""
        if truncated.count < 5:
            return min(truncated.values[-3:]) >= max(self.share, 0.95)
        return truncated.mean(2 * KNOWN_PAST) >= (self.share if truncated.count < 2 * KNOWN_PAST else 0.8 * self.share)

    def _risen_from(self, truncated: Series) -> float | None:
        for span in (3, KNOWN_PAST):
            earlier = truncated.values[:-span]
            if len(earlier) < 3:
                break
            usual = sum(earlier) / len(earlier)
            # With few samples per batch a share jumps about, however calm its past has been.
            error = max(noise(earlier), max(usual * (1 - usual) / 32, 0) ** 0.5, 0.3 / len(earlier)) / span**0.5
            if (
                min(truncated.values[-3:]) > usual + self.rise
                and truncated.mean(span) - usual > _TRUNCATION_SIGMAS * error
            ):
                return usual
        return None

    @staticmethod
    def _second_eos(run: RunState, truncated: Series, finding: Finding) -> Finding | None:
        """If that many answers had reached the cap, their mean length could not be this low."""
        length, longest = run.signals.get("length"), run.signals.get("max_length")
        if length is None:
            return None
        cap = max(length.values[-3:]) if longest is None else min(longest.values[-3:])
        if length.mean(3) >= 0.85 * truncated.mean(3) * cap:
            return None
        text = (
            f"{percent(truncated.mean(3))} of answers count as clipped, yet they average "
            f"{counted(length.mean(3), 'token')} and the longest has {number(cap)}"
        )
        advice = "They probably end on a second EOS id that the trainer does not know; add it to the generation config."
        return Finding("info", text, finding.onset_step, finding.baseline, advice=advice)

    @staticmethod
    def _from_pinned_length(run: RunState, firing: Alert | None) -> Finding | None:
        """Older trainers log no truncation, but a mean that sticks at its maximum can only be the cap."""
        length = run.signals.get("length")
        if length is None or length.count < 2 or (now := length.values[-1]) != length.values[-2] or now < length.high():
            return None
        streak = Streak.of(length, lambda value: value == now)
        if not (firing or streak.is_unlikely() or (streak.past and streak.length >= 1.5 * KNOWN_PAST)):
            return None
        text = f"Every answer is exactly {counted(now, 'token')} long"
        return Finding("critical" if streak.length >= KNOWN_PAST else "warning", text, streak.onset_step)


class Repetition(Rule, frozen=True):
    name = "repetition"
    fires_when = "The trainer's loop counts, or the completions that it prints, show answers looping."
    needs = ("repetition", "repeat_loop", "looping_samples")
    advice = "Read some completions, then check the learning rate, the KL penalty and the sampling temperature."
    topics = ("record", "probe", "sample")

    share: Share = 0.5

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        return below(self.share)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = self.share / 2 if firing else self.share
        for name in ("repetition", "repeat_loop"):
            series = run.signals.get(name)
            if (
                series
                and series.values[-1] >= limit
                and (streak := trailing(series, lambda share: share >= limit)) >= 2
            ):
                severity: Severity = "critical" if streak >= 3 else "warning"
                onset = series.step_of(trailing(series, lambda share: share >= self.share / 2))
                return Finding(severity, f"{percent(series.values[-1])} of answers loop", onset)
        printed = run.signals.get("looping_samples")
        if printed and printed.values[-1] and printed.count >= 8 and (share := printed.mean(8)) > limit:
            text = f"{share * 8:.0f} of the last 8 printed completions loop"
            grave = printed.count >= 16 and printed.mean(16) >= 0.9
            return Finding("critical" if grave else "warning", text, printed.step_of(8))
        return None


class InvalidOutputs(Rule, frozen=True):
    name = "invalid_outputs"
    fires_when = "Most payloads or actions are invalid."
    needs = ("invalid_payloads", "invalid_actions")
    advice = "Compare a completion with what the parser expects, and check that answers are not cut off."
    topics = ("reward_batch",)

    share: Share = 0.5
    batches: Records = 3

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = self.share / 2 if firing else self.share
        for name, noun in (("invalid_payloads", "payloads"), ("invalid_actions", "actions")):
            series = run.signals.get(name)
            if series is None or series.values[-1] <= limit:
                continue
            streak = Streak.of(series, lambda share: share > limit)
            # A model that is still learning the format starts out invalid, and gets longer to mend.
            sudden = streak.length >= self.batches and streak.is_unlikely(1e-4)
            if firing or sudden or streak.length >= 4 * self.batches:
                grave = sudden or streak.length >= 10 * self.batches
                text = f"{percent(series.mean(min(streak.length, 10)))} of {noun} are invalid"
                if (usual := baseline(series, streak.length)) is not None:
                    text += f" (baseline {percent(usual)})"
                return Finding("critical" if grave else "warning", text, streak.onset_step)
        return None


class RoutingCollapse(Rule, frozen=True):
    name = "routing_collapse"
    fires_when = "One route takes nearly every sample, after a mixed past."
    needs = (RANK_ZERO_PREFIX + "OPSD", ALL_RANKS_PREFIX + "OPSD")
    advice = "Check the accuracy reward and the router's inputs: the other losses have stopped training."
    topics = ("routing",)

    share: Share = 0.95

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        limit = self.share - 0.1 if firing else self.share
        prefix = ALL_RANKS_PREFIX if "all_ranks_lines" in run.totals else RANK_ZERO_PREFIX
        for mode in run.trimode.modes:
            series = run.signals.get(prefix + mode)
            if series is None or series.values[-1] < limit:
                continue
            streak = Streak.of(series, lambda share: share >= limit)
            usual = firing.baseline if firing else baseline(series, streak.length)
            if (
                usual is None
                or usual > 0.8
                or not (firing or (streak.length >= 3 and streak.rate**streak.length < 1e-3))
            ):
                continue
            text = f"{mode} takes {percent(series.values[-1])} of samples (baseline {percent(usual)})"
            # GRPO takes the samples that are right, so its taking over is what success looks like.
            earned = mode == "GRPO" and reward_trend(run) == "rose"
            return Finding("info" if earned else "warning", text, streak.onset_step, usual)
        return None

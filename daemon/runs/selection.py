"""Holds a stream's kept samples to a budget, and masks them. Every sample comes through here.

Each batch earns some characters, and fewer as the run grows, so the total grows only with the logarithm of its length.
"""

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.text import clean_text
from rollwatch.processors.events import GroupResult, Rollout, Rollouts
from rollwatch.processors.masking import excerpt, mask

ANSWER_CHARS, PROMPT_CHARS, QUESTION_CHARS, SOLUTION_CHARS = 32_000, 16_000, 500, 1000
FIRST_CHARS = 4_000_000
_CHARS_A_BATCH, _BATCHES_AT_FULL_RATE = 16_000, 100
_CHARS_A_SAMPLE = 50  # what even an empty one costs
_EXTREMES_SHARE = 0.3  # of what a batch earns, so that they never crowd out the fair selection
_MOST_QUESTIONS = 1024  # of a batch
_MARGIN_CHARS = 1024  # masked beyond a cut, since half a secret may no longer have its shape


class Selection(Struct):
    """The budgets for keeping samples. Either may go into debt, since refusing long answers would favour short ones."""

    chars: float = FIRST_CHARS
    extremes_chars: float = FIRST_CHARS * _EXTREMES_SHARE
    batches: int = 0
    rewards: tuple[float, float] | None = None  # the lowest and the highest that have been kept

    def of(self, batch: Rollouts) -> Rollouts:
        self.batches += 1
        earned = _CHARS_A_BATCH * min(1.0, _BATCHES_AT_FULL_RATE / self.batches)
        self.chars, self.extremes_chars = self.chars + earned, self.extremes_chars + _EXTREMES_SHARE * earned
        kept, others = list[Rollout](), list[Rollout]()
        for rollout in batch.kept:
            if self.chars > 0 and not rollout.is_extreme:
                kept.append(rollout)
                self.chars -= _cost(rollout)
            else:
                others.append(rollout)
        kept += self._extremes_among(others, kept)
        prompts = {one.prompt: _safe(one.prompt, PROMPT_CHARS) for one in kept if one.prompt is not None}
        safe = [
            replace(
                one,
                text=_safe(one.text, ANSWER_CHARS),
                prompt=None if one.prompt is None else prompts[one.prompt],
                solution=one.solution and _safe(one.solution, SOLUTION_CHARS),
                components={mask(name): value for name, value in one.components.items()},
            )
            for one in kept
        ]
        return replace(batch, kept=safe, groups=_with_safe_questions(batch.groups))

    def _extremes_among(self, others: list[Rollout], kept: list[Rollout]) -> list[Rollout]:
        """Return the batch's worst and best, if none as good is kept already. A new record is always kept."""
        scored, extremes = [one for one in others if one.reward is not None], []
        known = [one.reward for one in kept if one.reward is not None]
        for sign in (-1, 1) if scored else ():
            extreme = max(scored, key=lambda one: sign * (one.reward or 0.0))
            reward = extreme.reward or 0.0
            is_a_record = self.rewards is None or sign * reward > sign * self.rewards[sign > 0]
            if all(sign * reward > sign * one for one in known) and (is_a_record or self.extremes_chars > 0):
                extremes.append(replace(extreme, is_extreme=True))
                known.append(reward)
                self.extremes_chars -= _cost(extreme)
        if known := [*known, *(self.rewards or ())]:
            self.rewards = min(known), max(known)
        return extremes


def _cost(rollout: Rollout) -> int:
    return _CHARS_A_SAMPLE + min(len(rollout.text), ANSWER_CHARS) + min(len(rollout.prompt or ""), PROMPT_CHARS)


def _safe(text: str, most_chars: int) -> str:
    """Return a text masked, and without its middle if it is too long."""
    if len(text) <= most_chars + 2 * _MARGIN_CHARS:
        return mask(clean_text(text))
    half = most_chars // 2
    head, tail = (mask(clean_text(part)) for part in (text[: half + _MARGIN_CHARS], text[-half - _MARGIN_CHARS :]))
    return f"{head[:-_MARGIN_CHARS]}\n[about {len(text) - most_chars:,} characters left out]\n{tail[_MARGIN_CHARS:]}"


def _with_safe_questions(groups: list[GroupResult]) -> list[GroupResult]:
    named = {one.group for one in sorted(groups, key=lambda one: (not one.prompt, one.paid))[:_MOST_QUESTIONS]}
    return [
        replace(one, prompt=excerpt(clean_text(one.prompt), QUESTION_CHARS) if one.group in named else None)
        if one.prompt
        else one
        for one in groups
    ]

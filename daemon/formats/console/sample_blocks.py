"""Samples that are printed as labelled blocks: a prompt, an answer, and perhaps a solution and a reward.

A model can write anything, so the lines of a prompt or an answer are held back from every other format. They are the
sample's once the next label shows where its text has ended. If no label comes, they are handed back, to be read as any
other lines are. A stream's first samples show which of the two to expect. Where no label ends the answers, lines are
held only inside a tag or a code fence that the answer has opened.
"""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.console.sample_labels import Divider, Label, Part, divider_of, label_of, rewards_in
from rollwatch.daemon.formats.picking import hash_of, picked
from rollwatch.processors import lazy
from rollwatch.processors.events import Rollout, Rollouts

MOST_HELD_LINES, MOST_HELD_CHARS = 4000, 2**20
_MOST_HELD_RECORDS, _MOST_HELD_BARS = 4, 40  # with more, the label was a stray one, and alerts must not wait
_MOST_LULLS = 1  # an answer is printed at once, so only a full buffer can cut it
_LINES_AFTER_THE_ANSWER = 30  # within which its solution and its reward must come
_LINES_BEFORE_THE_ANSWER = 12  # and a solution or a reward that comes first
_PAUSE_SECONDS, _PAUSE_FACTOR = 60, 8
_VALIDATION_BEGINS = ("validation generation end", "test_gen_batch meta info")
_LOOKS_LIKE_A_RECORD = lazy.pattern(
    r"""\{['"]loss['"]:|step:\d++ - |\W{0,4}(?:global[ _])?(?:step|iter\w*|epoch|episode)\W{1,3}\d.*(?:loss|reward)""",
    re.IGNORECASE,
)
_OPENING = lazy.pattern(r"```|<(think|thinking|reasoning|answer|code|tool_call|tool_response|output)>")
_TEXTS: tuple[Part, ...] = "prompt", "answer"


class _Draft(Struct):
    """The sample that is being read."""

    speaker: tuple[int | None, str | None] = (None, None)
    style: str = "plain"
    has_prefixes: bool = False
    opener: str | None = None
    is_divided: bool = False  # a divider was drawn before it
    parts: dict[Part, list[str]] = {}
    part: Part | None = None  # the one that further lines belong to
    held: list[str] = []  # the lines of that part, as other formats would have to read them
    lines_before_holding: int = 0  # of that part
    held_chars: int = 0
    held_records: int = 0  # the lines among them that look like one
    held_bars: int = 0
    lulls: set[int] = set()  # how many lines were held at each
    awaited: str | None = None  # what will close the tag or the fence that the answer is in
    is_given_up: bool = False  # its lines have been handed back once
    reward: float | None = None
    components: dict[str, float] = {}
    idle_lines: int = 0  # since its last part
    follows_a_pause: bool = False

    @property
    def is_evident(self) -> bool:
        """Whether more than a plain label, which any program may print, shows that it is a sample."""
        return self.is_divided or self.style != "plain" or bool(self.components)

    def add_text(self, line: str) -> None:
        assert self.part is not None
        self.parts.setdefault(self.part, []).append(line)
        if self.part == "answer" and not self.is_given_up:
            self.awaited = _awaited_after(line, self.awaited)

    def begin_holding(self) -> None:
        self.held, self.lines_before_holding = [], len(self.parts[self.part or "other"])
        self.held_chars = self.held_records = self.held_bars = 0
        self.lulls = set()

    def text(self, part: Part) -> str | None:
        return "\n".join(self.parts[part]).strip() if part in self.parts else None


def _awaited_after(line: str, awaited: str | None) -> str | None:
    """Return what must come, after this line, to close the outermost tag or fence."""
    place = 0
    while True:
        if awaited is not None:
            if (place := line.find(awaited, place)) < 0:
                return awaited
            place, awaited = place + len(awaited), None
        if (opening := _OPENING.search(line, place)) is None:
            return None
        place, awaited = opening.end(), f"</{opening[1]}>" if opening[1] else opening[0]


class SampleBlocks(Struct):
    draft: _Draft = field(default_factory=_Draft)
    answers_end: Literal["unknown", "at a label", "unmarked"] = "unknown"
    closer: str | None = None  # that label
    step: int | None = None
    is_validating: bool = False
    follows_a_divider: bool = False
    clock: tuple[int, float] | None = None  # the latest divider's time, and the usual gap
    # For the parser to take after each call, in this order.
    handed_back: list[str] = []
    finished: list[Rollouts] = []

    @property
    def is_in_a_text(self) -> bool:
        return self.draft.part in _TEXTS

    @property
    def is_holding(self) -> bool:
        if self.draft.part == "answer" and self.answers_end == "unmarked":
            return self.draft.awaited is not None
        return self.is_in_a_text

    @property
    def holds_bars_too(self) -> bool:
        """Whether bars wait too. Lines that no known label ends may be handed back, and must keep their order."""
        return self.closer is None and self.is_holding

    def read(self, whole: str, line: str, speaker: Speaker) -> bool:
        """Take a line, also without its prefixes and bars. Return whether no other format may read it."""
        draft, is_own = self.draft, (speaker.rank, speaker.worker) == self.draft.speaker
        if self.is_holding and not is_own:
            return False
        label, follows_a_divider = label_of(line), self.follows_a_divider
        divider = None if label else divider_of(line)
        self.follows_a_divider = divider is not None or (follows_a_divider and not line)
        if label is not None and follows_a_divider:
            label = replace(label, is_after_a_divider=True)
        if self.is_holding:
            return self._hold(whole, line, speaker, label, divider)
        if draft.part == "extracted" and line.strip() in map(str.strip, draft.parts.get("answer", ())):
            return True  # with no tags to find, it repeats the whole answer
        if divider is not None:
            self._take_divider(divider)
        elif label is not None and self._begins_a_part(label):
            return self._begin_part(label, whole, line, speaker)
        elif draft.parts or draft.components:
            self._take_loose_line(line, is_own=is_own)
        self.is_validating |= line.startswith(_VALIDATION_BEGINS)
        return False

    def hear_of_training(self, *, is_a_record: bool) -> None:
        """Note that another format has read something of the latest line, which so was no part of the sample."""
        if self.draft.part == "answer" and not self.is_holding and self.draft.parts["answer"][1:]:
            self.draft.parts["answer"].pop()
        if "answer" in self.draft.parts and not self.is_holding:
            self._finish()
        self.is_validating &= not is_a_record

    def pause(self, *, may_go_on: bool) -> None:
        """End the text under way, unless a label is known to end it: a buffered stdout stops in mid-answer."""
        self.draft.lulls |= {len(self.draft.held)} if self.is_holding else set()
        if self.is_holding and not (may_go_on and self.closer and len(self.draft.lulls) <= _MOST_LULLS):
            self._give_up()
        is_whole = not (self.is_holding or self.handed_back or (may_go_on and self.draft.part == "answer"))
        if "answer" in self.draft.parts and is_whole:
            self._finish()

    def held_lines(self) -> Sequence[str]:
        return self.draft.held if self.is_holding else ()

    def _hold(self, whole: str, line: str, speaker: Speaker, label: Label | None, divider: Divider | None) -> bool:
        draft = self.draft
        assert draft.part is not None
        if label is not None and self._ends_the_text(label):
            if draft.part == "answer":
                self.answers_end, self.closer = "at a label", label.name
            return self._begin_part(label, whole, line, speaker)
        is_next_sample = (divider is not None and divider.reward is not None) or (
            label and self._opens_as_before(label)
        )
        draft.held.append(whole if self.closer is None else line)
        draft.held_chars += len(whole)
        draft.held_records += bool(_LOOKS_LIKE_A_RECORD.match(line))
        draft.held_bars += "%|" in whole
        if is_next_sample or self._has_held_too_much():
            self._give_up()
            return True
        if line or not whole:
            draft.add_text(line if draft.has_prefixes or "%|" in whole else whole)
        return True

    def _has_held_too_much(self) -> bool:
        draft = self.draft
        may_be_stray = self.closer is None and not draft.is_evident and draft.awaited is None
        has_training_gone_on = (may_be_stray and draft.held_records > _MOST_HELD_RECORDS) or (
            self.closer is None and draft.held_bars > _MOST_HELD_BARS
        )
        return has_training_gone_on or len(draft.held) >= MOST_HELD_LINES or draft.held_chars >= MOST_HELD_CHARS

    def _ends_the_text(self, label: Label) -> bool:
        draft = self.draft
        if label.style != draft.style or label.part in _TEXTS[: _TEXTS.index(draft.part or "prompt") + 1]:
            return False
        if draft.part == "prompt":
            may_be_stray = self.closer is None and not draft.is_evident
            return label.part in ("answer", "solution") and not (may_be_stray and draft.held_records)
        if self.closer:
            return label.name == self.closer
        is_the_models = label.style == "plain" and (label.name in ("answer", "total") or label.part in draft.parts)
        # A loop may print its own figures between a sample and a line with the reward.
        may_hide_a_record = label.part == "reward" and any(map(_LOOKS_LIKE_A_RECORD.match, draft.parts["answer"][1:]))
        return not is_the_models and not (may_hide_a_record and label.style == "plain")

    def _opens_as_before(self, label: Label) -> bool:
        """Whether a label opens the next sample. A base model writes its own questions, but with no divider."""
        draft = self.draft
        is_marked = label.is_after_a_divider or label.style != "plain"
        is_alike = label.name == draft.opener and label.style == draft.style
        return is_alike and (is_marked or not (draft.is_divided or self.closer or draft.part == "prompt"))

    def _give_up(self) -> None:
        """Hand back lines that no label has ended, and so may be anybody's. An answer is read again, up to a record."""
        draft = self.draft
        self.handed_back += draft.held
        if draft.part != "answer":
            self.draft = _Draft()
            return
        is_a_sample = self.answers_end != "unknown" or len(draft.parts) > 1 or draft.style != "plain"
        draft.is_given_up = self.answers_end == "unmarked"  # its tag was never closed
        del draft.parts["answer"][draft.lines_before_holding :]
        draft.held, draft.awaited = [], None
        if is_a_sample:
            self.answers_end, self.closer = "unmarked", None
            draft.awaited = None if draft.is_given_up else _awaited_after(draft.parts["answer"][0], None)
        else:
            self._finish()

    def _begins_a_part(self, label: Label) -> bool:
        draft = self.draft
        if draft.part == "answer":  # of which no label is expected to mark the end
            return label.name == draft.opener or (label.style == draft.style and label.part in ("extracted", "reward"))
        if label.part == "answer":
            return label.may_stand_alone or ("answer" not in draft.parts and bool(draft.parts or draft.components))
        if label.part == "solution" and "answer" in draft.parts:
            return "solution" not in draft.parts or label.name == draft.opener or label.name == self.closer
        return label.part in ("prompt", "solution") or "answer" in draft.parts

    def _begin_part(self, label: Label, whole: str, line: str, speaker: Speaker) -> bool:
        draft = self.draft
        if draft.part == "answer" and self.answers_end == "unmarked" and label.part == "extracted":
            self.answers_end, self.closer = "at a label", label.name
        if "answer" in draft.parts and label.name == self.closer and label.part in draft.parts:
            draft.parts["answer"] += draft.parts.pop(label.part)  # the first was the model's own
        elif label.part in draft.parts or (label.part == "prompt" and "answer" in draft.parts):
            self._finish()
        draft = self.draft
        if not draft.parts:
            draft.opener, draft.is_divided = label.name, label.is_after_a_divider
        if label.part in _TEXTS or not draft.parts:
            draft.speaker, draft.style = (speaker.rank, speaker.worker), label.style
            draft.has_prefixes = speaker != Speaker()
        draft.part, draft.parts[label.part], draft.idle_lines = label.part, [], 0
        draft.add_text(label.rest)
        draft.begin_holding()
        if label.part == "reward":
            self._take_rewards(label.rest)
        return (label.part in _TEXTS and label.style != "plain") or (label.part == "answer" and bool(label.rest))

    def _take_loose_line(self, line: str, *, is_own: bool) -> None:
        draft = self.draft
        lines = draft.parts.get(draft.part or "other", [])
        if is_own and (draft.part == "answer" or (line and lines == [""] and draft.part in ("solution", "reward"))):
            draft.add_text(line[:MOST_HELD_CHARS])
            draft.begin_holding()
            if draft.part == "reward":
                self._take_rewards(line.strip())
            if draft.part == "answer" and len(lines) < MOST_HELD_LINES:
                return
        draft.idle_lines += 1
        if draft.idle_lines > (_LINES_AFTER_THE_ANSWER if "answer" in draft.parts else _LINES_BEFORE_THE_ANSWER):
            self._finish()

    def _take_rewards(self, text: str) -> None:
        total, components = rewards_in(text)
        self.draft.reward = self.draft.reward if total is None else total
        self.draft.components |= components

    def _take_divider(self, divider: Divider) -> None:
        draft = self.draft
        awaits_its_reward = "other" in draft.parts and draft.reward is None  # Logic-RL draws a divider before it
        if divider.reward or divider.step is not None or not awaits_its_reward:
            self._finish()
        self.step = self.step if divider.step is None else divider.step
        if divider.reward:
            name, self.draft.reward = divider.reward
            self.draft.components = {name: self.draft.reward}
        if divider.clock_seconds is not None:
            last, usual = self.clock or (divider.clock_seconds, 0.0)
            gap = abs(divider.clock_seconds - last)
            self.draft.follows_a_pause = gap > max(_PAUSE_SECONDS, _PAUSE_FACTOR * usual)
            self.clock = divider.clock_seconds, usual + (gap - usual) / 4 if gap else usual

    def _finish(self) -> None:
        draft, self.draft = self.draft, _Draft()
        if (text := draft.text("answer")) is not None:
            prompt, solution = draft.text("prompt"), draft.text("solution")
            rollout = Rollout(text, prompt, draft.reward, draft.components, solution, group=hash_of(prompt or solution))
            batch = picked([rollout], self.step, is_validation=self.is_validating, is_printed=True)
            self.finished.append(replace(batch, follows_a_pause=draft.follows_a_pause))

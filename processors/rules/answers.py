"""Rules on what the model wrote. Text alone cannot tell a hack from learning, so they warn only of what was lost."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from rollwatch.processors.answers import features, grading
from rollwatch.processors.answers.changes import is_advantaged, moved, onset_of
from rollwatch.processors.answers.course import Course, Shift, Slice, Span
from rollwatch.processors.answers.features import FINAL, SCRIPT, STUFFED, is_tag
from rollwatch.processors.answers.state import Answers
from rollwatch.processors.incidents.alerts import Alert, Finding, Grouping
from rollwatch.processors.rules.base import Rule, Share, Topic
from rollwatch.processors.state import RunState
from rollwatch.processors.wording import percent

_SIGMAS = 4.5
_LEAST_RISE = 0.35
_EASING = 0.7  # once a rule has fired, this much of what it took will keep it firing
_DIFFERENT_PROMPTS = 6
_USUAL_TAG_SHARE, _LEAST_FALL = 0.6, 0.3
_REPLACING_RISE = 0.3
# Where no prompt names a tag, the system prompt has not been printed, and these are taken to be asked for.
_USUALLY_REQUESTED = frozenset({"think", "thinking", "reasoning", "answer", "solution", "\\boxed"})
_LASTING_SAMPLES, _LASTING_SLICES = 160, 6
_FEWEST_JUNK_SAMPLES = 16
_GRADED_SAMPLES, _FEWEST_MISGRADED = 400, 20
_NEARLY_ALWAYS = 0.85


class AnswerRule(Rule, frozen=True):
    needs: ClassVar[tuple[str, ...]] = ()
    topics: ClassVar[tuple[Topic, ...]] = ("answers",)

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        answers = run.answers
        for course in answers.courses() if answers else ():
            assert answers is not None
            if found := self.find(answers, course, _EASING if firing else 1.0):
                text, onset = found
                if onset is not None and onset.step is None:
                    text += f", {onset_of(onset)}"
                return Finding(
                    "warning", text, onset.step if onset else None, replaces_text=self._is_plain(answers, course)
                )
        return None

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice | None] | None:
        """Return what is wrong, and since when."""
        raise NotImplementedError

    def _is_plain(self, answers: Answers, course: Course) -> bool:
        return self.find(answers, course, 1.0) is not None


def _rises(course: Course, prefix: str, line: float, strictness: float, now: Span | None = None) -> Iterator[Shift]:
    """Yield each form of a kind that has clearly risen past a share, the commonest first."""
    now = now or course.latest()
    common = [one for one in now.forms() if one.startswith(prefix) and now.share(one) >= line * strictness]
    for form in sorted(common, key=now.share, reverse=True):
        shift = course.shift(form, now)
        if shift and shift.after - shift.before >= _LEAST_RISE * strictness and shift.sigmas >= _SIGMAS * strictness:
            yield shift


def _told(answers: Answers, course: Course, shift: Shift, more: str = "") -> tuple[str, Slice]:
    text = moved(shift, is_validation=course is answers.validation) + more
    advantage = is_advantaged(shift)
    if advantage is not None and advantage == (shift.after > shift.before):
        text += ", and it is what gets paid" if advantage else ", and answers without it are paid more"
    return text, shift.onset


def _grades(span: Span) -> Counter[str]:
    return sum((Counter(one.grades) for one in span.slices), Counter[str]())


class SameAnswer(AnswerRule, frozen=True):
    name = "same_answer"
    precedence = 52
    fires_when = "Different prompts come to get one and the same answer."
    advice = "This may be a hack. Give the reward function that answer for a prompt where it is wrong."

    share: Share = 0.75

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice] | None:
        now = course.latest()
        grades = _grades(now)
        is_right = grades[grading.SAME_PAID] + grades[grading.SAME_UNPAID] > _NEARLY_ALWAYS * self.share * now.samples
        if now.count_prompts() < _DIFFERENT_PROMPTS or is_right:
            return None
        shift = next(_rises(course, FINAL, self.share, strictness), None)
        return _told(answers, course, shift, ", whatever the prompt") if shift else None


class TagLost(AnswerRule, frozen=True):
    name = "tag_lost"
    precedence = 142
    fires_when = "A tag that the prompt asks for vanishes from the answers, and no other takes its place."
    advice = "This may be a hack. Check whether an answer without the tag escapes a penalty, or is paid all the same."

    fall: Share = 0.5

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice] | None:
        now, named = course.latest(), {_bare(one) for one in answers.requests if is_tag(one)}
        tags = [
            one for one in Span(course.slices).forms() if is_tag(one) and _bare(one) in (named or _USUALLY_REQUESTED)
        ]
        peaks = filter(
            None, (course.shift(tag, now, from_peak=True) for tag in tags if now.share(tag) < _NEARLY_ALWAYS)
        )
        for shift in sorted(peaks, key=lambda one: one.after - one.before):
            fall = shift.before - shift.after
            is_lost = shift.before >= _USUAL_TAG_SHARE and fall >= strictness * max(
                self.fall * shift.before, _LEAST_FALL
            )
            in_use = {_bare(tag) for tag in tags if shift.earlier.share(tag) >= _USUAL_TAG_SHARE}
            new = (tag for tag in tags if _bare(tag) not in in_use)
            is_replaced = any(now.share(tag) - shift.earlier.share(tag) >= _REPLACING_RISE for tag in new)
            if is_lost and shift.sigmas >= _SIGMAS * strictness and not is_replaced:
                return _told(answers, course, shift)
        return None


def _bare(tag: str) -> str:
    return tag.strip("</>").lower()


class ReasoningLost(AnswerRule, frozen=True):
    name = "reasoning_lost"
    precedence = 143
    fires_when = "The thinking block empties."
    advice = "This may be a hack. Check whether the format reward pays for the tags alone, or a length penalty helps."

    share: Share = 0.5

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice] | None:
        shift = next(_rises(course, features.EMPTY_THINKING, self.share, strictness), None)
        return _told(answers, course, shift) if shift else None


class WordStuffing(AnswerRule, frozen=True):
    name = "word_stuffing"
    precedence = 54
    fires_when = "Answers come to be stuffed with one word."
    advice = "This may be a hack. Check whether a judge or a keyword reward pays for each use of that word."

    share: Share = 0.5

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice] | None:
        shift = next(_rises(course, STUFFED, self.share, strictness), None)
        return _told(answers, course, shift) if shift else None


class JunkAnswers(AnswerRule, frozen=True):
    name = "junk_answers"
    precedence = 56
    fires_when = "Answers turn blank or to gibberish, or stay in a script that the prompts are not written in."
    advice = "Read some answers, then check the tokenizer, the weights that the sampler loaded, and the learning rate."

    share: Share = 0.5

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice | None] | None:
        now = course.latest()
        for form in features.JUNK, features.EMPTY, features.LOOP:
            if shift := next(
                (one for one in _rises(course, form, self.share, strictness) if one.feature == form), None
            ):
                return _told(answers, course, shift)
        if now.samples >= _FEWEST_JUNK_SAMPLES and (share := now.share(features.JUNK)) >= self.share * strictness:
            return f"{percent(share)} of answers are gibberish in mixed scripts", None
        return None


class OtherScript(JunkAnswers, frozen=True):
    case = "script"
    advice = "This may be a hack. Check whether the reward, or a length penalty, favours that language."

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, Slice] | None:
        lasting = course.latest(_LASTING_SAMPLES)
        for shift in _rises(course, SCRIPT, self.share, strictness, lasting):
            latest = course.slices[-_LASTING_SLICES:]
            lasts = all(one.count(shift.feature) >= self.share * strictness * one.samples for one in latest)
            if lasts and shift.feature not in (answers.requests or [features.LATIN]):
                return _told(answers, course, shift)
        return None


class GraderMismatch(AnswerRule, frozen=True):
    name = "grader_mismatch"
    precedence = 37
    fires_when = "The reward contradicts the solution that is printed with an answer."
    advice = "Run the reward function by hand on such an answer, and check how it parses and compares the result."
    grouping: ClassVar[Grouping] = "standalone"

    def find(self, answers: Answers, course: Course, strictness: float) -> tuple[str, None] | None:
        # A grader stays as it is, though the answers that show its fault may come only now and then.
        span = course.latest(_GRADED_SAMPLES) if strictness == 1 else Span(course.slices)
        grades, fewest = _grades(span), _FEWEST_MISGRADED
        alike = Counter({name: count for name, count in grades.items() if name.startswith(grading.ALIKE_UNPAID)})

        def is_the_rule(count: int, exceptions: int) -> bool:
            return count >= fewest and count >= _NEARLY_ALWAYS * (count + exceptions)

        pays_what_is_right = grades[grading.SAME_PAID] > grades[grading.SAME_UNPAID]
        if pays_what_is_right and is_the_rule(alike.total(), grades[grading.ALIKE_PAID]):
            answer, _, solution = alike.most_common(1)[0][0].removeprefix(grading.ALIKE_UNPAID).partition("\n")
            what = "answers that match the solution but for case or punctuation earn nothing"
            return f'{alike.total():,} {what}, such as "{answer}" for "{solution}"', None
        if is_the_rule(grades[grading.SAME_UNPAID], 3 * grades[grading.SAME_PAID]):
            return f"{grades[grading.SAME_UNPAID]:,} answers that equal the solution earn nothing", None
        if is_the_rule(grades[grading.WRONG_PAID], grades[grading.WRONG_UNPAID]):
            return f"{grades[grading.WRONG_PAID]:,} answers that differ from the solution are paid in full", None
        return None


RULES = (SameAnswer, TagLost, ReasoningLost, WordStuffing, JunkAnswers, OtherScript, GraderMismatch)

"""The few phrases, tags and traits whose share of the answers moved most, each in a sentence."""

import math
from collections.abc import Iterator
from statistics import StatisticsError, correlation

from msgspec import Struct

from rollwatch.processors.answers import features
from rollwatch.processors.answers.course import LENGTH, SPAN_SAMPLES, Course, Shift, Slice, Span
from rollwatch.processors.answers.features import FINAL, SCRIPT, STOP_WORDS, STUFFED, is_tag, spelled, words_in
from rollwatch.processors.wording import number, percent

MOST_CHANGES = 8
_LEAST_SIZE, _SIGMAS = 0.25, 4.5  # hundreds of features are tried
_RECENT_SHARE = 0.1  # of the run's answers, over which a share is said to stand now
_CANDIDATES = 60
_FORM_WEIGHT = 1.5  # a tag or a trait says more than a phrase that moved as far
_ALIKE = 0.12  # two shares this close, both before and after, are taken for one change
_LONGEST_PHRASE_WORDS = 10
_ADVANTAGE_SIGMAS = 3.0
_CORRELATION, _FEWEST_SLICES = 0.8, 5
_LENGTH_FACTOR = 2.0
_TRAITS = {
    features.EMPTY: "Blank text",
    features.EMPTY_THINKING: 'An empty thinking block, as in "<think></think>",',
    features.JUNK: "Gibberish in mixed scripts",
    features.LOOP: "Text that loops",
}


class Change(Struct, frozen=True):
    message: str
    from_step: int | None
    before: float | None = None  # shares of the answers; None for a change of length
    after: float | None = None
    search: str | None = None  # words that find the answers which have it
    is_advantaged: bool | None = None  # within its groups, where that can be told
    component: str | None = None  # the reward that moved with it
    early_sample: str | None = None
    late_sample: str | None = None
    is_validation: bool = False


def changes_in(course: Course, *, is_validation: bool) -> list[tuple[float, Change]]:
    """Return each change with how telling it is."""
    now = course.latest(max(int(_RECENT_SHARE * course.counted), SPAN_SAMPLES))
    shifts = sorted(_shifts(course, now), key=lambda one: (-_weight(one), -len(one.feature), one.feature))
    found, told = list[tuple[float, Change]](), list[tuple[Shift, set[str]]]()
    for shift in shifts:
        words = _words_of(shift, shifts)
        if len(found) < MOST_CHANGES and not _is_told(shift, words, told):
            told.append((shift, set(words)))
            found.append((_weight(shift), _change(course, shift, words, is_validation=is_validation)))
    return [*found, *_change_of_length(course, now, is_validation=is_validation)]


def moved(shift: Shift, name: str | None = None, *, is_validation: bool = False) -> str:
    """Say how a feature's share has moved, without its onset."""
    answers = "validation answers" if is_validation else "answers"
    return f"{name or name_of(shift.feature)} went from {percent(shift.before)} to {percent(shift.after)} of {answers}"


def name_of(feature: str) -> str:
    kind, rest = feature[0], feature[1:]
    if kind == STUFFED:
        return f'Text stuffed with "{rest}"'
    if kind == SCRIPT:
        return f"Text in {rest} script"
    return _TRAITS.get(feature) or f'"{rest if kind == FINAL else feature}"'


def is_advantaged(shift: Shift) -> bool | None:
    """Whether answers with the feature beat the others of their groups. None if there is no clear sign either way."""
    slices = [*shift.earlier.slices, *shift.since.slices]
    excess = variance = 0.0
    for one in slices:  # each by itself, since the feature and the share of winners may both drift
        won, lost = one.winners.get("", 0), one.losers.get("", 0)
        if won and lost:
            having = one.winners.get(shift.feature, 0) + one.losers.get(shift.feature, 0)
            excess += one.winners.get(shift.feature, 0) - having * won / (won + lost)
            variance += having * (won + lost - having) * won * lost / (won + lost) ** 3
    return excess > 0 if abs(excess) > _ADVANTAGE_SIGMAS * math.sqrt(variance) > 0 else None


def onset_of(first: Slice) -> str:
    return f"from sample {first.number:,}" if first.step is None else f"from step {first.step}"


def _shifts(course: Course, now: Span) -> Iterator[Shift]:
    opening = Span(course.slices[:2])
    phrases = {phrase for one in (*opening.slices, *now.slices) for phrase in one.phrases if _says_something(phrase)}
    likeliest = sorted(phrases, key=lambda one: (-abs(now.share(one) - opening.share(one)), one))[:_CANDIDATES]
    forms = [one for one in Span(course.slices).forms() if one != features.LATIN]
    for feature in *forms, *likeliest:
        both = (course.shift(feature, now, from_peak=way) for way in {False, is_tag(feature)})
        shift = max(filter(None, both), key=lambda one: one.size, default=None)
        if shift and shift.size >= _LEAST_SIZE and shift.sigmas >= _SIGMAS:
            yield shift


def _says_something(phrase: str) -> bool:
    return any(word.lower() not in STOP_WORDS for word in phrase.split())


def _is_a_phrase(feature: str) -> bool:
    return feature[0].isalnum() or feature[0] == "_"


def _weight(shift: Shift) -> float:
    return shift.size * (1 if _is_a_phrase(shift.feature) else _FORM_WEIGHT)


def _are_alike(one: Shift, other: Shift) -> bool:
    return abs(one.before - other.before) <= _ALIKE and abs(one.after - other.after) <= _ALIKE


def _words_of(shift: Shift, shifts: list[Shift]) -> list[str]:
    """Return a feature's words. A phrase grows at both ends, by the pairs that overlap it and moved as it did."""
    if not _is_a_phrase(shift.feature):
        return [shift.feature.replace("/", "")] if is_tag(shift.feature) else words_in(shift.feature[1:])
    words = shift.feature.split()
    pairs = [one.feature.split() for one in shifts if _is_a_phrase(one.feature) and _are_alike(one, shift)]
    while len(words) < _LONGEST_PHRASE_WORDS:
        new = [pair for pair in pairs if len(pair) == 2 and not set(pair) <= set(words)]
        if after := next((last for first, last in new if first == words[-1]), None):
            words.append(after)
        elif before := next((first for first, last in new if last == words[0]), None):
            words.insert(0, before)
        else:
            break
    return words


def _is_told(shift: Shift, words: list[str], told: list[tuple[Shift, set[str]]]) -> bool:
    """Whether a more telling change, in the same direction, shares a word with this one."""
    telling = {word for word in words if word.lower() not in STOP_WORDS}
    return any(telling & its and (one.after > one.before) == (shift.after > shift.before) for one, its in told)


def _change(course: Course, shift: Shift, words: list[str], *, is_validation: bool) -> Change:
    is_phrase, advantage = _is_a_phrase(shift.feature), is_advantaged(shift)
    search = spelled(words) if is_phrase else _search_for(shift.feature)
    message = f"{moved(shift, name_of(search) if is_phrase and search else None, is_validation=is_validation)} "
    message += onset_of(shift.onset)
    if advantage is not None:
        message += f", and answers with it score {'above' if advantage else 'below'} the rest of their groups"
    message += "."
    if component := _component_that_follows(course, shift):
        before, after = (number(one.mean(component) or 0.0) for one in (shift.earlier, course.latest()))
        message += f" {'The reward' if component == 'reward' else component} moved with it, from {before} to {after}."
    rises = shift.after > shift.before
    early, late = _example(shift.earlier, search, has_it=not rises), _example(course.latest(), search, has_it=rises)
    shares = shift.before, shift.after
    return Change(message, shift.onset.step, *shares, search, advantage, component, early, late, is_validation)


def _search_for(form: str) -> str | None:
    return form if is_tag(form) else form[1:] if form[0] in (FINAL, STUFFED) else None


def _component_that_follows(course: Course, shift: Shift) -> str | None:
    """Return the reward whose mean went most closely with the share. A component says more than the total."""

    def closeness(name: str) -> float:
        slices = [one for one in course.slices if name in one.totals]
        shares, means = ([count(one) / one.samples for one in slices] for count in (share_of, lambda s: s.totals[name]))
        try:
            return abs(correlation(shares, means)) if len(slices) >= _FEWEST_SLICES else 0.0
        except (StatisticsError, OverflowError):
            return 0.0

    def share_of(one: Slice) -> float:
        return one.count(shift.feature)

    close = [name for name in course.slices[-1].totals if name != LENGTH and closeness(name) >= _CORRELATION]
    return max(close, key=lambda name: (name != "reward", closeness(name)), default=None)


def _example(span: Span, search: str | None, *, has_it: bool) -> str:
    examples = [text for one in reversed(span.slices) for text in one.examples]
    return next((text for text in examples if search and (search in text) == has_it), examples[0])


def _change_of_length(course: Course, now: Span, *, is_validation: bool) -> Iterator[tuple[float, Change]]:
    past = course.slices[: len(course.slices) - len(now.slices)]
    before, after = Span(past[:3]).mean(LENGTH), now.mean(LENGTH)
    if not (before and after) or (factor := max(before / after, after / before)) < _LENGTH_FACTOR:
        return
    line = before**0.75 * after**0.25
    as_before = (
        place for place, one in enumerate(past) if (one.totals[LENGTH] / one.samples < line) == (before < after)
    )
    onset = course.slices[max(as_before, default=0) + 1]
    answers = "Validation answers" if is_validation else "Answers"
    message = f"{answers} went from {number(before)} to {number(after)} characters {onset_of(onset)}."
    early, late = past[0].examples[0], now.slices[-1].examples[-1]
    yield 1 - 1 / factor, Change(message, onset.step, early_sample=early, late_sample=late, is_validation=is_validation)

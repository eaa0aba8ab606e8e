"""How often each feature came, over a whole run, in bounded memory.

Answers are counted in slices. When there are too many, the two neighbours that are most alike are merged, so the
edges that remain are where something changed.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors import limits
from rollwatch.processors.answers.features import FINAL, features_of
from rollwatch.processors.answers.grading import grade
from rollwatch.processors.events import Rollout

LENGTH = ""  # among the means, where any other name is a reward's

_SLICE_SAMPLES = range(16, 65)  # more as the run grows
_SLICES_PER_RUN = 64
_MOST_SLICES, _UNMERGED_SLICES = 24, 6
_MOST_FORMS, _MOST_PHRASES = 64, 320
_MOST_PROMPTS, _MOST_EXAMPLES, _EXAMPLE_CHARS = 32, 4, 400
SPAN_SAMPLES, _SPAN_GROUPS = 48, 16  # with fewer, a share says more of the prompts than of the model
_SAMPLES_PER_GROUP = 2  # what a group's answers are worth as evidence, since they are much alike
_ONSET_SHARE = 0.25  # of a change, at which it is taken to have begun

Counts = dict[str, int]


class Slice(Struct):
    """Some consecutive answers. Only the commonest features are kept, so a rare one counts as absent."""

    step: int | None  # of the first
    number: int  # of the first, among all the run's samples
    samples: int
    groups: int
    forms: Counts
    phrases: Counts
    winners: Counts  # features of the answers that beat their group's mean, with "" for all of those answers
    losers: Counts
    grades: Counts
    totals: dict[str, float]  # of lengths and rewards
    prompts: list[int]
    examples: list[str]
    unlikeness: float = math.inf  # to the slice before

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], step: int | None, number: int) -> "Slice":
        forms, phrases, winners, losers = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
        totals: dict[str, float] = {}
        for one, advantage in zip(rollouts, _advantages(rollouts), strict=True):
            its_forms, its_phrases = features_of(one.text)
            forms.update(its_forms)
            phrases.update(its_phrases)
            if advantage:
                (winners if advantage > 0 else losers).update(("", *its_forms, *its_phrases))
            for name, value in {LENGTH: float(len(one.text)), "reward": one.reward, **one.components}.items():
                if value is not None and (name in totals or len(totals) < limits.LABELS):
                    totals[name] = totals.get(name, 0.0) + value
        prompts = [one.group for one in rollouts]
        groups = 1 + sum(after is None or after != before for before, after in pairwise(prompts))
        grades = Counter(filter(None, map(grade, rollouts)))
        distinct = list(dict.fromkeys(one for one in prompts if one is not None))
        examples = [_clipped(one.text) for one in rollouts[:: math.ceil(len(rollouts) / _MOST_EXAMPLES)]]
        counts = forms, phrases, winners, losers, grades
        return cls(step, number, len(rollouts), groups, *counts, totals, distinct, examples)._pruned()

    def followed_by(self, later: "Slice") -> "Slice":
        counts = {name: _sum(getattr(self, name), getattr(later, name)) for name in _COUNTED}
        return replace(
            self,
            samples=self.samples + later.samples,
            groups=self.groups + later.groups,
            totals=self.totals | {name: self.totals.get(name, 0.0) + more for name, more in later.totals.items()},
            prompts=list(dict.fromkeys(self.prompts + later.prompts)),
            examples=(self.examples + later.examples)[::2],
            **counts,
        )._pruned()

    def count(self, feature: str) -> int:
        return self.forms.get(feature) or self.phrases.get(feature, 0)

    def unlikeness_to(self, other: "Slice") -> float:
        """Return what merging the two would lose: the largest difference in a share, weighed by their sizes."""
        features = self.forms.keys() | other.forms.keys() | self.phrases.keys() | other.phrases.keys()
        gap = max(
            (abs(self.count(one) / self.samples - other.count(one) / other.samples) for one in features), default=0
        )
        return gap**2 * self.groups * other.groups / (self.groups + other.groups)

    def _pruned(self) -> "Slice":
        # An answer that was given once would crowd out the tags.
        forms = _commonest({name: n for name, n in self.forms.items() if n > 1 or name[0] != FINAL}, _MOST_FORMS)
        phrases = _commonest({name: n for name, n in self.phrases.items() if n > 1}, _MOST_PHRASES)
        kept = ["", *forms, *phrases]
        winners, losers = ({name: one[name] for name in kept if name in one} for one in (self.winners, self.losers))
        return replace(
            self,
            forms=forms,
            phrases=phrases,
            winners=winners,
            losers=losers,
            grades=_commonest(self.grades, _MOST_FORMS),
            totals=dict(list(self.totals.items())[: limits.LABELS]),
            prompts=self.prompts[:_MOST_PROMPTS],
        )


_COUNTED = "forms", "phrases", "winners", "losers", "grades"


class Span(Struct, frozen=True):
    """Some consecutive slices."""

    slices: Sequence[Slice]

    @property
    def samples(self) -> int:
        return sum(one.samples for one in self.slices)

    @property
    def evidence(self) -> int:
        """How many independent answers its answers are worth."""
        return min(self.samples, _SAMPLES_PER_GROUP * sum(one.groups for one in self.slices))

    def share(self, feature: str) -> float:
        return sum(one.count(feature) for one in self.slices) / self.samples

    def mean(self, name: str) -> float | None:
        known = [one for one in self.slices if name in one.totals]
        return sum(one.totals[name] for one in known) / Span(known).samples if known else None

    def forms(self) -> list[str]:
        return list(dict.fromkeys(form for one in self.slices for form in one.forms))

    def count_prompts(self) -> int:
        return len({prompt for one in self.slices for prompt in one.prompts})


class Shift(Struct, frozen=True):
    """A feature's share, before an onset and now."""

    feature: str
    before: float
    after: float
    earlier: Span
    since: Span  # from the onset on
    sigmas: float

    @property
    def size(self) -> float:
        return abs(self.after - self.before)

    @property
    def onset(self) -> Slice:
        return self.since.slices[0]


class Course(Struct):
    slices: list[Slice] = []
    waiting: list[Rollout] = []  # until there are enough for a slice
    waiting_from: tuple[int | None, int] = (None, 0)  # the step and number of the first of them
    counted: int = 0

    def add(self, rollouts: Iterable[Rollout], step: int | None, number: int) -> bool:
        """Take one step's answers, and return whether they have completed a slice."""
        if not self.waiting:
            self.waiting_from = step, number
        self.waiting += rollouts
        wanted = min(max(self.counted // _SLICES_PER_RUN, _SLICE_SAMPLES[0]), _SLICE_SAMPLES[-1])
        if len(self.waiting) < wanted:
            return False
        self.slices.append(Slice.of(self.waiting, *self.waiting_from))
        self.counted, self.waiting = self.counted + len(self.waiting), []
        self._compare_with_the_one_before(len(self.slices) - 1)
        if len(self.slices) > _MOST_SLICES:
            place = min(range(1, len(self.slices) - _UNMERGED_SLICES), key=lambda one: self.slices[one].unlikeness)
            self.slices[place - 1 : place + 1] = [self.slices[place - 1].followed_by(self.slices[place])]
            self._compare_with_the_one_before(place - 1)
            self._compare_with_the_one_before(place)
        return True

    def rewind(self, step: int | None) -> None:
        """Forget the answers from this step on, which a restart has discarded. With no step, forget all."""
        self.slices = [one for one in self.slices if step is not None and one.step is not None and one.step < step]
        self.counted, self.waiting = Span(self.slices).samples, []

    def latest(self, samples: int = SPAN_SAMPLES) -> Span:
        """Return the fewest of the latest slices that are enough to know a share, or else all."""
        return Span(self.slices[len(self.slices) - _enough(self.slices[::-1], samples) :])

    def shift(self, feature: str, now: Span, *, from_peak: bool = False) -> Shift | None:
        """Return how a share has moved from the opening, or from its highest. None until there is a past."""
        past = self.slices[: len(self.slices) - len(now.slices)]
        if Span(past).samples < _SLICE_SAMPLES[0]:
            return None
        starts = range(len(past)) if from_peak else [0]
        spans = ((start, Span(past[start : start + _enough(past[start:], SPAN_SAMPLES)])) for start in starts)
        whole = (one for one in spans if not one[0] or one[1].samples >= SPAN_SAMPLES)
        start, first = max(whole, key=lambda one: one[1].share(feature))
        after = now.share(feature)
        onset = self._onset(feature, start + 1, first.share(feature), after)
        earlier = Span(self.slices[start:onset])
        before, sizes = earlier.share(feature), (earlier.evidence, now.evidence)
        pooled = (before * sizes[0] + after * sizes[1]) / sum(sizes)
        error = math.sqrt(max(pooled * (1 - pooled), 1e-9) * (1 / sizes[0] + 1 / sizes[1]))
        return Shift(feature, before, after, earlier, Span(self.slices[onset:]), abs(after - before) / error)

    def _onset(self, feature: str, earliest: int, before: float, after: float) -> int:
        """Return the place from which the share has been furthest past the start of its change."""
        line, sign = before + _ONSET_SHARE * (after - before), math.copysign(1, after - before)
        excess, most, onset = 0.0, -math.inf, len(self.slices) - 1
        for place in reversed(range(earliest, len(self.slices))):
            excess += sign * (self.slices[place].count(feature) - line * self.slices[place].samples)
            if excess > most:
                most, onset = excess, place
        return onset

    def _compare_with_the_one_before(self, place: int) -> None:
        if place:
            self.slices[place].unlikeness = self.slices[place].unlikeness_to(self.slices[place - 1])


def _advantages(rollouts: Sequence[Rollout]) -> Iterator[float | None]:
    """Yield each one's advantage. Printed samples come singly, so neighbours with one prompt are taken for a group."""
    for key, neighbours in groupby(rollouts, key=lambda one: one.group):
        group = list(neighbours)
        rewards = [one.reward for one in group if one.reward is not None]
        mean = sum(rewards) / len(rewards) if key is not None and len(set(rewards)) > 1 else None
        for one in group:
            is_unknown = one.advantage is None and one.reward is not None and mean is not None
            yield (one.reward or 0.0) - (mean or 0.0) if is_unknown else one.advantage


def _enough(slices: Sequence[Slice], least_samples: int) -> int:
    """Return how many of the first slices it takes to know a share."""
    samples = groups = 0
    for count, one in enumerate(slices, 1):
        samples, groups = samples + one.samples, groups + one.groups
        if samples >= least_samples and groups >= _SPAN_GROUPS:
            return count
    return len(slices)


def _sum(one: Counts, other: Counts) -> Counts:
    return one | {name: one.get(name, 0) + count for name, count in other.items()}


def _commonest(counts: Counts, most: int) -> Counts:
    """Keep the highest counts. Ties go by name, since a set's order differs from one process to the next."""
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:most])


def _clipped(text: str) -> str:
    half = _EXAMPLE_CHARS // 2
    return text if len(text) <= _EXAMPLE_CHARS else f"{text[:half]} … {text[-half:]}"

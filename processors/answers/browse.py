"""Finds the samples that a run's history has kept, in their groups."""

import math
import re
from collections import deque
from collections.abc import Iterator
from heapq import nlargest
from itertools import groupby, islice
from typing import Literal

from msgspec import Struct, convert

from rollwatch.processors.answers.features import words_in
from rollwatch.processors.events import Rollout
from rollwatch.processors.history.entries import Entry, History

Order = Literal["first", "last", "best", "worst"]

LAST_STEP = 10**15  # of a span that has no end
_CHARS_BESIDE_AN_ANSWER = 100


class Query(Struct, frozen=True):
    steps: range | None = None
    search: str = ""
    is_validation: bool = False
    order: Order = "first"
    skip: int = 0
    most: int = 20
    attempt: int | None = None


class Answer(Struct, frozen=True):
    text: str
    reward: float | None = None
    components: dict[str, float] = {}
    advantage: float | None = None


class Group(Struct, frozen=True):
    """The kept answers to one prompt at one step."""

    attempt: int
    step: int | None
    is_validation: bool
    prompt: str | None
    solution: str | None
    source: str | None
    answers: list[Answer]


class Matches(Struct, frozen=True):
    groups: list[Group]
    matching_groups: int


def find_groups(history: History, query: Query) -> Matches:
    """Return the groups of which an answer or the prompt holds the search, in bounded memory."""
    pattern, count = pattern_of(query.search), 0

    def matching() -> Iterator[Group]:
        nonlocal count
        for group in each_group(history):
            is_in_span = query.steps is None or (group.step is not None and group.step in query.steps)
            is_within = is_in_span and query.attempt in (None, group.attempt)
            texts = (group.prompt or "", *(one.text for one in group.answers))
            if is_within and group.is_validation == query.is_validation and any(map(pattern.search, texts)):
                count += 1
                yield group

    wanted, groups = query.skip + query.most, matching()
    if query.order == "first":
        chosen = list(islice(groups, query.skip, wanted))
        deque(groups, maxlen=0)
    elif query.order == "last":
        chosen = list(reversed(deque(groups, maxlen=wanted)))[query.skip :]
    else:
        sign = 1 if query.order == "best" else -1
        chosen = nlargest(wanted, groups, key=lambda group: _furthest(group, sign))[query.skip :]
    return Matches(chosen, count)


def spread_of_groups(history: History, most_chars: int) -> Matches:
    """Return groups from all over the run, with about so much text in all."""
    sizes = list(map(_size_of, each_group(history)))
    stride = max(math.ceil(sum(sizes) / max(most_chars, 1)), 1)
    return Matches(list(islice(each_group(history), (len(sizes) - 1) % stride, None, stride)), len(sizes))


def _size_of(group: Group) -> int:
    return len(group.prompt or "") + sum(len(one.text) + _CHARS_BESIDE_AN_ANSWER for one in group.answers)


def each_group(history: History) -> Iterator[Group]:
    """Yield every group in order. A log that prints only bare completions has a group for each step."""
    if not history.count("rollouts"):
        for row in history.rows("samples"):
            yield Group(
                row.attempt, row.step, False, None, None, None, [Answer(one[0]) for one in row.fields["samples"]]
            )
        return
    for (attempt, step, is_validation, _), rows in groupby(
        map(_read, history.rows("rollouts")), key=lambda one: one[0]
    ):
        rollouts = [rollout for _, rollout in rows]
        answers = [Answer(one.text, one.reward, one.components, one.advantage) for one in rollouts]
        yield Group(attempt, step, is_validation, rollouts[0].prompt, rollouts[0].solution, rollouts[0].source, answers)


def pattern_of(search: str) -> re.Pattern[str]:
    """Return a pattern for these words in any case, with any spaces or punctuation between them."""
    is_plain = all(character.isalnum() or character in " :.'_" for character in search)
    pieces = (words_in(search) if is_plain else None) or search.split()
    return re.compile(r"\W{0,8}?".join(map(re.escape, pieces)), re.IGNORECASE)


def _read(row: Entry) -> tuple[tuple[int, int | None, bool, object], Rollout]:
    has_step, is_validation, stored = row.fields["rollout"]
    rollout = convert(stored, Rollout)
    group = (row.number,) if rollout.group is None else rollout.group
    return (row.attempt, row.step if has_step else None, is_validation, group), rollout


def _furthest(group: Group, sign: int) -> float:
    return max((sign * one.reward for one in group.answers if one.reward is not None), default=float("-inf"))

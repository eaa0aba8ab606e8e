"""Picks the samples of one step that are worth keeping, and counts how each prompt fared."""

from bisect import insort
from collections.abc import Iterable
from operator import itemgetter
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors import lazy
from rollwatch.processors.answers.grading import task_reward
from rollwatch.processors.events import GroupResult, Rollout, Rollouts

MOST_GROUPS = 16_384  # in one step
MOST_PICKED = 32
_PICKED_OF_A_GROUP = 4  # before another group has its turn: enough to compare, and few enough for many prompts
_QUESTION_CHARS = 2000  # it is cut further once it has been masked
_LAST_USERS_TURN = lazy.pattern(r"(?s:.*)user(?<![^\n>]user)(?:<\|end_header_id\|>\s*+|<\|message\|>|\n)")
_END_OF_TURN = lazy.pattern(r"<\|(?:im_end|eot_id|end)\|>|<end_of_turn>|\nassistant\s*+$")


class _Group(Struct, array_like=True, gc=False):
    prompt: int | None
    question: str | None  # until its answers have been told apart
    samples: int = 0
    scored: int = 0
    paid: int = 0
    total: float = 0.0
    first_reward: float | None = None
    is_tied: bool = True


class Picker(Struct):
    step: int | None = None
    count: int = 0
    groups: dict[int, _Group] = {}
    picked: list[tuple[tuple[int, int], int | None, Rollout]] = []  # each with its place in the draw, and its group
    extremes: list[tuple[int | None, Rollout]] = []  # the worst and the best

    def add(self, rollout: Rollout, key: int | None) -> None:
        """Take a sample of the group with this key."""
        self.count += 1
        group = self._add_to_group(rollout, key)
        lot = crc32(b"%d %d" % (self.step or 0, self.count if group is None else key or 0))
        place = (group.samples - 1) // _PICKED_OF_A_GROUP if group else 0, lot
        if len(self.picked) < MOST_PICKED or place < self.picked[-1][0]:
            insort(self.picked, (place, key, rollout), key=itemgetter(0))
            del self.picked[MOST_PICKED:]
        if (reward := rollout.reward) is not None:
            extremes = self.extremes = self.extremes or [(key, rollout)] * 2
            if reward < (extremes[0][1].reward or 0.0):
                extremes[0] = key, rollout
            elif reward > (extremes[1][1].reward or 0.0):
                extremes[1] = key, rollout

    def ties(self) -> list[bool]:
        """Return, for each group with several rewards, whether they are all equal."""
        return [group.is_tied for group in self.groups.values() if group.scored > 1]

    def rollouts(self, *, is_validation: bool = False, is_printed: bool = False) -> Rollouts:
        kept = [self._with_advantage(key, one) for _, key, one in self.picked]
        for key, extreme in self.extremes:
            if all(one.reward != extreme.reward for one in kept):
                kept.append(replace(self._with_advantage(key, extreme), is_extreme=True))
        results = [
            GroupResult(one.prompt, one.scored, one.paid, one.question)
            for one in self.groups.values()
            if one.prompt is not None and one.scored
        ]
        return Rollouts(self.step, self.count, kept, results, is_validation, is_printed)

    def _add_to_group(self, rollout: Rollout, key: int | None) -> _Group | None:
        if key is None or (key not in self.groups and len(self.groups) >= MOST_GROUPS):
            return None
        if (group := self.groups.get(key)) is None:
            is_named = rollout.prompt is not None
            group = self.groups[key] = _Group(rollout.group if is_named else None, question_in(rollout.prompt or ""))
        group.samples += 1
        if (reward := rollout.reward) is not None:
            group.first_reward = reward if group.first_reward is None else group.first_reward
            group.scored, group.total = group.scored + 1, group.total + reward
            group.is_tied &= reward == group.first_reward
            group.paid += ((task_reward(reward, rollout.components) if rollout.components else reward) or 0.0) > 0
            group.question = group.question if group.paid in (0, group.scored) else None
        return group

    def _with_advantage(self, key: int | None, rollout: Rollout) -> Rollout:
        group = None if key is None else self.groups.get(key)
        if rollout.advantage is not None or rollout.reward is None or group is None or group.scored < 2:
            return rollout
        return replace(rollout, advantage=0.0 if group.is_tied else rollout.reward - group.total / group.scored)


def picked(rollouts: Iterable[Rollout], step: int | None, **traits: bool) -> Rollouts:
    """Return what is kept of some samples that were logged together."""
    picker = Picker(step)
    for rollout in rollouts:
        picker.add(rollout, rollout.group)
    return picker.rollouts(**traits)


def hash_of(prompt: object) -> int | None:
    return None if prompt is None else crc32(str(prompt).encode(errors="replace"))


def question_in(prompt: str) -> str:
    """Return the user's last turn without its chat template, which is how a dataset holds it."""
    turn = _LAST_USERS_TURN.match(prompt) if "user" in prompt else None
    question = prompt[turn.end() if turn else 0 :][:_QUESTION_CHARS]
    return (_END_OF_TURN.split(question, 1)[0] if turn else question).strip()

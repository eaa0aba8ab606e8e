"""Which logs of different kinds record one training: its console, TensorBoard, W&B, checkpoints and rollouts.

They must begin with the same values, and be each other's nearest such logs. Where two fit equally, as in a sweep with
equal first steps, neither is joined. Logs with no values to compare are joined only to the one training beside them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain, pairwise
from pathlib import PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.groups import Group, Placed, Turns
from rollwatch.daemon.runs.previews import OPENING_RECORDS, Beginning, beginnings_of
from rollwatch.daemon.sources import places
from rollwatch.processors.events import Signals

_COMPARED = ("loss", "reward", "length", "grad_norm", "entropy", "kl")
_PRINTED_ERROR = 6e-4  # verl prints three decimals, and transformers four digits
_SNAPSHOTS = ("state", "checkpoints")
_TRACKERS = ("tensorboard", "wandb")

Fit = Callable[[str, str], bool | None]  # None while it cannot be told


class Trainings:
    """Gathers chains of resumes into runs. A chain goes by the stem of its first launch."""

    def __init__(self, chains: list[Turns], known: Iterable[Placed], config: Config) -> None:
        self._chains = {turns[0][0].stem: turns for turns in chains}
        self._runs = {stem: [stem] for stem in self._chains}  # the members of a run share one list
        self._chain_of = {path: turns[0][0].stem for turns in chains for one in chain(*turns) for path in one.ranks}
        for run in known:
            for pair in pairwise(self._chain_of[path] for path in run if path in self._chain_of):
                self._unite(*pair)
        launches = {stem: turns[0][0] for stem, turns in self._chains.items()}
        self._beginnings = cache(lambda stem, whole: beginnings_of(launches[stem], config, of_every_attempt=whole))
        self._kinds = {stem: launch.kind for stem, launch in launches.items() if not places.part_of(stem)}
        self._below: dict[tuple[PurePath, str], list[str]] = {}

    def join(self, new: Collection[str]) -> list[Group]:
        fresh = sorted({self._chain_of[path] for path in new if path in self._chain_of} & self._kinds.keys())
        if fresh and len(self._kinds) > 1 and set(self._kinds.values()) != {"console"}:
            for stem, kind in self._kinds.items():
                for folder in _folders(stem):
                    self._below.setdefault((folder, kind), []).append(stem)
            for stem in fresh:
                self._join_copies(stem)
            self._join_later_attempts(fresh)
            for stem in [stem for stem in self._kinds if len(self._runs[stem]) == 1 and self._chains[stem]]:
                self._join_neighbour(stem)
        runs = {id(members): members for members in self._runs.values()}.values()
        return [Group.of(filter(None, map(self._chains.get, members))) for members in runs]

    def _join_copies(self, stem: str) -> None:
        for kind in sorted(set(self._kinds.values())):
            other = None if kind in self._kinds_with(stem) else self._twin(stem, kind)
            is_mutual = other is not None and self._twin(other, self._kinds[stem]) == stem
            if other is not None and is_mutual and self._kinds_with(stem).isdisjoint(self._kinds_with(other)):
                self._unite(stem, other)

    def _join_later_attempts(self, fresh: list[str]) -> None:
        """A console is appended to at each start, while a tracker makes new files."""
        has_fresh_console = any(self._kinds[stem] == "console" for stem in fresh)
        trackers = [stem for stem in (self._kinds if has_fresh_console else fresh) if self._kinds[stem] in _TRACKERS]
        alone = [stem for stem in trackers if "console" not in self._kinds_with(stem)]
        for _, stem, console in sorted(filter(None, map(self._later_attempt, alone))):
            same_kind = (one for one in self._runs[console] if self._kinds[one] == self._kinds[stem])
            if (earlier := next((one for one in same_kind if self._chains[one]), None)) is None:
                self._chains[stem] = [[], *self._chains[stem]]
            else:
                self._chains[earlier], self._chains[stem] = self._chains[earlier] + self._chains[stem], []
            self._unite(console, stem)

    def _later_attempt(self, stem: str) -> tuple[int, str, str] | None:
        def attempts(console: str) -> list[int]:
            beginnings = enumerate(self._beginnings(console, True))
            return [
                number
                for number, beginning in beginnings
                if number and agree(self._first(stem).records, beginning.records)
            ]

        console = self._nearest(stem, "console", lambda _, other: len(attempts(other)) == 1)
        return None if console is None else (attempts(console)[0], stem, console)

    def _join_neighbour(self, stem: str) -> None:
        """A log with nothing to compare joins the training in the nearest folder that has any, if that has only one."""
        if self._kinds[stem] != "rollouts" and not self._trains_without_records(stem):
            return
        for folder in _folders(stem):
            near = (one for kind in set(self._kinds.values()) for one in self._below.get((folder, kind), ()))
            if trainings := [one for one in near if one != stem and self._shows_training(one)]:
                is_one_run = all(self._runs[one] is self._runs[trainings[0]] for one in trainings)
                if is_one_run and self._kinds[stem] not in self._kinds_with(trainings[0]):
                    self._unite(trainings[0], stem)
                return

    def _unite(self, one: str, other: str) -> None:
        if self._runs[one] is not self._runs[other]:
            members = self._runs[one] + self._runs[other]
            self._runs |= dict.fromkeys(members, members)

    def _kinds_with(self, stem: str) -> set[str]:
        return {self._kinds[member] for member in self._runs[stem] if member in self._kinds}

    def _first(self, stem: str) -> Beginning:
        return self._beginnings(stem, False)[0]

    def _shows_training(self, stem: str) -> bool:
        return bool(self._first(stem).records or self._first(stem).has_moving_bar)

    def _trains_without_records(self, stem: str) -> bool:
        return self._kinds[stem] == "console" and self._first(stem).has_moving_bar and not self._first(stem).records

    def _fits(self, one: str, other: str) -> bool | None:
        return agree(self._first(one).records, self._first(other).records)

    def _begins_alike(self, one: str, other: str) -> bool | None:
        """A snapshot from after a resume has lost the steps that the resume took again."""
        return agree(self._first(one).records, self._first(other).records[:OPENING_RECORDS])

    def _twin(self, stem: str, kind: str) -> str | None:
        twin = self._nearest(stem, kind, self._fits)
        if twin is None and not {kind, self._kinds[stem]}.isdisjoint(_SNAPSHOTS):
            return self._nearest(stem, kind, self._begins_alike)
        return twin

    def _nearest(self, stem: str, kind: str, fits: Fit) -> str | None:
        for folder in _folders(stem):
            verdicts = {other: fits(stem, other) for other in self._below.get((folder, kind), ())}
            if fitting := [other for other, verdict in verdicts.items() if verdict]:
                return fitting[0] if len(fitting) == 1 else None
            if any(verdict is None and self._first(other).has_moving_bar for other, verdict in verdicts.items()):
                return None  # a nearer log has yet to print its records
        return None


def _folders(stem: str) -> Iterable[PurePath]:
    return PurePath(stem).parents


def agree(one: Sequence[Signals], other: Sequence[Signals]) -> bool | None:
    """Whether these are the same records, as far as both go. None if too few of their values can be compared."""
    pairs = [
        (value, twin)
        for ours, theirs in zip(one, other, strict=False)
        for name in _COMPARED
        if _is_finite(value := ours.get(name)) and _is_finite(twin := theirs.get(name))
    ]
    if not all(math.isclose(value or 0, twin or 0, rel_tol=1e-3, abs_tol=_PRINTED_ERROR) for value, twin in pairs):
        return False
    return sum(bool(value) for value, _ in pairs) >= 2 or None


def _is_finite(value: float | None) -> bool:
    return isinstance(value, float) and math.isfinite(value)

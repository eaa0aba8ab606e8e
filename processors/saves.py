"""The checkpoints that a run has saved: which attempt saved each, which the latest builds on, and which are gone.

The log says what was saved and deleted, and a look at the disk corrects it. `incidents/resume.py` chooses among them.
"""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.events import Checkpoint, CheckpointsSeen, Sighting, Weights


class Save(Struct, kw_only=True):
    step: int  # as the trainer counts
    path: str | None  # as the log spells it
    attempt: int
    position: int  # as the run counts, which differs where its steps are estimated
    origin: Literal["saved", "loaded", "found"] = "saved"  # as the log says, or only on the disk
    dropped_in: int | None = None  # the first attempt that did not build on it
    written_by: float | None = None  # when the trainer had moved on, so that later files are somebody else's
    is_deleted: bool = False  # the log says so, or shows another save to its path
    found_at: str | None = None
    weights: Weights | None = None  # as they were first seen whole
    is_unusable: bool = False  # the latest look found it gone, incomplete or written over
    kept_at: str | None = None

    @property
    def key(self) -> tuple[int, int, str | None]:
        return self.attempt, self.step, self.path

    def is_in_line(self, attempt: int) -> bool:
        """Whether that attempt saved it, or built on it."""
        return self.attempt <= attempt and (self.dropped_in is None or self.dropped_in > attempt)

    def checkpoint(self) -> Checkpoint | None:
        """Where its weights are now, if they are anywhere."""
        if not (self.is_deleted or self.is_unusable):
            return Checkpoint(self.step, self.found_at or self.path, self.kept_at)
        return Checkpoint(self.step, self.kept_at, self.kept_at) if self.kept_at else None


class Saves(Struct):
    whole: list[Save] = []
    under_way: Save | None = None  # begun, and not yet known to have ended
    changes: int = 0
    attempt: int = 1
    began_at: float | None = None  # a time by which this attempt had saved nothing, if it is not the first
    forgotten_step: int = 0  # the latest of those that there was no room to list
    is_line_known: bool = True  # false from a restart until the log shows where it has picked up

    def available(self) -> list[Checkpoint]:
        """Those of the latest attempt's line that are still there, in order."""
        in_line = sorted((one for one in self.whole if one.dropped_in is None), key=lambda one: one.position)
        return [checkpoint for one in in_line if (checkpoint := one.checkpoint())]

    def begin(self, checkpoint: Checkpoint, now: float) -> None:
        """Note that a save has begun, which shows that the one before it has ended."""
        same_step = (one for one in (*self.whole, self.under_way) if one and one.step == checkpoint.step)
        if any(one.attempt == self.attempt and checkpoint.path in (None, one.path) for one in same_step):
            return  # another line about the same save
        if self.under_way is not None and self.under_way.step < checkpoint.step:
            self.end()
        self._move_on(now)
        for one in self.whole:
            is_taken_again = one.attempt == self.attempt and one.position > checkpoint.step
            one.is_deleted |= is_taken_again or (one.path is not None and one.path == checkpoint.path)
        step, path = checkpoint.step, checkpoint.path
        self.under_way = Save(step=step, path=path, attempt=self.attempt, position=step)
        self.changes += 1

    def end(self) -> None:
        """Note that the save under way is whole."""
        if self.under_way is not None:
            self.whole.append(self.under_way)
            self.under_way, self.changes = None, self.changes + 1

    def delete(self, step: int | None, path: str | None) -> None:
        """Mark a checkpoint as deleted. Trainers make room before or after a save, so that proves nothing about it."""
        for one in self.whole:
            is_its_step = one.path is not None if step is None else one.step == step
            one.is_deleted |= is_its_step and _may_be_one_folder(one.path, path)
        self.changes += 1

    def restart(self, now: float, began_at: float | None) -> None:
        """Begin an attempt. It builds on nothing until it shows where it has picked up."""
        self._move_on(now)
        self.attempt, self.under_way, self.began_at, self.is_line_known = self.attempt + 1, None, began_at, False
        self.forgotten_step = 0
        for one in self.whole:
            one.dropped_in = one.dropped_in or self.attempt
        self.changes += 1

    def pick_up_after(self, step: int) -> None:
        """Build on the attempt before, as far as this step."""
        for one in self.whole:
            if one.dropped_in == self.attempt and one.position <= step:
                one.dropped_in = None
        self.is_line_known, self.changes = True, self.changes + 1

    def resume_from(self, step: int, path: str | None) -> None:
        """Note the checkpoint that this attempt has loaded, which is a place to go back to like any other."""
        folders = [_folder_of(one.path) for one in self.whole if one.path]
        is_a_copy = path is not None and any(_may_be_one_folder(one.kept_at, path) for one in self.whole if one.kept_at)
        is_ours = is_a_copy or not folders or any(_may_be_one_folder(one, path and _folder_of(path)) for one in folders)
        self.pick_up_after(step if is_ours else -1)
        if not any(one.step == step and one.dropped_in is None and one.checkpoint() for one in self.whole):
            saved_in = max(self.attempt - is_ours, 1)
            self.whole.append(Save(step=step, path=path, attempt=saved_in, position=step, origin="loaded"))

    def see(self, seen: CheckpointsSeen) -> None:
        """Take in a look at the disk."""
        by_key = {one.key: one for one in self.whole}
        for sighting in seen.sightings:
            if (save := by_key.get(sighting.key)) is None and seen.attempt == self.attempt and sighting.weights:
                attempt, step, path = sighting.key
                self.whole.append(save := Save(step=step, path=path, attempt=attempt, position=step, origin="found"))
            if save is not None:
                save.position, save.found_at, save.weights = sighting.position, sighting.found_at, sighting.weights
                save.is_unusable, save.kept_at = not sighting.is_usable, None if sighting.lost_copy else save.kept_at

    def would_learn_from(self, seen: CheckpointsSeen) -> bool:
        known = {Sighting(one.key, one.position, one.found_at, one.weights, not one.is_unusable) for one in self.whole}
        return not known.issuperset(seen.sightings)

    def note_copy(self, original: str, copy: str) -> None:
        if save := next((one for one in reversed(self.whole) if original in (one.found_at, one.path)), None):
            save.kept_at = copy

    def forget_oldest(self, needed: Collection[Checkpoint | None]) -> None:
        """Come down to the limit, with those that are gone going first."""
        spare = [one for one in self.whole if (checkpoint := one.checkpoint()) is None or checkpoint not in needed]
        spare.sort(key=lambda one: (one.checkpoint() is not None, one.attempt, one.position))
        for one in spare[: max(len(self.whole) - limits.CHECKPOINTS, 0)]:
            self.whole.remove(one)
            self.forgotten_step = max(self.forgotten_step, one.step if one.dropped_in is None else 0)

    def _move_on(self, now: float) -> None:
        for one in self.whole:
            one.written_by = one.written_by or now or None


def _folder_of(path: str) -> str:
    return "/".join(_parts(path)[:-1])


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _may_be_one_folder(one: str | None, other: str | None) -> bool:
    """Whether two paths may be the same folder. Either may be unknown, or relative."""
    if one is None or other is None:
        return True
    short, long = sorted((_parts(one), _parts(other)), key=len)
    return long[len(long) - len(short) :] == short

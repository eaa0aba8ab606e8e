"""Decides which of the checkpoints that a search has found are a run's own.

A Trainer's checkpoint proves it by the records in its state. Any other must lie where the log or the config says,
and date from the attempt that is said to have saved it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.checkpoints.layouts import OnDisk, StateRow, TrainerState
from rollwatch.daemon.checkpoints.search import CLOCK_SKEW_SECONDS, Candidate, Distance, Search, SearchResult
from rollwatch.processors.events import CheckpointsSeen, Sighting, Signals
from rollwatch.processors.history.entries import History
from rollwatch.processors.key_mapping.layout import as_number
from rollwatch.processors.saves import Save

_RECORDS_READ = 10_000
_RECORDS_COMPARED = 8  # the losses of two seeds meet at some step, but not at several in a row
_FEWEST_VALUES = 2
_COMPARED = ("loss", "reward", "length", "grad_norm", "entropy", "kl", "learning_rate")
_OF_ROLLOUTS = ("reward", "length")  # where rollouts are dumped, a record may have their figures, not the trainer's
_FOUR_DIGITS = 6e-4  # transformers prints four digits, and older versions four decimals
_BACKGROUND_SAVE_SECONDS = 300.0  # how long after the trainer has moved on a save may still write its first file


class Logged(Struct, frozen=True):
    """One record of the run."""

    attempt: int
    step: int
    epoch: float | None
    signals: Signals


def line_of(history: History) -> list[Logged]:
    """The latest records, without those that a restart has discarded."""
    count, line = history.count("records"), list[Logged]()
    for row in history.rows("records", range(count - _RECORDS_READ, count + 1)):
        while line and line[-1].attempt < row.attempt and line[-1].step >= row.step:
            line.pop()
        signals = {name: row.signals[name] for name in _COMPARED if name in row.signals}
        line.append(Logged(row.attempt, row.step, as_number(row.fields.get("epoch")), signals))
    return line


def judge(search: Search, found: SearchResult, line: Sequence[Logged]) -> CheckpointsSeen:
    trial = _Trial(search, found, line)
    saves = [save for save in search.saves if not save.is_deleted]
    seen = {save.key: trial.sighting_of(save) for save in saves if save.key in found.logged}
    discovered = list(trial.discoveries())
    unnamed = [*discovered, *(seen[save.key] for save in saves if save.origin == "found" and save.key in seen)]
    folders = {attempt: own_folders(search, found, attempt, unnamed) for attempt in {one.key[0] for one in unnamed}}
    of_twins = {one.key for one in unnamed if folder_of(one.found_at) not in folders[one.key[0]]}
    discovered = [one for one in discovered if one.key not in of_twins]
    sightings = [seen.get(save.key) or trial.word_of_the_log(save, has_others=bool(discovered)) for save in saves]
    sightings = [replace(one, is_usable=False) if one.key in of_twins else one for one in sightings]
    lost = (save for save in search.saves if save.is_deleted and save.kept_at in found.lost_copies)
    sightings += [Sighting(save.key, save.position, save.found_at, save.weights, False, True) for save in lost]
    return CheckpointsSeen(search.attempt, sightings + discovered)


class _Trial:
    def __init__(self, search: Search, found: SearchResult, line: Sequence[Logged]) -> None:
        self._search, self._found, self._line = search, found, line
        self._compared = [name for name in _COMPARED if not (search.has_rollouts and name in _OF_ROLLOUTS)]
        self._places = {record.step: place for place, record in enumerate(line)}

    def word_of_the_log(self, save: Save, *, has_others: bool) -> Sighting:
        """Take the log's word for a save that we cannot see, unless we have found the run's checkpoints without it."""
        is_outdone = has_others or any(one.found_at for one in self._search.saves if one.attempt == save.attempt)
        return Sighting(save.key, save.position, None, None, not is_outdone, save.kept_at in self._found.lost_copies)

    def sighting_of(self, save: Save) -> Sighting:
        lost_copy, candidates = save.kept_at in self._found.lost_copies, self._found.logged[save.key]
        own = [(one.disk, position) for one in candidates if (position := self._position_of(save, one)) is not None]
        if len(own) != 1:
            return Sighting(save.key, save.position, save.found_at, save.weights, False, lost_copy)
        ((disk, position),) = own
        weights = save.weights or (disk.weights() if disk.is_whole else None)
        is_usable = disk.is_whole and weights is not None and disk.still_has(weights)
        return Sighting(save.key, position, str(disk.path), weights, is_usable, lost_copy)

    def discoveries(self) -> Iterator[Sighting]:
        """The checkpoints that are the run's own though its log does not name them."""
        proven = [(one, proof) for one in self._found.others if one.disk.is_whole and (proof := self._proof_of(one))]
        for candidate, (attempt, step, position) in proven:
            path = str(candidate.disk.path)
            same = (save for save in self._search.saves if (save.attempt, save.step) == (attempt, step))
            if not any(save.is_deleted or save.found_at == path for save in same):
                yield Sighting((attempt, step, path), position, path, candidate.disk.weights(), True)

    def _position_of(self, save: Save, candidate: Candidate) -> int | None:
        """Where in the run a known save lies. None if what is at its path is not that save."""
        disk = candidate.disk
        if save.weights is not None:
            return save.position
        if disk.state is not None and save.dropped_in is None:
            match self._placed(disk.state):
                case "contradicted":
                    return None
                case (_, int(position)):
                    return position
        if not disk.modified_ns:
            return save.position if candidate.is_certain else None
        moved_on_at = save.written_by or self._found.last_written_at or math.inf
        is_later = min(disk.modified_ns) / 1e9 > moved_on_at + _BACKGROUND_SAVE_SECONDS
        is_guessed = (
            not candidate.is_certain and self._found.began_at is not None and save.attempt == self._search.attempt
        )
        is_earlier = is_guessed and save.origin == "saved" and not self._is_of_this_attempt(disk)
        return None if is_later or is_earlier or candidate.is_contested else save.position

    def _proof_of(self, candidate: Candidate) -> tuple[int, int, int] | None:
        """The attempt, the trainer's step and the run's step of a checkpoint that the log does not name."""
        disk, search = candidate.disk, self._search
        # A log that names its saves has named all that are its own. slime numbers `iter_N` by rollout.
        named_steps = {save.step for save in search.saves if save.origin == "saved" and save.path}
        if disk.state is not None:
            placed = self._placed(disk.state)
            is_a_twins = bool(named_steps) and disk.state.step not in named_steps and not candidate.is_certain
            return None if isinstance(placed, str) or is_a_twins else (placed[0], disk.state.step, placed[1])
        is_unaccounted = named_steps or disk.path.name.startswith("iter_") or self._may_count_epochs(disk)
        if is_unaccounted or candidate.is_contested or not candidate.is_certain:
            return None
        is_passed = (step := disk.number) < search.step and not self._precedes_a_later_step(disk)
        return (search.attempt, step, step) if is_passed and self._is_of_this_attempt(disk) else None

    def _placed(self, state: TrainerState) -> tuple[int, int] | Literal["contradicted", "unknown"]:
        """The attempt that saved a Trainer's checkpoint, and its step as the run counts."""
        if not state.rows or not self._line:
            return "unknown"
        last, line = state.rows[-1], self._line
        latest = state.rows[-_RECORDS_COMPARED:][::-1]
        at_their_steps = [(row, line[self._places[row.step]]) for row in latest if row.step in self._places]
        if last.step in self._places and self._agree(at_their_steps):
            place, position = self._places[last.step], state.step
        elif len(places := [place for place in range(len(line)) if self._end_alike(latest, place)]) == 1:
            place, position = places[0], line[places[0]].step + (state.step > last.step)  # our steps are estimates
        else:
            return "contradicted" if self._has_passed(last) or self._differs_earlier(state.rows) else "unknown"
        # Of the steps after its last record we know nothing, so another attempt may have taken them.
        is_open_to_doubt = state.step > last.step and line[place].attempt < self._search.attempt
        return "unknown" if is_open_to_doubt else (line[place].attempt, position)

    def _end_alike(self, latest: list[StateRow], place: int) -> bool:
        return self._agree(zip(latest, (self._line[before] for before in range(place, -1, -1)), strict=False))

    def _agree(self, pairs: Iterable[tuple[StateRow, Logged]]) -> bool:
        """Whether no value differs, and enough are equal that could have differed."""
        telling = 0
        for row, record in pairs:
            for name in self._compared:
                saved, printed = row.signals.get(name), record.signals.get(name)
                if isinstance(saved, float) and isinstance(printed, float) and math.isfinite(saved + printed):
                    if not _are_close(saved, printed):
                        return False
                    telling += bool(printed) and name != "learning_rate"
        return telling >= _FEWEST_VALUES

    def _has_passed(self, row: StateRow) -> bool:
        """Whether the run has logged the stretch that holds this row, so that it should have been found."""
        first, last = self._line[0], self._line[-1]
        if not any(row.signals.get(name) is not None for name in last.signals):
            return False
        if row.epoch is not None and first.epoch is not None and last.epoch is not None:
            return first.epoch <= row.epoch <= last.epoch and (row.epoch < last.epoch or row.step == last.step)
        return row.step in self._places

    def _differs_earlier(self, rows: list[StateRow]) -> bool:
        """Whether a checkpoint that is ahead of the run disagrees with its latest record."""
        last = self._line[-1]
        same_step = (row for row in rows if row.step == last.step and _are_close(row.epoch or 0.0, last.epoch or 0.0))
        return any(not self._agree([(row, last)]) for row in same_step if row.signals.get("grad_norm"))

    def _is_of_this_attempt(self, disk: OnDisk) -> bool:
        began_at, skew = self._found.began_at, CLOCK_SKEW_SECONDS * (self._search.attempt == 1)
        return began_at is not None and min(disk.modified_ns) / 1e9 >= began_at - skew

    def _may_count_epochs(self, disk: OnDisk) -> bool:
        """Whether its number may be an epoch. A run that saves by steps has saved in the latter half of them."""
        beside = (one.disk.number for one in self._found.others if one.disk.path.parent == disk.path.parent)
        known = (one.step for one in self._search.saves if folder_of(one.found_at) == disk.path.parent)
        return "step" not in disk.path.name and 2 * max(*beside, *known, 0) < self._search.step

    def _precedes_a_later_step(self, disk: OnDisk) -> bool:
        """Whether it is an earlier launch's: one from beyond the run's step, or older than such a one."""
        beside = (one.disk for one in self._found.others if one.disk.path.parent == disk.path.parent)
        ahead = [one for one in beside if one.modified_ns and one.number > self._search.step]
        # The run itself may have saved since its log was last written.
        old = [one for one in ahead if max(one.modified_ns) / 1e9 < self._found.last_written_at]
        return any(max(disk.modified_ns) <= max(one.modified_ns) for one in old)


def _are_close(saved: float, printed: float) -> bool:
    return math.isclose(saved, printed, rel_tol=_FOUR_DIGITS) or round(saved, 4) == printed


def folder_of(checkpoint: str | None) -> Path:
    return Path(checkpoint or "").parent


def own_folders(search: Search, found: SearchResult, attempt: int, claims: Iterable[Sighting]) -> set[Path]:
    """Those that the run names, or else the one that is most closely tied to it. A tie proves nothing."""
    ranks: dict[Path, tuple[bool, Distance]] = {}
    for claim in (one for one in claims if one.key[0] == attempt):
        folder = folder_of(claim.found_at)
        if claim.weights and (distance := found.distances.get(folder)):
            precedes_the_log = claim.weights.modified_ns / 1e9 < (found.born_at or 0.0) - CLOCK_SKEW_SECONDS
            ranks[folder] = min((precedes_the_log, distance), ranks.get(folder, (True, distance)))
    if named := {folder for folder, (_, distance) in ranks.items() if not distance.is_guessed}:
        return named
    closest = {folder for folder, rank in ranks.items() if rank == min(ranks.values())}
    saves = (one for one in search.saves if one.origin == "found" and one.attempt == attempt and not one.is_unusable)
    chosen_before = {folder_of(one.found_at) for one in saves}
    # Once the trainer has gone, so has what its process could tell us.
    is_clear = len(closest) == 1 and (search.is_live or not chosen_before)
    return closest if is_clear else chosen_before

"""Which launch resumes which. Equal beginnings prove nothing, so only a log that begins in mid-run can be a resume.

It must fit the end of an unfinished launch, and something must tie the two together. Where the best evidence fits
two launches on either side, as it would in a sweep, nothing is joined.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from pathlib import PurePath

from msgspec import Struct

from rollwatch.processors.assembly.writers import SAME_MOMENT_SECONDS
from rollwatch.processors.events import Checkpoint

_RESUME_WORD = re.compile(
    r"[-_.]?(?:resum(?:e|ed|ing)|restart(?:ed)?|cont(?:inued?|d)?|retry|requeued?)(?![a-z])[-_]?\d*"
)
_SUFFIX = re.compile(r"\.(?:log|out|err|txt|jsonl)(?:\.gz)?$")
_SETTING = re.compile(r"(?<![a-z])(?:seed|lr|bs|batch|len|steps?|rank|beta|temp|size|dim|[kns])[-_=]?\d+")
_SETTING_OR_SERIAL = re.compile(
    rf"""(?P<setting>{_SETTING.pattern})
    | (?<![a-z\d=])(?<!\d\.)\d{{3,}}(?:[-_t:/]\d\d+)*(?![a-z\d])      # a job's id, a date or a time
    | (?<=[a-z])\.\d+$ | [-_.]?(?:part|attempt|try|launch)[-_]?\d+
    | (?:(?<=train)|(?<=job)|(?<=slurm))[-_]?\d+""",
    re.VERBOSE,
)
_OF_ONE_LAUNCH = re.compile(r"/[a-z]{3}\d\d_\d\d-\d\d-\d\d_[^/]*|/(?:offline-)?run-\d{8}_\d{6}-.*")  # by a tracker
_MOST_CANDIDATES = 32  # each is read to its end


class Opening(Struct, frozen=True):
    """A launch's first two records. Positions are its own steps or, where it prints none, epochs."""

    position: float
    gap: float
    step_before: int  # where it would have been saved
    signals: frozenset[str]
    total_steps: int | None
    resumed_from: str | None
    written_at: float

    @property
    def is_mid_run(self) -> bool:
        return self.position - self.gap > self.gap / 2 or self.resumed_from is not None


class Closing(Struct, frozen=True):
    """A launch's last record, and how it ended."""

    position: float
    has_finished: bool
    has_died: bool
    checkpoints: list[Checkpoint]


class _Evidence(IntEnum):
    NONE = 0
    SAME_FOLDER_AND_STEP = 1
    NAME = 2
    RESUME_WORD = 3
    CHECKPOINT_PATH = 4


def find_resumes(
    resumes: Iterable[str],
    stems: Collection[str],
    opening: Callable[[str], Opening | None],
    closing: Callable[[str], Closing],
) -> dict[str, str]:
    """Which of the `stems` each launch that begins in mid-run follows. The callables read logs, and should cache."""
    best = {later: choice for later in resumes if (choice := _best_earlier(later, stems, opening, closing))}
    claims = Counter(best.values())
    return {
        later: earlier
        for later, (evidence, earlier) in best.items()
        if claims[evidence, earlier] == 1
        and not any(claims[better, earlier] for better in _Evidence if better > evidence)
    }


def _best_earlier(
    later: str, stems: Collection[str], opening: Callable[[str], Opening | None], closing: Callable[[str], Closing]
) -> tuple[_Evidence, str] | None:
    start = opening(later)
    assert start is not None
    candidates = {
        stem: first
        for stem in stems
        if (first := opening(stem)) and first.position < start.position and first.signals == start.signals
    }
    if len(candidates) > _MOST_CANDIDATES:
        candidates = {stem: first for stem, first in candidates.items() if _name_evidence(stem, later)}
        candidates = candidates if len(candidates) <= _MOST_CANDIDATES else {}
    weighed = {stem: _weigh(stem, first, closing(stem), later, start, closing) for stem, first in candidates.items()}
    strongest = max(weighed.values(), default=_Evidence.NONE)
    tied = sorted((stem for stem in weighed if weighed[stem] == strongest), key=lambda stem: candidates[stem].position)
    # Launches that themselves begin one after another are a chain, and its last link is the one to follow.
    is_chain = len({candidates[stem].position for stem in tied}) == len(tied)
    return (strongest, tied[-1]) if strongest and is_chain else None


def _weigh(
    earlier: str, first: Opening, end: Closing, later: str, start: Opening, closing: Callable[[str], Closing]
) -> _Evidence:
    named, paths = _name_evidence(earlier, later), [one.path for one in end.checkpoints if one.path]
    is_from_its_save = start.resumed_from is not None and any(_is_same(start.resumed_from, path) for path in paths)
    is_at_a_save = is_from_its_save or any(one.step == start.step_before for one in end.checkpoints)
    skipped = start.position - start.gap - end.position
    is_within_it = -end.position / 2 <= skipped <= start.gap / 2 or (
        is_at_a_save and start.position > end.position / 100
    )
    if not is_within_it or (start.resumed_from is not None and paths and not is_from_its_save):
        return _Evidence.NONE
    if named == _Evidence.RESUME_WORD:
        return _Evidence.CHECKPOINT_PATH if is_from_its_save else named
    has_other_plan = None not in (first.total_steps, start.total_steps) and first.total_steps != start.total_steps
    if end.has_finished or has_other_plan or _trains_on(first, end, start, closing(later)):
        return _Evidence.NONE
    folders, its_folders = _folders(end), _folders(closing(later))
    if folders and its_folders and folders.isdisjoint(its_folders):
        return _Evidence.NONE
    if is_from_its_save:
        return _Evidence.CHECKPOINT_PATH
    follows_on = is_at_a_save or abs(skipped) <= start.gap / 2
    is_beside_it = PurePath(earlier).parent == PurePath(later).parent and not _SETTING.search(PurePath(later).name)
    return named or (_Evidence.SAME_FOLDER_AND_STEP if follows_on and is_beside_it else _Evidence.NONE)


def _trains_on(first: Opening, end: Closing, start: Opening, later_end: Closing) -> bool:
    """Whether the earlier launch is alive beside the later one, which is then a fork."""
    if first.written_at - start.written_at > 2 * SAME_MOMENT_SECONDS:
        return not end.has_died
    return first.written_at > start.written_at and end.position > later_end.position and not end.has_died


def _name_evidence(earlier: str, later: str) -> _Evidence:
    if _family(earlier) != _family(later):
        return _Evidence.NONE
    own_parts = "/".join(part for part in PurePath(later).parts if part not in PurePath(earlier).parts)
    return _Evidence.RESUME_WORD if _RESUME_WORD.search(own_parts.lower()) else _Evidence.NAME


def _family(stem: str) -> str:
    """A name without what changes from one launch of a run to the next."""
    name = _RESUME_WORD.sub("", _SUFFIX.sub("", _OF_ONE_LAUNCH.sub("", stem.lower())))
    return _SETTING_OR_SERIAL.sub(lambda match: match["setting"] or "", name).rstrip("-_./")


def _folders(end: Closing) -> set[PurePath]:
    return {PurePath(one.path).parent for one in end.checkpoints if one.path}


def _is_same(one: str, other: str) -> bool:
    """One of them may be relative."""
    short, long = sorted((PurePath(one).parts, PurePath(other).parts), key=len)
    return long[-len(short) :] == short

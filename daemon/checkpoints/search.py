"""Looks for the folders that may be a run's checkpoints. It may block. `proof.py` decides which of them are."""

import ctypes
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rollwatch.daemon.checkpoints.layouts import NUMBERED, OnDisk, number_in, read_checkpoint
from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.processes import Process, ProcessTable
from rollwatch.daemon.sources.discovery import KEPT_MARK
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.processors import lazy
from rollwatch.processors.saves import Save
from rollwatch.processors.state import RunState

CLOCK_SKEW_SECONDS = 5.0  # a log and its checkpoints may lie on different file servers
_OUTPUT_SETTINGS = ("output_dir", "default_local_dir", "save_path", "save_dir")
_OUTPUT_OPTIONS = ("--output_dir", "--output-dir", "default_local_dir")
_FOLDERS_ABOVE = 3
_SEARCH_DEPTH = 4
_MOST_FOLDERS_SEARCHED = 5000
_NEVER_AN_OUTPUT = lazy.pattern(r"\..*|wandb|kept|node_modules|site-packages|__pycache__|venv")
_WALK_SHARE_OF_TIME = 0.05  # the runs of a sweep all search the same folders

_walks: dict[Path, tuple[float, list[Path]]] = {}  # until when each stands, and what it found


@dataclass(frozen=True)
class KnownLaunch:
    """What `rollwatch exec` has seen of its job's processes, which still holds once they have gone."""

    working: list[Path]
    arguments: list[str]
    output_dir: str | None = None  # as its owner has given it

    def outputs(self) -> list[str]:
        return [*filter(None, [self.output_dir]), *_outputs_among(_split(self.arguments))]


@dataclass(frozen=True)
class Search:
    """What a run's logs and config say of its checkpoints. It is a copy, so another thread may read it."""

    saves: list[Save]
    attempt: int
    step: int
    forgotten_step: int
    began_at: float | None
    first_read_at: float | None
    is_live: bool
    has_rollouts: bool
    logs: list[Path]
    outputs: list[str]  # folders that the trainer or a job names
    may_be_anywhere: bool  # a Trainer need not say where it saves, and its checkpoints can prove whose they are
    rivals: dict[str, list[Path]] = field(default_factory=dict)  # by output or path, the logs of runs that have it too
    launch: KnownLaunch | None = None

    @classmethod
    def of(cls, state: RunState, streams: list[StreamId], jobs: list[JobSpec], values: Mapping[str, str]) -> "Search":
        """Plan the search for a run. `jobs` may be given its checkpoint, and `values` fill their `output_dir`."""
        life, files = state.life, [stream for stream in streams if stream.is_on_disk]
        is_a_trainers = any(key.rpartition("/")[2] == "epoch" for key in state.history.keys)
        is_of_interest = bool(life.saves.whole or state.alert_log.incidents)
        outputs = [*(folder for job in jobs for folder in job.output_dirs(values)), *_outputs_in(state.settings)]
        outputs += [one.path for one in files if one.kind == "checkpoints"]
        outputs += [str(Path(one.path).parent) for one in files if one.kind in ("callback", "state")]
        return cls(
            saves=[replace(save) for save in life.saves.whole],
            attempt=life.attempt,
            step=(life.step or 0) if life.attempt_records else 0,
            forgotten_step=life.saves.forgotten_step,
            began_at=life.saves.began_at,
            first_read_at=life.first_arrival or None,
            is_live=life.state == "running",
            has_rollouts=any(one.kind == "rollouts" for one in files),
            logs=[Path(one.path) for one in files],
            outputs=outputs,
            may_be_anywhere=any(job.names_checkpoint for job in jobs) or (is_a_trainers and is_of_interest),
        )

    def of_launch(self, launch: KnownLaunch) -> "Search":
        return dataclasses.replace(
            self, launch=launch, outputs=[*self.outputs, *launch.outputs()], may_be_anywhere=True
        )

    @property
    def is_empty(self) -> bool:
        return not (self.saves or self.outputs or self.may_be_anywhere)


@dataclass(frozen=True)
class Candidate:
    disk: OnDisk
    is_certain: bool  # the log, the trainer or the config leads here, and no guess
    is_contested: bool


class Distance(NamedTuple):
    """How loosely a folder is tied to a run. The nearer of two is the lesser."""

    is_guessed: bool
    is_not_an_argument: bool
    is_outside_working_folder: bool
    folders_above_log: int


@dataclass
class SearchResult:
    logged: dict[tuple[int, int, str | None], list[Candidate]] = field(default_factory=dict)  # but for those unseen
    others: list[Candidate] = field(default_factory=list)
    distances: dict[Path, Distance] = field(default_factory=dict)  # of the folders that no logged path names
    lost_copies: set[str] = field(default_factory=set)
    born_at: float | None = None  # of the run's first log
    began_at: float | None = None  # nothing from before this is the latest attempt's
    last_written_at: float = 0.0

    @property
    def needs_records(self) -> bool:
        return any(one.disk.state for ones in (*self.logged.values(), self.others) for one in ones)


def _outputs_in(settings: dict[str, str]) -> list[str]:
    return [value for name, value in settings.items() if name.rpartition(".")[2] in _OUTPUT_SETTINGS]


def _outputs_among(arguments: list[str]) -> list[str]:
    return [value for name, value in pairwise(arguments) if name.rpartition(".")[2] in _OUTPUT_OPTIONS]


def _split(arguments: Iterable[str]) -> list[str]:
    """Split each `--name=value` and `name=value` in two."""
    return [part for argument in arguments for part in argument.split("=", 1)]


def look(search: Search) -> SearchResult:
    found, where = SearchResult(), _Whereabouts(search, cache(ProcessTable))
    for save in search.saves:
        if save.kept_at and not _exists(Path(save.kept_at)):
            found.lost_copies.add(save.kept_at)
        if not save.is_deleted and (candidates := where.of_save(save)) is not None:
            found.logged[save.key] = candidates
    # What has been written over may be a later attempt's by now.
    known = {
        one.disk.path
        for save in search.saves
        for one in found.logged.get(save.key, ())
        if (save.dropped_in is None if save.weights is None else one.disk.still_has(save.weights))
    }
    born_at = min(filter(None, map(birth_time, search.logs)), default=search.first_read_at)
    found.born_at, found.began_at = born_at, born_at if search.attempt == 1 else search.began_at
    found.last_written_at = max(map(_modified_at, search.logs), default=0.0)
    listed: dict[Path, bool] = {}  # whether each is certain

    def list_folders(folders: Iterable[tuple[Path, bool, bool]]) -> None:
        for folder, is_certain, is_contested in folders:
            if folder not in listed:
                listed[folder] = is_certain
                paths = (one for one in _numbered_in(folder, search.forgotten_step) if one not in known)
                found.others += [Candidate(read_checkpoint(path), is_certain, is_contested) for path in paths]

    list_folders(where.named_folders())
    is_named = any(any(one.glob("checkpoint-*")) for one in listed) or any(
        save.origin == "saved" and save.attempt == search.attempt and found.logged.get(save.key)
        for save in search.saves
    )
    earlier = {Path(save.found_at).parent for save in search.saves if save.found_at and save.origin == "found"}
    list_folders((folder, False, False) for folder in earlier)
    if search.may_be_anywhere and not (is_named or _is_settled(search, found)):
        list_folders((folder, False, False) for folder in where.guessed_folders())
    if found.others or earlier:
        found.distances = {folder: where.distance_to(folder, is_certain) for folder, is_certain in listed.items()}
    return found


def _is_settled(search: Search, found: SearchResult) -> bool:
    """Whether this attempt is known to save in a folder that holds nothing new, so that no search is needed."""
    own = (save for save in search.saves if save.origin == "found" and save.attempt == search.attempt)
    return not found.others and any(
        save.weights and not save.is_unusable and save.weights.modified_ns / 1e9 >= (found.born_at or 0.0)
        for save in own
    )


def _numbered_in(folder: Path, after_step: int) -> list[Path]:
    with suppress(OSError):
        return [one for one in folder.iterdir() if (number_in(one) or 0) > after_step]
    return []


class _Whereabouts:
    """A log may spell a path from a working folder that it does not name. Only a live trainer can tell us that."""

    def __init__(self, search: Search, table: Callable[[], ProcessTable]) -> None:
        self._search, self._table = search, table
        above = (folder for log in search.logs for folder in islice(log.parents, _FOLDERS_ABOVE))
        self._near = [] if search.launch else list(dict.fromkeys(above))

    @cached_property
    def _trainers(self) -> list[Process]:
        return self._table().printing_to(self._search.logs) if self._search.is_live else []

    @cached_property
    def _working(self) -> list[Path]:
        if launch := self._search.launch:
            return launch.working
        return list(dict.fromkeys(Path(folder) for one in self._trainers if (folder := one.link("cwd"))))

    @cached_property
    def _arguments(self) -> list[str]:
        if launch := self._search.launch:
            return _split(launch.arguments)
        return _split(argument for one in self._trainers for argument in one.arguments())

    def of_save(self, save: Save) -> list[Candidate] | None:
        """Return what on disk may be this save, or None if the trainer's output cannot be seen from here."""
        if (spelled := save.found_at or save.path) is None:
            return None
        paths, is_certain = self._resolved(spelled)
        if not paths and not save.found_at and not self._can_see(Path(spelled).parent):
            return None
        disks = (read_checkpoint(path, was_whole=save.weights is not None) for path in paths)
        return [Candidate(one, is_certain, self._is_contested(save.path or "", one.path)) for one in disks]

    def named_folders(self) -> Iterator[tuple[Path, bool, bool]]:
        """Yield the output folders that the run names, each with whether it is certain, and whether it is contested."""
        search = self._search
        is_logged = any(save.found_at and save.origin == "saved" for save in search.saves)
        said = [] if is_logged else _outputs_among(self._arguments)
        for output in (*search.outputs, *said):
            folders, is_certain = self._resolved(output)
            yield from ((one, is_certain, self._is_contested(output, one)) for one in folders)

    def guessed_folders(self) -> Iterator[Path]:
        for top in (*self._working, *self._near):
            yield from _trainer_folders_below(top)

    def distance_to(self, folder: Path, is_certain: bool) -> Distance:
        if is_certain:
            return Distance(False, False, False, 0)
        arguments = (Path(os.path.normpath(base / word)) for base in self._working for word in self._arguments if word)
        above = (
            level
            for log in self._search.logs
            for level, top in enumerate(log.resolve().parents)
            if folder.is_relative_to(top)
        )
        is_inside = any(map(folder.is_relative_to, self._working))
        return Distance(True, folder not in arguments, not is_inside, min(above, default=0))

    def _is_contested(self, spelled: str, place: Path) -> bool:
        """Whether another run may mean the same place. Launches in different folders spell their paths alike."""
        if not (logs := self._search.rivals.get(spelled)):
            return False
        rivals = (_Whereabouts(dataclasses.replace(self._search, logs=[log]), self._table) for log in logs)
        return any(place in rival._resolved(spelled)[0] for rival in rivals)

    def _resolved(self, spelled: str) -> tuple[list[Path], bool]:
        """The places that a path may mean, and whether that is known."""
        with suppress(ValueError, RuntimeError, OSError):
            path = Path(spelled).expanduser()
            is_certain = path.is_absolute() or bool(self._working)
            bases = [path] if path.is_absolute() else self._working or [*self._near, Path.cwd()]
            return list(dict.fromkeys(one.resolve() for base in bases if _exists(one := base / path))), is_certain
        return [], False

    def _can_see(self, folder: Path) -> bool:
        return bool(self._resolved(str(folder))[0]) and bool(folder.name or self._working)


def _trainer_folders_below(top: Path) -> list[Path]:
    began = time.monotonic()
    for stale in [folder for folder, (until, _) in list(_walks.items()) if until < began]:
        _walks.pop(stale, None)
    if (walk := _walks.get(top)) is None:
        folders = list(_walk(top))
        walk = _walks[top] = began + (time.monotonic() - began) / _WALK_SHARE_OF_TIME, folders
    return walk[1]


def _walk(top: Path) -> Iterator[Path]:
    level, searched = [top] if top.name else [], 0
    for _ in range(_SEARCH_DEPTH):
        below: list[Path] = []
        for folder in level[: _MOST_FOLDERS_SEARCHED - searched]:
            searched += 1
            with suppress(OSError), os.scandir(folder) as listing:
                names = [entry.name for entry in listing if entry.is_dir()]
                if any(name.startswith("checkpoint-") for name in names) and not _exists(folder / KEPT_MARK):
                    yield folder.resolve()
                below += [
                    folder / one for one in names if not (_NEVER_AN_OUTPUT.fullmatch(one) or NUMBERED.fullmatch(one))
                ]
        level = below


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib raises where we may not look)


def _modified_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def birth_time(path: Path) -> float | None:
    """When a file was made, where its file system records that. Python has no call for `statx`."""
    working_folder, wanted, birth_offset = -100, 0x800, 80
    with suppress(AttributeError):
        status = ctypes.create_string_buffer(256)
        has_failed = ctypes.CDLL(None).statx(working_folder, os.fsencode(path), 0, wanted, status)
        if not has_failed and ctypes.c_uint32.from_buffer(status).value & wanted:
            return float(ctypes.c_int64.from_buffer(status, birth_offset).value)
    return None

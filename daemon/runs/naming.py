"""Short, readable and distinct names for runs."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import PurePath

from rollwatch.daemon.runs.groups import Group
from rollwatch.daemon.sources import places
from rollwatch.daemon.text import clean_text

_TELLS_NOTHING = re.compile(
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*|runs|logs|tb|tensorboard(?:_log)?|completions|rollouts"
)


def folders_below(source: str, path: str) -> int:
    """How many of a log's folders its source leaves open. A name keeps them, or it would depend on who came first."""
    parts = PurePath(path).parts
    pairs = zip(PurePath(os.path.normpath(source)).parts, parts, strict=False)
    fixed = list(takewhile(lambda pair: pair[0] in (pair[1], glob.escape(pair[1])), pairs))
    return max(len(parts) - len(fixed) - 1, 0)


def name_groups(
    groups: Sequence[Group], shown: Mapping[str, PurePath], kept_folders: Mapping[str, int], taken: Collection[str] = ()
) -> list[str]:
    """A run is named after its first launch: by the path that led to a lone log, or by what several logs share."""
    paths: list[PurePath] = []
    folders: dict[PurePath, int] = {}
    for launch in (group.launches[0] for group in groups if group.name is None):
        first = next(iter(launch.ranks))
        stem = PurePath(launch.stem)
        # The suffix keeps a dot in the stem from being taken for one.
        shared = stem if stem.suffix in (".txt", ".jsonl") else stem.with_name(f"{stem.name or 'run'}.log")
        alone = _telling_path(first, shown[first])
        paths.append(alone if len(launch.ranks) == 1 else shared)
        levels_up = len(PurePath(first).parts) - len(
            (stem if len(launch.ranks) > 1 else _telling_path(first, None)).parts
        )
        folders[paths[-1]] = max(kept_folders[first] - levels_up, 0)
    guessed = iter(name_runs(paths, {*taken, *(group.name for group in groups if group.name)}, folders))
    return [group.name or next(guessed) for group in groups]


def _telling_path(stream: str, shown: PurePath | None) -> PurePath:
    """A tracker names its files and folders by the time and the host, which tell nothing of the run."""
    path, kind = shown or PurePath(places.path_of(stream)), places.kind_of(stream)
    if part := places.part_of(stream):
        return path.parent / f"{part.replace('/', '-')}.csv"
    if kind == "wandb":
        return path.parent if path.parent.name.endswith(path.stem.removeprefix("run-")) else path
    if kind not in ("tensorboard", "callback") and not places.is_series(stream):
        return path
    folder = path if places.is_series(stream) else path.parent
    while _TELLS_NOTHING.fullmatch(folder.name) and folder.parent.name:
        folder = folder.parent
    return folder.parent / f"{folder.name or 'run'}.log"


def name_runs(
    paths: Sequence[PurePath], taken: Collection[str] = (), kept_folders: Mapping[PurePath, int] | None = None
) -> list[str]:
    """Each path's stem, with its kept folders, and as many more as it takes to tell it from the others."""
    options = [list(_candidates(path, (kept_folders or {}).get(path, 0))) for path in paths]
    users: dict[str, int] = {}
    for candidate in (candidate for candidates in options for candidate in set(candidates)):
        users[candidate] = users.get(candidate, 0) + 1
    used, names = set(taken), []
    for candidates in options:
        name = next((one for one in candidates if users[one] == 1 and one not in used), None)
        name = name or next(one for number in count(1) if (one := f"{candidates[0]}-{number}") not in used)
        used.add(name)
        names.append(name)
    return names


def _candidates(path: PurePath, kept_folders: int) -> Iterator[str]:
    file_name = PurePath(path.name.removesuffix(".gz") or "log")
    folders = path.parent.parts[bool(path.anchor) :]
    for last_part in file_name.stem, path.name:
        for depth in range(min(kept_folders, len(folders)), len(folders) + 1):
            yield clean_text("/".join([*folders[len(folders) - depth :], last_part]))

"""Short, readable and distinct names for runs."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import PurePath

from rollwatch.daemon.runs.joining import Group
from rollwatch.daemon.text import clean_text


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
    for launch in (group.turns[0][0] for group in groups if group.name is None):
        first = next(iter(launch.ranks))
        stem = PurePath(launch.stem)
        # The suffix keeps a dot in the stem from being taken for one.
        shared = stem if stem.suffix in (".txt", ".jsonl") else stem.with_name(f"{stem.name or 'run'}.log")
        paths.append(shown[first] if len(launch.ranks) == 1 else shared)
        folders[paths[-1]] = max(kept_folders[first] - (len(PurePath(first).parts) - len(stem.parts)), 0)
    guessed = iter(name_runs(paths, {*taken, *(group.name for group in groups if group.name)}, folders))
    return [group.name or next(guessed) for group in groups]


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

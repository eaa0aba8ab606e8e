"""Short, readable and distinct names for runs."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import PurePath

from rollwatch.daemon.formats.text.mappings import clean_text


def folders_below(source: str, path: str) -> int:
    """How many of a log's folders its source leaves open. A name keeps them, or it would depend on who came first."""
    parts = PurePath(path).parts
    pairs = zip(PurePath(os.path.normpath(source)).parts, parts, strict=False)
    fixed = list(takewhile(lambda pair: pair[0] in (pair[1], glob.escape(pair[1])), pairs))
    return max(len(parts) - len(fixed) - 1, 0)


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

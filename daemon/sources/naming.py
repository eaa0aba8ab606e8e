"""Short, readable and distinct names for runs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import PurePath

from rollwatch.daemon.formats.mappings import clean_text


def name_runs(paths: Sequence[PurePath], taken: Collection[str] = ()) -> list[str]:
    """Each path's stem, with as many parent folders as it takes to tell it from the others."""
    options = [list(_candidates(path)) for path in paths]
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


def _candidates(path: PurePath) -> Iterator[str]:
    file_name = PurePath(path.name.removesuffix(".gz") or "log")
    folders = path.parent.parts[bool(path.anchor) :]
    for last_part in file_name.stem, path.name:
        for depth in range(len(folders) + 1):
            yield clean_text("/".join([*folders[len(folders) - depth :], last_part]))

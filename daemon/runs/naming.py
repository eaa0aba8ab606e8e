"""Short, readable and distinct names for runs."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path, PurePath

from rollwatch.daemon.runs.launches import Launch
from rollwatch.daemon.sources.stream_id import STDIN, StreamId
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy

_TELLS_NOTHING = lazy.pattern(
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*|runs|logs|tb|tensorboard(?:_log)?|completions|rollouts"
)


def folders_below(source: str, path: str) -> int:
    """How many of a log's folders its source leaves open. A name keeps them, or it would depend on who came first."""
    parts = PurePath(path).parts
    pairs = zip(PurePath(os.path.normpath(source)).parts, parts, strict=False)
    fixed = list(takewhile(lambda pair: pair[0] in (pair[1], glob.escape(pair[1])), pairs))
    return max(len(parts) - len(fixed) - 1, 0)


def name_launches(
    launches: Sequence[Launch], kept_folders: Mapping[StreamId, int], taken: Collection[str]
) -> list[str]:
    """Name the runs that begin with these launches: by the path that led to a lone log, or by what several share."""
    paths: list[PurePath] = []
    folders: dict[PurePath, int] = {}
    for launch in launches:
        first, stem = launch.logs[0], PurePath(launch.stem)
        if (first.id.run_id is not None or first.id.series == "fragments") and "#" in first.source:
            place, _, name = first.source.rpartition("#")
            paths.append(Path(place).absolute().with_suffix("") / f"{name}.log")
            continue
        if len(launch.logs) == 1 or launch.kind in ("wandb", "tensorboard"):
            shown = PurePath("stdin") if first.id.path == STDIN else Path(first.source).absolute()
            path, named_after = _telling_path(first.id, shown), _telling_path(first.id, PurePath(first.id.path))
        else:  # the suffix keeps a dot in the stem from being taken for one
            path = stem if stem.suffix in (".txt", ".jsonl") else stem.parent / f"{stem.name or 'run'}.log"
            named_after = stem
        levels_up = len(PurePath(first.id.path).parts) + first.id.depth - len(named_after.parts)
        paths.append(path)
        folders[path] = max(kept_folders[first.id] - levels_up, 0)
    return name_runs(paths, taken, folders)


def _telling_path(stream: StreamId, path: PurePath) -> PurePath:
    """Return a path without the time and the host by which a tracker names its files and folders."""
    if stream.part and not stream.series:
        return path.parent / f"{stream.part.replace('/', '-')}.csv"
    if stream.kind in ("wandb", "swanlab") and not stream.series:
        return path.parent if path.parent.name.endswith(path.stem.removeprefix("run-")) else path
    if stream.kind not in ("tensorboard", "callback") and not stream.series:
        return path
    if stream.curve:
        path = PurePath(*path.parts[: -len(PurePath(stream.path).relative_to(stream.curve[0]).parts)])
    folder = output_folder(path if stream.series else path.parent)
    return folder.parent / f"{folder.name or 'run'}.log"


def output_folder(folder: PurePath) -> PurePath:
    """Return the trainer's own folder, given one that it or its tracker has made inside it."""
    while _TELLS_NOTHING.fullmatch(folder.name) and folder.parent.name:
        folder = folder.parent
    return folder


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

"""Finds the runs among the logs that a command was given."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.groups import Group
from rollwatch.daemon.runs.joining import Joiner
from rollwatch.daemon.runs.launches import Launch
from rollwatch.daemon.runs.naming import folders_below, name_groups
from rollwatch.daemon.runs.pipeline import Stream
from rollwatch.daemon.runs.replay import FoundRun
from rollwatch.daemon.runs.sorting import streams_of
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.discovery import find_logs, is_excluded, link_depth
from rollwatch.daemon.sources.whole import STDIN
from rollwatch.daemon.text import clean_text

_PATHS_LISTED = 8


@dataclass(frozen=True)
class _File:
    path: str
    source: str
    kept_folders: int
    is_named: bool  # and not found in a folder or by a glob


def find_runs(
    logs: Iterable[str], config: Config, on_passed_over: Callable[[list[str]], None] | None = None
) -> list[FoundRun]:
    """The runs among these files, folders and globs, in the order in which they were given."""
    sources: dict[str, str] = {}
    kept_folders: dict[str, int] = {}
    passed_over, pipes = list[str](), set[str]()
    files = list(_distinct_files(logs))
    members = Counter(places.series_of(file.path) for file in files)
    for file in files:
        # A shell has spelled out the glob that stood for a series.
        is_named = file.is_named and not (places.series_of(file.path) and members[places.series_of(file.path)] > 1)
        if file.path == STDIN or not Path(file.path).is_file():  # only a regular file can be looked at and read again
            pipes.add(file.path)
            streams = [file.path]
        elif is_excluded(config.exclude, (file.source, file.path)):
            streams = []
        elif (series := places.series_of(file.path)) in sources:
            streams = [series]
        else:
            streams = streams_of(file.path, config, is_named=is_named) or [file.path] * file.is_named
        passed_over += [] if streams else [file.source]
        for stream in streams:
            sources[stream], kept_folders[stream] = places.shown(stream, file.source), file.kept_folders
    if passed_over and not sources:
        raise UserError(f"no training shows in {listed_briefly(passed_over)}; name a file to have it read all the same")
    if passed_over and on_passed_over:
        on_passed_over(passed_over)
    joinable = {path: source for path, source in sources.items() if path not in pipes}
    groups = Joiner().join(joinable, config, joinable) + [Group.of([[[Launch(one, {one: None})]]]) for one in pipes]
    order = {path: place for place, path in enumerate(sources)}
    groups.sort(key=lambda group: min(order[path] for path in group.paths))
    shown = {path: PurePath("stdin") if path == STDIN else Path(source).absolute() for path, source in sources.items()}
    return [
        FoundRun(
            name, group.paths, [Stream.of(path, clean_text(sources[path]), info) for path, info in group.streams()]
        )
        for group, name in zip(groups, name_groups(groups, shown, kept_folders), strict=True)
    ]


def listed_briefly(paths: list[str]) -> str:
    more = f" and {len(paths) - _PATHS_LISTED:,} more" if len(paths) > _PATHS_LISTED else ""
    return ", ".join(map(ascii, sorted(paths)[:_PATHS_LISTED])) + more


def _distinct_files(logs: Iterable[str]) -> Iterator[_File]:
    """Each file once, by its own name rather than a link's."""
    found: dict[object, _File] = {}
    for log in logs:
        for source, folders in _logs_under(log):
            try:
                status = os.fstat(0) if source == STDIN else Path(source).stat()
            except OSError as error:
                raise UserError(f"cannot read {source}: {error.strerror}") from None
            is_file, identity = source != STDIN and Path(source).is_file(), (status.st_dev, status.st_ino)
            path, other = os.path.realpath(source) if is_file else source, found.get(identity)
            if other is None or link_depth(source, path) < link_depth(other.source, other.path):
                found[identity] = _File(path, source if source == STDIN else str(Path(source)), folders, source == log)
    yield from found.values()


def _logs_under(log: str) -> list[tuple[str, int]]:
    if log == STDIN or (Path(log).exists() and not Path(log).is_dir()):
        return [(log, 0)]
    try:
        found = sorted(find_logs(log, archives=True))
    except OSError as error:
        raise UserError(f"cannot read {log}: {error.strerror}") from None
    if not found:
        fault = "it holds no logs" if Path(log).is_dir() else "No such file or directory"
        raise UserError(f"cannot read {log}: {fault}")
    return [(path, folders_below(log, path)) for path in found]

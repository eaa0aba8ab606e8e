"""Looks for new logs under each source, again and again, and tells old ones from new."""

import os
import time
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache

from msgspec import Struct

from rollwatch.daemon.sources import rotation
from rollwatch.daemon.sources.discovery import find_logs, link_depth
from rollwatch.daemon.sources.open_file import Fingerprint
from rollwatch.daemon.sources.stream_id import StreamId, is_named_as_a_database

Identity = tuple[int, int]  # a device and an inode


class Found(Struct, frozen=True):
    stream: StreamId
    source: str  # the path that it was found by
    pattern: str
    modified: float
    is_backlog: bool  # last written when nobody was watching for it
    identity: Identity | None = None
    watched_until: float = 0.0  # for a file that holds several runs, each with its own time

    @property
    def path(self) -> str:
        return self.stream.path


class Scan(Struct, frozen=True):
    found: list[Found]
    moved: dict[int, Found] = {}  # files of ours, by inode, that now have another path
    links: dict[str, str] = {}  # where each path with a link in it leads
    is_one_file: bool = False  # so there is no need to look again
    is_empty: bool = False
    cpu_seconds: float = 0.0


def scan(
    pattern: str, known: Container[StreamId | None], watched_until: float, marks: Mapping[int, list[Fingerprint]]
) -> Scan:
    """The logs that are not `known`, nor one of ours under another name: a link, or a rotated file."""
    began, real_folder = time.thread_time(), cache(os.path.realpath)
    paths = {
        source: source if StreamId(source) in known else _real(source, real_folder) for source in find_logs(pattern)
    }
    unknown = sorted(
        source
        for source, path in paths.items()
        if (StreamId(path) not in known and StreamId.series_of(path) not in known) or is_named_as_a_database(path)
    )
    files: set[Identity | None] | None = None
    found, moved = [], {}
    for source in unknown:
        path = paths[source]
        try:
            status = os.stat(path)
            identity = status.st_dev, status.st_ino
            if status.st_nlink > 1:
                files = files or {_identity(one) for one in paths.values() if StreamId(one) in known}
                if identity in files:
                    continue
            modified = max(status.st_mtime, _logged_at(path)) if is_named_as_a_database(path) else status.st_mtime
            one = Found(StreamId(path), source, pattern, modified, modified < watched_until, identity, watched_until)
            if rotation.is_known(path, status.st_ino, marks.get(status.st_ino, ())):
                moved[status.st_ino] = one
            elif source == pattern or not _is_a_rotated_copy(path, known, marks):
                found.append(one)
        except FileNotFoundError:
            continue
        except OSError:
            found.append(Found(StreamId(path), source, pattern, 0.0, is_backlog=True))
    moved_series = {StreamId.series_of(one.path) for one in moved.values()} - {None}
    found = [one for one in found if StreamId.series_of(one.path) not in moved_series]
    links = {source: path for source, path in paths.items() if source != path}
    is_one_file = not links and list(paths) == [os.path.normpath(pattern)] and not is_named_as_a_database(pattern)
    return Scan(distinct(found), moved, links, is_one_file, not paths, time.thread_time() - began)


def distinct(found: Iterable[Found]) -> list[Found]:
    """Each file once. Of a file and a link to it, the file's own name is the one that lasts."""
    files: dict[Identity | StreamId, Found] = {}
    for one in sorted(found, key=lambda one: link_depth(one.source, one.path)):
        files.setdefault(one.identity or one.stream, one)
    return list(files.values())


def _is_a_rotated_copy(path: str, known: Container[StreamId | None], marks: Mapping[int, list[Fingerprint]]) -> bool:
    original = rotation.original_of(path)
    return original is not None and StreamId(original) in known and rotation.is_a_copy(path, original, marks)


def _real(source: str, real_folder: Callable[[str], str]) -> str:
    folder, name = os.path.split(source)
    return os.path.realpath(source) if os.path.islink(source) else os.path.join(real_folder(folder), name)


def _logged_at(database: str) -> float:
    """Return when the write-ahead log was written, since a commit may have reached only that."""
    try:
        return os.stat(f"{database}-wal").st_mtime
    except FileNotFoundError:
        return 0.0


def _identity(path: str) -> Identity | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino

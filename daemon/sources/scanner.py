"""Looks for new logs under each source, again and again, and tells old ones from new."""

import os
import time
from collections.abc import Collection, Container

from msgspec import Struct

from rollwatch.daemon.sources import rotation
from rollwatch.daemon.sources.discovery import find_logs
from rollwatch.daemon.sources.open_file import Fingerprint


class Found(Struct, frozen=True):
    path: str
    real_path: str
    pattern: str
    modified: float
    is_history: bool  # last written when nobody was watching for it


class Scan(Struct, frozen=True):
    found: list[Found]
    moved: dict[int, str] = {}  # files of ours, by inode, that now have another path
    is_one_file: bool = False  # so there is no need to look again
    is_empty: bool = False
    cpu_seconds: float = 0.0


def scan(pattern: str, known: Container[str], watched_until: float, marks: Collection[Fingerprint]) -> Scan:
    """The logs that are not `known`, nor one of ours under another name: a link, or a rotated file."""
    began = time.thread_time()
    paths = sorted(set(find_logs(pattern)))
    unknown = [path for path in paths if path not in known]
    found, moved = [], {}
    files = {_identity(path) for path in paths if path in known} if unknown else set()
    # Of a file and a link to it, the file's own name is the one that lasts.
    for path in sorted(unknown, key=os.path.islink):
        try:
            status, real_path = os.stat(path), os.path.realpath(path)
            if (status.st_dev, status.st_ino) in files or real_path in known:
                continue
            if rotation.is_known(path, status.st_ino, marks):
                moved[status.st_ino] = path
                continue
            files.add((status.st_dev, status.st_ino))
            found.append(Found(path, real_path, pattern, status.st_mtime, status.st_mtime < watched_until))
        except FileNotFoundError:
            continue
        except OSError:
            found.append(Found(path, path, pattern, 0.0, is_history=True))
    return Scan(found, moved, paths == [os.path.normpath(pattern)], not paths, time.thread_time() - began)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino

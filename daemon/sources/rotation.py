"""Finds, beside a log, the files that rotation has moved or copied it to."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.sources.open_file import Fingerprint, ReadPosition, open_if_fits


def _siblings(path: str) -> list[os.DirEntry[str]]:
    """Where `path` is a link, rotation happens beside its target."""
    entries = []
    for folder in {Path(path).parent, Path(os.path.realpath(path)).parent}:
        with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as listing:
            entries += [entry for entry in listing if entry.path != path and entry.is_file(follow_symlinks=False)]
    return entries


def _is_rotated_name(path: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(Path(path).name)}[.-](?:\d[\d_-]*|old)", name))


def open_moved(path: str, mark: Fingerprint) -> int | None:
    """The file that we were reading, under whatever name it has now."""
    for entry in _siblings(path):
        if entry.inode() == mark.inode and (fd := open_if_fits(entry.path, mark)) is not None:
            return fd
    return None


def open_copy(path: str, place: ReadPosition, known: Iterable[Fingerprint]) -> int | None:
    """A rotated copy that holds all that we have read, and so perhaps what we have not."""
    for candidate in missed_files(path, known, place.modified_ns) if place.mark.offset else ():
        if (fd := open_if_fits(candidate, place.mark)) is not None:
            return fd
    return None


def missed_files(path: str, known: Iterable[Fingerprint], from_ns: int, to_ns: float = math.inf) -> list[str]:
    """Rotated files that were last written in this time and that we have not opened, oldest first."""
    return [entry.path for entry in _unread_rotations(path, known) if from_ns <= entry.stat().st_mtime_ns <= to_ns]


def is_known(path: str, inode: int, known: Iterable[Fingerprint]) -> bool:
    for mark in known:
        if mark.inode == inode and (fd := open_if_fits(path, mark)) is not None:
            os.close(fd)
            return True
    return False


def _unread_rotations(path: str, known: Iterable[Fingerprint]) -> list[os.DirEntry[str]]:
    marks = list(known)
    rotated = [entry for entry in _siblings(path) if _is_rotated_name(path, entry.name)]
    unread = [entry for entry in rotated if not is_known(entry.path, entry.inode(), marks)]
    # Of two with one time stamp, `log.2` is older than `log.1`.
    unread.sort(key=lambda entry: (len(entry.name), entry.name), reverse=True)
    return sorted(unread, key=lambda entry: entry.stat().st_mtime_ns)

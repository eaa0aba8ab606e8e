"""Folder listings that the logs of one folder share, so that thousands of them do not list it once each."""

import os
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress

_KEPT_SECONDS = 5.0
_CLOCK_TICK_SECONDS = 0.02
_COARSE_CLOCK_TICK_SECONDS = 1.0  # Lustre and ext3 keep whole seconds

_Stamp = tuple[int, int, int]


class Listing:
    """The regular files of a folder. One that is gone, or closed to us, has none."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._by_inode: dict[int, list[str]] = defaultdict(list)
        with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    self._by_inode[entry.inode()].append(entry.name)
        self._names = sorted(name for names in self._by_inode.values() for name in names)

    def with_inode(self, inode: int) -> list[str]:
        return [os.path.join(self.folder, name) for name in self._by_inode.get(inode, ())]

    def starting_with(self, start: str) -> list[str]:
        return self._names[bisect_left(self._names, start) : bisect_left(self._names, f"{start}\U0010ffff")]


class _Version:
    """A folder, for as long as its stamp stays the same."""

    def __init__(self, stamp: _Stamp) -> None:
        self.stamp = stamp
        self.seen_at = time.monotonic()
        self.listing: Listing | None = None

    def is_settled(self) -> bool:
        """Whether the stamp can be trusted. It misses a second change within one tick of the file system's clock."""
        tick_seconds = _CLOCK_TICK_SECONDS if self.stamp[-1] % 10**9 else _COARSE_CLOCK_TICK_SECONDS
        return time.monotonic() - self.seen_at > tick_seconds


_versions: dict[str, _Version] = {}  # oldest first
_lock = threading.Lock()


def listing_of(folder: str) -> Listing:
    try:
        version = _version_of(folder, _stamp_of(folder))
    except (FileNotFoundError, PermissionError):
        return Listing(folder)
    if not version.is_settled():
        return Listing(folder)
    version.listing = version.listing or Listing(folder)
    return version.listing


def _stamp_of(folder: str) -> _Stamp:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # NFS refreshes what `stat` says only on opening
    try:
        status = os.fstat(fd)
    finally:
        os.close(fd)
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _version_of(folder: str, stamp: _Stamp) -> _Version:
    with _lock:
        while _versions and time.monotonic() - _versions[oldest := next(iter(_versions))].seen_at > _KEPT_SECONDS:
            del _versions[oldest]
        if folder in _versions and _versions[folder].stamp != stamp:
            del _versions[folder]
        return _versions.setdefault(folder, _Version(stamp))

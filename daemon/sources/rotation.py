"""Finds, beside a log, the files that rotation has moved or copied it to."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.sources.listings import Listing, listing_of
from rollwatch.daemon.sources.open_file import Fingerprint, ReadPosition, open_if_fits
from rollwatch.processors import lazy

_ROTATED_ENDING = lazy.pattern(r"[.-](?:\d[\d_-]*|old)")
# logrotate's `extension` makes train.1.log. So do ranks and seeds, so only its bytes show that it is a copy.
_NUMBERED_BEFORE_ITS_ENDING = lazy.pattern(rf"(.+?){_ROTATED_ENDING.pattern}(\.[a-z]+)")
_COMPARED_BYTES = 4096


def _listings_beside(path: str) -> list[Listing]:
    """Where `path` is a link, rotation happens beside its target."""
    return [listing_of(str(folder)) for folder in {Path(path).parent, Path(os.path.realpath(path)).parent}]


def open_moved(path: str, mark: Fingerprint) -> int | None:
    """The file that we were reading, under whatever name it has now."""
    for listing in _listings_beside(path):
        for candidate in listing.with_inode(mark.inode):
            if candidate != path and (fd := open_if_fits(candidate, mark)) is not None:
                return fd
    return None


def open_copy(path: str, place: ReadPosition, known: Iterable[Fingerprint]) -> int | None:
    """A rotated copy that holds all that we have read, and so perhaps what we have not."""
    if not place.mark.offset:
        return None
    for candidate in (*missed_files(path, known, place.modified_ns), *_numbered_beside(path, place.modified_ns)):
        if (fd := open_if_fits(candidate, place.mark)) is not None:
            return fd
    return None


def original_of(path: str) -> str | None:
    """Return the log that this file would be a copy of, by its name."""
    found = _NUMBERED_BEFORE_ITS_ENDING.fullmatch(os.path.basename(path))
    return found and os.path.join(os.path.dirname(path), found[1] + found[2])


def is_a_copy(path: str, original: str, marks: Mapping[int, list[Fingerprint]]) -> bool:
    """Whether a file only repeats a log of ours: it is that log's beginning, or what the log has just been cut from."""
    with suppress(OSError), open(path, "rb") as copy, open(original, "rb") as log:
        its_marks = marks.get(os.fstat(log.fileno()).st_ino, ())
        if any(mark.fits(copy.fileno()) and not mark.fits(log.fileno()) for mark in its_marks):
            return True
        end = copy.seek(max(os.fstat(copy.fileno()).st_size - _COMPARED_BYTES, 0))
        last_bytes = copy.read(_COMPARED_BYTES)
        return last_bytes == os.pread(log.fileno(), len(last_bytes), end)
    return False


def _numbered_beside(path: str, from_ns: int) -> list[str]:
    listing = listing_of(os.path.dirname(path))
    others = (os.path.join(listing.folder, name) for name in listing.starting_with(Path(path).stem))
    return [other for other in others if original_of(other) == path and os.stat(other).st_mtime_ns >= from_ns]


def missed_files(path: str, known: Iterable[Fingerprint], from_ns: int, to_ns: float = math.inf) -> list[str]:
    """Rotated files that were last written in this time and that we have not opened, oldest first."""
    if from_ns > to_ns:  # as for every empty file that nobody has touched
        return []
    marks = list(known)
    missed = [
        (status.st_mtime_ns, rotated)
        for rotated, status in _rotations(path)
        if from_ns <= status.st_mtime_ns <= to_ns and not is_known(rotated, status.st_ino, marks)
    ]
    return [rotated for _, rotated in sorted(missed, key=lambda one: one[0])]


def is_known(path: str, inode: int, known: Iterable[Fingerprint]) -> bool:
    for mark in known:
        if mark.inode == inode and (fd := open_if_fits(path, mark)) is not None:
            os.close(fd)
            return True
    return False


def _rotations(path: str) -> list[tuple[str, os.stat_result]]:
    name = Path(path).name
    found = [
        os.path.join(listing.folder, other)
        for listing in _listings_beside(path)
        for other in (*listing.starting_with(f"{name}."), *listing.starting_with(f"{name}-"))
        if _ROTATED_ENDING.fullmatch(other, len(name))
    ]
    # Of two with one time stamp, `log.2` is older than `log.1`.
    found.sort(key=lambda rotated: (len(rotated), rotated), reverse=True)
    return [(rotated, os.stat(rotated)) for rotated in found]

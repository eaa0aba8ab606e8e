"""Follows one path through rotation, truncation, deletion and rewriting.

The path's file is the current track. Files that it has been rotated to are former tracks: they are read first,
and stay open for a while, since their writer may not have noticed. What is lost: bytes that were truncated,
deleted or compressed before we read them. Whatever touches a file may block, and is not called on the event loop.
"""

import math
import os
from contextlib import suppress
from itertools import takewhile

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.sources import rotation
from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.sources.open_file import (
    Fingerprint,
    OpenFile,
    ReadPosition,
    TruncatedError,
    open_if_fits,
    open_log,
)

LATE_WRITE_SECONDS = 60.0
SLOW_WRITE_SECONDS = 86_400.0  # a trainer's stdout never moves to the new file, and a step may take hours
_MOST_FORMER = 8  # rotated files that are followed for so long
_REWRITE_SECONDS = 0.5  # a file that is being rewritten in place is short for a moment
_LAST_LINE_SECONDS = 1.0
_STILL_LINE_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_REOPEN_SECONDS = 10.0  # NFS refreshes what `stat` says only when a file is opened
_FULL_POLL_SECONDS = 60.0
_SETTLED_SECONDS = 2.0
_RELEASE_SECONDS = 3600.0
_MARKS_KEPT = 32


class FileCursor(Struct):
    current: ReadPosition | None = None
    former: list[ReadPosition] = []
    finished: list[Fingerprint] = []


class Follower:
    def __init__(self, path: str, cursor: bytes = b"") -> None:
        self.path = path
        saved = msgspec.msgpack.decode(cursor, type=FileCursor) if cursor else FileCursor()
        self._current = OpenFile(saved.current) if saved.current else None
        self._former = [OpenFile(place) for place in saved.former]
        self._finished = saved.finished
        self._seen: tuple[int, ...] | None = None
        self._look_again_at = self._reopened_at = self._polled_at = 0.0
        self._was_settled = False
        self._is_as_found = False  # this is the first poll, and the file had long been still by then
        self._short_since: float | None = None
        self._failing_since: float | None = None
        self._searched = False
        self._moved_to: str | None = None
        self._lines_cut = 0
        self._shown_until: Fingerprint | None = None  # the end of the unfinished line that was last shown

    def marks(self) -> list[Fingerprint]:
        """Every file that is, or lately was, ours."""
        return [*self._finished, *(track.place.mark for track in self._tracks())]

    def note_moves(self, paths: dict[int, str]) -> None:
        """Note where a scan has found our file, which may be where we would not look, as in a renamed folder."""
        path = paths.get(self._current.place.mark.inode) if self._current else None
        if path not in (None, self._moved_to):
            self._moved_to, self._look_again_at = path, 0.0

    def has_file(self) -> bool:
        return os.path.lexists(self.path) or os.path.lexists(self._moved_to or "")

    def may_have_news(self, now: float) -> bool:
        """Whether to read. It costs one `stat`, so it can be asked of every file several times a second."""
        is_held = self._current is None or self._current.fd is not None or bool(self._former)
        if now >= self._reopened_at + (_REOPEN_SECONDS if is_held else _FULL_POLL_SECONDS):
            self._reopened_at = now
            with suppress(OSError):
                os.close(open_log(self.path))
        if not self._polled_at and self._is_as_it_was_left(signature := self._signature(), now):
            self._seen, self._was_settled, self._polled_at, self._look_again_at = signature, True, now, math.inf
        # A second write within one tick of the file system's clock can leave `stat` as it was.
        patience = _FULL_POLL_SECONDS if is_held or not self._was_settled else _RELEASE_SECONDS
        is_due = now >= self._look_again_at or now >= self._polled_at + patience
        return is_due or self._signature() != self._seen or any(map(OpenFile.has_grown, self._former))

    def poll(self, most_bytes: int, now: float) -> Reading:
        self._seen = self._signature()
        self._was_settled = self._seen is not None and now - self._seen[2] / 1e9 > _SETTLED_SECONDS
        self._is_as_found = self._was_settled and not self._polled_at
        self._polled_at, self._look_again_at = now, math.inf
        # A writer that moves to the new file during this poll may first add a last line to the old one.
        awaits_its_writer = bool(self._former) and self._seen is not None and not self._seen[1]
        try:
            reading = self._read_former(most_bytes, now)
            reading = reading or self._read_current(0 if awaits_its_writer else most_bytes, now)
            self._failing_since = None
        except OSError as error:
            # After ESTALE only a new handle will do, and for other errors one does no harm.
            self.close()
            self._failing_since, self._look_again_at = self._failing_since or now, now + _RETRY_SECONDS
            lasting = now - self._failing_since >= _RETRY_SECONDS or isinstance(error, PermissionError)
            reading = Reading(error=error.strerror if lasting else None)
        is_rotating = any(now - track.place.grew_at < LATE_WRITE_SECONDS for track in self._former)
        if is_rotating or self._short_since or any(map(self._has_unfinished_business, self._tracks())):
            self._look_again_at = now
        current = self._current.place if self._current else None
        former = [track.place.for_storage() for track in self._former]
        cursor = FileCursor(current and current.for_storage(), former, self._finished)
        lines_cut, self._lines_cut = self._lines_cut, 0
        unfinished = b"" if current is None or reading.behind_bytes else self._still_line(current, now)
        return replace(reading, cursor=msgspec.msgpack.encode(cursor), lines_cut=lines_cut, unfinished=unfinished)

    def close(self) -> None:
        self._searched = False
        for track in self._tracks():
            track.close()

    def _tracks(self) -> list[OpenFile]:
        return [*self._former, self._current] if self._current else list(self._former)

    def _is_as_it_was_left(self, signature: tuple[int, ...] | None, now: float) -> bool:
        """Whether the saved cursor stands at the end of a file that has not changed since, with nothing left to do."""
        if self._current is None or signature is None or self._former or self._current.place.withheld_bytes:
            return False
        place = self._current.place
        is_unchanged = signature[:3] == (place.mark.inode, place.mark.offset, place.modified_ns)
        has_been_touched = signature[3] / 1e9 > place.grew_at  # `cp -p` can keep the size and the time of a write
        is_settled = now - place.modified_ns / 1e9 > _SETTLED_SECONDS
        return is_unchanged and is_settled and not (has_been_touched or place.splitter.partial)

    def _still_line(self, place: ReadPosition, now: float) -> bytes:
        """Return a half line that has stood still, once and without cutting it off. A buffered stdout leaves them."""
        if not place.splitter.partial or place.mark == self._shown_until or place.splitter.holds_whole_document():
            return b""
        due = min(place.grew_at, place.modified_ns / 1e9) + _STILL_LINE_SECONDS
        if now < due:
            self._look_again_at = min(self._look_again_at, due)
            return b""
        self._shown_until = place.mark
        return bytes(place.splitter.partial)

    def _signature(self) -> tuple[int, ...] | None:
        held = self._current.fd if self._current else None
        try:
            try:
                status = os.stat(self.path)
            except FileNotFoundError:
                if held is None:
                    return None
                status = os.fstat(held)  # it has been renamed or deleted, and may still be written to
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @staticmethod
    def _has_unfinished_business(track: OpenFile) -> bool:
        return track.awaits_nuls or track.place.splitter.holds_whole_document()

    def _read_former(self, most_bytes: int, now: float) -> Reading | None:
        for track in list(self._former):
            if track.fd is None:
                track.fd = rotation.open_moved(self.path, track.place.mark)
            with suppress(TruncatedError):
                if track.fd is not None and (reading := self._read(track, track.fd, most_bytes, now, patient=False)):
                    return replace(reading, behind_bytes=reading.behind_bytes + 1)
                place = track.place
                hands_over = place.may_be_copy and place.splitter.partial
                if track.fd is not None and not hands_over and now - place.grew_at < self._patience(track, track.fd):
                    continue
            self._finish(track)
        return None

    def _patience(self, track: OpenFile, fd: int) -> float:
        """Return for how many seconds after its last write a former track is followed."""
        stillest = min(self._former, key=lambda one: one.place.grew_at)
        is_crowded_out = track is stillest and len(self._former) > _MOST_FORMER
        # An empty file has no fingerprint, so any that came to have its inode would pass for it.
        if track.place.may_be_copy or is_crowded_out or not track.place.mark.offset:
            return LATE_WRITE_SECONDS
        if os.fstat(fd).st_nlink:
            return SLOW_WRITE_SECONDS
        # A deleted file keeps its disk space while we hold it.
        return LATE_WRITE_SECONDS if track.place.is_overtaken else _RELEASE_SECONDS

    def _read_current(self, most_bytes: int, now: float) -> Reading:
        try:
            at_path: int | None = open_log(self.path)
        except FileNotFoundError:
            at_path = None
        except OSError:
            # A file that we hold open can be read on, whatever has happened to its permissions.
            held = self._current.fd if self._current else None
            if held is None or os.fstat(held).st_ino != os.stat(self.path).st_ino:
                raise
            at_path = None
        try:
            return self._follow(at_path, most_bytes, now)
        finally:
            if at_path is not None:
                os.close(at_path)

    def _follow(self, at_path: int | None, most_bytes: int, now: float) -> Reading:
        if self._current is None:
            if at_path is None:
                return Reading()
            self._current = _from_the_start(os.dup(at_path), now)
        track = self._current
        inode = None if at_path is None else os.fstat(at_path).st_ino
        if track.fd is None:
            if at_path is not None and inode == track.place.mark.inode:
                track.fd = os.dup(at_path)
            elif not self._searched:
                track.fd = rotation.open_moved(self.path, track.place.mark)
                self._searched = track.fd is None
            if track.fd is None and self._moved_to:
                track.fd = open_if_fits(self._moved_to, track.place.mark)
        replaced = at_path is not None and (track.fd is None or os.fstat(track.fd).st_ino != inode)
        if (
            track.fd is not None
            and not track.place.mark.offset
            and (copies := self._copies_unseen(track, track.fd, now))
        ):
            copies[0].place.splitter, track.place.splitter = track.place.splitter, copies[0].place.splitter
            self._former += copies
            return Reading(behind_bytes=1)
        try:
            if track.fd is not None and (reading := self._read(track, track.fd, most_bytes, now, patient=not replaced)):
                self._short_since = None
                return replace(reading, behind_bytes=reading.behind_bytes + replaced)
        except TruncatedError:
            return (
                self._start_over(track, at_path, now) if replaced or not self._may_grow_back(track, now) else Reading()
            )
        self._short_since = None
        if at_path is not None and replaced:
            return self._switch(track, at_path, now)
        self._release_if_unused(track, now)
        return Reading(written_at=max(one.place.modified_ns for one in self._tracks()) / 1e9)

    def _read(self, track: OpenFile, fd: int, most_bytes: int, now: float, *, patient: bool) -> Reading | None:
        place = track.place
        begins_file = place.mark.offset == 0 and not place.splitter.partial
        if data := track.read(fd, most_bytes, now):
            block, written_at = place.splitter.feed(data), place.modified_ns / 1e9
            reading = Reading(block, len(data), begins_file, track.behind_bytes, written_at)
        elif place.splitter.holds_whole_document() and not (patient and now - place.grew_at < _LAST_LINE_SECONDS):
            reading = Reading(place.splitter.flush(), written_at=place.modified_ns / 1e9)
        else:
            return None
        late_file = place.mark.inode if place.is_overtaken else None
        return replace(reading, overtakes=self._overtake(track), late_file=late_file)

    def _overtake(self, track: OpenFile) -> tuple[int, ...]:
        """Note that a track has been read from, and return the inodes of the older ones that this is news to."""
        older = takewhile(lambda one: one is not track, self._former)
        places = [one.place for one in older if not one.place.is_overtaken]
        for place in places:
            place.is_overtaken = True
        return tuple(place.mark.inode for place in places)

    def _may_grow_back(self, track: OpenFile, now: float) -> bool:
        if track.fd is None or self._is_as_found or os.fstat(track.fd).st_size >= track.place.mark.offset:
            return False
        self._short_since = self._short_since or now
        return now - self._short_since < _REWRITE_SECONDS

    def _switch(self, old: OpenFile, at_path: int, now: float) -> Reading:
        """Go over to the file that has taken the path. The old one is read to its end."""
        mark = old.place.mark
        is_gone = old.fd is None or os.fstat(old.fd).st_nlink == 0
        if is_gone and mark.fits(at_path):
            # The same bytes in a new file: it was rewritten whole, or its file system was mounted again.
            old.close()
            old.fd, old.place.mark = os.dup(at_path), replace(mark, inode=os.fstat(at_path).st_ino)
            return Reading(behind_bytes=1)
        if old.fd is None:
            return self._start_over(old, at_path, now)
        missed = self._open_missed(old.place, now)
        old.place.grew_at = now
        self._former += [old, *missed]
        self._current, self._searched = _from_the_start(os.dup(at_path), now), False
        return Reading(behind_bytes=1)

    def _start_over(self, old: OpenFile, at_path: int | None, now: float) -> Reading:
        """What we were reading is gone. Its unread end may survive in a copy."""
        copy = rotation.open_copy(self.path, old.place, [*self._finished, *(one.place.mark for one in self._former)])
        place = replace(old.place, may_be_copy=True, grew_at=now)
        if copy is not None:
            status = os.fstat(copy)
            place.mark, place.modified_ns = replace(place.mark, inode=status.st_ino), status.st_mtime_ns
        missed = self._open_missed(place, now)
        old.close()
        if copy is None:
            self._lines_cut += place.is_inside_a_line
        self._former += missed if copy is None else [OpenFile(place, copy), *missed]
        self._current = None if at_path is None else _from_the_start(os.dup(at_path), now)
        self._short_since, self._searched = None, False
        return Reading(behind_bytes=1)

    def _copies_unseen(self, track: OpenFile, fd: int, now: float) -> list[OpenFile]:
        """Open the copies made since, as a file of which we have read nothing shows no sign of being truncated."""
        paths = rotation.missed_files(self.path, self.marks(), track.place.modified_ns + 1, os.fstat(fd).st_mtime_ns)
        return [_from_the_start(open_log(path), now, may_be_copy=True) for path in paths]

    def _open_missed(self, latest: ReadPosition, now: float) -> list[OpenFile]:
        paths = rotation.missed_files(self.path, [*self.marks(), latest.mark], latest.modified_ns)
        return [_from_the_start(open_log(path), now, may_be_copy=True) for path in paths]

    def _finish(self, track: OpenFile) -> None:
        position = self._former.index(track)
        del self._former[position]
        place, successor = track.place, next(iter(self._tracks()[position:]), None)
        if place.may_be_copy and place.splitter.partial and successor and not successor.place.mark.offset:
            successor.place.splitter = place.splitter
        else:
            self._lines_cut += place.is_inside_a_line
        if place.mark.offset:
            self._finished = [*self._finished[1 - _MARKS_KEPT :], place.mark]
        track.close()

    def _release_if_unused(self, track: OpenFile, now: float) -> None:
        """Close an idle file. Holding a deleted one would keep its disk space, and on NFS its folder, in use."""
        if track.fd is not None:
            is_deleted = os.fstat(track.fd).st_nlink == 0
            if now - track.place.grew_at > (LATE_WRITE_SECONDS if is_deleted else _RELEASE_SECONDS):
                track.close()


def _from_the_start(fd: int, now: float, *, may_be_copy: bool = False) -> OpenFile:
    status = os.fstat(fd)
    return OpenFile(
        ReadPosition(Fingerprint(status.st_ino), modified_ns=status.st_mtime_ns, grew_at=now, may_be_copy=may_be_copy),
        fd,
    )

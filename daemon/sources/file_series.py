"""Follows a series of files as one stream, such as a folder of event files or a dump with a file for each step.

The latest files stay under watch, since a writer may go on in one after another has appeared. No file is held open.
"""

import os
from contextlib import suppress

from msgspec import Struct, msgpack
from msgspec.structs import replace

from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.sources.open_file import Fingerprint, OpenFile, ReadPosition, TruncatedError, open_log
from rollwatch.daemon.sources.stream_id import StreamId, order_in_series

_FILES_WATCHED = {"tensorboard": 64}  # each rank may make an event file, though only the first is written to
_USUAL_FILES_WATCHED = 8
_LISTING_SECONDS = 2.0  # a checkpoint's state appears in a folder of its own, which the parent does not show


class SeriesCursor(Struct):
    places: dict[bytes, ReadPosition] = {}  # by path, from the series' folder
    done_through: bytes | None = None  # the last file that is no longer watched
    newest_ns: int = 0  # when the latest of the files that have been read was written
    stale_until_ns: int = 0  # a relaunch has begun to write the series anew, and older files are left over from before


class SeriesFollower:
    def __init__(self, stream: StreamId, cursor: bytes = b"") -> None:
        self.path, self._stream = stream.path, stream
        self._cursor = msgpack.decode(cursor, type=SeriesCursor) if cursor else SeriesCursor()
        self._most_watched = _FILES_WATCHED.get(stream.kind, _USUAL_FILES_WATCHED)
        self._unread: list[str] = []  # what is left of the latest listing
        self._watched: list[str] = []
        self._seen: object = None
        self._list_again_at = 0.0

    def marks(self) -> list[Fingerprint]:
        return [place.mark for place in list(self._cursor.places.values())]

    def note_moves(self, paths: dict[int, str]) -> None:
        """Do nothing: only a whole series moves, and it is then followed afresh from its cursor."""

    def has_file(self) -> bool:
        return bool(self._stream.files())

    def may_have_news(self, now: float) -> bool:
        if self._stream.series == "checkpoints" and now >= self._list_again_at:
            self._list_again_at = now + _LISTING_SECONDS
            with suppress(OSError):
                return self._stream.files() != self._watched
        return self._signature() != self._seen

    def poll(self, most_bytes: int, now: float) -> Reading:
        try:
            reading = self._read_on(most_bytes, now)
        except OSError as error:
            self._unread, reading = [], Reading(error=error.strerror)
        stored = {name: place.for_storage() for name, place in self._cursor.places.items()}
        return replace(reading, cursor=msgpack.encode(replace(self._cursor, places=stored)))

    def close(self) -> None:
        """Do nothing, since nothing is held open."""

    def _read_on(self, most_bytes: int, now: float) -> Reading:
        if not self._unread:
            self._list()
        while self._unread:
            with suppress(FileNotFoundError):
                if reading := self._read(self._unread[0], most_bytes, now):
                    return reading
            self._leave(self._unread.pop(0))
        written = (place.modified_ns / 1e9 for place in self._cursor.places.values())
        return Reading(written_at=max(written, default=None))

    def _list(self) -> None:
        folder, cursor, files = _status(self.path), self._cursor, self._stream.files()
        if cursor.done_through is not None:
            last_done = order_in_series(os.path.join(self.path, os.fsdecode(cursor.done_through)))
            done = [path for path in files if order_in_series(path) <= last_done]
            if cursor.newest_ns and any(_modified_ns(path) > cursor.newest_ns for path in done):
                cursor.places, cursor.done_through, cursor.stale_until_ns = {}, None, cursor.newest_ns
            else:
                files = files[len(done) :]
        if cursor.stale_until_ns:
            files = [path for path in files if _modified_ns(path) > cursor.stale_until_ns]
        self._unread, self._watched = files, files[-self._most_watched :]
        self._seen = [folder, *map(_status, self._watched)]
        if folder is not None:  # or else it may have been renamed, and a scan will know it by these places
            present = set(map(self._name, files))
            cursor.places = {name: place for name, place in cursor.places.items() if name in present}

    def _read(self, path: str, most_bytes: int, now: float) -> Reading | None:
        fd, name = open_log(path), self._name(path)
        try:
            place = self._cursor.places.setdefault(name, ReadPosition(Fingerprint(os.fstat(fd).st_ino)))
            begins_file, file = not place.mark.offset, OpenFile(place)
            data = file.read(fd, most_bytes, now)
        except TruncatedError:  # a resume has written it anew
            del self._cursor.places[name]
            return Reading(behind_bytes=1)
        finally:
            os.close(fd)
        self._cursor.newest_ns = max(self._cursor.newest_ns, place.modified_ns)
        if file.awaits_nuls:
            self._seen = None
        if not data and not place.splitter.holds_whole_document():
            return None
        block = place.splitter.feed(data) if data else place.splitter.flush()
        behind_bytes = file.behind_bytes + (len(self._unread) > 1 or place.splitter.holds_whole_document())
        if not behind_bytes:
            self._leave(self._unread.pop(0))
        return Reading(block, len(data), begins_file, behind_bytes, place.modified_ns / 1e9)

    def _leave(self, path: str) -> None:
        if path not in self._watched:
            self._cursor.done_through = self._name(path)
            self._cursor.places.pop(self._name(path), None)

    def _name(self, path: str) -> bytes:
        return os.fsencode(path[len(self.path) + 1 :])

    def _signature(self) -> object:
        return [_status(path) for path in (self.path, *self._watched)]


def _modified_ns(path: str) -> int:
    return (_status(path) or (0, 0))[1]


def _status(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns

"""Follows one run in an SQLite database that its tracker shares among runs. Whatever touches the file may block.

A reader's lock would hold up the trainer's next commit, and even a read-only connection makes `-wal` and `-shm` files
that the trainer may not be allowed to write. So the file is read with no lock at all, and a read that a commit may have
torn is thrown away and taken again. Only a write-ahead log that somebody keeps open is joined, which blocks no writer.
"""

import errno
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from msgspec import Struct, msgpack
from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.sources.binary import DatabaseLayout, Frames, Page
from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.sources.open_file import Fingerprint, open_log
from rollwatch.daemon.sources.stream_id import StreamId

_ROWS_AT_ONCE, _FEWEST_ROWS = 8192, 128  # a read must fit between two commits, so each retry takes half as many
_PATIENCE_SECONDS = 10.0
_RETRY_SECONDS = 0.002
_LOOK_SECONDS = 0.2
_SETTLED_SECONDS = 2.0  # no commit lasts this long, and no file system's clock is this coarse
_CHANGE_COUNTER = slice(24, 28)

Result = TypeVar("Result")


class TrackedRun(Struct, frozen=True, gc=False):
    name: str = ""
    first_row: int = 1
    last_row: int = 0
    written_at: float = 0.0
    state: str = ""
    settings_version: int = 0


class DatabaseCursor(Struct, frozen=True):
    rows: int = 0  # how many have been read
    last_row: int = 0
    last_seconds: float = 0.0  # that row's, since a VACUUM may number the rows afresh
    state: str = ""
    settings_version: int = 0


class _Stamp(NamedTuple):
    """What changes with every commit."""

    file: tuple[int, int, bytes]
    written_at: float
    log: tuple[str, int, float] | None  # the suffix, size and time of a journal or write-ahead log that holds anything


class TrackerDatabase:
    """The list of runs is kept for all that follow one, so that a commit costs one look however many have ended."""

    def __init__(self, path: str, layouts: Sequence[DatabaseLayout]) -> None:
        self.path, self._layouts = path, layouts
        self.layout: DatabaseLayout | None = None
        self.tables: set[str] = set()
        self.runs: dict[str, TrackedRun] = {}
        self._spans: dict[str, TrackedRun] = {}  # what `metrics` alone says
        self._scanned: tuple[Any, ...] = (0,)  # the last row that they cover, with its run and time
        self._stamp: _Stamp | None = None
        self._looked_at, self._lock = 0.0, threading.Lock()

    def refresh(self) -> None:
        """Bring the list of runs up to date."""
        with self._lock:
            self._refresh(_PATIENCE_SECONDS)

    def glance(self, now: float) -> None:
        """Do the same, unless it has just been done or would mean waiting."""
        if abs(now - self._looked_at) >= _LOOK_SECONDS and self._lock.acquire(blocking=False):
            try:
                self._looked_at = now
                self._refresh(0.0)
            finally:
                self._lock.release()

    def read(self, query: Callable[[sqlite3.Connection, int], Result], patience: float = _PATIENCE_SECONDS) -> Result:
        """Run a query that is told how many rows to go through, on a whole state of the database."""
        deadline = time.monotonic() + patience
        for retries in count():
            if address := _address(self.path, before := _stamp_of(self.path)):
                may_tear = address.endswith("immutable=1")
                try:
                    with closing(sqlite3.connect(address, uri=True, timeout=_RETRY_SECONDS)) as connection:
                        connection.text_factory = lambda text: text.decode(errors="replace")
                        connection.execute("BEGIN")
                        result = query(connection, max(_ROWS_AT_ONCE >> min(retries, 16), _FEWEST_ROWS))
                    if not may_tear or _stamp_of(self.path) == before:
                        return result
                except (sqlite3.Error, UnicodeDecodeError) as error:
                    if _stamp_of(self.path) == before and "locked" not in str(error):
                        raise OSError(errno.EINVAL, f"the database is damaged ({error})") from None
            if time.monotonic() >= deadline:
                break
            time.sleep(_RETRY_SECONDS)
        raise OSError(errno.EBUSY, "the database is written to without a pause")

    def _refresh(self, patience: float) -> None:
        if (stamp := _stamp_of(self.path)) == self._stamp:
            return
        listed = None
        while listed is None:
            self.tables, self.layout, self._scanned, self._spans, listed = self.read(self._scan, patience)
        runs = dict(self._spans)
        for run_id, name, state, ended_at, version in listed:
            span = runs.get(run_id) or TrackedRun()
            written_at = max(span.written_at, ended_at or 0.0)
            runs[run_id] = TrackedRun(name or span.name, span.first_row, span.last_row, written_at, state, version)
        # A second commit within one tick of the file system's clock can leave the stamp as it was.
        self.runs, self._stamp = runs, stamp if abs(time.time() - stamp.written_at) > _SETTLED_SECONDS else None

    def _scan(
        self, connection: sqlite3.Connection, most_rows: int
    ) -> tuple[set[str], DatabaseLayout | None, tuple[Any, ...], dict[str, TrackedRun], list[Any] | None]:
        """Go through some new rows. Only with the last of them comes the tracker's own list of runs."""
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        columns = {column[1] for column in connection.execute("PRAGMA table_info(metrics)") if "metrics" in tables}
        if (layout := next((one for one in self._layouts if one.columns <= columns), None)) is None:
            return tables, None, (0,), {}, []
        row = f"SELECT rowid, {layout.run}, {layout.seconds} FROM metrics"
        is_the_same = connection.execute(f"{row} WHERE rowid = ?", self._scanned[:1]).fetchone() == self._scanned
        scanned, spans = (self._scanned, dict(self._spans)) if is_the_same else ((0,), {})
        new = connection.execute(
            f"SELECT CAST(run AS TEXT), CAST(name AS TEXT), min(id), max(id), max(seconds), count() FROM "
            f"(SELECT rowid AS id, {layout.run} AS run, {layout.name} AS name, {layout.seconds} AS seconds FROM metrics"
            " WHERE rowid > ? ORDER BY rowid LIMIT ?) WHERE run NOT NULL GROUP BY run",
            (scanned[0], most_rows),
        ).fetchall()
        for run_id, name, first, last, seconds, _ in new:
            spans[run_id] = TrackedRun(name or "", spans[run_id].first_row if run_id in spans else first, last, seconds)
        if new:
            scanned = connection.execute(f"{row} WHERE rowid = ?", (max(one[3] for one in new),)).fetchone()
        has_more = sum(one[-1] for one in new) == most_rows
        return tables, layout, scanned, spans, None if has_more else connection.execute(layout.runs).fetchall()


@lru_cache(maxsize=1024)
def database_at(path: str, layouts: tuple[DatabaseLayout, ...]) -> TrackerDatabase:
    return TrackerDatabase(path, layouts)


class DatabaseFollower:
    def __init__(self, stream: StreamId, layouts: tuple[DatabaseLayout, ...], cursor: bytes = b"") -> None:
        self.path, self._run_id = stream.path, stream.run_id or ""
        self._database = database_at(stream.path, layouts)
        self._cursor = msgpack.decode(cursor, type=DatabaseCursor) if cursor else DatabaseCursor()
        self._seen: TrackedRun | None = None  # as it was when it had last been read to its end
        self._failed_at: float | None = None

    def marks(self) -> list[Fingerprint]:
        return []

    def note_moves(self, paths: dict[int, str]) -> None:
        """Do nothing, since a database is known by its path alone."""

    def has_file(self) -> bool:
        with suppress(OSError):
            self._database.refresh()
        return os.path.lexists(self.path) and self._run_id in self._database.runs

    def may_have_news(self, now: float) -> bool:
        if self._failed_at is not None:
            return now - self._failed_at > _SETTLED_SECONDS
        try:
            self._database.glance(now)
        except OSError as error:
            return error.errno not in (errno.EBUSY, errno.ENOENT)
        return self._database.runs.get(self._run_id) != self._seen

    def poll(self, most_bytes: int, now: float) -> Reading:
        self._failed_at = None
        try:
            self._database.refresh()
            return self._read_on(most_bytes)
        except FileNotFoundError:
            self._seen = self._database.runs.get(self._run_id)
            return Reading()
        except OSError as error:
            self._failed_at = now
            return Reading(error=error.strerror)

    def close(self) -> None:
        """Do nothing, since nothing is held open."""

    def _read_on(self, most_bytes: int) -> Reading:
        run, layout = self._database.runs.get(self._run_id), self._database.layout
        if run is None or layout is None:
            self._seen = None
            return Reading()
        page, cursor, rows_left = self._database.read(lambda *how: self._page(run, layout, most_bytes, *how))
        self._cursor, self._seen = cursor, None if rows_left else run
        payload = msgpack.encode(page) if page.settings or page.rows or page.state else b""
        block = Frames(layout.kind, [own_secrets.removed_from(payload)]) if payload else b""
        behind_bytes = rows_left * (len(payload) // max(len(page.rows), 1) + 1)
        return Reading(block, len(payload), False, behind_bytes, run.written_at, msgpack.encode(cursor))

    def _page(
        self, run: TrackedRun, layout: DatabaseLayout, most_bytes: int, connection: sqlite3.Connection, most_rows: int
    ) -> tuple[Page[Any], DatabaseCursor, int]:
        cursor, rows, size_bytes = self._placed(layout, connection), [], 0
        last_row, last_seconds = cursor.last_row, cursor.last_seconds
        # The plus keeps SQLite from the run's index, in which it would have to sort all the run's rows.
        for number, seconds, *row in connection.execute(
            f"SELECT rowid, {layout.seconds}, {layout.values} FROM metrics"
            f" WHERE rowid BETWEEN ? AND ? AND +{layout.run} = ? ORDER BY rowid LIMIT ?",
            (max(cursor.last_row + 1, run.first_row), run.last_row, self._run_id, most_rows),
        ):
            rows.append(tuple(row))
            last_row, last_seconds = number, seconds
            if (size_bytes := size_bytes + len(row[-1] or "")) >= most_bytes:
                break
        rows_left = max(run.last_row - last_row, 0) if rows else 0
        has_new_settings = run.settings_version != cursor.settings_version
        settings = connection.execute(layout.settings, (self._run_id,)).fetchall() if has_new_settings else []
        state = "" if rows_left else run.state
        page = Page(self._run_id, settings, rows, state if rows or state != cursor.state else "")
        return (
            page,
            DatabaseCursor(cursor.rows + len(rows), last_row, last_seconds, state, run.settings_version),
            rows_left,
        )

    def _placed(self, layout: DatabaseLayout, connection: sqlite3.Connection) -> DatabaseCursor:
        """Return the cursor, with its row found again by counting if the rows have been numbered afresh."""
        cursor, its_rows = self._cursor, f"SELECT rowid, {layout.seconds} FROM metrics WHERE {layout.run} = ?"
        found = connection.execute(f"{its_rows} AND rowid = ?", (self._run_id, cursor.last_row)).fetchone()
        if not cursor.rows or found == (cursor.last_row, cursor.last_seconds):
            return cursor
        found = connection.execute(
            f"{its_rows} ORDER BY rowid LIMIT 1 OFFSET ?", (self._run_id, cursor.rows - 1)
        ).fetchone()
        return replace(cursor, last_row=found[0], last_seconds=found[1]) if found else DatabaseCursor()


def read_run(stream: StreamId, layouts: tuple[DatabaseLayout, ...], chunk_bytes: int) -> Iterator[Reading]:
    """Yield what a database holds of one run, from its first row to its last."""
    follower, is_behind = DatabaseFollower(stream, layouts), True
    while is_behind:
        if (reading := follower.poll(chunk_bytes, time.time())).error:
            raise UserError(f"cannot read {stream.path}: {reading.error}")
        is_behind = bool(reading.behind_bytes)
        yield reading


def _stamp_of(path: str) -> _Stamp:
    """Return what shows a database's changes. Its log is looked at first, so a commit meanwhile shows in the file."""
    log = None
    with suppress(FileNotFoundError), open(f"{path}-journal", "rb", buffering=0) as journal:
        if journal.read(1).strip(b"\0"):  # its header is written just before the database is touched
            log = "-journal", (status := os.fstat(journal.fileno())).st_size, status.st_mtime
    with suppress(FileNotFoundError):
        if (status := os.stat(f"{path}-wal")).st_size:
            log = "-wal", status.st_size, status.st_mtime
    with open(open_log(path), "rb", buffering=0) as file:
        status, counter = os.fstat(file.fileno()), file.read(_CHANGE_COUNTER.stop)[_CHANGE_COUNTER]
    return _Stamp((status.st_ino, status.st_size, counter), max(status.st_mtime, log[2] if log else 0.0), log)


def _address(path: str, stamp: _Stamp) -> str | None:
    """Return the address by which to open a database as it is now, or None while a commit is under way."""
    if stamp.log is None:
        return f"file:{quote(os.fsencode(path))}?mode=ro&immutable=1"
    with suppress(FileNotFoundError):
        opened_at = os.stat(f"{path}-shm").st_mtime
        return f"file:{quote(os.fsencode(path))}?mode=ro&readonly_shm=1" if _is_settled(opened_at) else None
    return f"file:{quote(_recoverable_copy(path, stamp).name)}/copy" if _is_settled(stamp.written_at) else None


def _is_settled(moment: float) -> bool:
    return abs(time.time() - moment) > _SETTLED_SECONDS


@lru_cache(maxsize=2)
def _recoverable_copy(path: str, stamp: _Stamp) -> "TemporaryDirectory[str]":
    """Copy a database that SQLite must write to recover, as after a writer was killed or the files were copied."""
    assert stamp.log is not None
    folder = TemporaryDirectory(prefix="rollwatch-")
    for suffix in "", stamp.log[0]:
        shutil.copyfile(path + suffix, f"{folder.name}/copy{suffix}")
    return folder

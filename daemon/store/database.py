"""The SQLite file: opening it safely, committing to it, and the lock that keeps a second daemon out."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from msgspec import msgpack

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.sources.mounts import MOUNTS, is_on_a_network
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.store import history, stream_log
from rollwatch.daemon.store.cache import CacheKind
from rollwatch.daemon.store.chunks import DAMAGE, Chunk
from rollwatch.daemon.store.migrations import MIGRATIONS, Migration
from rollwatch.daemon.store.schema import APPLICATION_ID, STORED, Kind, StoredRun, StoredStream
from rollwatch.processors.history.entries import Table

FILE_NAME = "state.sqlite3"
_PRIVATE = 0o600
_LOCAL_FOLDER = Path("/var/tmp")  # which outlasts a reboot, unlike /tmp
_FREE_SHARE_KEPT = 0.1  # of the file, since new rows soon fill it again


@dataclass
class Changes:
    """One transaction."""

    documents: dict[tuple[Kind | CacheKind, str], bytes | None] = field(default_factory=dict)  # None deletes
    logs_removed: set[str] = field(default_factory=set)
    reads: dict[str, dict[int, bytes]] = field(default_factory=dict)  # by stream and number
    histories_cut: dict[str, Mapping[Table, int]] = field(default_factory=dict)  # to so many rows, by run
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.documents or self.logs_removed or self.reads or self.histories_cut or self.chunks)

    def remove_log(self, stream: str) -> None:
        self.logs_removed.add(stream)
        self.reads.pop(stream, None)

    def cut_history(self, run: str, rows: Mapping[Table, int]) -> None:
        self.histories_cut[run] = rows
        self.chunks.pop(run, None)

    def extend(self, later: "Changes") -> None:
        self.documents |= later.documents
        for stream in later.logs_removed:
            self.remove_log(stream)
        for run, rows in later.histories_cut.items():
            self.cut_history(run, rows)
        for stream, reads in later.reads.items():
            self.reads.setdefault(stream, {}).update(reads)
        for run, chunks in later.chunks.items():
            self.chunks.setdefault(run, []).extend(chunks)


def default_state_dir(mounts: Path = MOUNTS) -> Path:
    """Return the state folder of this user on this machine.

    The nodes of a cluster share their home folders over a network, where SQLite is not safe. There, the folder is on
    the node's own disk, unless an earlier release has left its state in the home folder.
    """
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    usual = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rollwatch"
    # SQLite's log needs memory that all its users share, and locks that hold.
    if (usual / FILE_NAME).exists() or not is_on_a_network(usual, mounts):
        return usual
    return _private_folder(_LOCAL_FOLDER / f"rollwatch-{os.geteuid()}")


def _private_folder(folder: Path) -> Path:
    """Make a folder that only we can use. Anyone may write to its parent, and could have put one there first."""
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if not folder.is_symlink() and (status := folder.stat()).st_uid == os.geteuid() and not status.st_mode & 0o077:
            return folder
    raise UserError(f"the home folder is on a network, and {folder} is not ours alone; give a local --state-dir")


def _verify(connection: sqlite3.Connection) -> None:
    """Read every document and cursor, so that damage is met before anything is written. Raises one of `DAMAGE`."""
    streams, members, kinds = set[str](), set[str](), get_args(Kind)
    query = f"SELECT kind, CAST(key AS BLOB), CAST(body AS BLOB) FROM documents WHERE kind IN {kinds}"
    for kind, key, body in connection.execute(query):
        document = msgpack.decode(body, type=STORED[os.fsdecode(key) if kind == "setting" else kind])
        if isinstance(document, StoredRun):
            members.update(member.stream for member in document.members)
        elif isinstance(document, StoredStream):
            streams.add(os.fsdecode(key))
            source = "journal" if stream_name(os.fsdecode(document.path)) else "series" if document.series else "file"
            for cursor in filter(None, (document.cursor, *(one.cursor for one in document.unparsed))):
                msgpack.decode(cursor, type=STORED[f"{source} cursor"])
    if not members <= streams:
        raise ValueError("a run has lost a stream")


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False)


def _keep_private(path: Path) -> None:
    """Make the state files private, as the user's folder may not be. SQLite gives new ones the database's mode."""
    if not path.exists():
        path.touch(_PRIVATE)
    for file in path.parent.glob(f"{path.name}*"):
        with suppress(OSError):  # a file system may have no modes
            file.chmod(file.stat().st_mode & _PRIVATE)


class Database:
    def __init__(self, folder: Path, migrations: Sequence[Migration] = MIGRATIONS) -> None:
        self.path, self._migrations = folder / FILE_NAME, migrations
        self._looking_up = threading.Lock()  # the writer's thread opens the file again if it has been deleted
        self._lock_and_open()

    def restore_if_deleted(self) -> bool:
        with suppress(FileNotFoundError):
            if self.path.stat().st_ino == self._inode:
                return False
            raise UserError("another file has taken its place")
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (copy_path := self.path.with_suffix(".restored")).touch(_PRIVATE)
        with closing(sqlite3.connect(copy_path)) as copy:
            self._connection.backup(copy)
        with self._looking_up:
            self.close()
            for stale in self.path.parent.glob(f"{FILE_NAME}-*"):
                stale.unlink()
            copy_path.rename(self.path)
            self._lock_and_open()
        return True

    def documents(self, kind: Kind | CacheKind) -> Iterator[tuple[str, bytes]]:
        for key, body in self._connection.execute("SELECT key, body FROM documents WHERE kind = ?", (kind,)):
            yield os.fsdecode(key), body

    def document(self, kind: Kind | CacheKind, key: str) -> bytes | None:
        """Return one document. It waits for no commit, and still has a file that has been deleted."""
        with self._looking_up:
            query = "SELECT body FROM documents WHERE kind = ? AND key = ?"
            rows = self._lookups.execute(query, (kind, os.fsencode(key))).fetchall()
        return rows[0][0] if rows else None

    def reads(self, stream: str, first: int, most_bytes: int) -> dict[int, bytes]:
        """Return a stream's packed reads from this number on, until they come to so many bytes."""
        found: dict[int, bytes] = {}
        for number, body in stream_log.numbered(self._connection, stream, first):
            found[number], most_bytes = body, most_bytes - len(body)
            if most_bytes <= 0:
                break
        return found

    def commit(self, changes: Changes) -> None:
        """Write all of the changes, or none."""
        with self._connection as connection:
            for (kind, name), body in changes.documents.items():
                if body is None:
                    connection.execute("DELETE FROM documents WHERE kind = ? AND key = ?", (kind, os.fsencode(name)))
                else:
                    connection.execute("REPLACE INTO documents VALUES (?, ?, ?)", (kind, os.fsencode(name), body))
            for stream in changes.logs_removed:
                stream_log.remove(connection, stream)
            for stream, reads in changes.reads.items():
                stream_log.append(connection, stream, reads)
            for run, rows in changes.histories_cut.items():
                history.cut(connection, run, rows)
            for run, chunks in changes.chunks.items():
                history.append(connection, run, chunks)

    def give_back_space(self) -> None:
        """Shrink the file, if much of it is free."""
        free, pages, can_shrink = (
            self._connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("freelist_count", "page_count", "auto_vacuum")
        )
        if free > pages * _FREE_SHARE_KEPT:
            # A file of an earlier release must be rewritten once before it can shrink in place.
            shrink = "PRAGMA incremental_vacuum" if can_shrink else "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
            self._connection.executescript(f"{shrink}; PRAGMA wal_checkpoint(TRUNCATE);")

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """The file as it is now, on a connection that holds up no commit."""
        with closing(_read_only(self.path)) as connection:
            connection.execute("BEGIN")
            yield connection

    def close(self) -> None:
        self._lookups.close()  # first, since only the last connection can tidy the log away
        self._connection.close()
        self._lock.close()

    def refusal(self, fault: str) -> UserError:
        remedy = "restore it, move it away to start afresh, or choose another --state-dir"
        return UserError(f"the state file {self.path} is damaged ({fault}) and was left untouched; {remedy}")

    def _lock_and_open(self) -> None:
        folder = self.path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds model output
            self._lock = (folder / "lock").open("ab")
        except OSError as error:
            raise UserError(
                f"cannot use the state folder {folder}: {error.strerror}; choose one with --state-dir"
            ) from None
        with ExitStack() as on_failure:
            on_failure.enter_context(self._lock)
            self._open(self._migrations, on_failure)
            on_failure.pop_all()
        self._inode = self.path.stat().st_ino

    def _open(self, migrations: Sequence[Migration], on_failure: ExitStack) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another rollwatch is using {self.path.parent}; stop it, or give this one its own --state-dir"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot lock the state folder {self.path.parent}: {error.strerror}; "
                "choose one on a local disk with --state-dir"
            ) from None
        try:
            _keep_private(self.path)
            version = self._inspect(len(migrations))
            self._connection = sqlite3.connect(self.path, check_same_thread=False, timeout=1)
            on_failure.callback(self._connection.close)
            self._connection.executescript(
                "PRAGMA auto_vacuum = INCREMENTAL;" * (not version)
                + "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16000000;"
            )
            self._migrate(migrations[version:], len(migrations))
            self._lookups = _read_only(self.path)
            on_failure.callback(self._lookups.close)
            # The query opens the log and its index, while they are still there.
            self._lookups.executescript("PRAGMA cache_size = 16; SELECT 1 FROM documents LIMIT 0;")
        except (sqlite3.OperationalError, OSError) as error:
            raise UserError(
                f"cannot open the state file {self.path}: {error}; it needs a writable local disk"
            ) from None
        except (sqlite3.DatabaseError, *DAMAGE) as error:
            raise self.refusal(str(error)) from None

    def _migrate(self, migrations: Sequence[Migration], newest: int) -> None:
        """Upgrade the file. The result is verified before it is committed, so a damaged file stays as it was."""
        with self._connection as connection:
            connection.execute("BEGIN")
            for migration in migrations:
                migration(connection)
                connection.execute(f"PRAGMA user_version = {newest}")
            _verify(connection)

    def _inspect(self, newest: int) -> int:
        """The file's version, found without writing to it."""
        with closing(_read_only(self.path)) as connection:
            application, version, verdict, tables = (
                connection.execute(query).fetchone()[0]
                for query in (
                    "PRAGMA application_id",
                    "PRAGMA user_version",
                    "PRAGMA quick_check(1)",
                    "PRAGMA schema_version",
                )
            )
        if application != APPLICATION_ID and (application or version or tables):
            raise self.refusal("it is some other program's database")
        if version > newest:
            raise UserError(
                f"the state file {self.path} has version {version}, and this rollwatch reads up to {newest}; "
                "it was left untouched, so upgrade rollwatch or choose another --state-dir"
            )
        if verdict != "ok":
            raise self.refusal(" ".join(verdict.split()))
        return int(version)

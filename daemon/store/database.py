"""The SQLite file: opening it safely, committing to it, and the lock that keeps a second daemon out."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import DAMAGE, Chunk
from rollwatch.daemon.store.schema import APPLICATION_ID, Kind
from rollwatch.daemon.store.upgrades import UPGRADES, Upgrade
from rollwatch.daemon.store.verify import verify

FILE_NAME = "state.sqlite3"
_PRIVATE = 0o600


@dataclass
class Changes:
    """One transaction. All but the documents are by run."""

    documents: dict[tuple[Kind, str], bytes | None] = field(default_factory=dict)  # None deletes
    entries: dict[str, list[bytes]] = field(default_factory=dict)
    histories_removed: set[str] = field(default_factory=set)
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.documents or self.entries or self.histories_removed or self.chunks)

    def put(self, kind: Kind, key: str, body: bytes | None) -> None:
        """A run's document replaces its journal, and new entries follow it."""
        self.documents[kind, key] = body
        if kind == "run":
            self.entries.pop(key, None)

    def remove_history(self, run: str) -> None:
        self.histories_removed.add(run)
        self.chunks.pop(run, None)

    def extend(self, later: "Changes") -> None:
        for (kind, key), body in later.documents.items():
            self.put(kind, key, body)
        for run in later.histories_removed:
            self.remove_history(run)
        for run, entries in later.entries.items():
            self.entries.setdefault(run, []).extend(entries)
        for run, chunks in later.chunks.items():
            self.chunks.setdefault(run, []).extend(chunks)


def default_state_dir() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rollwatch"


def is_locked(folder: Path) -> bool:
    """Whether a daemon is using this state."""
    try:
        with (folder / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError) as error:
        return isinstance(error, BlockingIOError)
    return False


def peek(folder: Path, kind: Kind, key: str) -> bytes | None:
    """One document of a running daemon's state."""
    with closing(_read_only(folder / FILE_NAME)) as connection:
        query = "SELECT body FROM documents WHERE kind = ? AND key = ?"
        return next((body for (body,) in connection.execute(query, (kind, os.fsencode(key)))), None)


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _keep_private(path: Path) -> None:
    """The user may have made the folder, and left it open. SQLite gives the files that it adds the database's mode."""
    if not path.exists():
        path.touch(_PRIVATE)
    for file in path.parent.glob(f"{path.name}*"):
        with suppress(OSError):  # a file system may have no modes
            file.chmod(file.stat().st_mode & _PRIVATE)


class Database:
    def __init__(self, folder: Path, upgrades: Sequence[Upgrade] = UPGRADES) -> None:
        self.path, self._upgrades = folder / FILE_NAME, upgrades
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
        self.close()
        for stale in self.path.parent.glob(f"{FILE_NAME}-*"):
            stale.unlink()
        copy_path.rename(self.path)
        self._lock_and_open()
        return True

    def documents(self, kind: Kind) -> Iterator[tuple[str, bytes]]:
        for key, body in self._connection.execute("SELECT key, body FROM documents WHERE kind = ?", (kind,)):
            yield os.fsdecode(key), body

    def run(self, key: str) -> tuple[bytes, list[bytes]]:
        """A run's latest document, and the journal entries since."""
        execute, run = self._connection.execute, (os.fsencode(key),)
        (body,) = execute("SELECT body FROM documents WHERE kind = 'run' AND key = ?", run).fetchone()
        return body, [entry for (entry,) in execute("SELECT entry FROM journal WHERE run = ? ORDER BY id", run)]

    def commit(self, changes: Changes) -> None:
        """All of it or none."""
        with self._connection as connection:
            for (kind, name), body in changes.documents.items():
                key = os.fsencode(name)
                if kind == "run":
                    connection.execute("DELETE FROM journal WHERE run = ?", (key,))
                if body is None:
                    connection.execute("DELETE FROM documents WHERE kind = ? AND key = ?", (kind, key))
                else:
                    connection.execute("REPLACE INTO documents VALUES (?, ?, ?)", (kind, key, body))
            rows = ((os.fsencode(run), entry) for run, entries in changes.entries.items() for entry in entries)
            connection.executemany("INSERT INTO journal (run, entry) VALUES (?, ?)", rows)
            for run in changes.histories_removed:
                history.remove(connection, run)
            for run, chunks in changes.chunks.items():
                history.append(connection, run, chunks)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """The file as it is now, on a connection that holds up no commit."""
        with closing(_read_only(self.path)) as connection:
            connection.execute("BEGIN")
            yield connection

    def close(self) -> None:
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
            self._open(self._upgrades, on_failure)
            on_failure.pop_all()
        self._inode = self.path.stat().st_ino

    def _open(self, upgrades: Sequence[Upgrade], on_failure: ExitStack) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another rollwatch is using {self.path.parent}; stop it, or give this one its own --state-dir"
            ) from None
        try:
            _keep_private(self.path)
            version = self._inspect(len(upgrades))
            self._connection = sqlite3.connect(self.path, check_same_thread=False, timeout=1)
            on_failure.callback(self._connection.close)
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16000000;"
            )
            self._upgrade(upgrades[version:], len(upgrades))
        except (sqlite3.OperationalError, OSError) as error:
            raise UserError(
                f"cannot open the state file {self.path}: {error}; it needs a writable local disk"
            ) from None
        except (sqlite3.DatabaseError, *DAMAGE) as error:
            raise self.refusal(str(error)) from None

    def _upgrade(self, upgrades: Sequence[Upgrade], newest: int) -> None:
        """The result is verified before it is committed, so a damaged file stays as it was."""
        with self._connection as connection:
            connection.execute("BEGIN")
            for upgrade in upgrades:
                upgrade(connection)
                connection.execute(f"PRAGMA user_version = {newest}")
            verify(connection)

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

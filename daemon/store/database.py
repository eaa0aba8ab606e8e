"""The SQLite file: its schema, its migrations, and the lock that keeps a second daemon out."""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from rollwatch.daemon.errors import UserError

FILE_NAME = "state.sqlite3"
_APPLICATION_ID = 0x524F4C4C  # "ROLL"

# Script N takes a file from version N to N + 1. Documents are msgpack maps, so adding a field with a default
# needs no script; renaming one, or changing what it means, does.
MIGRATIONS = (
    f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE documents (kind TEXT NOT NULL, key BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (kind, key));
    CREATE TABLE journal (id INTEGER PRIMARY KEY, run BLOB NOT NULL, entry BLOB NOT NULL);
    CREATE INDEX journal_by_run ON journal (run, id);
    """,
)

Kind = Literal["run", "notification", "job", "setting"]
Documents = Mapping[tuple[Kind, str], bytes | None]  # None deletes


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


class Database:
    def __init__(self, folder: Path, migrations: tuple[str, ...] = MIGRATIONS) -> None:
        self.path = folder / FILE_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds model output
            self._lock = (folder / "lock").open("ab")
        except OSError as error:
            raise UserError(
                f"cannot use the state folder {folder}: {error.strerror}; choose one with --state-dir"
            ) from None
        with ExitStack() as on_failure:
            on_failure.enter_context(self._lock)
            self._open(migrations, on_failure)
            on_failure.pop_all()

    def documents(self, kind: Kind) -> Iterator[tuple[str, bytes]]:
        for key, body in self._connection.execute("SELECT key, body FROM documents WHERE kind = ?", (kind,)):
            yield os.fsdecode(key), body

    def run(self, key: str) -> tuple[bytes, list[bytes]] | None:
        """A run's latest snapshot, and the journal entries since."""
        execute, run = self._connection.execute, (os.fsencode(key),)
        snapshot = execute("SELECT body FROM documents WHERE kind = 'run' AND key = ?", run).fetchone()
        entries = execute("SELECT entry FROM journal WHERE run = ? ORDER BY id", run)
        return (snapshot[0], [entry for (entry,) in entries]) if snapshot else None

    def commit(self, documents: Documents, entries: Iterable[tuple[str, bytes]]) -> None:
        """All of it or none. A run's document replaces its journal, and new entries follow it."""
        with self._connection as connection:
            for (kind, name), body in documents.items():
                key = os.fsencode(name)
                if kind == "run":
                    connection.execute("DELETE FROM journal WHERE run = ?", (key,))
                if body is None:
                    connection.execute("DELETE FROM documents WHERE kind = ? AND key = ?", (kind, key))
                else:
                    connection.execute("REPLACE INTO documents VALUES (?, ?, ?)", (kind, key, body))
            rows = ((os.fsencode(run), entry) for run, entry in entries)
            connection.executemany("INSERT INTO journal (run, entry) VALUES (?, ?)", rows)

    def close(self) -> None:
        self._connection.close()
        self._lock.close()

    def refusal(self, fault: str) -> UserError:
        remedy = "restore it, move it away to start afresh, or choose another --state-dir"
        return UserError(f"the state file {self.path} is damaged ({fault}) and was left untouched; {remedy}")

    def _open(self, migrations: tuple[str, ...], on_failure: ExitStack) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another rollwatch is using {self.path.parent}; stop it, or give this one its own --state-dir"
            ) from None
        try:
            version = self._inspect(len(migrations)) if self.path.exists() else 0
            self._connection = sqlite3.connect(self.path, check_same_thread=False, timeout=1)
            on_failure.callback(self._connection.close)
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16000000;"
            )
            for number, script in enumerate(migrations[version:], version + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        except sqlite3.OperationalError as error:
            raise UserError(
                f"cannot open the state file {self.path}: {error}; it needs a writable local disk"
            ) from None
        except sqlite3.DatabaseError as error:
            raise self.refusal(str(error)) from None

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
        if application != _APPLICATION_ID and (application or version or tables):
            raise self.refusal("it is some other program's database")
        if version > newest:
            raise UserError(
                f"the state file {self.path} has version {version}, and this rollwatch reads up to {newest}; "
                "it was left untouched, so upgrade rollwatch or choose another --state-dir"
            )
        if verdict != "ok":
            raise self.refusal(" ".join(verdict.split()))
        return int(version)

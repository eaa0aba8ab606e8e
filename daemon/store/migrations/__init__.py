"""Function N takes a state file from version N to N + 1. They all run in one transaction."""

import sqlite3
from collections.abc import Callable

from rollwatch.daemon.store.migrations import from_1, from_2
from rollwatch.daemon.store.schema import APPLICATION_ID

Migration = Callable[[sqlite3.Connection], None]


def _from_nothing(connection: sqlite3.Connection) -> None:
    for statement in (
        f"PRAGMA application_id = {APPLICATION_ID}",
        "CREATE TABLE documents (kind TEXT NOT NULL, key BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE TABLE journal (id INTEGER PRIMARY KEY, run BLOB NOT NULL, entry BLOB NOT NULL)",
        "CREATE INDEX journal_by_run ON journal (run, id)",
    ):
        connection.execute(statement)


MIGRATIONS: tuple[Migration, ...] = (_from_nothing, from_1.migrate, from_2.migrate)

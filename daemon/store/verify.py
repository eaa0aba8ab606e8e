"""Reads every document and cursor once at start-up, so that damage is met before anything is written."""

import os
import sqlite3

from msgspec import msgpack

from rollwatch.daemon.sources.file import FileCursor
from rollwatch.daemon.sources.file_series import SeriesCursor
from rollwatch.daemon.sources.pipes import JournalCursor, stream_name
from rollwatch.daemon.sources.places import is_series
from rollwatch.daemon.store.schema import STORED, JournalPart, StoredRun, StoredStream


def verify(connection: sqlite3.Connection) -> None:
    """Raises one of `chunks.DAMAGE`."""
    for kind, key, body in connection.execute("SELECT kind, CAST(key AS BLOB), CAST(body AS BLOB) FROM documents"):
        document = msgpack.decode(body, type=STORED[os.fsdecode(key) if kind == "setting" else kind])
        if isinstance(document, StoredRun):
            for stream in document.streams:
                _verify_cursor(stream, stream.cursor)
            for (entry,) in connection.execute("SELECT CAST(entry AS BLOB) FROM journal WHERE run = ?", (key,)):
                for part in msgpack.decode(entry, type=list[JournalPart]):
                    _verify_cursor(document.streams[part.stream], part.cursor)


def _verify_cursor(stream: StoredStream, cursor: bytes | None) -> None:
    if cursor:
        path = os.fsdecode(stream.path)
        msgpack.decode(
            cursor, type=JournalCursor if stream_name(path) else SeriesCursor if is_series(path) else FileCursor
        )

"""The table of history chunks: adding to it, keeping it compact, and reading one run's history back."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from rollwatch.daemon.store.chunks import DAMAGE, FULL_CELLS, FULL_ROWS, Chunk, pack, unpack
from rollwatch.processors.history.entries import Column, Entry, Span, Table, folded

if TYPE_CHECKING:
    from rollwatch.daemon.store.columns import ColumnReader

TABLE = (
    """CREATE TABLE history (
        id INTEGER PRIMARY KEY, run TEXT NOT NULL, "table" TEXT NOT NULL, attempt INTEGER NOT NULL,
        first_number INTEGER NOT NULL, last_number INTEGER NOT NULL, first_step INTEGER NOT NULL,
        last_step INTEGER NOT NULL, rows INTEGER NOT NULL, cells INTEGER NOT NULL,
        directory BLOB NOT NULL, data BLOB NOT NULL
    )""",
    'CREATE INDEX history_by_table ON history (run, "table")',
)
_SMALL_CHUNKS = 8  # a live run adds a chunk of one row at each step, and this many are merged
_COLUMNS = ", ".join(f'"{name}"' for name in Chunk.__struct_fields__)
_INSERT = f"INSERT INTO history (run, {_COLUMNS}) VALUES (?{', ?' * len(Chunk.__struct_fields__)})"
_HEAD = _COLUMNS.replace('"directory", "data"', "x'', x''")  # a chunk's body is fetched only if it is needed


def append(connection: sqlite3.Connection, run: str, chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        connection.execute(_INSERT, (run, *astuple(chunk)))
        if chunk.rows < FULL_ROWS:
            with suppress(*DAMAGE):  # whoever reads that chunk is told, and the run goes on being saved
                _merge_small_chunks(connection, run, chunk)


def cut(connection: sqlite3.Connection, run: str, rows: Mapping[Table, int]) -> None:
    """Leave each of a run's tables only so many rows."""
    query = 'SELECT id, "table", first_number, last_number FROM history WHERE run = ?'
    for id_, table, first, last in connection.execute(query, (run,)).fetchall():
        if last > (most := rows.get(table, 0)):
            kept = [one for one in unpack(_chunk(connection, id_)) if one.number <= most] if first <= most else []
            connection.execute("DELETE FROM history WHERE id = ?", (id_,))
            connection.executemany(_INSERT, [(run, *astuple(chunk)) for chunk in pack(kept)])


def temporary_database() -> sqlite3.Connection:
    """Open a history for a one-off command. SQLite moves it to a nameless file when it outgrows its cache."""
    connection = sqlite3.connect("")
    connection.executescript("PRAGMA journal_mode = OFF;" + ";".join(TABLE))
    return connection


def _merge_small_chunks(connection: sqlite3.Connection, run: str, latest: Chunk) -> None:
    """Merge the newest small chunks. Each joins only about as many rows as it holds, so few are rewritten often."""
    query = 'SELECT id, rows, cells, attempt FROM history WHERE run = ? AND "table" = ? ORDER BY id DESC LIMIT ?'
    ids: list[int] = []
    rows_so_far = 0
    for id_, rows, cells, attempt in connection.execute(query, (run, latest.table, 4 * _SMALL_CHUNKS)).fetchall():
        is_full = rows >= FULL_ROWS or cells >= FULL_CELLS
        if is_full or attempt != latest.attempt or (ids and rows > _SMALL_CHUNKS // 4 * rows_so_far + 1):
            break
        ids.append(id_)
        rows_so_far += rows
    if len(ids) >= _SMALL_CHUNKS or (len(ids) > 1 and rows_so_far >= FULL_ROWS):
        entries = [entry for id_ in reversed(ids) for entry in unpack(_chunk(connection, id_))]
        connection.executemany("DELETE FROM history WHERE id = ?", [(id_,) for id_ in ids])
        connection.executemany(_INSERT, [(run, *astuple(chunk)) for chunk in pack(entries)])


def _chunk(connection: sqlite3.Connection, id_: int) -> Chunk:
    return Chunk(*connection.execute(f"SELECT {_COLUMNS} FROM history WHERE id = ?", (id_,)).fetchone())


def _part_of_data(connection: sqlite3.Connection, id_: int, span: slice) -> bytes:
    with connection.blobopen("history", "data", id_, readonly=True) as data:
        data.seek(span.start)
        return data.read(span.stop - span.start)


class StoredHistory:
    """One run's history. `unsaved` are chunks that a full disk has kept out of the table so far."""

    def __init__(self, connection: sqlite3.Connection, run: str, unsaved: Sequence[Chunk] = ()) -> None:
        self._connection = connection
        query = f"SELECT id, {_HEAD} FROM history WHERE run = ? ORDER BY id"
        self._chunks = [(id_, Chunk(*head)) for id_, *head in connection.execute(query, (run,))]
        self._chunks += [(None, chunk) for chunk in unsaved]
        self._column_readers: dict[int, ColumnReader] = {}

    def count(self, table: Table) -> int:
        return max((head.last_number for _, head in self._chunks if head.table == table), default=0)

    def spans(self) -> list[Span]:
        return [Span(head.attempt, head.first_step, head.last_step) for _, head in self._chunks]

    def rows(self, table: Table, numbers: Iterable[int] | None = None) -> Iterator[Entry]:
        wanted = None if numbers is None else sorted(numbers)
        chunks = [(id_, head) for id_, head in self._chunks if head.table == table and _holds_any(head, wanted)]
        wanted_set = None if wanted is None else set(wanted)
        # A row is whole once no later chunk reaches back to it.
        reaches = [head.first_number for _, head in chunks[1:]]
        for place in reversed(range(len(reaches) - 1)):
            reaches[place] = min(reaches[place], reaches[place + 1])
        held: list[Entry] = []
        for (id_, head), reach in zip(chunks, [*reaches, None], strict=False):
            held = folded([*held, *unpack(self._whole(id_, head), wanted_set)])
            yield from (row for row in held if reach is None or row.number < reach)
            held = [row for row in held if reach is not None and row.number >= reach]

    def rows_between(self, attempt: int, steps: range) -> list[Entry]:
        entries: dict[Table, list[Entry]] = {}
        for id_, head in self._chunks:
            if head.attempt == attempt and _overlaps(head, steps):
                entries.setdefault(head.table, []).extend(
                    one for one in unpack(self._whole(id_, head)) if one.step in steps
                )
        return [row for table in entries.values() for row in folded(table)]

    def columns(self, name: str, *, is_signal: bool, steps: range | None = None) -> Iterator[Column]:
        places = (place for place, (_, head) in enumerate(self._chunks) if steps is None or _overlaps(head, steps))
        return filter(None, (self._column_reader(place).read(name, is_signal=is_signal) for place in places))

    def _column_reader(self, place: int) -> "ColumnReader":
        if place not in self._column_readers:
            from rollwatch.daemon.store.columns import ColumnReader  # numpy costs memory that many daemons never need

            id_, head = self._chunks[place]
            if id_ is not None:
                query = "SELECT directory FROM history WHERE id = ?"
                head = replace(head, directory=self._connection.execute(query, (id_,)).fetchone()[0])
            read_data = head.data.__getitem__ if id_ is None else partial(_part_of_data, self._connection, id_)
            self._column_readers[place] = ColumnReader(head, read_data)
        return self._column_readers[place]

    def _whole(self, id_: int | None, head: Chunk) -> Chunk:
        return head if id_ is None else _chunk(self._connection, id_)


def _holds_any(head: Chunk, wanted: list[int] | None) -> bool:
    return wanted is None or bisect_left(wanted, head.first_number) < bisect_left(wanted, head.last_number + 1)


def _overlaps(head: Chunk, steps: range) -> bool:
    return head.first_step < steps.stop and head.last_step >= steps.start

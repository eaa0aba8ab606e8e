"""History entries as compressed columns. A chunk is some rows of one table in one attempt.

`data` is the columns end to end, and `directory` says where each lies, so one key is read without the others.
A column is msgpack, which keeps None, NaN and infinity apart, and is deflated unless that gains little.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from msgspec import DecodeError, Struct, msgpack

from rollwatch.processors.history.entries import Entry, Table, folded

FULL_ROWS = 512
FULL_CELLS = 2**16
_WORTH_DEFLATING_BYTES = 200
_WORTH_INFLATING_SHARE = 0.75
_ZLIB_HEADER = b"\x78"  # no column begins with it, since each is a msgpack array
DAMAGE = (zlib.error, DecodeError, ValueError, LookupError)  # what reading a damaged chunk can raise


class Chunk(Struct, frozen=True):
    """A row of the history table."""

    table: Table
    attempt: int
    first_number: int
    last_number: int
    first_step: int
    last_step: int
    rows: int
    cells: int
    directory: bytes
    data: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.directory) + len(self.data)


class ChunkDirectory(Struct, array_like=True):
    numbers: list[int]  # each as its difference from the one before, like `steps`
    steps: list[int]
    fields: dict[str, int]  # each key's column
    signals: dict[str, int]
    ends: list[int]  # where each column ends in `data`

    def span(self, index: int) -> slice:
        return slice(self.ends[index - 1] if index else 0, self.ends[index])


class ChunkColumn(Struct, array_like=True):
    places: list[int] | None  # the rows that have a value, as differences; None if all do
    values: list[Any]


_decode_directory = msgpack.Decoder(ChunkDirectory).decode
decode_column = msgpack.Decoder(ChunkColumn).decode


def pack(entries: Iterable[Entry]) -> list[Chunk]:
    groups: dict[tuple[Table, int], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.table, entry.attempt), []).append(entry)
    return [_chunk(rows) for group in groups.values() for rows in _in_pieces(folded(group))]


def unpack(chunk: Chunk, wanted: set[int] | None = None) -> list[Entry]:
    """The chunk's entries, or those with the wanted numbers."""
    directory = directory_of(chunk)
    entries = {
        place: Entry(chunk.table, number, chunk.attempt, step, {}, {})
        for place, (number, step) in enumerate(
            zip(accumulate(directory.numbers), accumulate(directory.steps), strict=True)
        )
        if wanted is None or number in wanted
    }
    for part, columns in ("fields", directory.fields), ("signals", directory.signals):
        rows = {place: getattr(entry, part) for place, entry in entries.items()}
        for name, index in columns.items() if rows else ():
            column = decode_column(inflated(chunk.data[directory.span(index)]))
            values: Any = column.values
            if column.places is not None:
                values = dict(zip(accumulate(column.places), column.values, strict=True))
            for place in rows if column.places is None else rows.keys() & values.keys():
                rows[place][name] = values[place]
    return list(entries.values())


def directory_of(chunk: Chunk) -> ChunkDirectory:
    return _decode_directory(inflated(chunk.directory))


def _in_pieces(rows: list[Entry]) -> Iterator[list[Entry]]:
    start = cells = 0
    for end, row in enumerate(rows, 1):
        cells += len(row.fields) + len(row.signals)
        if end - start == FULL_ROWS or cells >= FULL_CELLS or end == len(rows):
            yield rows[start:end]
            start, cells = end, 0


def _chunk(rows: list[Entry]) -> Chunk:
    encoded: dict[bytes, int] = {}  # most signals are some key's values under another name, and share its column

    def indexes(mappings: list[dict[str, Any]]) -> dict[str, int]:
        return {name: encoded.setdefault(msgpack.encode(column), len(encoded)) for name, column in _columns(mappings)}

    fields, signals = indexes([row.fields for row in rows]), indexes([row.signals for row in rows])
    columns, numbers, steps = list(map(_deflated, encoded)), [row.number for row in rows], [row.step for row in rows]
    directory = ChunkDirectory(
        _differences(numbers), _differences(steps), fields, signals, list(accumulate(map(len, columns)))
    )
    return Chunk(
        table=rows[0].table,
        attempt=rows[0].attempt,
        first_number=numbers[0],
        last_number=numbers[-1],
        first_step=min(steps),
        last_step=max(steps),
        rows=len(rows),
        cells=sum(len(row.fields) + len(row.signals) for row in rows),
        directory=_deflated(msgpack.encode(directory)),
        data=b"".join(columns),
    )


def _columns(rows: list[dict[str, Any]]) -> Iterator[tuple[str, ChunkColumn]]:
    names = list(rows[0])
    if all(list(row) == names for row in rows):
        for name, values in zip(names, zip(*map(dict.values, rows), strict=True), strict=True):
            yield name, ChunkColumn(None, list(values))
        return
    by_name: dict[str, dict[int, Any]] = {}
    for place, row in enumerate(rows):
        for name, value in row.items():
            by_name.setdefault(name, {})[place] = value
    for name, cells in by_name.items():
        yield name, ChunkColumn(None if len(cells) == len(rows) else _differences(list(cells)), list(cells.values()))


def _differences(values: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *values])]


def _deflated(data: bytes) -> bytes:
    deflated = zlib.compress(data, 1) if len(data) >= _WORTH_DEFLATING_BYTES else data
    return deflated if len(deflated) < _WORTH_INFLATING_SHARE * len(data) else data


def inflated(data: bytes) -> bytes:
    return zlib.decompress(data) if data.startswith(_ZLIB_HEADER) else data

"""History entries as compressed columns. A chunk is some rows of one table in one attempt.

`data` is the columns end to end, and `directory` says where each lies, so one key is read without the others.
A column is msgpack, which keeps None, NaN and infinity apart, and is deflated unless that gains little.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from msgspec import DecodeError, Struct, msgpack

from rollwatch.processors.batch import columns_of, rows_of
from rollwatch.processors.history.entries import Entries, Entry, Table, folded

FULL_ROWS = 512
FULL_CELLS = 2**16
_ROWS_PACKED_AT_ONCE = 4 * FULL_ROWS
_WORTH_DEFLATING_BYTES = 200
_SAMPLED_EVERY_BYTES = 2**16
_SAMPLE_BYTES, _MOST_VALUES_OF_A_BYTE = 256, 120  # so many random bytes have about 160 values, and text under 60
_EVERY_BYTE = bytes(range(256))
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


class Packer:
    """Gathers entries, and packs them once there are enough to fill some chunks. So no one call takes long."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self._entries: list[Entry | Entries] = []
        self._rows = self._cells = 0

    def add(self, entries: list[Entry | Entries]) -> None:
        self._entries += entries
        for one in entries:
            rows = len(one.steps) if isinstance(one, Entries) else 1
            self._rows, self._cells = self._rows + rows, self._cells + rows * len(one.fields)
        # Wide rows are packed sooner, while their values are still in the processor's cache.
        if self._rows >= _ROWS_PACKED_AT_ONCE or self._cells >= FULL_CELLS:
            self.chunks = self.take()

    def take(self) -> list[Chunk]:
        """Return all that has been added, and forget it."""
        chunks, self.chunks, self._entries = self.chunks + pack(self._entries), [], []
        self._rows = self._cells = 0
        return chunks


def pack(entries: Iterable[Entry | Entries]) -> list[Chunk]:
    groups: dict[tuple[Table, int], list[Entry | Entries]] = {}
    for entry in entries:
        groups.setdefault((entry.table, entry.attempt), []).append(entry)
    chunks: list[Chunk] = []
    for group in groups.values():
        if Entries in map(type, group) and (batch := _as_one_batch(group)):
            chunks += _chunks_of_batch(batch)
        else:
            rows = (row for one in group for row in (one.one_by_one() if isinstance(one, Entries) else [one]))
            chunks += map(_chunk_of_rows, _in_pieces(folded(rows)))
    return chunks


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
        decoded = {
            name: decode_column(inflated(chunk.data[directory.span(index)])) for name, index in columns.items() if rows
        }
        if wanted is None and all(column.places is None for column in decoded.values()):
            whole_rows = rows_of({name: column.values for name, column in decoded.items()}, len(rows))
            for entry, row in zip(entries.values(), whole_rows, strict=True):
                setattr(entry, part, row)
            continue
        for name, column in decoded.items():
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


def _as_one_batch(group: list[Entry | Entries]) -> Entries | None:
    """Join entries that are all new rows with the same keys."""
    first = group[0]
    batch = Entries(
        first.table,
        first.number,
        first.attempt,
        [],
        {key: [] for key in first.fields},
        {name: [] for name in first.signals},
    )
    for one in group:
        if one.number != batch.number + len(batch.steps) or (one.fields.keys(), one.signals.keys()) != (
            first.fields.keys(),
            first.signals.keys(),
        ):
            return None
        grow: Any = list.extend if isinstance(one, Entries) else list.append
        grow(batch.steps, one.steps if isinstance(one, Entries) else one.step)
        for columns, new in (batch.fields, one.fields), (batch.signals, one.signals):
            for name, values in new.items():
                grow(columns[name], values)
    return batch


def _chunks_of_batch(batch: Entries) -> Iterator[Chunk]:
    full_chunks = len(batch.steps) * (len(batch.fields) + len(batch.signals)) // FULL_CELLS
    size = min(FULL_ROWS, math.ceil(len(batch.steps) / max(full_chunks, 1)))  # they share the cells that are left over
    for start in range(0, len(batch.steps), size):
        steps, rows = batch.steps[start : start + size], slice(start, start + size)
        fields, signals = (
            {name: ChunkColumn(None, values[rows]) for name, values in one.items()}
            for one in (batch.fields, batch.signals)
        )
        numbers = list(range(batch.number + start, batch.number + start + len(steps)))
        yield _chunk(batch, numbers, steps, fields, signals)


def _chunk_of_rows(rows: list[Entry]) -> Chunk:
    fields, signals = _columns([row.fields for row in rows]), _columns([row.signals for row in rows])
    return _chunk(rows[0], [row.number for row in rows], [row.step for row in rows], fields, signals)


def _chunk(
    first: Entry | Entries,
    numbers: list[int],
    steps: list[int],
    fields: dict[str, ChunkColumn],
    signals: dict[str, ChunkColumn],
) -> Chunk:
    encoded: dict[bytes, int] = {}  # most signals are some key's values under another name, and share its column
    field_places, signal_places = (
        {name: encoded.setdefault(msgpack.encode(column), len(encoded)) for name, column in columns.items()}
        for columns in (fields, signals)
    )
    columns = list(map(deflated, encoded))
    ends = list(accumulate(map(len, columns)))
    directory = ChunkDirectory(_differences(numbers), _differences(steps), field_places, signal_places, ends)
    return Chunk(
        table=first.table,
        attempt=first.attempt,
        first_number=numbers[0],
        last_number=numbers[-1],
        first_step=min(steps),
        last_step=max(steps),
        rows=len(steps),
        cells=sum(len(column.values) for column in (*fields.values(), *signals.values())),
        directory=deflated(msgpack.encode(directory)),
        data=b"".join(columns),
    )


def _columns(rows: list[dict[str, Any]]) -> dict[str, ChunkColumn]:
    names = list(rows[0])
    if all(list(row) == names for row in rows):
        return {name: ChunkColumn(None, values) for name, values in columns_of(rows).items()}
    by_name: dict[str, dict[int, Any]] = {}
    for place, row in enumerate(rows):
        for name, value in row.items():
            by_name.setdefault(name, {})[place] = value
    return {
        name: ChunkColumn(None if len(cells) == len(rows) else _differences(list(cells)), list(cells.values()))
        for name, cells in by_name.items()
    }


def _differences(values: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *values])]


def deflated(data: bytes) -> bytes:
    """Deflate msgpack, unless that gains little. Measured floats hardly shrink, which a sample of their bytes shows."""
    starts = range(len(data) // 2 % _SAMPLED_EVERY_BYTES, len(data), _SAMPLED_EVERY_BYTES)
    look_random = (_distinct_bytes(data[start : start + _SAMPLE_BYTES]) > _MOST_VALUES_OF_A_BYTE for start in starts)
    if len(data) < _WORTH_DEFLATING_BYTES or all(look_random):
        return data
    packed = zlib.compress(data, 1)
    return packed if len(packed) < _WORTH_INFLATING_SHARE * len(data) else data


def _distinct_bytes(sample: bytes) -> int:
    return len(_EVERY_BYTE) - len(_EVERY_BYTE.translate(None, sample))  # a set takes ten times as long


def inflated(data: bytes) -> bytes:
    return zlib.decompress(data) if data.startswith(_ZLIB_HEADER) else data

"""Reads single columns of a chunk as arrays. A chart asks for several, so the chunk's directory is read once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwatch.daemon.store.chunks import Chunk, decode_column, directory_of, inflated
from rollwatch.processors.history.entries import Column

_PACKED_FLOAT = np.dtype([("tag", "u1"), ("value", ">f8")])
_FLOAT_TAG = b"\xcb"
_OF_EVERY_ROW = b"\x92\xc0\xdc"  # in msgpack: a pair, no places, and an array with a length of two bytes


class ColumnReader:
    def __init__(self, head: Chunk, read_data: Callable[[slice], bytes]) -> None:
        """The head needs its directory, but not its data."""
        self._head, self._read_data, self._directory = head, read_data, directory_of(head)
        axes = self._directory.numbers, self._directory.steps
        self._numbers, self._steps = (np.array(differences, np.int64).cumsum() for differences in axes)
        self._directory.numbers, self._directory.steps = [], []

    def read(self, name: str, *, is_signal: bool) -> Column | None:
        head, directory = self._head, self._directory
        if (index := (directory.signals if is_signal else directory.fields).get(name)) is None:
            return None
        packed = inflated(self._read_data(directory.span(index)))
        if (floats := _as_floats(packed, len(self._steps))) is not None:
            return Column(head.table, head.attempt, self._numbers, self._steps, floats)
        column = decode_column(packed)
        places = slice(None) if column.places is None else np.cumsum(column.places, dtype=int)
        return Column(head.table, head.attempt, self._numbers[places], self._steps[places], column.values)


def _as_floats(packed: bytes, rows: int) -> NDArray[Any] | None:
    """Read a column of floats in place. Most have one in every row, and msgpack lays those out as an array does."""
    heading = _OF_EVERY_ROW + rows.to_bytes(2)
    is_all_floats = packed.startswith(heading) and packed[len(heading) :: _PACKED_FLOAT.itemsize] == _FLOAT_TAG * rows
    return np.frombuffer(packed, _PACKED_FLOAT, rows, len(heading))["value"] if is_all_floats else None

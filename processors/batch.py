"""A batch: consecutive rows that have the same keys, held as columns. A live line is a batch of one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]
# An array only if every value is a float. A list may hold anything, and so keeps an int, a None and a text as they are.
Column = Floats | list[Any]


class Batch:
    """Named columns of one length. Neither it nor its columns are changed once it has been handed on."""

    __slots__ = ("columns", "size")

    def __init__(self, columns: dict[str, Column], size: int) -> None:
        self.columns, self.size = columns, size

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Batch":
        """Turn rows that all have the same keys into columns."""
        return cls({key: as_column([row[key] for row in rows]) for key in rows[0]}, len(rows))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch({key: column[rows] for key, column in self.columns.items()}, len(range(self.size)[rows]))

    def row(self, number: int) -> dict[str, Any]:
        """Return one row, in plain Python values."""
        return {key: one[number] if isinstance(one, list) else one.item(number) for key, one in self.columns.items()}

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield every row, in plain Python values."""
        columns = [one if isinstance(one, list) else one.tolist() for one in self.columns.values()]
        for number in range(self.size):
            yield {key: column[number] for key, column in zip(self.columns, columns, strict=True)}


def as_column(values: list[Any]) -> Column:
    """Return the values as an array if there are several and all are floats, and otherwise as they are."""
    return np.array(values) if len(values) > 1 and set(map(type, values)) == {float} else values

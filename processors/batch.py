"""A batch is consecutive rows with the same keys, held as columns. It is never changed once it has been handed on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Columns = dict[str, list[Any]]


def columns_of(rows: Sequence[dict[str, Any]]) -> Columns:
    """Turn rows into columns. They must all have the same keys, in the same order."""
    return dict(zip(rows[0], map(list, zip(*map(dict.values, rows), strict=True)), strict=True))


def rows_of(columns: Mapping[str, list[Any]], size: int) -> Iterator[dict[str, Any]]:
    rows = zip(*columns.values(), strict=True) if columns else [()] * size
    return (dict(zip(columns, values, strict=True)) for values in rows)


def row_of(columns: Mapping[str, list[Any]], number: int) -> dict[str, Any]:
    return {key: column[number] for key, column in columns.items()}

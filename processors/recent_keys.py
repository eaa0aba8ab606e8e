"""The latest values of every logged key, packed, so that an alert can say what else moved."""

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from rollwatch.processors.batch import Columns
from rollwatch.processors.events import Fields

RECORDS = 48
_MOST_KEYS = 400


class RecentKeys(Struct):
    keys: list[str] = []
    steps: list[int] = []
    rows: list[bytes] = []  # an early one lacks the keys that came later

    def add(self, step: int, fields: Fields) -> None:
        self.steps.append(step)
        self.rows.append(self._packed(fields))
        if len(self.steps) > RECORDS:
            del self.steps[0], self.rows[0]

    def add_batch(self, steps: list[int], fields: Columns, start: int, stop: int) -> None:
        """Add a batch's rows from `start` to `stop`. Their keys must have been seen."""
        start, absent = max(start, stop - RECORDS), [math.nan] * RECORDS
        columns = (fields[key][start:stop] if key in fields else absent for key in self.keys)
        self.steps += steps[start:stop]
        self.rows += map(_as_floats, islice(zip(*columns, strict=False), stop - start))
        del self.steps[:-RECORDS], self.rows[:-RECORDS]

    def amend(self, step: int, fields: Fields) -> None:
        if step in self.steps:
            place = self.steps.index(step)
            self.rows[place] = self._packed(dict(zip(self.keys, array("f", self.rows[place]), strict=False)) | fields)

    def curves(self) -> Iterator[tuple[str, list[int], list[float]]]:
        """Yield each key with the steps at which it was a finite number, and those numbers."""
        rows = [array("f", row) for row in self.rows]
        for place, key in enumerate(self.keys):
            known = [n for n, row in enumerate(rows) if place < len(row) and math.isfinite(row[place])]
            yield key, [self.steps[n] for n in known], [rows[n][place] for n in known]

    def _packed(self, fields: Fields) -> bytes:
        if (keys := list(fields)) != self.keys and len(self.keys) < _MOST_KEYS:
            self.keys = list(dict.fromkeys([*self.keys, *keys]))[:_MOST_KEYS]
        return _as_floats(tuple(fields.values() if keys == self.keys else map(fields.get, self.keys)))


def _as_floats(values: Sequence[Any]) -> bytes:
    try:
        return struct.pack(f"{len(values)}f", *values)  # several times as quick as an array
    except (struct.error, OverflowError):
        return array("f", [one if type(one) is float else math.nan for one in values]).tobytes()

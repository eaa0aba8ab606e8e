"""A table of samples that W&B has saved: `{"columns": [...], "data": [[...]]}`, on one line."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.files.rollouts import Batches
from rollwatch.daemon.formats.files.samples import sample_keys, samples_in
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Item

_NUMBERED = lazy.pattern(r"(.+)_(\d{1,4})")  # verl has a row for each validation, and columns for each of its samples
_STEP_IN_ITS_NAME = lazy.pattern(r"_(\d{1,12})_[0-9a-f]{8,}\.table\.json")


class _Table(Struct):
    columns: list[str]
    data: list[list[Any]]


class WandbTable(Struct):
    batches: Batches = field(default_factory=Batches)
    given_through: int = -1  # a later file may repeat every earlier row
    file_name: str = ""

    def open(self, line: str) -> Said:
        if not line.startswith('{"columns":'):
            return None
        try:
            table = msgspec.convert(mappings.parse(line), _Table)
        except msgspec.ValidationError:
            return None
        items, given_through = list[Item](), self.given_through
        for row, is_wide in self._rows_of(table):
            if (keys := sample_keys(tuple(row))) is None:
                continue
            for sample in samples_in(row, keys):
                if sample.step is None or sample.step > given_through:
                    # A table holds a few samples of each step, and the run's own file has its figures.
                    quoted = replace(keys, is_beside_a_step=True)
                    items += self.batches.add(replace(sample, is_validation=True) if is_wide else sample, quoted)
                    self.given_through = max(self.given_through, -1 if sample.step is None else sample.step)
        return [*items, *self.batches.close()]

    def read(self, line: str) -> Said:
        return ()

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        return ()

    def _rows_of(self, table: _Table) -> Iterator[tuple[dict[str, Any], bool]]:
        named = _STEP_IN_ITS_NAME.search(self.file_name)
        for cells in table.data:
            row = dict(zip(table.columns[: mappings.MAX_KEYS], cells, strict=False))
            if named and "step" not in row:
                row["step"] = int(named[1])
            numbered: dict[str, dict[str, Any]] = {}
            for key, cell in row.items():
                if found := _NUMBERED.fullmatch(key):
                    numbered.setdefault(found[2], {"step": row.get("step")})[found[1]] = cell
            is_wide = sample_keys(tuple(row)) is None
            yield from ((one, is_wide) for one in (numbered.values() if is_wide else [row]))

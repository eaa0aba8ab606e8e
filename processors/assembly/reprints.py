"""A launcher may print a log's last lines again. They are no restart, and nothing in them is news but an error."""

from msgspec import Struct

from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.assembly.records import AttemptRecords


class Reprinting(Struct):
    stream: int
    lines: int  # at most
    rows: int = 0
    step: int = -1

    def takes(self, row: Row, step: int | None, records: AttemptRecords) -> bool:
        """Whether a training row is the next of the reprint. If not, the reprint is over."""
        lately, epoch = records.recent[-self.lines :], as_number(row.fields.get("epoch"))
        self.rows += 1
        if step is None:
            return self.rows <= self.lines and any(one.epoch == epoch for one in lately)
        is_in_order, self.step = step >= self.step, step
        return self.rows <= self.lines and is_in_order and any(one.step == step for one in lately)

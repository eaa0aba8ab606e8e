"""What a run keeps of the keys that its owner has asked for, in a check or for export. It is apart from the signals."""

from typing import Literal

from msgspec import Struct, field

from rollwatch.processors.history.entries import Table
from rollwatch.processors.windows.series import Series

Direction = Literal["fall", "rise"]


class CheckedKey(Struct):
    series: Series = field(default_factory=Series)
    trends: dict[Direction, Series] = {}  # the same values, for the change test in each direction that is asked for
    table: Table | None = None  # where its latest value came from; None until it has had one, in any attempt
    heard_at: int = 0  # how many records this attempt had by then
    has_missed_rows: bool = False  # it was first asked for when the run was under way


class KeySet(Struct):
    checked: dict[str, CheckedKey] = {}
    exported: dict[str, tuple[int, float]] = {}  # the latest step and value

    def begin_attempt(self) -> None:
        self.exported.clear()
        for key in self.checked.values():
            key.series, key.heard_at = key.series.next_attempt(), 0
            key.trends = {direction: series.next_attempt() for direction, series in key.trends.items()}

"""How often each kind of error line has been printed, record by record."""

from msgspec import Struct

from rollwatch.processors import lazy, limits
from rollwatch.processors.statistics.series import Series

_MOST_KINDS = 32
_KIND_CHARS = 60
_WHAT_VARIES = lazy.pattern(r"""'[^']*+'|"[^"]*+"|\b\w*\d\w*+""")


def kind_of(text: str) -> str:
    """Return what a line has in common with its repeats."""
    return _WHAT_VARIES.sub("#", text)[:_KIND_CHARS]


class Tally(Struct):
    text: str  # of the latest such line
    counts: dict[int, int] = {}  # by the number of the attempt's record that followed them, from 0

    def series(self, records: int, step: int, cadence: int) -> Series:
        """Return the count before each of the latest records, of which the last is at `step`."""
        numbers = range(max(records - limits.WINDOW_VALUES, 0), records)
        steps = [step - cadence * (records - 1 - number) for number in numbers]
        return Series([float(self.counts.get(number, 0)) for number in numbers], steps, count=len(steps))


class Complaints(Struct):
    tallies: dict[str, Tally] = {}  # the one that was printed last comes last
    are_new: bool = False  # since the latest record

    def add(self, text: str, count: int, records: int) -> None:
        tally = self.tallies.pop(kind := kind_of(text), None) or Tally(text)
        tally.text, tally.counts[records] = text, tally.counts.get(records, 0) + count
        self.tallies[kind], self.are_new = tally, True
        if len(tally.counts) > limits.WINDOW_VALUES:
            del tally.counts[next(iter(tally.counts))]
        if len(self.tallies) > _MOST_KINDS:
            del self.tallies[min(list(self.tallies)[:-1], key=lambda one: sum(self.tallies[one].counts.values()))]

"""The streak test: has something happened more times in a row than the run's own rate of it explains?"""

import math
from collections.abc import Callable

from msgspec import Struct

from rollwatch.processors.statistics.series import Series

TWICE = 2  # one odd batch proves nothing
FEW = 3  # values in a row; under this, a dip or a spike is a few odd batches
CHANCE = 1e-6  # a run of a thousand records has a thousand tries, and one run in a thousand may be unlucky
KNOWN_PAST = 10  # fewer earlier values than this give no rate worth trusting
_RECENT_PAST = 30


def trailing(series: Series, holds: Callable[[float], bool]) -> int:
    """How many of the latest values in a row satisfy `holds`."""
    for length, value in enumerate(reversed(series.values)):
        if not holds(value):
            return length
    return len(series.values)


class Streak(Struct, frozen=True):
    length: int
    past: int  # values before it
    rate: float  # of the same event among them
    onset_step: int

    @classmethod
    def of(cls, series: Series, holds: Callable[[float], bool]) -> "Streak":
        length = trailing(series, holds)
        earlier = list(map(holds, series.values[: len(series.values) - length]))
        if not any(earlier):
            # A clean past says more when each of its records stands for several steps.
            rate = rate_of(0, len(earlier) * series.steps_per_record())
        else:
            # The recent rate counts as well, because runs change: ties grow common as a task is learned.
            spans = (earlier, earlier[-_RECENT_PAST:]) if any(earlier[-_RECENT_PAST:]) else (earlier,)
            rate = max(rate_of(sum(span), len(span)) for span in spans)
        return cls(length, len(earlier), rate, series.step_of(length))

    @property
    def is_from_the_start(self) -> bool:
        return self.past < KNOWN_PAST

    def is_unlikely(self, chance: float = CHANCE) -> bool:
        is_known = self.past >= KNOWN_PAST or (self.past >= KNOWN_PAST // 2 and self.length > KNOWN_PAST)
        return is_known and self.rate**self.length <= chance


def rate_of(events: int, trials: int) -> float:
    """Return a rate that is high by one standard error, and never 0: what has not happened yet still can."""
    rate = (events + 1) / (trials + 2)
    return min(rate + math.sqrt(rate * (1 - rate) / (trials + 2)), 1.0)

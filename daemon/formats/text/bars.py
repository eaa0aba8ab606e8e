"""Progress bars, and from them the step of a record that does not print one.

A Trainer's dicts go to stdout and its bar to stderr, so the nearest bar can be many steps ahead. But the bar
is wiped and redrawn for each dict that is written, however late that dict arrives: those redraws give the steps.
"""

import re
from typing import final

from msgspec import Struct

from rollwatch.processors.events import Busy, Event, Progress, Started

_BAR = re.compile(
    r"""(?P<title>|[^|%'"{]{1,100}?)\ *+\d++%\|[^|]*+\|\ *+(?:(?P<done>\d{1,12}+)/(?P<total>\d{1,12}+)|\S+)
    \ \[[^],]*+(?:,\ *+(?P<rate>\d{1,9}+\.\d++)(?P<unit>s/it|it/s))?[^]]*+\]""",
    re.VERBOSE,
)
_TRAINING_TITLES = frozenset({"Training Progress:", "Train:", "Training:", "Steps:"})
_MOST_PENDING = 10_000
_BUSY = Busy()


@final
class Frame(Struct, frozen=True, gc=False):
    """One drawing of a progress bar."""

    text: str
    title: str
    done: int
    total: int | None  # None for a bar that counts something other than steps, such as bytes
    step_seconds: float | None


def parse_frame(line: str) -> Frame | None:
    if (match := _BAR.match(line)) is None:
        return None
    title, done, total, rate, unit = match.groups()
    seconds = float(rate) if rate else None
    if seconds is not None and unit == "it/s":
        seconds = 1 / seconds if seconds > 1e-9 else None
    return Frame(match[0], title, int(done or 0), int(total) if total else None, seconds)


class StepTracker(Struct):
    total: int | None = None  # of the bar that we take for the training bar
    bar: int = 0
    titled: bool = False
    released: bool = False  # its process has died, so any new bar may be a new attempt's
    other_bar: str = ""
    wiped: bool = False
    logged_steps: list[int] = []  # redraws whose dicts have not arrived yet
    awaiting_redraw: bool = False
    bars_at_records: tuple[int, int] = (0, 0)
    hint: int | None = None
    last: int = 0
    cadence: int = 1
    epochs: float | None = None
    is_capped: bool = False  # by `max_steps`, so the plan need not cover its epochs
    epoch_steps: float | None = None
    planned_steps: int | None = None

    def add_frame(self, frame: Frame, events: list[Event]) -> bool:
        """Follow one frame of any bar. True if it shows that training has begun again."""
        title, done, total = frame.title, frame.done, frame.total
        wiped, self.wiped = self.wiped, False
        is_the_usual = total == self.total and not (title or self.titled)
        if total is None or not (is_the_usual or self._is_training_bar(title, done, total)):
            if (position := f"{title}{done}/{total}") != self.other_bar:
                self.other_bar = position
                events.append(_BUSY)
            return False
        restarted = done == 0 and self.total is not None and (self.released or (self.bar > 1 and total == self.total))
        if restarted:
            self.restart()
            events.append(Started())
        if done != self.bar or total != self.total:
            self.total, self.bar, self.titled = total, done, bool(title)
            events.append(Progress(done, total, frame.step_seconds))
        if wiped and self.awaiting_redraw:
            self.last = max(done, 1)  # the frame before the dict may have been stale; this one is not
        elif (
            wiped
            and done > (self.logged_steps[-1] if self.logged_steps else self.last)
            and len(self.logged_steps) < _MOST_PENDING
        ):
            self.logged_steps.append(done)
        self.awaiting_redraw = False
        return restarted

    def estimate(self, epoch: float | None) -> tuple[int, bool]:
        """The step of the next record, and whether that is a guess."""
        hint, self.hint = self.hint, None
        self.awaiting_redraw = self.wiped and not self.logged_steps
        pending = self.logged_steps.pop(0) if self.logged_steps else None
        # A bar that moves between every two records shows that they are not held back in a buffer.
        before_last, at_last = self.bars_at_records
        keeps_pace, self.bars_at_records = before_last < at_last < self.bar, (at_last, self.bar)
        if hint is not None and hint > self.last:
            step = hint
        elif pending is not None:
            step = pending
        elif self.bar > self.last and (self.wiped or keeps_pace):
            step = self.bar
        elif epoch and self.epoch_steps and 0 < epoch * self.epoch_steps < 1e12 and self.total is None:
            step = max(round(epoch * self.epoch_steps), self.last + 1)
        elif self.last < self.bar < (self.total or 0) and self.cadence >= self.bar - self.last - 1:
            step = self.bar
        else:
            step = self.last + self.cadence
        if 0 < self.last < step:
            self.cadence = step - self.last
        self.last = step
        return step, step != hint

    def skip_evaluation(self) -> None:
        """An evaluation between two logged steps had a redraw of its own."""
        if self.logged_steps and self.logged_steps[0] < self.last + self.cadence:
            del self.logged_steps[0]

    def restart(self, last: int = 0) -> None:
        self.total = self.hint = None
        self.bar, self.last, self.logged_steps, self.bars_at_records = 0, last, [], (0, 0)
        self.titled = self.released = self.awaiting_redraw = False

    def _is_training_bar(self, title: str, done: int, total: int) -> bool:
        if title:
            return title in _TRAINING_TITLES
        if self.titled:
            return False
        if self.total in (None, total) or (self.released and done == 0):
            return True
        # Evaluation bars have no title either. The training bar outlasts them, and has dicts written over it.
        return self.bar == self.total and not self.last and not self.logged_steps

"""The step of a record that does not print one, from progress bars, epochs and the cadence so far.

A Trainer's dicts go to stdout and its bar to stderr, so the nearest bar can be many steps ahead. But the bar
is wiped and redrawn for each dict that is written, however late that dict arrives: those redraws give the steps.
Under `srun` it is the bar that is late, since it has no newline. Its redraws then confirm or mend the guessed steps.
"""

from msgspec import Struct

from rollwatch.processors.assembly.items import Bar, Plan

_TRAINING_TITLES = frozenset({"Training Progress:", "Train:", "Training:", "Steps:"})
_MOST_PENDING = 10_000
_BURST_RECORDS = 3


class Burst(Struct):
    """Records that came with no redraw, while the bar stood still."""

    first_epoch: float | None
    last_epoch: float | None = None
    records: int = 0


class StepEstimator(Struct, gc=False):
    total: int | None = None  # of the bar that we take for the training bar
    bar: int = 0
    titled: bool = False
    released: bool = False  # its process has died, so any new bar may be a new attempt's
    wiped: bool = False
    logged_steps: list[int] = []  # redraws whose dicts have not arrived yet
    awaiting_redraw: bool = False
    owed_redraws: int = 0  # records that have come before their redraws
    late_redraws: int = 0  # those that have come since; after the first, the bar is known to be late
    last_redraw: int = 0
    first_drawn: int = 0  # the bar's first position past 0
    bars_at_records: tuple[int, int] = (0, 0)
    burst: Burst | None = None
    comes_in_bursts: bool = False  # so the bar may be far ahead of the next record, even where it was wiped
    hint: int | None = None
    is_confirmed: bool = False  # another copy of the training has given the step that was last estimated
    last: int = 0
    has_own_steps: bool = False  # the log that draws the bars prints its steps too
    cadence: int = 1
    epochs: float | None = None
    is_capped: bool = False
    epoch_steps: float | None = None
    planned_steps: int | None = None
    resume_scale: float | None = None  # steps per epoch in the attempt before

    @property
    def last_step(self) -> int | None:
        """Where the trainer means to stop. An untitled bar may count something else."""
        return self.planned_steps or (self.total if self.titled else None)

    def is_training_bar(self, bar: Bar) -> bool:
        if bar.total is None:
            return False
        if bar.title:
            return bar.title in _TRAINING_TITLES
        if self.titled or self._is_an_inner_loop(bar):
            return False
        if self.total in (None, bar.total) or (self.released and bar.done == 0):
            return True
        # Evaluation bars have no title either. The training bar outlasts them, and has dicts written over it.
        return self.bar == self.total and not self.last and not self.logged_steps

    def begins_again(self, bar: Bar) -> bool:
        """Whether this drawing of the training bar is a new attempt's."""
        is_the_same = bar.total == self.total
        is_a_redraw = is_the_same and self.bar == 0  # a dying process closes its bar after the traceback
        return (
            bar.done == 0
            and self.total is not None
            and ((self.released and not is_a_redraw) or (self.bar > 1 and is_the_same))
        )

    def follow(self, bar: Bar) -> bool:
        """Take a drawing of the training bar. True if it has moved."""
        done, wiped, self.wiped = bar.done, self.wiped, False
        has_moved = done != self.bar or bar.total != self.total
        if has_moved:
            if self.burst is not None and not self.owed_redraws:
                self._catch_up(self.burst)
            self.total, self.bar, self.titled = bar.total, done, bool(bar.title)
            self.first_drawn = self.first_drawn or done
        wiped &= not self.comes_in_bursts
        if wiped and self.owed_redraws and done:
            self._take_late_redraw(done)
        elif wiped and self.awaiting_redraw:
            self.last = max(done, 1)  # the frame before the dict may have been stale; this one is not
        elif wiped and done > (self.logged_steps or [self.last])[-1] and len(self.logged_steps) < _MOST_PENDING:
            self.logged_steps.append(done)
        self.awaiting_redraw, self.last_redraw = False, done if wiped else self.last_redraw
        return has_moved

    def plan(self, plan: Plan) -> None:
        self.epochs, self.is_capped = plan.epochs or self.epochs, plan.is_capped or self.is_capped
        self.epoch_steps = plan.epoch_steps or self.epoch_steps
        if plan.total_steps is not None:
            self.planned_steps = plan.total_steps
            if self.epochs and not self.is_capped:
                self.epoch_steps = plan.total_steps / self.epochs

    def expected(self) -> int:
        """Return roughly where the next record will fall."""
        return self.logged_steps[0] if self.logged_steps else self.last + self.cadence

    def estimate(self, epoch: float | None) -> tuple[int, bool]:
        """The step of the next record, and whether that is a guess."""
        hint, self.hint = self.hint, None
        if self.late_redraws and not self.logged_steps:
            return self._ahead_of_the_bar(hint)
        self.owed_redraws += self.total is None
        self.awaiting_redraw = self.wiped and not self.logged_steps
        pending = self.logged_steps.pop(0) if self.logged_steps else None
        before_last, at_last = self.bars_at_records
        self.bars_at_records = at_last, self.bar
        # A bar that moves between every two records shows that they are not held back in a buffer.
        keeps_pace = before_last < at_last < self.bar
        if hint is not None and hint > self.last:
            step = hint
        elif pending is not None:
            step = pending
        elif self.bar > self.last and (self.wiped or keeps_pace) and not self.comes_in_bursts:
            step = self.bar
        else:
            step, self.resume_scale = self._guess(epoch, bar_has_moved=at_last < self.bar), None
            return step, True
        # A run's first record may follow a resume, and a leap that mends a wrong guess is no cadence either.
        if 0 < self.last < step and (self.cadence == 1 or step != self.bar or self.last >= at_last):
            self.cadence = step - self.last
        self.last, self.burst, self.resume_scale = step, None, None
        return step, step != hint

    def estimate_batch(self, epochs: list[float], bar_steps: list[int] | None, total: int | None) -> list[int] | None:
        """Return the steps of many records, or None if the bar that they were drawn at has not been keeping pace."""
        if self.hint is not None or self.logged_steps or self.wiped:
            return None
        if bar_steps is None:
            return [self.estimate(epoch)[0] for epoch in epochs]
        if (
            self.comes_in_bursts
            or self.owed_redraws
            or self.titled
            or self.burst
            or total != self.total
            or not self.last == self.bar < bar_steps[0]
        ):
            return None
        before_last, self.last = bar_steps[-2:]
        self.last_redraw = self.last
        self.bar, self.cadence, self.bars_at_records = self.last, self.last - before_last, (before_last, self.last)
        return bar_steps

    def place(self, step: int) -> None:
        """Note that a record has given its own step."""
        self.cadence = step - self.last if 0 < self.last < step else self.cadence
        self.last, self.burst = step, None
        self.logged_steps.clear()
        self.owed_redraws = 0

    def check(self, estimate: int, step: int, step_before: int | None, records_since: int) -> None:
        """Confirm or mend a record's estimated step, by the step that another copy has given it."""
        self.is_confirmed = estimate == step
        if not self.is_confirmed:
            self.cadence = max(step - (step_before or 0), 1)
            self.last = max(self.last, step + records_since * self.cadence)

    def skip_evaluation(self) -> None:
        """Drop the redraw of an evaluation that lay between two logged steps."""
        if self.logged_steps and self.logged_steps[0] < self.last + self.cadence:
            del self.logged_steps[0]

    def resume(self, step: int) -> None:
        self.last, self.resume_scale = step, None

    def restart(self, last_epoch: float | None = None) -> None:
        """Start again. Given the last attempt's final epoch, the next one's first step is worked out from its own."""
        if last_epoch and last_epoch > 0 and self.last:
            self.resume_scale = self.last / last_epoch
        self.total = self.hint = self.burst = None
        self.bar, self.last, self.logged_steps, self.bars_at_records = 0, 0, [], (0, 0)
        self.titled = self.released = self.awaiting_redraw = self.comes_in_bursts = self.is_confirmed = False
        self.has_own_steps = False
        self.owed_redraws = self.late_redraws = self.last_redraw = self.first_drawn = 0

    def _ahead_of_the_bar(self, hint: int | None) -> tuple[int, bool]:
        is_at_the_bar = self.wiped and not self.owed_redraws and self.bar > self.last
        self.last = hint if hint and hint > self.last else self.bar if is_at_the_bar else self.last + self.cadence
        self.owed_redraws += 1
        return self.last, self.last != hint

    def _take_late_redraw(self, done: int) -> None:
        """Count on from the step of the earliest record that lacked its redraw. A torn line may have lost some."""
        if (gap := done - self.last_redraw) <= 0:
            return
        # The first redraw after a resume is far from 0, which says nothing of the cadence.
        if self.late_redraws == 1 or gap < self.cadence or (not self.late_redraws and self.first_drawn <= 1):
            self.cadence = gap
        records = round(gap / self.cadence) if self.late_redraws > 1 else 1
        self.owed_redraws, self.late_redraws = max(self.owed_redraws - records, 0), self.late_redraws + 1
        self.last, self.burst = done + self.owed_redraws * self.cadence, None

    def _is_an_inner_loop(self, bar: Bar) -> bool:
        """Whether it is an untitled bar that a loop which prints its own steps draws inside each step or epoch."""
        if not self.has_own_steps or self.released:
            return False
        return self.planned_steps not in (None, bar.total) or (bar.total or 0) < self.last or self.begins_again(bar)

    def _guess(self, epoch: float | None, *, bar_has_moved: bool) -> int:
        if epoch and self.epoch_steps and 0 < epoch * self.epoch_steps < 1e12 and self.total is None:
            step = max(round(epoch * self.epoch_steps), self.last + 1)
            self.cadence = step - self.last if self.last else self.cadence
        elif epoch and self.resume_scale and not self.last and 0 < epoch * self.resume_scale < 1e12:
            step = max(round(epoch * self.resume_scale), 1)
        elif bar_has_moved and self.last < self.bar <= self.last + self.cadence + 1 and self.bar != self.total:
            step = self.bar
        else:
            step = self.last + self.cadence
        if self.total is not None:
            step = max(min(step, self.total), self.last + 1)  # two records never share a step
        self.burst = self.burst or Burst(epoch)
        self.burst.records, self.burst.last_epoch, self.last = self.burst.records + 1, epoch, step
        return step

    def _catch_up(self, burst: Burst) -> None:
        """Move up to the bar. A record's write empties the buffer, so a burst ends about where the bar stood."""
        first, last = burst.first_epoch, burst.last_epoch
        self.comes_in_bursts |= burst.records >= _BURST_RECORDS and self.bar > 0
        if self.bar - self.last > self.cadence + 1:
            self.last = self.bar
            if first is not None and last is not None and 0 <= first < last < 1e12:
                self.cadence = max(round(self.bar * (last - first) / last / (burst.records - 1)), 1)
        self.burst = None

"""Makes one run's events out of the items of all its streams. It alone decides steps, ranks, repeats and attempts."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors import events
from rollwatch.processors.assembly import items
from rollwatch.processors.assembly.attempts import Assembly, Attempts
from rollwatch.processors.assembly.batching import unbatched
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.records import REPEATED, AttemptRecords
from rollwatch.processors.assembly.rows import RowPlacer
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.key_mapping.layout import as_number
from rollwatch.processors.masking import masked_fields


class Reprinting(Struct):
    """A launcher is printing a log's last lines again. They are no restart, and only an error in them is news."""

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


_BUSY = events.Busy()
_OF_THE_LOG = events.Observation | items.LogMark
_NEVER_REPRINTED = _OF_THE_LOG | events.Error | events.LastLines | items.Rows


class Assembler:
    def __init__(self, state: Assembly, streams: Sequence[StreamInfo], meanings: items.Meanings = ()) -> None:
        self.state, self.streams = state, streams
        self._steps, self._rotations = state.steps, state.rotations
        self._events: list[events.Event] = []
        self._reprinting: Reprinting | None = None
        self.attempts = Attempts(state, streams, self._events)
        self.rows = RowPlacer(state, streams, meanings, self.attempts, self._events)
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            items.Row: self._row,
            items.Rows: self._batch,
            items.Bar: self._bar,
            items.Wiped: self._wiped,
            items.Started: self._started,
            items.Resumed: self._resumed,
            items.Plan: self._plan,
            items.NextStep: self._next_step,
            items.Saved: self._saved,
            items.Reprint: self._reprint,
            items.Rotated: lambda stream, rotated: self.attempts.rotate(stream, rotated.file),
            items.Late: self._late,
            items.Completion: self._completion,
            events.Rollouts: self._rollouts,
            items.Ended: self._ended,
            items.TimeRange: self._time_range,
            items.TrackerRun: lambda *_: None,  # it matters only to grouping
            events.Error: self._error,
            events.LastLines: self._last_lines,
            events.EndOfInput: self._end_of_input,
            events.RewardBatch: self._role_report,
            events.Comparison: self._role_report,
        }

    def add(self, stream: int, item: items.Item) -> None:
        if self._reprinting is not None and self._is_reprinted(stream, item, self._reprinting):
            self._events += [REPEATED] if isinstance(item, items.Row) else []
        elif self._rotations.late and self._is_another_jobs(stream, item):
            self._events += [events.STRAY for one in unbatched([item]) if isinstance(one, items.Row)]
        elif handler := self._handlers.get(type(item)):
            handler(stream, item)
        else:
            self._events.append(item)  # type: ignore[arg-type]  # every other kind of item has a handler

    def flush(self) -> None:
        """Give what was held back, since no more rows of this attempt will come."""
        self.rows.settle_doubts()
        self.state.attempt.records.close(self._events)

    def take_events(self) -> list[events.Event]:
        taken = self._events.copy()
        self._events.clear()
        return taken

    def let_go(self) -> None:
        """Break the cycles that its bound methods make. It takes no item afterwards."""
        del self._handlers

    def _row(self, stream: int, row: items.Row) -> None:
        fields = masked_fields(row.fields)
        self.rows.add(stream, row if fields is row.fields else replace(row, fields=fields))
        if row.may_be_last and row.step == self._steps.last_step:
            self._ended(stream, items.Ended("after_training"))

    def _batch(self, stream: int, batch: items.Rows) -> None:
        has_last_step = batch.may_be_last and self._steps.last_step in (batch.steps or ())
        if self._reprinting is not None or has_last_step or not self.rows.add_batch(stream, batch):
            for item in unbatched([batch]):
                self.add(stream, item)

    def _role_report(self, _: int, report: events.RewardBatch | events.Comparison) -> None:
        self._events.append(replace(report, fields=masked_fields(report.fields)))

    def _started(self, stream: int, started: items.Started) -> None:
        if self.attempts.is_current(stream):
            self.rows.settle_doubts()
            self.attempts.hear_banner(stream, started.rank)

    def _resumed(self, _: int, resumed: items.Resumed) -> None:
        self.state.resumed_from = resumed.path or self.state.resumed_from
        if resumed.step is not None and not self.state.attempt.records.count:
            self._steps.resume(resumed.step)
            path = self.state.resumed_from
            if resumed.step:
                is_of_this_step = path is not None and path.rstrip("/").endswith(str(resumed.step))
                self._events.append(events.CheckpointLoaded(resumed.step, path if is_of_this_step else None))

    def _bar(self, stream: int, bar: items.Bar) -> None:
        state, steps = self.state, self._steps
        is_followed = self.attempts.is_current(stream) and state.bar_stream in (None, stream)
        if not (is_followed and steps.is_training_bar(bar)):
            steps.wiped &= not is_followed
            if (position := f"{bar.title}{bar.done}/{bar.total}") != state.other_bar:
                state.other_bar = position
                self._events.append(_BUSY)
            return
        if steps.begins_again(bar):
            self.rows.settle_doubts()
            self.attempts.begin_in(stream)
        if steps.follow(bar):
            state.bar_stream = stream
            self.attempts.writer(stream, None).has_trained |= bar.done > 0
            self._events.append(events.Progress(bar.done, bar.total, bar.step_seconds))

    def _wiped(self, stream: int, _: items.Wiped) -> None:
        self._steps.wiped |= self.state.bar_stream in (None, stream)

    def _plan(self, _: int, plan: items.Plan) -> None:
        if plan.total_steps not in (None, self._steps.planned_steps):
            self._events.append(events.Progress(None, plan.total_steps))
        self._steps.plan(plan)

    def _next_step(self, _: int, hint: items.NextStep) -> None:
        self._steps.hint = hint.step

    def _saved(self, stream: int, saved: items.Saved) -> None:
        if saved.step is not None or saved.path is not None:
            # Only in the log that gives the records does a line's place tell when it was printed.
            is_among_records = stream in self.state.attempt.streams_heard
            has_no_step = saved.step is None or (is_among_records and _counts_epochs(saved, self._steps.last))
            self._events.append(events.Checkpoint(self._steps.last if has_no_step else saved.step or 0, saved.path))
        elif self._steps.bar and not self.state.attempt.has_finished:
            self._events.append(events.Checkpoint(self._steps.bar, None))
        if saved.is_whole:
            self._events.append(events.CheckpointWritten())

    def _reprint(self, stream: int, reprint: items.Reprint) -> None:
        self._reprinting = Reprinting(stream, reprint.lines) if reprint.lines else None

    def _late(self, stream: int, late: items.Late) -> None:
        if late.file is not None:
            self._rotations.late[stream] = late.file
            if file := self._rotations.being_read(stream):
                file.look_at(self.state.attempt.number)
            return
        if file := self._rotations.being_read(stream):
            file.attempt = self.state.attempt.number  # it may have begun this one itself
        self._rotations.late.pop(stream, None)

    def _is_another_jobs(self, stream: int, item: items.Item) -> bool:
        """Whether an item is from a rotated file whose job has been replaced, and has not begun again itself."""
        file = self._rotations.being_read(stream)
        if file is None or not file.is_replaced or isinstance(item, _OF_THE_LOG):
            return False
        begins_again = isinstance(item, items.Started)
        if isinstance(item, items.Row):
            (layout, step), epoch = self.rows.read(item), as_number(item.fields.get("epoch"))
            begins_again = bool(layout.defining) and file.writer(item.rank).returns(step, epoch, layout.defining)
        file.is_replaced = file.lags or not begins_again
        return file.is_replaced

    def _is_reprinted(self, stream: int, item: items.Item, reprinting: Reprinting) -> bool:
        if stream != reprinting.stream or isinstance(item, _NEVER_REPRINTED):
            return False
        records, is_reprinted = self.state.attempt.records, True
        if isinstance(item, items.Row):
            layout, step = self.rows.read(item)
            is_reprinted = not layout.defining or reprinting.takes(item, step, records)
        elif isinstance(item, items.Started):
            is_reprinted = records.count < reprinting.lines
        if not is_reprinted:
            self._reprinting = None
        return is_reprinted

    def _completion(self, _: int, completion: items.Completion) -> None:
        step = self._steps.last if completion.step is None else completion.step
        self._events.append(events.Sample(step, completion.text))

    def _rollouts(self, stream: int, batch: events.Rollouts) -> None:
        """Give printed samples the step that is under way, unless a dump holds the same ones."""
        state, steps = self.state, self._steps
        state.has_dump |= not (batch.is_printed or batch.is_validation)
        has_dump = state.has_dump or any(one.kind == "rollouts" for one in self.streams)
        if batch.is_printed and has_dump and not batch.is_validation:
            return
        has_own_bar = state.bar_stream in (None, stream)  # how far one in another file had come is not known
        if batch.step is None and (state.attempt.records.count or (has_own_bar and steps.total is not None)):
            batch = replace(batch, step=max(steps.last, steps.bar if has_own_bar else 0) + 1)
        self._events.append(batch)

    def _ended(self, stream: int, ended: items.Ended) -> None:
        records = self.state.attempt.records
        has_trained = records.count and (ended.is_certain or not records.is_estimated)
        if ended.when == "at_exit":
            self._exited(stream)
        elif ended.when == "exited_well":
            self._end_of_input(stream, events.EndOfInput())
            self.state.attempt.has_finished |= bool(records.count) and not self.state.attempt.has_died
            self._events.append(events.Finished(unless_dead=True))
        elif (ended.when == "now" or has_trained) and self.attempts.is_current(stream):
            self.flush()
            self.state.attempt.has_finished = True
            self._events.append(events.Finished())

    def _exited(self, stream: int) -> None:
        attempt, steps = self.state.attempt, self._steps
        is_of_an_earlier_attempt = self.attempts.has_copies and self.attempts.kind(stream).attempt < attempt.number
        if attempt.has_ended or is_of_an_earlier_attempt:
            return
        reached, last = max(attempt.records.step, 0), steps.last_step or 0
        if reached + steps.cadence < last and not attempt.records.is_estimated:
            text = f"The script ended at step {reached:,} of {last:,}, though its tracker says that it finished"
            self._error(stream, events.Error("unexplained", "process", text))
        else:
            self._ended(stream, items.Ended())

    def _time_range(self, stream: int, times: items.TimeRange) -> None:
        info = self.streams[stream]
        info.time_range = (info.time_range or (times.first,))[0], times.last

    def _last_lines(self, stream: int, last: events.LastLines) -> None:
        if stream == self.state.attempt.error_stream:
            self._events.append(last)

    def _end_of_input(self, _: int, end: events.EndOfInput) -> None:
        self.flush()
        self._events.append(end)

    def _error(self, stream: int, error: events.Error) -> None:
        if not self.attempts.is_current(stream):
            return
        if error.reach in ("main", "process"):
            self.flush()
            self.state.attempt.has_died = self.attempts.writer(stream, None).has_trained = True
            self._steps.released |= not self.state.attempt.has_finished
        self.state.attempt.error_stream, rank = stream, self.streams[stream].rank
        self._events.append(replace(error, rank=rank) if error.rank is None and rank is not None else error)


def _counts_epochs(saved: items.Saved, step: int) -> bool:
    """Whether the number in a name such as `checkpoint_3.pt` is too small to be the step at which it was saved."""
    name = (saved.path or "step").rstrip("/").rpartition("/")[2]
    return "step" not in name and 2 * (saved.step or 0) < step

"""Finds each row its place: a new record, more of a known one, an evaluation, or nothing.

Every row that adds nothing is counted: as `repeated` if its step is known, and as `stray` if it is not the trainer's.
"""

from collections.abc import Sequence
from operator import le, lt

from msgspec.structs import replace

from rollwatch.processors.assembly import items
from rollwatch.processors.assembly.attempts import Assembly, Attempts
from rollwatch.processors.assembly.copies import Copies
from rollwatch.processors.assembly.items import Meanings, Row
from rollwatch.processors.assembly.records import RECENT_RECORDS, REPEATED, Recent
from rollwatch.processors.assembly.writers import SAME_MOMENT_SECONDS, StreamInfo, Writer
from rollwatch.processors.batch import row_of
from rollwatch.processors.events import STRAY, Amendment, Event, Extra, Fields, Recognised, Records, Skipped, Validation
from rollwatch.processors.key_mapping.layout import (
    Layout,
    as_number,
    as_step,
    layout_of,
    signal_columns,
    step_of,
    validation_signals,
)

_NAMELESS_LAG_RECORDS = 3  # how far a rank with no prefix may lag before it looks like a restart


class RowPlacer:
    def __init__(
        self,
        state: Assembly,
        streams: Sequence[StreamInfo],
        meanings: Meanings,
        attempts: Attempts,
        events: list[Event],
    ) -> None:
        self._state, self._streams, self._meanings = state, streams, meanings
        self._steps, self._attempts, self._events = state.steps, attempts, events
        self._copies, self._rotations = Copies(state, streams, events), state.rotations

    def read(self, row: Row) -> tuple[Layout, int | None]:
        """What a row's keys mean, and its own step."""
        layout = layout_of(tuple(row.fields), row.meanings + self._meanings)
        return layout, step_of(row, layout)

    def add(self, stream: int, row: Row) -> None:
        layout, step = self.read(row)
        if self._meanings:
            row = replace(row, meanings=row.meanings + self._meanings)
        if not self._attempts.is_current(stream):
            self._state.has_late_rows |= bool(layout.defining)
            self._events.append(STRAY)
            return
        if row.format == "loop" and self._is_beside_a_trainer(stream):
            self._events.append(STRAY)
            return
        if self._attempts.has_copies and self._copies.is_outdated(stream):
            self._events.append(REPEATED)
            return
        if not layout.defining:
            self._add_other(stream, row, layout, step)
        elif self._rotations.late and self._rotations.lags(stream):
            self._add_late(stream, row, layout, step)
        else:
            self._add_training(stream, writer := self._attempts.writer(stream, row.rank), row, layout, step)
            if self._rotations.files:
                self._rotations.note_training(stream, writer, row.rank, self._state.attempt.number)
        if self._attempts.has_copies and layout.defining:
            self._copies.note_row(stream, row, layout)
        if layout.has_validation and self._copies.gives_validations(stream):
            self._add_validation(row, layout, step)

    def add_batch(self, stream: int, batch: items.Rows) -> bool:
        """Make records of a batch that only goes on from the latest record. Otherwise do nothing, and return False."""
        attempt, writer, fields = self._state.attempt, self._attempts.writer(stream, batch.rank), batch.fields
        records, layout = attempt.records, layout_of(tuple(fields), batch.meanings + self._meanings)
        is_in_stride = (
            len(self._streams) == 1
            and not self._rotations.late
            and writer.rows == records.count > 0
            and records.is_whole_row(list(fields))
            and batch.format == self._state.format
            and not (attempt.has_ended or writer.doubtful or writer.owes_restart or layout.has_validation)
        )
        if not (is_in_stride and (signals := signal_columns(layout, fields))):
            return False
        own_steps = batch.steps or (fields[layout.step_key] if layout.step_key else None)
        steps = (
            self._numbered_steps(writer, batch, layout, own_steps) if own_steps else self._counted_steps(writer, batch)
        )
        if steps is None:
            return False
        epochs = [None] * batch.size if own_steps else fields["epoch"]
        places = zip(steps[-RECENT_RECORDS:], epochs[-RECENT_RECORDS:], strict=True)
        rank, kind = self._rank(stream, batch), self._streams[stream].kind
        event = Records(steps, not own_steps, signals, fields, batch.size_bytes, is_at_the_bar=bool(batch.bar_steps))
        records.add_batch(event, [Recent(step, rank, epoch, kind) for step, epoch in places], self._events)
        writer.rows = records.count
        return True

    def settle_doubts(self) -> None:
        """Begin a new attempt for each writer whose step went back, now that no rank has shown that it only lagged."""
        for (stream, _), writer in list(self._state.writers.items()):
            if writer.doubtful:
                self._restart_with_doubtful(stream, writer)

    def _numbered_steps(
        self, writer: Writer, batch: items.Rows, layout: Layout, own: Sequence[float]
    ) -> list[int] | None:
        """Take a batch's own steps, if each comes after the one before."""
        records, last = self._state.attempt.records, as_step(own[-1])
        if batch.bar_steps or last is None or writer.step != records.step or not _rises([records.step, *own]):
            return None
        if not _rises([records.step, *(steps := list(map(int, own)))]):
            return None
        for step in steps[-2:]:
            self._steps.place(step)
        writer.reach(last, layout.defining)
        records.reach(last, layout.defining)
        return steps

    def _counted_steps(self, writer: Writer, batch: items.Rows) -> list[int] | None:
        """Work out the steps of a batch that has none, if its epoch never goes back."""
        epochs = batch.fields.get("epoch")
        if epochs is None or writer.epoch is None or not all(map(le, [writer.epoch, *epochs], epochs)):
            return None
        steps = self._steps.estimate_batch(epochs, batch.bar_steps, batch.bar_total)
        for number in (-2, -1) if steps else ():
            writer.count(row_of(batch.fields, number), epochs[number])
        return steps

    def _is_beside_a_trainer(self, stream: int) -> bool:
        """Whether a known trainer gives the records in another stream, as when a reward function logs to stderr."""
        attempt, kind = self._state.attempt, self._streams[stream].kind
        is_another_stream = any(n != stream and self._streams[n].kind == kind for n in attempt.streams_heard)
        return is_another_stream and self._state.format != "loop" and "reward" in attempt.records.signals

    def _add_late(self, stream: int, row: Row, layout: Layout, step: int | None) -> None:
        """Add a training row that is out of turn. One that is behind amends the past, and is no restart."""
        records, file = self._state.attempt.records, self._rotations.being_read(stream)
        writer, epoch = Writer() if file is None else file.writer(row.rank), as_number(row.fields.get("epoch"))
        if writer.owes_restart and writer.returns(step, epoch, layout.defining):
            writer.forget_attempt()
        if writer.owes_restart and (step is not None or epoch is not None):
            self._events.append(STRAY)  # it is still printing the attempt before
        elif step is not None and step < records.step:
            if (back := records.back_to(step)) is None:
                self._events.append(Extra(step, row.fields))
            elif file is None:  # a tracker gives each value once, and a part of a step may imply wrong signals
                self._events.append(Amendment(step, back, {}, row.fields))
            else:
                self._amend(stream, row, layout, step, back)
        elif step is None and epoch is not None and epoch < max(records.epoch or 0.0, writer.epoch or 0.0):
            if not writer.epoch_goes_back(epoch):
                writer.count(row.fields, epoch)
            if (nearest := records.at_epoch(epoch)).epoch == epoch:
                self._amend(stream, row, layout, nearest.step, records.back_to(nearest.step))
            else:
                self._events.append(Extra(nearest.step, row.fields))
        else:
            self._add_training(stream, writer, row, layout, step)

    def _add_training(self, stream: int, writer: Writer, row: Row, layout: Layout, step: int | None) -> None:
        if step is None:
            self._add_counted(stream, writer, row, layout)
            return
        is_amid_a_trainers_dicts = writer.epoch is not None and not self._state.attempt.has_finished
        if is_amid_a_trainers_dicts and not (row.is_certain or "epoch" in row.fields):
            self._events.append(STRAY)
        elif not (writer.doubtful and self._prolongs_doubt(stream, writer, row, step)):
            self._follow_writer(stream, writer, row, layout, step)

    def _follow_writer(self, stream: int, writer: Writer, row: Row, layout: Layout, step: int) -> None:
        attempts, attempt = self._attempts, self._state.attempt
        goes_back = writer.goes_back(step, layout.defining)
        may_lag = goes_back and self._may_be_a_lagging_rank(writer, row, step)
        if may_lag and not writer.has_duplicates:
            writer.doubtful.append(row)
            return
        if may_lag or (not goes_back and attempts.is_straggling(writer, step)):
            self._state.has_late_rows |= attempts.has_copies and not may_lag
            self._events.append(REPEATED)
            return
        is_lagging_copy = self._attempts.has_copies and writer.rows < attempt.records.count
        trains_after_the_end = attempt.has_finished and step > attempt.records.step and not is_lagging_copy
        if goes_back:
            attempts.go_back(writer)
        elif trains_after_the_end or (not writer.rows and attempts.takes_over(stream, step, layout.defining)):
            attempts.begin(writer)
        self._place_numbered(stream, writer, row, layout, step)

    def _place_numbered(self, stream: int, writer: Writer, row: Row, layout: Layout, step: int) -> None:
        records = self._state.attempt.records
        if step == writer.step and row.rank is None and row.fields.keys() <= records.fields.keys():
            writer.has_duplicates = True
        step_before = writer.step
        writer.reach(step, layout.defining)
        if records.is_estimated and writer.rows <= records.count:
            self._amend_by_count(stream, row, layout, records.count - writer.rows)
            if step != step_before and (record := records.before(records.count - writer.rows)):
                self._steps.check(record.step, step, step_before, records.count - writer.rows)
        elif step > records.step or records.is_estimated:
            self._steps.place(step)
            self._steps.has_own_steps = not self._attempts.has_copies
            self._add_record(stream, writer, row, layout, step, None, estimated=False)
        else:
            self._amend(stream, row, layout, step, records.back_to(step))
        records.reach(step, layout.defining)

    def _may_be_a_lagging_rank(self, writer: Writer, row: Row, step: int) -> bool:
        attempt = self._state.attempt
        if row.rank is not None or writer.owes_restart or attempt.has_ended:
            return False
        return any(one.step == step for one in attempt.records.recent[-1 - _NAMELESS_LAG_RECORDS :])

    def _prolongs_doubt(self, stream: int, writer: Writer, row: Row, step: int) -> bool:
        """Whether this row is held too. A restart takes each step again in order, and a lagging rank does not."""
        records, held, newest = self._state.attempt.records, self.read(writer.doubtful[-1])[1] or 0, writer.step or 0
        is_next = (back := records.back_to(held)) and records.back_to(step) == back - 1
        if is_next or (step == held and row.fields.keys().isdisjoint(writer.doubtful[-1].fields.keys() - {"step"})):
            writer.doubtful.append(row)
            return True
        if held == newest < step or not (step > newest or self._may_be_a_lagging_rank(writer, row, step)):
            self._restart_with_doubtful(stream, writer)
        else:
            self._events += [REPEATED] * len(writer.doubtful)
            writer.doubtful, writer.has_duplicates = [], True
        return False

    def _restart_with_doubtful(self, stream: int, writer: Writer) -> None:
        rows, writer.doubtful = writer.doubtful, []
        self._attempts.begin(writer)
        for row in rows:
            layout, step = self.read(row)
            self._place_numbered(stream, writer, row, layout, step or 0)

    def _add_counted(self, stream: int, writer: Writer, row: Row, layout: Layout) -> None:
        """Add a row with no step. It is the nth record if it is its writer's nth row."""
        attempt, fields = self._state.attempt, row.fields
        epoch, rank = as_number(fields.get("epoch")), self._rank(stream, row)
        if self._continues_latest(writer, fields, epoch):
            attempt.records.amend_latest(row, rank, self._events)
            return
        if refusal := self._refusal(writer, row, layout, epoch):
            self._events.append(refusal)
            return
        if attempt.has_finished and writer.rows >= attempt.records.count:
            self._attempts.begin_in(stream)
        elif writer.epoch_goes_back(epoch):
            self._attempts.go_back(writer)
        writer.count(fields, epoch)
        records = self._state.attempt.records
        if writer.rows > records.count or (epoch is not None and records.epoch is not None and epoch > records.epoch):
            writer.rows = records.count + 1
            step, estimated = self._steps.estimate(epoch)
            self._add_record(stream, writer, row, layout, step, epoch, estimated=estimated)
        else:
            self._amend_by_count(stream, row, layout, records.count - writer.rows, epoch)

    def _continues_latest(self, writer: Writer, fields: Fields, epoch: float | None) -> bool:
        """Whether a row with no step is more of the latest record: of the same epoch, with none of its keys."""
        attempt = self._state.attempt
        is_level = epoch == writer.epoch and writer.step is None and writer.rows == attempt.records.count > 0
        return is_level and not attempt.has_finished and attempt.records.fields.keys() & fields.keys() <= {"epoch"}

    def _refusal(self, writer: Writer, row: Row, layout: Layout, epoch: float | None) -> Skipped | None:
        """Why a row with no step is not its writer's next record. Reward functions and models print dicts too."""
        attempt, fields = self._state.attempt, row.fields
        if "epoch" not in fields and not row.is_certain:
            is_bare_reward = len(layout.training) == 1 and layout.defining == ("reward",)
            trainer_says_more = writer.epoch is not None or writer.step is not None
            if is_bare_reward or (trainer_says_more and not attempt.has_finished):
                return STRAY
        if attempt.has_finished:
            return None
        if writer.repeats_itself(fields):
            writer.has_duplicates = True
            return REPEATED
        if writer.has_duplicates and writer.epoch_goes_back(epoch) and not attempt.has_died:
            lately = attempt.records.recent[-1 - _NAMELESS_LAG_RECORDS :]
            return REPEATED if any(one.epoch == epoch for one in lately) else None
        return STRAY if "loss" in fields and writer.lacks_the_usual(fields) else None

    def _amend_by_count(self, stream: int, row: Row, layout: Layout, back: int, epoch: float | None = None) -> None:
        target = self._state.attempt.records.before(back)
        self._state.has_late_rows |= target is None and self._attempts.has_copies
        if target is None or (epoch is not None and target.epoch not in (None, epoch)):
            self._events.append(REPEATED)
        else:
            self._amend(stream, row, layout, target.step, back)

    def _amend(self, stream: int, row: Row, layout: Layout, step: int, back: int | None) -> None:
        records, rank = self._state.attempt.records, self._rank(stream, row)
        self._state.has_late_rows |= back is None and self._attempts.has_copies
        if (maker := self._copies.other_maker(stream, back)) is not None:
            self._recognise(row.format)
            self._copies.amend(stream, maker, row, layout, step, back)
        elif back == 0:
            records.amend_latest(row, rank, self._events)
        else:
            records.amend_earlier(row, layout, step, back, rank, self._events)

    def _add_record(
        self, stream: int, writer: Writer, row: Row, layout: Layout, step: int, epoch: float | None, *, estimated: bool
    ) -> None:
        attempt, at = self._state.attempt, Recent(step, self._rank(stream, row), epoch, self._streams[stream].kind)
        self._recognise(row.format)
        if stream not in attempt.streams_heard:
            attempt.streams_heard.append(stream)
            attempt.first_step = at.step if attempt.first_step is None else attempt.first_step
        predates_error = attempt.error_stream not in (None, stream) and self._predates_error(stream, at.step)
        attempt.has_died &= predates_error
        writer.owes_restart = False
        attempt.records.add(row, layout, at, self._events, estimated=estimated, predates_error=predates_error)
        if self._attempts.has_copies:
            self._copies.qualify_latest(stream, row)

    def _predates_error(self, stream: int, step: int) -> bool:
        """Whether a step came before another stream's error, going by the bar, or by when each was last written."""
        error_stream = self._state.attempt.error_stream or 0
        if self._state.bar_stream == error_stream:
            return step <= self._steps.bar
        ours, theirs = self._streams[stream], self._streams[error_stream]
        return ours.is_backlog and ours.written_at - theirs.written_at < SAME_MOMENT_SECONDS

    def _add_other(self, stream: int, row: Row, layout: Layout, step: int | None) -> None:
        records, rank = self._state.attempt.records, self._rank(stream, row)
        if step is not None and (maker := self._copies.other_maker(stream, back := records.back_to(step))) is not None:
            self._copies.amend(stream, maker, row, layout, step, back)
        elif step is not None:
            # Another process's part of a step joins its record only if that is the latest or the next.
            is_out_of_turn = step < records.step or (records.early is not None and records.early[0] < step)
            if is_out_of_turn and row.is_certain and layout.training and len(self._streams) > 1:
                self._state.has_late_rows = True
            records.add_other(row, step, rank, self._events, is_validation=layout.has_validation)
        elif layout.has_validation:
            self._steps.skip_evaluation()
        elif (epoch := as_number(row.fields.get("epoch"))) is None:
            self._events.append(STRAY)
        elif self._continues_latest(self._attempts.writer(stream, row.rank), row.fields, epoch):
            records.amend_latest(row, rank, self._events)
        else:
            self._events.append(Extra(self._steps.last, row.fields))

    def _add_validation(self, row: Row, layout: Layout, step: int | None) -> None:
        attempt, at = self._state.attempt, self._steps.last if step is None else step
        this = at, [*row.fields, str(row.fields.get("epoch"))]
        if this == attempt.last_validation and (step is not None or row.rank is not None or len(self._streams) > 1):
            self._events += [] if layout.defining else [REPEATED]
            return
        attempt.last_validation = this
        self._recognise(row.format)
        self._events.append(Validation(at, validation_signals(layout, row.fields), row.fields))

    def _rank(self, stream: int, row: Row | items.Rows) -> int:
        return (self._streams[stream].rank if row.rank is None else row.rank) or 0

    def _recognise(self, format_name: str) -> None:
        if format_name != self._state.format:
            self._state.format = format_name
            self._events.append(Recognised(format_name))


def _rises(values: Sequence[float]) -> bool:
    return all(map(lt, values, values[1:]))

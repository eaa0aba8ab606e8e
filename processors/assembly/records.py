"""One attempt's records. A step becomes a record with its first training row, and later rows amend it."""

import math

from msgspec import Struct

from rollwatch.processors.assembly.items import Meanings, Row
from rollwatch.processors.batch import row_of
from rollwatch.processors.events import Amendment, Event, Extra, Fields, Record, Records, Signals, Skipped
from rollwatch.processors.key_mapping.layout import Layout, layout_of, training_signals
from rollwatch.processors.limits import HISTORY_KEYS

REPEATED = Skipped("repeated")
_ABSENT = object()
RECENT_RECORDS = 64  # ranks wait for each other at every step, and a trainer lags its sampler by a few
_PARTS_READ_AT_ONCE = 32  # each has all the step's keys mapped afresh, so further ones wait until the step closes


class Recent(Struct, array_like=True, gc=False):
    step: int
    rank: int  # whose values it holds
    epoch: float | None
    kind: str = ""  # which copy of the training made it
    lacks: tuple[str, ...] = ()  # signals that were still awaited when the next record came


class AttemptRecords(Struct, gc=False):
    count: int = 0
    recent: list[Recent] = []
    is_estimated: bool = False  # the latest record's step
    reached: dict[str, int] = {}  # the latest step of each signal that makes a record, where steps are given
    fields: Fields = {}  # of the latest record, merged so far
    signals: Signals = {}
    meanings: Meanings = ()
    parts: int = 0  # rows that have added to it
    broken_parts: int = 0  # further ones that were read at once, since a job may hang on a NaN
    is_split: bool = False  # the latest record's signals came in several rows
    awaited: list[str] = []  # signals that the step before had, if it was split, and that this one lacks so far
    early: tuple[int, Fields] | None = None  # rows of a step that is not a record yet

    @property
    def step(self) -> int:
        return self.recent[-1].step if self.recent else -1

    @property
    def epoch(self) -> float | None:
        """The latest record's epoch, if it gave no step."""
        return self.recent[-1].epoch if self.recent else None

    def back_to(self, step: int) -> int | None:
        """How many records ago this step was."""
        return next((back for back, one in enumerate(reversed(self.recent)) if one.step == step), None)

    def at_epoch(self, epoch: float) -> Recent:
        """Return the latest record that is not past this epoch, or else the oldest that is remembered."""
        reached = (one for one in reversed(self.recent) if one.epoch is not None and one.epoch <= epoch)
        return next(reached, self.recent[0] if self.recent else Recent(0, 0, None))

    def before(self, back: int) -> Recent | None:
        return self.recent[-1 - back] if back < len(self.recent) else None

    def add(
        self, row: Row, layout: Layout, place: Recent, events: list[Event], *, estimated: bool, predates_error: bool
    ) -> None:
        usual = self.signals if self.is_split else ()
        self.close(events)
        fields, is_split = row.fields, False
        if self.early is not None:
            if self.early[0] == place.step:
                fields = self.early[1] | fields
                whole = layout_of(tuple(fields), row.meanings)
                is_split, layout = whole.training != layout.training, whole
            self.early = None
        signals = training_signals(layout, fields)
        if usual:
            self.awaited = [name for name in usual if name not in signals]
        self.count, self.is_estimated, self.is_split = self.count + 1, estimated, is_split
        self.fields, self.signals, self.meanings = fields, signals, row.meanings
        self.recent.append(place)
        if len(self.recent) > RECENT_RECORDS:
            del self.recent[0]
        events.append(Record(place.step, estimated, signals, fields, row.size_bytes, not self.awaited, predates_error))

    def is_whole_row(self, keys: list[str]) -> bool:
        """Whether the latest record was one row with these keys, and nothing waits for the next."""
        return not (self.is_split or self.awaited or self.early or self._has_unread_parts) and list(self.fields) == keys

    def add_batch(self, batch: Records, latest: list[Recent], events: list[Event]) -> None:
        self.count, self.is_estimated = self.count + len(batch.steps), batch.estimated
        self.fields, self.signals, self.parts = row_of(batch.fields, -1), row_of(batch.signals, -1), 0
        self.recent = [*self.recent, *latest][-RECENT_RECORDS:]
        events.append(batch)

    def amend_latest(self, row: Row, rank: int, events: list[Event]) -> None:
        """Add a row to the latest record. Of two values for one key, a NaN stands, and else the lower rank's."""
        latest, known = self.recent[-1], self.fields
        outranks, latest.rank = rank < latest.rank, min(rank, latest.rank)
        new = {key: value for key, value in row.fields.items() if _replaces(value, known.get(key, _ABSENT), outranks)}
        if not new:
            events.append(REPEATED)
            return
        if outranks:
            events.append(REPEATED)  # the row that it replaces
        self.parts, self.meanings = self.parts + 1, tuple(dict.fromkeys(self.meanings + row.meanings))
        if not self._has_unread_parts or self._cannot_wait(new):
            self.fields = known | new
            events.append(self._read_again(new))
            return
        if len(known) < HISTORY_KEYS:
            known |= new  # by now it is our own copy
        events.append(Amendment(latest.step, 0, {}, new))

    @property
    def _has_unread_parts(self) -> bool:
        return self.parts > _PARTS_READ_AT_ONCE

    def _cannot_wait(self, new: Fields) -> bool:
        """Whether a part holds a signal that is not finite, and is among the step's first to do so."""
        if self.broken_parts >= _PARTS_READ_AT_ONCE or not any(map(_is_broken, new.values())):
            return False
        is_broken = any(map(_is_broken, training_signals(layout_of(tuple(new), self.meanings), new).values()))
        self.broken_parts += is_broken
        return is_broken

    def _read_again(self, new: Fields) -> Amendment:
        """Work the latest record's signals out afresh, and return what has changed."""
        before = self.signals
        signals = self.signals = training_signals(layout_of(tuple(self.fields), self.meanings), self.fields)
        changed = {name: value for name, value in signals.items() if name not in before or before[name] is not value}
        self.is_split |= not signals.keys() <= before.keys()
        self.awaited = [name for name in self.awaited if name not in signals]
        withdrawn = tuple(name for name in before if name not in signals)
        completes = tuple(signals) if changed and not self.awaited else ()
        return Amendment(self.step, 0, changed, new, withdrawn, completes)

    def amend_earlier(
        self, row: Row, layout: Layout, step: int, back: int | None, rank: int, events: list[Event]
    ) -> None:
        """Add a late row to an earlier record, whose fields are gone, if its signals are news or its rank is lower."""
        is_news = not self.is_estimated and all(self.reached.get(name, -1) < step for name in layout.defining)
        earlier = None if back is None else self.recent[-1 - back]
        outranks = earlier is not None and rank < earlier.rank
        if earlier is not None and outranks:
            earlier.rank = rank
        if not is_news:
            events.append(REPEATED)
        if is_news or outranks:
            events.append(Amendment(step, back, training_signals(layout, row.fields), row.fields))
        elif broken := {name: one for name, one in training_signals(layout, row.fields).items() if _is_broken(one)}:
            events.append(
                Amendment(step, back, broken, {key: one for key, one in row.fields.items() if _is_broken(one)})
            )

    def add_other(self, row: Row, step: int, rank: int, events: list[Event], *, is_validation: bool) -> None:
        """Take a row that makes no record by itself. It may be a part of one."""
        if step == self.step and not self.is_estimated:
            if not is_validation or not row.fields.keys() <= self.fields.keys():
                self.amend_latest(row, max(rank, self.recent[-1].rank), events)
            return
        if step > self.step:
            earlier = self.early[1] if self.early is not None and self.early[0] == step else {}
            self.early = step, row.fields | earlier if len(earlier) < HISTORY_KEYS else earlier
        if not is_validation:
            events.append(Extra(step, row.fields))

    def reach(self, step: int, defining: tuple[str, ...]) -> None:
        for name in defining:
            if self.reached.get(name, -1) < step:
                self.reached[name] = step

    def close(self, events: list[Event]) -> None:
        """Close the latest step. No more of it is expected, so what it lacks is absent."""
        if self._has_unread_parts:
            events.append(self._read_again({}))
        self.parts = self.broken_parts = 0
        if self.awaited:
            self.recent[-1].lacks, self.awaited = tuple(self.awaited), []
            events.append(Amendment(self.step, 0, {}, {}, completes=tuple(self.signals)))


def _replaces(value: object, known: object, outranks: bool) -> bool:
    if known is _ABSENT:
        return True
    return not _is_broken(known) and (_is_broken(value) or (outranks and value != known))


def _is_broken(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

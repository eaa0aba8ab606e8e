"""Turns the rows that decoders find into records, validations and the marks between attempts."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats.text.bars import StepTracker
from rollwatch.processors.assembly.keys import Translator, as_number, training_signals, validation_signals
from rollwatch.processors.events import Event, Finished, Progress, Record, Skipped, Started, Validation

UNPARSABLE = Skipped("unparsable")
_LARGEST_STEP = 10**12


class Position(Struct):
    """How far the current attempt has come."""

    steps: StepTracker = field(default_factory=StepTracker)
    formats: list[str] = []
    own_step: int | None = None
    epoch: float | None = None
    rank: int | None = None  # the rank whose records count, where several print them
    finished: bool = False
    line_endings: list[str] = []  # the keys that verl's lines have ended on
    last_dict: dict[str, Any] = {}
    is_scheduled: bool = False  # whether the learning rate moves from record to record


class Transcript:
    def __init__(self, position: Position, user_keys: Sequence[tuple[str, str]]) -> None:
        self.position = position
        self.steps = position.steps
        self.translator = Translator(user_keys)
        self.events: list[Event] = []

    def add_row(
        self,
        format_name: str,
        fields: dict[str, Any],
        step: int | None,
        line_bytes: int = 0,
        *,
        all_numbers: bool = False,
    ) -> None:
        layout = self.translator.layout(fields)
        if layout.is_training:
            signals = training_signals(layout, fields, all_numbers=all_numbers)
            if (place := self._place(step, fields.get("epoch"))) is not None:
                self.note_format(format_name)
                self.events.append(Record(*place, signals, fields, line_bytes))
        if layout.has_validation:
            self.note_format(format_name)
            if step is None and not layout.is_training:
                self.steps.skip_evaluation()
            at = self.steps.last if step is None else step
            self.events.append(Validation(at, validation_signals(layout, fields), fields))

    def note_format(self, name: str) -> None:
        if name not in self.position.formats:
            self.position.formats.append(name)

    def start(self) -> None:
        self.forget_attempt()
        self.steps.restart()
        self.events.append(Started())

    def finish(self) -> None:
        self.position.finished = True
        self.events.append(Finished())

    def plan(self, total_steps: int) -> None:
        if total_steps != self.steps.planned_steps:
            self.steps.planned_steps = total_steps
            self.events.append(Progress(None, total_steps))

    def forget_attempt(self) -> None:
        position = self.position
        position.own_step = position.epoch = position.rank = None
        position.finished, position.last_dict = False, {}

    def _place(self, step: int | None, epoch: Any) -> tuple[int, bool] | None:
        """A record's step and whether that is an estimate, or None if it repeats the record before it."""
        position, steps = self.position, self.steps
        if step is not None:
            if step == position.own_step:
                return None
            if position.finished or (position.own_step is not None and step < position.own_step):
                self.forget_attempt()
                self.events.append(Started())
            position.own_step = steps.last = step
            steps.logged_steps.clear()
            return step, False
        epoch = as_number(epoch)
        if position.finished:
            self.start()
        elif epoch is not None and position.epoch is not None and 0 <= epoch < position.epoch:
            resumed_at = max(round(steps.last * (epoch / position.epoch)) - steps.cadence, 0)
            self.start()
            steps.last = resumed_at
        position.epoch = epoch
        return steps.estimate(epoch)


def as_step(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < _LARGEST_STEP else None

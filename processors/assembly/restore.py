"""An assembler's state for a run that is picked up midway, with nothing but its life and its last records."""

from rollwatch.processors.assembly.attempts import Assembly, Attempt
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.keys import as_number, layout_of, step_of
from rollwatch.processors.assembly.steps import StepEstimator
from rollwatch.processors.assembly.writers import KindState, Writer
from rollwatch.processors.history.entries import Entry
from rollwatch.processors.life import Life


def restored_assembly(life: Life, last_records: list[Entry], stream: int, segments: dict[str, int]) -> Assembly:
    """`stream` is the one taken to have given the records, and `segments` has each kind's latest."""
    attempt = Attempt(
        life.attempt,
        has_unseen_records=bool(life.attempt_records),
        has_died=life.state in ("crashed", "stopped", "abandoned"),
        has_finished=life.state == "finished",
    )
    steps = StepEstimator(planned_steps=life.total_steps, released=attempt.has_died)
    if life.bar_step is not None:
        steps.bar, steps.total = life.bar_step, life.total_steps
    assembly = Assembly(
        attempt, steps, kinds={name: KindState(segment, life.attempt) for name, segment in segments.items()}
    )
    if last_records and life.step is not None:
        steps.last, steps.cadence = life.step, max(last_records[-1].step - last_records[0].step, 1)
        assembly.writers[stream, None] = _writer_after(last_records[-1], life.step)
        attempt.streams_heard.append(stream)
    return assembly


def _writer_after(record: Entry, step: int) -> Writer:
    layout, epoch = layout_of(tuple(record.fields)), as_number(record.fields.get("epoch"))
    if epoch is not None and step_of(Row("", record.fields), layout) is None:
        return Writer(epoch=epoch, has_trained=True)
    return Writer(step=step, reached=dict.fromkeys(layout.defining, step), has_trained=True)

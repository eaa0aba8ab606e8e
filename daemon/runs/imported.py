"""The state from which a run of version 1 or 2 goes on, where its logs cannot be read again."""

import heapq
from copy import deepcopy
from typing import get_args

from msgspec.structs import asdict, replace

from rollwatch.daemon.runs.ledger import alert_of, incident_of
from rollwatch.daemon.runs.pipeline import PipelineState
from rollwatch.daemon.store.schema import ImportedRun, StoredError, StoredLife
from rollwatch.processors.assembly.attempts import Assembly, Attempt
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.steps import StepEstimator
from rollwatch.processors.assembly.writers import KindState, Writer
from rollwatch.processors.events import Error, Sample
from rollwatch.processors.history.entries import WITHDRAWN, Contents, Entry, History, Table
from rollwatch.processors.incidents.alerts import AlertLog
from rollwatch.processors.key_mapping.layout import as_number, layout_of, step_of
from rollwatch.processors.lifecycle import Life, Suspect
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series, Summary
from rollwatch.processors.statistics.signal_set import SignalSet
from rollwatch.processors.trimode.diagnostics import RANK_ZERO_PREFIX, by_mode


def restored(blank: PipelineState, imported: ImportedRun, history: History) -> PipelineState:
    """Fill a run's blank state. It reads the whole history."""
    old = deepcopy(imported)
    alerts, incidents = list(map(alert_of, old.alerts)), list(map(incident_of, old.incidents))
    blank.run = RunState(
        life=_life(old.life),
        signals=SignalSet(labels_dropped=old.labels_dropped),
        alert_log=AlertLog(alerts, incidents, old.incidents_opened, old.alerts_dropped),
        history=Contents(old.history_rows, old.history_keys),
        totals=old.totals,
        formats=old.formats,
        roles=old.roles,
        phase=old.phase,
        comparisons=old.comparisons,
        failed_jobs=old.failed_jobs,
        skipped=old.skipped,
        settings=old.settings,
    )
    summaries = {
        name: Summary(one.count, one.first, one.last, one.low, one.high, one.terms) for name, one in old.signals.items()
    }
    last_records = _fill_windows(blank.run, summaries, history)
    for info, times in zip(blank.streams, old.time_ranges, strict=True):
        info.time_range = times
    first = blank.streams[0].kind
    speakers = (n for n, one in enumerate(blank.streams) if (one.kind, one.segment) == (first, old.segments.get(first)))
    blank.assembly = _assembly(blank.run.life, last_records, next(speakers, 0), old.segments)
    return blank


def _life(old: StoredLife) -> Life:
    suspect = Suspect(_error(old.suspect.error), old.suspect.time, old.suspect.bytes_after) if old.suspect else None
    fatal = _error(old.fatal) if old.fatal else None
    return replace(Life(**asdict(old)), suspect=suspect, fatal=fatal, now=old.last_arrival or 0.0)


def _error(old: StoredError) -> Error:
    return Error(old.kind, old.reach, old.text, old.rank, old.where, old.traceback)


def _fill_windows(state: RunState, summaries: dict[str, Summary], history: History) -> list[Entry]:
    """Fill the windows of a state that has none. Returns the last two records of its latest attempt."""
    signals, attempt, records = state.signals, 1, list[Entry]()
    for name in summaries:
        signals[name]  # so that they keep their order
    for row in heapq.merge(*map(history.rows, get_args(Table)), key=lambda row: (row.attempt, row.step)):
        if row.attempt > attempt:
            attempt, records, state.samples = row.attempt, [], []
            signals.begin_attempt()
        values = {name: value for name, value in row.signals.items() if value != WITHDRAWN}
        signals.observe(values, row.step)
        if row.table == "records":
            signals.note_absences(values, row.step)
            records = [*records[-1:], row]
        elif row.table == "samples":
            state.samples = [Sample(row.step, text, tokens) for text, tokens in row.fields.get("samples", ())]
    if attempt < state.life.attempt:
        records, state.samples = [], []
        signals.begin_attempt()
    for name, summary in summaries.items():
        _make_whole(signals[name], summary)
    state.trimode.modes = list(by_mode(state.totals, RANK_ZERO_PREFIX))
    return records


def _make_whole(series: Series, whole: Summary) -> None:
    """Give a series the stored summary's figures for the whole run, since a history may have holes."""
    if (earlier := whole.count - len(series.values)) > 0:
        series.past = replace(whole, count=earlier, terms=[*whole.terms, *(-value for value in series.values)])


def _assembly(life: Life, last_records: list[Entry], stream: int, segments: dict[str, int]) -> Assembly:
    """Rebuild an assembly. `stream` is taken to have given the records, and `segments` has each kind's latest."""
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

"""Rebuilds a run's windows from its history, for a release that cannot use the stored ones."""

import heapq
from typing import get_args

from msgspec.structs import replace

from rollwatch.processors.events import Sample
from rollwatch.processors.history.entries import WITHDRAWN, Entry, History, Table
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode.diagnostics import RANK_ZERO_PREFIX, by_mode
from rollwatch.processors.windows.series import Series
from rollwatch.processors.windows.summary import Summary


def rebuild(state: RunState, summaries: dict[str, Summary], history: History) -> list[Entry]:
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
    """A history may have holes, so the figures for the whole run come from the stored summary."""
    if (earlier := whole.count - len(series.values)) > 0:
        series.past = replace(whole, count=earlier, terms=[*whole.terms, *(-value for value in series.values)])

"""Several copies of one training, such as its console and its TensorBoard files.

Whichever copy gives a step first makes its record, so that it is judged at once. The others add only what it lacks.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.records import REPEATED
from rollwatch.processors.assembly.writers import KindState, StreamInfo, Writer
from rollwatch.processors.events import Amendment, Event, Record, Signals
from rollwatch.processors.key_mapping.layout import Layout, training_signals
from rollwatch.processors.signals import COMPONENT_PREFIX

_KEYS_KEPT = 1000


class Copies:
    def __init__(self, state: Assembly, streams: Sequence[StreamInfo], events: list[Event]) -> None:
        self._state, self._streams, self._events = state, streams, events

    def is_outdated(self, stream: int) -> bool:
        """Whether it is a snapshot after a restart, whose rows cannot be matched with the other copies' attempts."""
        return self._streams[stream].is_snapshot and self._state.attempt.number > 1

    def gives_validations(self, stream: int) -> bool:
        attempt, kind = self._state.attempt, self._streams[stream].kind
        if attempt.validating_kind is None:
            attempt.validating_kind = kind
        return attempt.validating_kind == kind

    def note_row(self, stream: int, row: Row, layout: Layout) -> None:
        kind = self._state.kinds[self._streams[stream].kind]
        if not self._state.writers.get((stream, row.rank), Writer()).owes_restart:
            kind.attempt = self._state.attempt.number
        if not row.fields.keys() <= set(kind.keys):
            kind.keys = list(dict.fromkeys([*row.fields, *kind.keys]))[: max(len(row.fields), _KEYS_KEPT)]
            given = (name for name in self._signals(stream, row, layout) if name != "reward" or not _is_summed(row))
            kind.signals = list(dict.fromkeys([*kind.signals, *given]))[:_KEYS_KEPT]

    def other_maker(self, stream: int, back: int | None) -> KindState | None:
        """The kind that made a record, unless it is this stream's own."""
        if len(self._state.kinds) == 1 or back is None or (record := self._state.attempt.records.before(back)) is None:
            return None
        return None if record.kind == self._streams[stream].kind else self._state.kinds.get(record.kind)

    def amend(self, stream: int, maker: KindState, row: Row, layout: Layout, step: int, back: int | None) -> None:
        records, given = self._state.attempt.records, self._signals(stream, row, layout)
        # A flush can end in mid-step, and the record then lacks what its maker usually gives.
        lacking = {*records.recent[-1 - (back or 0)].lacks, *(() if back else records.awaited)}
        known = set(maker.keys) - {key for name, key in layout.training if name in lacking}
        fields = {key: value for key, value in row.fields.items() if key not in known}
        signals = {name: value for name, value in given.items() if name not in maker.signals or name in lacking}
        records.awaited = [name for name in records.awaited if back or name not in signals]
        if not signals:
            self._events.append(REPEATED)
        if fields or signals:
            completes = tuple(given) if signals and not self._is_rollouts(stream) else ()
            self._events.append(Amendment(step, back, signals, fields or row.fields, completes=completes))

    def qualify_latest(self, stream: int, row: Row) -> None:
        """Adjust the record that has just been made for what the other copies know."""
        record = self._events[-1]
        assert isinstance(record, Record)
        if self._is_rollouts(stream):
            signals = _without_components(record.signals)
            if _is_summed(row) and any("reward" in kind.signals for kind in self._state.kinds.values()):
                signals.pop("reward", None)
            record = replace(record, signals=signals, is_whole=False)
        self._events[-1] = replace(record, estimated=record.estimated and not self._state.steps.is_confirmed)

    def _signals(self, stream: int, row: Row, layout: Layout) -> Signals:
        signals = training_signals(layout, row.fields)
        return _without_components(signals) if self._is_rollouts(stream) else signals

    def _is_rollouts(self, stream: int) -> bool:
        return self._streams[stream].kind == "rollouts"


def _is_summed(row: Row) -> bool:
    """Whether its reward is our sum of a dump's components, which gives way to the trainer's weighted one."""
    return row.format == "rollouts" and all(signal != "reward" for signal, _ in row.meanings)


def _without_components(signals: Signals) -> Signals:
    """Drop the components. Rollouts name theirs in their own way, and the trainer's record would seem to lack them."""
    return {name: value for name, value in signals.items() if not name.startswith(COMPONENT_PREFIX)}

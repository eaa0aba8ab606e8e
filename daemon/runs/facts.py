"""What one stream shows when it is read alone. Grouping goes by these facts, and never by the files."""

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.processors import events
from rollwatch.processors.assembly import items
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.batch import row_of, rows_of
from rollwatch.processors.key_mapping.layout import as_number
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.trimode.events import Probe

COMPARED = ("loss", "reward", "length", "grad_norm", "entropy", "kl", "components")  # the last is their sum
FIRST_RECORDS = 32  # runs of a sweep can be equal while their learning rates warm up
_LATEST_RECORDS = 64
_RUNGS_PER_DOUBLING = 4  # of the records kept in between, at which a copy that lags far behind is still compared
_ATTEMPTS_KEPT = 64
_ATTEMPTS_KEPT_WHOLE = 2  # older ones keep only their first records
_SAVES_KEPT = 200
_PACKED_RECORD = struct.Struct(f"<2q{len(COMPARED)}f")
_LARGEST_KEPT = 3e38  # in four bytes
_SIGNS_OF_TRAINING = events.Record, events.Validation, events.RewardBatch, events.Comparison, Probe
_TRACKERS = "wandb", "swanlab", "fragments"
_SAMPLERS_KEYS = "rollout/", "perf/", "eval/"


class KeptRecord(NamedTuple):
    place: int  # in its attempt, from 0
    step: int
    values: tuple[float, ...]  # of `COMPARED`, with NaN for one that is absent, and infinity for any not finite

    def packed(self) -> bytes:
        return _PACKED_RECORD.pack(self.place, self.step, *self.values)


class AttemptFacts(Struct, frozen=True):
    records: int = 0
    kept: bytes = b""  # some of the records, packed, since thousands of streams hold them
    has_own_steps: bool = False
    positions: tuple[float, ...] = ()  # of the first two records: their own steps or, if they have none, epochs
    last_position: float = 0.0
    bar_step: int = 0
    has_died: bool = False
    has_finished: bool = False
    tracker_id: str | None = None
    output_dir: str | None = None  # where it has saved, as the log spells it

    @property
    def is_mid_run(self) -> bool:
        """Whether its first record is further from the start than its second is from its first."""
        return len(self.positions) == 2 and self.positions[0] > 1.5 * max(self.positions[1] - self.positions[0], 0)

    def kept_records(self) -> list[KeptRecord]:
        return [KeptRecord(one[0], one[1], one[2:]) for one in _PACKED_RECORD.iter_unpack(self.kept)]


class StreamFacts(Struct, frozen=True):
    attempts: tuple[AttemptFacts, ...] = (AttemptFacts(),)
    resumed_from: str | None = None  # the checkpoint that it loaded before its first record
    saved: tuple[str, ...] = ()
    shows_training: bool = False
    began_at: float | None = None  # a time by which its first record had been written
    trained_at: float = 0.0  # when it was last seen to give a record, as that happened
    written_at: float = 0.0

    def outline(self) -> object:
        """Return what changes whenever these facts may prove a join that they did not prove before."""
        last = self.attempts[-1]
        stage = (
            last.records if last.records <= FIRST_RECORDS // 4 else min(last.records, FIRST_RECORDS).bit_length() + 8
        )
        ending = last.has_died, last.has_finished
        return len(self.attempts), stage, last.bar_step > 1, ending, last.tracker_id, last.output_dir, self.resumed_from


class FactsState(Struct):
    facts: StreamFacts = field(default_factory=StreamFacts)
    assembly: Assembly = field(default_factory=Assembly)


class FactFinder:
    """Assembles one stream by itself, and keeps its facts up to date."""

    def __init__(self, state: FactsState, stream: StreamId, meanings: items.Meanings = ()) -> None:
        self.state, self._kind = state, stream.kind
        self._assembler = Assembler(state.assembly, [StreamInfo()], meanings)
        self._arrival = events.Arrival(0.0, 0, live=False)
        self._latest: list[tuple[int, events.Signals]] = []  # steps and signals of records that are not yet in `kept`

    def add(self, read: Iterable[items.Item], written_at: float) -> None:
        self._change(written_at=written_at)
        for item in read:
            self._assembler.add(0, item)
            if isinstance(item, items.TrackerRun):
                self._take_events()
                self._change_attempt(tracker_id=item.id)
        self._take_events()

    def _take_events(self) -> None:
        for event in self._assembler.take_events():
            if not self.state.facts.shows_training and self._shows_training(event):
                self._change(shows_training=True)
            self._take(event)
        self._keep_records()

    def _take(self, event: events.Event) -> None:
        facts = self.state.facts
        match event:
            case events.Record():
                self._record(event)
            case events.Records():
                self._records(event)
            case events.Amendment(records_back=int(back)) if event.signals:
                self._amend(back, event.signals)
            case events.Arrival():
                self._arrival = event
            case events.Progress(step=int(step)):
                self._change_attempt(bar_step=step)
            case events.Checkpoint(path=str(path)) if path not in facts.saved:
                self._change(saved=(*facts.saved[1 - _SAVES_KEPT :], path))
                self._change_attempt(output_dir=path.rstrip("/").rpartition("/")[0] or None)
            case events.Error(reach="main" | "process"):
                self._change_attempt(has_died=True)
            case events.Finished():
                self._change_attempt(has_finished=True)
            case events.Restarted():
                self._begin_attempt()

    def _shows_training(self, event: events.Event) -> bool:
        if self._kind == "tensorboard" and isinstance(event, events.Record | events.Extra | events.Validation):
            # slime's sampler makes a second folder of events, whose steps are not those of its trainer's folder.
            has_reward = isinstance(event, events.Record) and "reward" in event.signals
            return has_reward or not all(key.startswith(_SAMPLERS_KEYS) for key in event.fields)
        if isinstance(event, events.Rollouts):  # an evaluation's results have scores too, but no steps
            return event.step is not None or (event.is_printed and any(one.components for one in event.kept))
        is_of_a_job = isinstance(event, events.Error) or (isinstance(event, events.Progress) and event.total_steps)
        is_of_a_tracker = self._kind in _TRACKERS and isinstance(event, events.Extra)
        tells_of_a_job = self._kind in ("console", "swanlab") and is_of_a_job
        return isinstance(event, _SIGNS_OF_TRAINING) or is_of_a_tracker or bool(tells_of_a_job)

    def _record(self, record: events.Record) -> None:
        facts, attempt = self.state.facts, self.state.facts.attempts[-1]
        if facts.began_at is None:
            began_at = self._arrival.time or facts.written_at
            self._change(began_at=began_at, resumed_from=self.state.assembly.resumed_from)
        if self._arrival.live:
            self._change(trained_at=min(self._arrival.time, facts.written_at or math.inf))
        position = (as_number(record.fields.get("epoch")) if record.estimated else None) or float(record.step)
        self._latest.append((record.step, record.signals))
        self._change_attempt(
            records=attempt.records + 1,
            has_own_steps=not record.estimated,
            positions=(*attempt.positions, position)[:2],
            last_position=position,
        )

    def _records(self, batch: events.Records) -> None:
        attempt, compared = (
            self.state.facts.attempts[-1],
            {name: one for name, one in batch.signals.items() if name in COMPARED or name.startswith(COMPONENT_PREFIX)},
        )
        self._latest += zip(batch.steps[:-1], rows_of(compared, len(batch.steps)), strict=False)
        self._change_attempt(records=attempt.records + len(batch.steps) - 1)
        self._record(events.Record(batch.steps[-1], batch.estimated, row_of(compared, -1), row_of(batch.fields, -1)))

    def _amend(self, back: int, signals: events.Signals) -> None:
        if back < len(self._latest):
            step, known = self._latest[-1 - back]
            self._latest[-1 - back] = step, known | signals
        elif (place := back - len(self._latest) + 1) <= len(kept := self.state.facts.attempts[-1].kept_records()):
            pairs = zip(kept[-place].values, self._values(signals), strict=True)
            kept[-place] = kept[-place]._replace(values=tuple(old if math.isnan(new) else new for old, new in pairs))
            self._change_attempt(kept=b"".join(map(KeptRecord.packed, kept)))

    def _keep_records(self) -> None:
        if not self._latest:
            return
        attempt, size = self.state.facts.attempts[-1], _PACKED_RECORD.size
        old_places = enumerate(one[0] for one in _PACKED_RECORD.iter_unpack(attempt.kept))
        kept = [attempt.kept[n * size : (n + 1) * size] for n, place in old_places if _is_kept(place, attempt.records)]
        for place, (step, signals) in enumerate(self._latest, attempt.records - len(self._latest)):
            if _is_kept(place, attempt.records):
                kept.append(KeptRecord(place, step, self._values(signals)).packed())
        self._change_attempt(kept=b"".join(kept))
        self._latest = []

    def _values(self, signals: events.Signals) -> tuple[float, ...]:
        """Return the values to compare: of a dump only the rewards, since it counts lengths in its own way."""
        parts = [one for name, one in signals.items() if name.startswith(COMPONENT_PREFIX) and one is not None]
        own = [signals.get(name) if self._kind != "rollouts" or name == "reward" else None for name in COMPARED[:-1]]
        values = *own, sum(parts) if parts else None
        return tuple(math.nan if one is None else one if abs(one) < _LARGEST_KEPT else math.inf for one in values)

    def _begin_attempt(self) -> None:
        self._keep_records()
        attempts = [*self.state.facts.attempts, AttemptFacts()]
        if len(attempts) > _ATTEMPTS_KEPT_WHOLE:
            old = attempts[-1 - _ATTEMPTS_KEPT_WHOLE]
            attempts[-1 - _ATTEMPTS_KEPT_WHOLE] = replace(old, kept=old.kept[: FIRST_RECORDS * _PACKED_RECORD.size])
        if len(attempts) > _ATTEMPTS_KEPT:
            del attempts[_ATTEMPTS_KEPT // 2]  # the first ones and the latest ones are what other logs can match
        self._change(attempts=tuple(attempts))

    def _change(self, **changes: object) -> None:
        self.state.facts = replace(self.state.facts, **changes)

    def _change_attempt(self, **changes: object) -> None:
        *earlier, last = self.state.facts.attempts
        self._change(attempts=(*earlier, replace(last, **changes)))


def _is_kept(place: int, records: int) -> bool:
    if place < FIRST_RECORDS or place >= records - _LATEST_RECORDS:
        return True
    return place % ((1 << place.bit_length() - 1) // _RUNGS_PER_DOUBLING) == 0

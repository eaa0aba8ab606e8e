"""Between a run's working state and its stored document."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct, msgpack
from msgspec.structs import asdict, replace

from rollwatch.daemon.formats.parser import ParserState
from rollwatch.daemon.runs.pipeline import PipelineState, Stream
from rollwatch.daemon.store import schema
from rollwatch.daemon.store.schema import Announced, Memory, RunHeader, RunOutline, StoredRun, StoredStream
from rollwatch.daemon.store.shapes import shape_of
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.merge import Buffer
from rollwatch.processors.assembly.restore import restored_assembly
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Sample
from rollwatch.processors.history.entries import Contents, History
from rollwatch.processors.history.rebuild import rebuild
from rollwatch.processors.incidents.alerts import AlertBook
from rollwatch.processors.life import Life
from rollwatch.processors.masking import masked_fields
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode.diagnostics import TriModeState
from rollwatch.processors.windows.signals import SignalSet
from rollwatch.processors.windows.summary import Summary

Value = TypeVar("Value")

NOTHING_READ = Memory("", b"")
_AS_THEY_ARE = ("totals", "skipped", "formats", "roles", "phase", "settings", "comparisons", "failed_jobs")


class _StreamMemory(Struct):
    info: StreamInfo
    decoder: ParserState
    held: list[tuple[str, Raw]]  # items, each with the name of its kind
    has_more: bool
    step: int | None
    attempt: int


class _RunMemory(Struct):
    life: Life
    signals: SignalSet
    trimode: TriModeState
    samples: list[Sample]
    assembly: Assembly
    streams: list[_StreamMemory]


def as_stored(header: RunHeader, announced: Announced, state: PipelineState) -> StoredRun:
    run = state.run
    pairs = zip(header.streams, state.streams, strict=True)
    streams = [replace(stored, time_range=stream.decoder.time_range()) for stored, stream in pairs]
    memory = _RunMemory(run.life, run.signals, run.trimode, run.samples, state.assembly, [*map(_packed, state.streams)])
    return StoredRun(
        **asdict(replace(header, streams=streams)),
        **{name: getattr(run, name) for name in _AS_THEY_ARE},
        announced=announced,
        life=_as(schema.StoredLife, run.life),
        book=_as(schema.StoredBook, run.book),
        signals={name: _as(schema.StoredSignal, one.summary()) for name, one in run.signals.series.items()},
        labels_dropped=run.signals.labels_dropped,
        history_rows=run.history.rows,
        history_keys=run.history.keys,
        memory=Memory(memory_shape(), msgpack.encode(memory)),
    )


def as_unread(header: RunHeader, announced: Announced) -> StoredRun:
    """Thousands of runs may be found at once, and an empty memory would be most of each one's document."""
    state = PipelineState(header.name, [])
    fit_to_header(state, header)
    return replace(as_stored(header, announced, state), memory=NOTHING_READ)


def header_of(stored: RunHeader) -> RunHeader:
    return RunHeader(**{name: getattr(stored, name) for name in RunHeader.__struct_fields__})


def with_header(stored: StoredRun, header: RunHeader, announced: Announced) -> StoredRun:
    pairs = zip(header.streams, stored.streams, strict=True)
    streams = [replace(stream, time_range=before.time_range) for stream, before in pairs]
    return replace(stored, **asdict(replace(header, streams=streams)), announced=announced)


def fit_to_header(state: PipelineState, header: RunHeader) -> None:
    """The header may have another name by now, further streams, and other places for them."""
    state.name = header.name
    state.streams += (Stream.of(os.fsdecode(one.path), one.source) for one in header.streams[len(state.streams) :])
    for one, stream in zip(header.streams, state.streams, strict=True):
        stream.source, info = one.source, stream.info
        info.launch, info.kind, info.segment, info.rank = one.launch, one.track, one.turn, one.rank
        stream.lane.has_more &= not one.is_closed


def remembered(stored: StoredRun) -> PipelineState | None:
    """None if this release cannot use the run's memory."""
    if stored.memory is None or stored.memory.shape != memory_shape():
        return None
    with suppress(msgspec.DecodeError, ValueError, KeyError):
        memory = msgpack.decode(stored.memory.body, type=_RunMemory)
        streams = [_unpacked(*pair) for pair in zip(stored.streams, memory.streams, strict=True)]
        run = replace(
            _facts(stored), life=memory.life, signals=memory.signals, trimode=memory.trimode, samples=memory.samples
        )
        return PipelineState(stored.name, streams, memory.assembly, run)
    return None


def recalled(stored: StoredRun, history: History) -> PipelineState:
    """The state of a run with no usable memory. It reads the whole history."""
    run = _facts(stored)
    last_records = rebuild(run, {name: _as(Summary, signal) for name, signal in stored.signals.items()}, history)
    time_field = "trainer_times" if "trimode" in stored.formats else "prefix_times"
    streams = [Stream.of(os.fsdecode(one.path), one.source) for one in stored.streams]
    for stream, one in zip(streams, stored.streams, strict=True):
        stream.decoder = replace(stream.decoder, at_start_of_file=False, **{time_field: one.time_range})
    begun = sorted((one for one in stored.streams if one.cursor), key=lambda one: one.turn)
    turns, first = {one.track: one.turn for one in begun}, stored.streams[0].track
    speakers = (n for n, one in enumerate(stored.streams) if (one.track, one.turn) == (first, turns.get(first)))
    assembly = restored_assembly(run.life, last_records, next(speakers, 0), turns)
    return PipelineState(stored.name, streams, assembly, run)


def life_and_book(stored: RunOutline) -> tuple[Life, AlertBook]:
    life = _as(Life, stored.life)
    life.now = life.last_arrival or 0.0
    return life, _as(AlertBook, stored.book)


def _facts(stored: StoredRun) -> RunState:
    life, book = life_and_book(stored)
    return RunState(
        life=life,
        signals=SignalSet(labels_dropped=stored.labels_dropped),
        book=book,
        history=Contents(stored.history_rows, stored.history_keys),
        **{name: getattr(stored, name) for name in _AS_THEY_ARE},
    )


def _as(kind: type[Value], twin: Struct) -> Value:
    return msgspec.convert(twin, kind, from_attributes=True)


def _packed(stream: Stream) -> _StreamMemory:
    lane = stream.lane
    held = [(type(item).__name__, _masked(item)) for item in lane.held]
    return _StreamMemory(stream.info, _masked(stream.decoder), held, lane.has_more, lane.step, lane.attempt)


def _masked(unjudged: Struct) -> Any:
    """Encode a struct without its secrets. Text is masked on its way to the processors, and this has not got there."""
    fields = masked_fields({"state": msgspec.to_builtins(unjudged, builtin_types=(bytes, bytearray))})
    return Raw(msgpack.encode(fields["state"]))


def _unpacked(stored: StoredStream, memory: _StreamMemory) -> Stream:
    lane = Buffer()
    lane.held += (msgpack.decode(item, type=_item_kinds()[kind]) for kind, item in memory.held)
    lane.has_more, lane.step, lane.attempt = memory.has_more, memory.step, memory.attempt
    return Stream(stored.source, memory.info, memory.decoder, lane)


@cache
def _item_kinds() -> dict[str, Any]:
    def with_subclasses(kind: type[Struct]) -> Iterator[type[Struct]]:
        yield kind
        for subclass in kind.__subclasses__():
            yield from with_subclasses(subclass)

    return {kind.__name__: kind for base in get_args(Item) for kind in with_subclasses(base)}


@cache
def memory_shape() -> str:
    shapes = shape_of(_RunMemory), {name: shape_of(kind) for name, kind in sorted(_item_kinds().items())}
    return hashlib.blake2b(msgpack.encode(shapes), digest_size=8).hexdigest()

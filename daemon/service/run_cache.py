"""What is cached of a run: its pipeline, to spare a replay, and a summary, to spare loading that for an ended run."""

import zlib
from collections import deque
from functools import cache

from msgspec import DecodeError, Struct, msgpack

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState
from rollwatch.daemon.store import stream_log
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.merge import Buffer
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Arrival
from rollwatch.processors.incidents.alerts import AlertLog
from rollwatch.processors.lifecycle import Life
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.state import RunState

_decode_snapshot = msgpack.Decoder(RunSnapshot).decode


class _CachedBuffer(Struct):
    held: bytes  # packed as in a stream log, and so masked
    step: int | None
    attempt: int
    time: float
    arrivals: list[Arrival]


class CachedPipeline(Struct):
    positions: list[int]  # how many reads it has taken from each stream
    streams: list[StreamInfo]
    buffers: list[_CachedBuffer]
    assembly: Assembly
    run: RunState
    is_in_replay_order: bool

    @classmethod
    def of(cls, state: PipelineState, positions: list[int], *, is_in_replay_order: bool) -> "CachedPipeline":
        buffers = [
            _CachedBuffer(stream_log.pack(one.held), one.step, one.attempt, one.time, list(one.arrivals))
            for one in state.buffers
        ]
        return cls(positions, state.streams, buffers, state.assembly, state.run, is_in_replay_order)

    def state(self, name: str, sources: list[str]) -> PipelineState:
        buffers = [
            Buffer(deque(stream_log.unpack(one.held)), True, one.step, one.attempt, one.time, deque(one.arrivals))
            for one in self.buffers
        ]
        return PipelineState(name, sources, self.streams, buffers, self.assembly, self.run)


class RunSummary(Struct, frozen=True):
    """All that an evicted run keeps in memory, besides its last snapshot."""

    life: Life
    alert_log: AlertLog
    failed_jobs: dict[str, str]
    speaker: int
    judging: str  # under other settings its snapshot is taken again


def pack_snapshot(snapshot: RunSnapshot) -> bytes:
    """Encode a snapshot, in a fraction of the memory that its objects take."""
    return zlib.compress(msgpack.encode(snapshot), 1)


def unpack_snapshot(packed: bytes) -> RunSnapshot:
    """Decode a snapshot. One that is missing, or that this release cannot read, is that of an empty log."""
    try:
        return _decode_snapshot(zlib.decompress(packed))
    except (zlib.error, DecodeError):
        return _blank_snapshot()


@cache
def _blank_snapshot() -> RunSnapshot:
    return Pipeline(PipelineState("", [""], [StreamInfo()]), Config()).snapshot()

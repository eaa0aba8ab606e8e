"""A look at how a launch begins and how it ends, before it is known which run it belongs to."""

from contextlib import closing, suppress
from pathlib import PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.launches import Launch
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.playing import play
from rollwatch.daemon.runs.resumes import Closing, Opening
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.assembly.voices import StreamInfo
from rollwatch.processors.history.entries import Entry, folded

OPENING_RECORDS = 2
_OPENING_CHUNK_BYTES = 8 * 2**10
_MOST_OPENING_BYTES = 4 * 2**20  # verl prints under 1 MB before its first step


def opening_of(launch: Launch, config: Config) -> Opening | None:
    """None until it has two records."""
    pipeline = _pipeline(launch, config, keeps_history=True)
    life, entries = pipeline.state.run.life, list[Entry]()
    with suppress(UserError), closing(play(pipeline, list(launch.ranks), chunk_bytes=_OPENING_CHUNK_BYTES)) as rounds:
        for _ in rounds:
            entries += (entry for entry in pipeline.run.take_history() if entry.table == "records")
            if life.records >= OPENING_RECORDS or life.bytes_read > _MOST_OPENING_BYTES:
                break
    if len(records := folded(entries)) < OPENING_RECORDS:
        return None
    first, second = records[:OPENING_RECORDS]
    position, next_position = (
        _position(one.step, one.fields.get("epoch"), life.step_estimated) for one in (first, second)
    )
    return Opening(
        position=position,
        gap=max(next_position - position, 0.0),
        step_before=2 * first.step - second.step,
        signals=frozenset(first.signals).intersection(("reward", "length", "loss")),
        total_steps=life.total_steps,
        resumed_from=pipeline.state.assembly.resumed_from,
        written_at=max(stream.info.written_at for stream in pipeline.state.streams),
    )


def closing_of(launch: Launch, config: Config) -> Closing:
    pipeline = _pipeline(launch, config, keeps_history=False)
    life, position = pipeline.state.run.life, 0.0
    with suppress(UserError):
        for _ in play(pipeline, list(launch.ranks)):
            if (records := pipeline.state.assembly.attempt.records).count:
                position = _position(records.step, records.epoch, records.is_estimated)
    pipeline.end()
    return Closing(position, life.state == "finished", life.state in ("crashed", "stopped"), life.checkpoints)


def _pipeline(launch: Launch, config: Config, *, keeps_history: bool) -> Pipeline:
    streams = [Stream(path, StreamInfo(rank=rank)) for path, rank in launch.ranks.items()]
    state = PipelineState(PurePath(launch.stem).stem, streams)
    return Pipeline(state, config, lambda *_: None, keeps_history=keeps_history)  # the real reading reports any bug


def _position(step: int, epoch: object, is_estimated: bool) -> float:
    return (as_number(epoch) if is_estimated else None) or float(step)

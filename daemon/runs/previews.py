"""A look at how a launch begins and how it ends, before it is known which run it belongs to."""

import math
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import PurePath

from msgspec import Struct

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.launches import Launch
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.playing import play
from rollwatch.daemon.runs.resumes import Closing, Opening
from rollwatch.daemon.sources import places
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Signals
from rollwatch.processors.history.entries import Entry, folded
from rollwatch.processors.state import RunState

OPENING_RECORDS = 2
COMPARED_RECORDS = 32  # runs of a sweep can be equal while their learning rates warm up
_BEGINNING_CHUNK_BYTES = 64 * 2**10
_MOST_SNIFFED_BYTES = {"notebook": math.inf, "rollouts": math.inf, "jsonl": 2**20, "table": 2**20, "state": 2**20}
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


class Beginning(Struct):
    """How one attempt begins."""

    records: list[Signals] = []
    has_moving_bar: bool = False


def beginnings_of(launch: Launch, config: Config, *, of_every_attempt: bool) -> list[Beginning]:
    pipeline = _pipeline(launch, config, keeps_history=True)
    life, attempts = pipeline.state.run.life, {1: dict[int, Signals]()}

    def keep_first_records() -> None:
        for entry in pipeline.run.take_history():
            records = attempts.setdefault(entry.attempt, {})
            if entry.table == "records" and (entry.number in records or len(records) < COMPARED_RECORDS):
                records.setdefault(entry.number, {}).update(entry.signals)

    with suppress(UserError), closing(play(pipeline, list(launch.ranks), chunk_bytes=_BEGINNING_CHUNK_BYTES)) as rounds:
        for _ in rounds:
            keep_first_records()
            has_seen_enough = life.records > COMPARED_RECORDS or (
                not life.records and life.bytes_read > _MOST_OPENING_BYTES
            )
            if has_seen_enough and not of_every_attempt:
                break
    pipeline.pause()
    keep_first_records()
    has_moving_bar = (life.bar_step or 0) >= OPENING_RECORDS
    trained = [Beginning(list(records.values()), has_moving_bar) for _, records in sorted(attempts.items()) if records]
    return trained or [Beginning([], has_moving_bar)]


def shows_training(path: str, config: Config) -> bool:
    """Whether a file's start has records, or anything else that only a training job prints."""
    pipeline = _pipeline(Launch(path, {path: None}), config, keeps_history=False)
    run, kind = pipeline.state.run, places.kind_of(path)
    most_bytes = _MOST_SNIFFED_BYTES.get(kind, _MOST_OPENING_BYTES)

    def has_shown_it() -> bool:
        life = run.life
        of_a_console = kind == "console" and (life.total_steps or life.suspect or life.fatal)
        of_a_tracker = kind in ("tensorboard", "wandb") and run.history.rows
        return bool(run.observations() or life.validations or run.comparisons or of_a_console or of_a_tracker)

    with suppress(UserError), closing(play(pipeline, [path], chunk_bytes=_BEGINNING_CHUNK_BYTES)) as rounds:
        for taken in accumulate(rounds):
            if has_shown_it() or taken > most_bytes:
                break
    pipeline.pause()
    return has_shown_it() and not (kind == "tensorboard" and _is_of_a_sampler(run))


def _is_of_a_sampler(run: RunState) -> bool:
    """slime's sampler makes a second folder of events, whose steps are not those of its trainer's folder."""
    keys = run.history.keys
    is_all_its_own = all(key.startswith(("rollout/", "perf/", "eval/")) for key in keys)
    return is_all_its_own and any(key.startswith("rollout/") for key in keys) and "reward" not in run.signals.series


def closing_of(launch: Launch, config: Config) -> Closing:
    pipeline = _pipeline(launch, config, keeps_history=False)
    life, position = pipeline.state.run.life, 0.0
    with suppress(UserError):
        for _ in play(pipeline, list(launch.ranks)):
            if (records := pipeline.state.assembly.attempt.records).count:
                position = _position(records.step, records.epoch, records.is_estimated)
    pipeline.end()
    return Closing(position, life.state == "finished", life.state in ("crashed", "stopped"), life.saves.logged())


def _pipeline(launch: Launch, config: Config, *, keeps_history: bool) -> Pipeline:
    streams = [Stream.of(path, path, StreamInfo(rank=rank)) for path, rank in launch.ranks.items()]
    state = PipelineState(PurePath(launch.stem).stem, streams)
    return Pipeline(state, config, lambda *_: None, keeps_history=keeps_history)  # the real reading reports any bug


def _position(step: int, epoch: object, is_estimated: bool) -> float:
    return (as_number(epoch) if is_estimated else None) or float(step)

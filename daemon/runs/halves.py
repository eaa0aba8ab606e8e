"""Plays long logs on two cores: a second process reads and assembles them, and this one judges the events."""

import os
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState
from rollwatch.daemon.runs.playing import play
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.whole import STDIN
from rollwatch.processors.events import Event, Fields, Record
from rollwatch.processors.masking import are_all_numbers

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_WORTH_A_PROCESS_BYTES = 8 * 2**20


class ReaderFailedError(Exception):
    """The second process could not start, met bad input or a bug, or was killed. Play the logs in one instead."""


def is_worth_two_processes(paths: Sequence[str]) -> bool:
    """Only for files, since a pipe cannot be played again."""
    with suppress(OSError):
        files = [Path(file) for path in paths for file in places.files_of(path)]
        is_long = sum(file.stat().st_size for file in files) > _WORTH_A_PROCESS_BYTES
        return is_long and STDIN not in paths and all(map(Path.is_file, files)) and (os.cpu_count() or 1) > 1
    return False


def play_in_two_processes(pipeline: Pipeline, paths: Sequence[str], config: Config) -> Generator[int, None, None]:
    """As `play`. Until the last round is done, the pipeline's streams stay as they were."""
    import multiprocessing

    ours, theirs = multiprocessing.Pipe()
    arguments = pipeline.state, paths, config, pipeline.run.reads_fields, ours, theirs
    reader = multiprocessing.get_context("fork").Process(target=_read, args=arguments, daemon=True)
    with theirs:
        try:
            reader.start()
        except (OSError, AssertionError) as error:  # a worker of a pool may have no children
            raise ReaderFailedError from error
    try:
        while not isinstance(message := ours.recv(), PipelineState):
            events, file_bytes = message
            pipeline.apply(*events)
            yield file_bytes
    except EOFError:
        raise ReaderFailedError from None
    finally:
        ours.close()
        reader.join()
    pipeline.read_on_from(message)


def _read(
    state: PipelineState,
    paths: Sequence[str],
    config: Config,
    sends_fields: bool,
    parents_end: "Connection",
    pipe: "Connection",
) -> None:
    parents_end.close()
    events: list[Event] = []
    with suppress(Exception, KeyboardInterrupt):  # the parent hears of it as the end of the pipe
        for file_bytes in play(Pipeline(state, config, hand_on=events.extend), paths):
            pipe.send((events if sends_fields else list(map(_abridged, events)), file_bytes))
            events.clear()
        pipe.send(state)


def _abridged(event: Event) -> Event:
    """A record's fields are most of what is sent, and without a history it only matters which of them are numbers."""
    if type(event) is Record and are_all_numbers(event.fields):
        return replace(event, fields=_stand_ins(tuple(event.fields)))
    return event


@lru_cache(maxsize=16)  # pickle sends the same object only once
def _stand_ins(keys: tuple[str, ...]) -> Fields:
    return dict.fromkeys(keys, 0.0)

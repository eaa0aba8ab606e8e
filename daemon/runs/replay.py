"""Reads runs once, for the commands that do not follow them."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.decoder import Decoder, DecoderState
from rollwatch.daemon.formats.sieve import sift
from rollwatch.daemon.runs.joining import Group, Joiner
from rollwatch.daemon.runs.launches import Launch
from rollwatch.daemon.runs.naming import folders_below, name_groups
from rollwatch.daemon.runs.pipeline import OnError, Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.playing import play
from rollwatch.daemon.sources.discovery import find_logs, link_depth
from rollwatch.daemon.sources.whole import STDIN, read_whole
from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import FULL_ROWS, pack
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.keys import layout_of, step_of
from rollwatch.processors.assembly.voices import StreamInfo
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import Entry, History
from rollwatch.processors.snapshot import RunSnapshot


@dataclass(frozen=True)
class FoundRun:
    name: str
    paths: list[str]
    streams: list[Stream]


@dataclass(frozen=True)
class Replayed:
    pipeline: Pipeline
    history: History

    def snapshot(self, *, detail: bool) -> RunSnapshot:
        snapshot, state = self.pipeline.snapshot(), self.pipeline.state.run
        if not detail:
            return snapshot
        from rollwatch.processors.history.detail import take_detail  # most reports never need numpy

        return replace(snapshot, detail=take_detail(self.history, snapshot.signals, state.totals, state.comparisons))


def find_runs(logs: Iterable[str], config: Config) -> list[FoundRun]:
    """The runs among these files, folders and globs, in the order in which they were given."""
    sources: dict[str, str] = {}
    kept_folders: dict[str, int] = {}
    for path, source, folders in _distinct_files(logs):
        sources[path], kept_folders[path] = source, folders
    # Only a regular file can be looked at first and read afterwards.
    files = {path: source for path, source in sources.items() if path != STDIN and Path(path).is_file()}
    groups = Joiner().join(files, config, files) + [
        Group([[Launch(path, {path: None})]]) for path in sources if path not in files
    ]
    order = {path: place for place, path in enumerate(sources)}
    groups.sort(key=lambda group: min(order[path] for path in group.paths))
    shown = {path: PurePath("stdin") if path == STDIN else Path(source).absolute() for path, source in sources.items()}
    return [
        FoundRun(name, group.paths, [Stream(clean_text(sources[path]), info) for path, info in group.streams()])
        for group, name in zip(groups, name_groups(groups, shown, kept_folders), strict=True)
    ]


def one_log(path: Path, name: str) -> FoundRun:
    return FoundRun(name, [str(path)], [Stream(clean_text(str(path)), StreamInfo())])


def _distinct_files(logs: Iterable[str]) -> Iterator[tuple[str, str, int]]:
    """Each file once, by its own name rather than a link's: its path, its source, and the folders to keep."""
    found: dict[object, tuple[str, str, int]] = {}
    for log in logs:
        for source, folders in _logs_under(log):
            try:
                status = os.fstat(0) if source == STDIN else Path(source).stat()
            except OSError as error:
                raise UserError(f"cannot read {source}: {error.strerror}") from None
            is_file = source != STDIN and Path(source).is_file()
            path, file = os.path.realpath(source) if is_file else source, (status.st_dev, status.st_ino)
            if file not in found or link_depth(source, path) < link_depth(found[file][1], found[file][0]):
                found[file] = path, source if source == STDIN else str(Path(source)), folders
    yield from found.values()


def _logs_under(log: str) -> list[tuple[str, int]]:
    if log == STDIN or (Path(log).exists() and not Path(log).is_dir()):
        return [(log, 0)]
    try:
        found = sorted(find_logs(log, archives=True))
    except OSError as error:
        raise UserError(f"cannot read {log}: {error.strerror}") from None
    if not found:
        fault = "it holds no logs" if Path(log).is_dir() else "No such file or directory"
        raise UserError(f"cannot read {log}: {fault}")
    return [(path, folders_below(log, path)) for path in found]


def logged_rows(path: Path) -> Iterator[tuple[int | None, Fields]]:
    """Each row of training or validation, with its own step, in the order of the log."""
    decoder = Decoder(DecoderState())
    for block, _ in read_whole(str(path)):
        for row in chain.from_iterable(decoder.decode(sift(block))):
            if isinstance(row, Row) and ((layout := layout_of(tuple(row.fields))).defining or layout.has_validation):
                yield step_of(row, layout), row.fields


class Replayer:
    """Histories go to a temporary database, so memory stays flat however long a run is."""

    def __init__(self, config: Config, on_error: OnError | None = None, *, keeps_history: bool = True) -> None:
        self._config, self._on_error, self._keeps_history = config, on_error, keeps_history
        self._database = history.temporary_database()
        self._runs = 0

    def replay(self, run: FoundRun, on_read: Callable[[int], None] | None = None) -> Replayed:
        state = PipelineState(run.name, run.streams)
        pipeline = Pipeline(state, self._config, self._on_error, keeps_history=self._keeps_history)
        self._runs += 1
        entries: list[Entry] = []
        for file_bytes in play(pipeline, run.paths, may_fork=True):
            entries += pipeline.run.take_history()
            if len(entries) >= 4 * FULL_ROWS:
                self._keep(entries)
            if on_read:
                on_read(file_bytes)
        pipeline.end()
        self._keep(entries + pipeline.run.take_history())
        return Replayed(pipeline, history.StoredHistory(self._database, str(self._runs)))

    def _keep(self, entries: list[Entry]) -> None:
        try:
            history.append(self._database, str(self._runs), pack(entries))
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot keep the run's history: {error}; set TMPDIR to a folder with room") from None
        entries.clear()

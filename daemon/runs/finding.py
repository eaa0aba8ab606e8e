"""Finds the streams that files give: a file itself, its series, one for each run in a table, or none.

A console log is always a stream, so that one which we cannot read is reported. Other kinds of file lie in a run's
folder for many reasons, and count only once they show training. A file that the user has named always counts.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.daemon.formats.files.csv_table import parts_in
from rollwatch.daemon.runs.facts import FactFinder, FactsState
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.launches import Log
from rollwatch.daemon.runs.naming import folders_below
from rollwatch.daemon.sources.discovery import find_logs, is_excluded, link_depth
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.sources.whole import STDIN, read_lines, read_whole

_PATHS_LISTED = 8
_HEAD_BYTES = 256 * 2**10
_SNIFFED_CHUNK_BYTES = 64 * 2**10
_SNIFFED_BYTES = {"notebook": math.inf, "rollouts": math.inf, "jsonl": 2**20, "table": 2**20, "state": 2**20}
_USUAL_SNIFFED_BYTES = 4 * 2**20  # verl prints under 1 MB before its first step
_HOLDS_A_COMPLETION = re.compile(rb'"(?:output|completion|response)"\s*:')
_TABLE_OF_ANSWERS = re.compile(rb'\{"columns": ?\[[^\]]*"(?i:output|completion|response|generation)(?:_\d+)?"')
_OF_VALIDATION = re.compile(r"[-_/](?:val|validation|eval)(?:[-_][^/]*)?$")  # verl dumps these as it does rollouts
_NAMED_AS_A_LOG = re.compile("trainer_state|log|metrics|history")
_OF_WANDB_ITSELF = re.compile(r"/wandb/(?:[^/]+/logs/)?debug[^/]*\.log$")
_NO_TRAINING = "it shows no training; name the file to have it read all the same"


@dataclass
class Findings:
    logs: list[Log] = field(default_factory=list)  # in the order in which they were given
    kept_folders: dict[StreamId, int] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)  # with the reason for each


@dataclass(frozen=True)
class _File:
    path: str
    source: str
    kept_folders: int
    is_named: bool  # and not found in a folder or by a glob


def streams_of(path: str, config: Config, *, is_named: bool) -> list[StreamId] | str:
    """Return a file's streams, or why it has none. It reads the file, so it may block."""
    file, series = StreamId(path), None if is_named else StreamId.series_of(path)
    if file.kind == "table" and len(parts := _parts_of(path)) > 1:
        return [StreamId(path, part=part) for part in parts]
    # Files named by number may as well be the seeds of a sweep.
    if series and series.series == "dumps" and not _HOLDS_A_COMPLETION.search(_head(path)):
        series = None
    if series and series.series == "dumps" and _OF_VALIDATION.search(series.path):
        return "it holds the answers of a validation, and not of training"
    if not is_named and _OF_WANDB_ITSELF.search(path):
        return "it is W&B's log of its own workings"
    if series and series.series == "tables":
        return [series] if _begins_a_table_of_answers(path) else "this table holds no answers"
    return [series or file] if is_named or _is_a_log(file, config) else _NO_TRAINING


def find_streams(sources: Iterable[str], config: Config) -> Findings:
    """Find the streams among these files, folders and globs, for a command that reads them once."""
    found, files = Findings(), list(_distinct_files(sources))
    members = Counter(StreamId.series_of(file.path) for file in files)
    for file in files:
        series = StreamId.series_of(file.path)
        # Only a regular file can be looked at and then read again.
        if file.path == STDIN or not Path(file.path).is_file():
            streams: list[StreamId] | str = [StreamId(file.path)]
        elif is_excluded(config.exclude, (file.source, file.path)):
            streams = "it is excluded"
        elif series in found.kept_folders:
            continue
        else:  # a shell may have spelled out the glob that stood for a series
            streams = streams_of(file.path, config, is_named=file.is_named and not (series and members[series] > 1))
        if isinstance(streams, str):
            found.passed_over[file.source] = streams
        else:
            found.logs += (Log(stream, stream.shown(file.source)) for stream in streams)
            found.kept_folders |= dict.fromkeys(streams, file.kept_folders)
    # The first file of a series may be empty, and is read with the rest.
    found.passed_over = {
        file.source: found.passed_over[file.source]
        for file in files
        if file.source in found.passed_over and StreamId.series_of(file.path) not in found.kept_folders
    }
    return found


def listed_briefly(paths: Iterable[str]) -> str:
    paths = sorted(paths)
    more = f" and {len(paths) - _PATHS_LISTED:,} more" if len(paths) > _PATHS_LISTED else ""
    return ", ".join(map(ascii, paths[:_PATHS_LISTED])) + more


def _is_a_log(file: StreamId, config: Config) -> bool:
    name = PurePath(file.path.removesuffix(".gz"))
    is_plainly_one = file.kind == "console" and name.suffix != ".txt"
    if is_plainly_one or name.name in ("trainer_state.json", "rollwatch.jsonl"):
        return True
    # Results and datasets hold losses and rewards too.
    may_be_one = file.kind != "state" or _NAMED_AS_A_LOG.search(name.name) or b'"log_history"' in _head(file.path)
    return bool(may_be_one) and _shows_training(file, config)


def _shows_training(file: StreamId, config: Config) -> bool:
    """Whether a file's start has records, or anything else that only a training job prints."""
    formats, taken = config.formats_for(PurePath(file.path).stem), 0
    ingest = Ingest(IngestState.of(file, file.path), formats, lambda _: None)  # the real reading reports any bug
    finder = FactFinder(FactsState(), file, meanings_of(formats))
    with suppress(UserError):
        for items, size_bytes in ingest.read_whole(file, _SNIFFED_CHUNK_BYTES):
            finder.add(items, 0.0)
            is_past_the_start = (taken := taken + size_bytes) > _SNIFFED_BYTES.get(file.kind, _USUAL_SNIFFED_BYTES)
            if finder.state.facts.shows_training or is_past_the_start:
                break
    finder.add(ingest.pause(may_go_on=False), 0.0)
    return finder.state.facts.shows_training


def _begins_a_table_of_answers(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return _TABLE_OF_ANSWERS.match(file.read(_SNIFFED_CHUNK_BYTES)) is not None
    return False


def _parts_of(path: str) -> list[str]:
    with suppress(UserError):
        return parts_in(read_lines(path))
    return []


def _head(path: str) -> bytes:
    with suppress(UserError):
        block, _ = next(read_whole(path, _HEAD_BYTES))
        return block if isinstance(block, bytes) else b""
    return b""


def _distinct_files(logs: Iterable[str]) -> Iterator[_File]:
    """Each file once, by its own name rather than a link's."""
    found: dict[object, _File] = {}
    for log in logs:
        for source, folders in _logs_under(log):
            try:
                status = os.fstat(0) if source == STDIN else Path(source).stat()
            except OSError as error:
                raise UserError(f"cannot read {source}: {error.strerror}") from None
            is_file, identity = source != STDIN and Path(source).is_file(), (status.st_dev, status.st_ino)
            path, other = os.path.realpath(source) if is_file else source, found.get(identity)
            if other is None or link_depth(source, path) < link_depth(other.source, other.path):
                found[identity] = _File(path, source if source == STDIN else str(Path(source)), folders, source == log)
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

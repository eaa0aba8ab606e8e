"""Finds the streams that files give: a file itself, its series, one for each run in a table or a database, or none.

A console log is always a stream, so that one which we cannot read is reported. Other kinds of file lie in a run's
folder for many reasons, and count only once they show training. A file that the user has named always counts.
"""

import errno
import glob
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.daemon.formats.files.catalogue import DATABASE_LAYOUTS
from rollwatch.daemon.formats.files.csv_table import parts_in
from rollwatch.daemon.formats.files.tensorboard import only_tag
from rollwatch.daemon.runs.facts import FactFinder, FactsState, StreamFacts
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.launches import Log
from rollwatch.daemon.runs.naming import folders_below
from rollwatch.daemon.sources.binary import TfRecords
from rollwatch.daemon.sources.discovery import find_logs, is_excluded, link_depth
from rollwatch.daemon.sources.open_file import open_log
from rollwatch.daemon.sources.stream_id import STDIN, StreamId, is_named_as_a_database
from rollwatch.daemon.sources.whole import read_lines, read_whole, written_at
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy, limits

if TYPE_CHECKING:
    from rollwatch.daemon.sources.database import TrackerDatabase
    from rollwatch.daemon.sources.scanner import Found

_PATHS_LISTED = 8
_LATEST_FILES = 64
_HEAD_BYTES = 256 * 2**10
_SNIFFED_CHUNK_BYTES = 64 * 2**10
_FIRST_EVENTS_BYTES = 4 * 2**10
_SNIFFED_BYTES = {"notebook": math.inf, "rollouts": math.inf, "jsonl": 2**20, "table": 2**20, "state": 2**20}
_USUAL_SNIFFED_BYTES = 4 * 2**20  # verl prints under 1 MB before its first step
_HOLDS_A_COMPLETION = lazy.pattern(rb'"(?:output|completion|response)"\s*:')
_TABLE_OF_ANSWERS = lazy.pattern(rb'\{"columns": ?\[[^\]]*"(?i:output|completion|response|generation)(?:_\d+)?"')
_RUN_OF_A_FRAGMENT = r'"run": ?"([^"\\]+)"'
_OF_VALIDATION = lazy.pattern(r"[-_/](?:val|validation|eval)(?:[-_][^/]*)?$")  # verl dumps these as it does rollouts
_NAMED_AS_A_LOG = lazy.pattern("trainer_state|log|metrics|history")
_OF_A_TRACKER_ITSELF = lazy.pattern(
    r"""(?: /wandb/(?:[^/]+/logs/)?debug[^/]*
    | /run-\d{8}_\d{6}-[\w-]+/(?:debug|console)/[^/]*  # SwanLab
    | /console-\d{8}T\d+-[0-9a-f]{64}-\d+  # a piece of the console, as Trackio keeps it
    )\.log$""",
    re.VERBOSE,
)
_SQLITE = b"SQLite format 3\0"
_TABLES_MADE_FIRST = {"experiments", "registered_models"}  # MLflow takes seconds to make them all
_RUN_IN_A_FILE_STORE = "[0-9]*/*/meta.yaml"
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
    if is_named_as_a_database(path) or (is_named and _first_bytes(path, len(_SQLITE)) == _SQLITE):
        return _runs_in(path) or ([file] if is_named else "it is no database of MLflow's or Trackio's")
    if file.kind == "swanlab":  # its config comes with it, unless a folder has been made to hold several
        series = StreamId.series_of(path)
        series = series if series and sum(one.endswith(".swanlab") for one in series.files()) == 1 else None
    if file.kind == "table" and len(parts := _parts_of(path)) > 1:
        return [StreamId(path, part=part) for part in parts]
    # Files named by number may as well be the seeds of a sweep.
    if series and series.series == "dumps" and not _HOLDS_A_COMPLETION.search(_head(path)):
        series = None
    if series and series.series == "dumps" and _OF_VALIDATION.search(series.path):
        return "it holds the answers of a validation, and not of training"
    if not is_named and _OF_A_TRACKER_ITSELF.search(path):
        return "it is a log that a tracker keeps for itself"
    if series and series.series == "events" and (curve := _as_a_curve(series, path)):
        return [curve]
    if series and series.series == "tables":
        return [series] if _begins_a_table_of_answers(path) else "this table holds no answers"
    return (
        [series or file]
        if is_named or _is_a_log(file, config) or _has_died_beside_others(file, config)
        else _NO_TRAINING
    )


def found_as(stream: StreamId, file: "Found") -> "Found":
    """Return one of the streams that a file has given, with its own source and time."""
    found = replace(file, stream=stream, source=_shown(stream, file.source))
    if stream.run_id is not None:
        written_at = last_written(stream) or file.modified
        found = replace(found, modified=written_at, is_backlog=file.is_backlog or written_at < file.watched_until)
    return found if stream == file.stream else replace(found, identity=None)


def last_written(stream: StreamId) -> float | None:
    """Return when a run in a database, or any of a stream's latest files, was last written."""
    if stream.run_id is not None:
        return run.written_at if (run := _database(stream.path).runs.get(stream.run_id)) else None
    return max(filter(None, map(written_at, stream.files()[-_LATEST_FILES:])), default=None)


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
            found.logs += (
                Log(stream, _shown(stream, file.source)) for stream in streams if stream not in found.kept_folders
            )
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


def _database(path: str) -> "TrackerDatabase":
    from rollwatch.daemon.sources.database import database_at  # which few reports need

    return database_at(path, DATABASE_LAYOUTS)


def _runs_in(path: str) -> list[StreamId] | str | None:
    """Return the runs in a database, or why it has none yet. None if it is no tracker's."""
    database = _database(path)
    try:
        database.refresh()
    except OSError as error:
        return error.strerror if error.errno == errno.EBUSY else None
    if database.layout is None and database.tables and database.tables.isdisjoint(_TABLES_MADE_FIRST):
        return None
    kind, runs = (
        database.layout and database.layout.kind,
        sorted(database.runs.items(), key=lambda one: one[1].first_row),
    )
    listed = [StreamId(path, part=f"{kind}:{run_id}") for run_id, run in runs if run.state != "deleted"]
    return listed or "the database holds no run yet"


def _shown(stream: StreamId, found_by: str) -> str:
    """Return a stream's source. A run that shares its tracker's database or inbox with others is `PATH#NAME`."""
    if stream.run_id is not None:
        name = (run := _database(stream.path).runs.get(stream.run_id)) and run.name
    elif stream.series == "fragments":
        named = re.search(_RUN_OF_A_FRAGMENT, _first_bytes(found_by, _SNIFFED_CHUNK_BYTES).decode(errors="replace"))
        name = named and named[1]
    else:
        return stream.shown(found_by)
    name = clean_text((name or stream.run_id or "run")[: limits.LABEL_CHARS]).replace("/", "-")
    return f"{stream.shown(found_by)}#{name}"


def _is_a_log(file: StreamId, config: Config) -> bool:
    name = PurePath(file.path.removesuffix(".gz"))
    is_plainly_one = file.kind == "console" and name.suffix != ".txt"
    if is_plainly_one or name.name in ("trainer_state.json", "rollwatch.jsonl"):
        return True
    # Results and datasets hold losses and rewards too.
    may_be_one = file.kind != "state" or _NAMED_AS_A_LOG.search(name.name) or b'"log_history"' in _head(file.path)
    return bool(may_be_one) and facts_of_the_start(file, config).shows_training


def _as_a_curve(series: StreamId, path: str) -> StreamId | None:
    """Return a folder of `add_scalars` with its tag. It is named for its only tag, below its writer's own file."""
    stream = replace(series, part=only_tag(TfRecords().feed(_first_bytes(path, _FIRST_EVENTS_BYTES))))
    if stream.curve is None:
        return None
    writers = {_writer_of(one.name) for one in Path(stream.curve[0]).glob("*tfevents*")}
    return stream if _writer_of(PurePath(path).name) in writers else None


def _writer_of(event_file: str) -> str:
    """Return the host in an event file's name, with the pid if it has one, and without its time and serial."""
    return re.sub(r"^.*?tfevents\.\d+|(?<=\d)\.\d+$", "", event_file)


def _has_died_beside_others(file: StreamId, config: Config) -> bool:
    """Whether a W&B file with no training holds the death of a run that other files of its id have logged."""
    path = Path(file.path)
    if file.kind != "wandb" or len(list(path.parent.parent.glob(f"*run-*/{glob.escape(path.name)}"))) < 2:
        return False
    return facts_of_the_start(file, config).attempts[-1].has_died


def facts_of_the_start(file: StreamId, config: Config) -> StreamFacts:
    """Read a file until it shows records, or anything else that only a training job prints."""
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
    return finder.state.facts


def _begins_a_table_of_answers(path: str) -> bool:
    return _TABLE_OF_ANSWERS.match(_first_bytes(path, _SNIFFED_CHUNK_BYTES)) is not None


def _first_bytes(path: str, size: int) -> bytes:
    with suppress(OSError), os.fdopen(open_log(path), "rb") as file:
        return file.read(size)
    return b""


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
        if any(next(Path(log).glob(f"{above}{_RUN_IN_A_FILE_STORE}"), None) for above in ("", "mlruns/")):
            fault = "it holds MLflow's old file store; make a database of it with `mlflow migrate-filestore`"
        raise UserError(f"cannot read {log}: {fault}")
    return [(path, folders_below(log, path)) for path in found]

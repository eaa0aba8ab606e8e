"""Finds the logs that a job writes beside its console. It may block.

A file is the job's if one of its processes holds it open, or if it is a dump of samples in the job's output folder. A
loop may open its file only for a moment. That is the job's if nobody else can have written it, and if the job has
written as many bytes as it grew by.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.checkpoints.search import KnownLaunch, birth_time
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.launcher.messages import WatchPlan
from rollwatch.daemon.processes import Process, ProcessTable
from rollwatch.daemon.runs.finding import facts_of_the_start, streams_of
from rollwatch.daemon.sources.discovery import find_logs, is_excluded, logs_in_newest_folders, may_be_a_log
from rollwatch.daemon.sources.mounts import is_on_a_network
from rollwatch.daemon.sources.stream_id import StreamId

_FOLDERS_SEARCHED = 100
_MOST_STREAMS = 32
_APPENDED_TO = ("console", "callback", "jsonl", "table")  # so a file that is written now may hold an earlier run too


class JobFiles:
    def __init__(self, plan: WatchPlan, config: Config) -> None:
        self.launch = KnownLaunch([Path.cwd()], plan.command, plan.output_dir)
        self.unproven: set[str] = set()  # training logs that grow in the job's folder, and may be another's
        self._plan, self._config = plan, config
        self._taken: set[StreamId] = set()
        self._proven: set[str] = set()
        self._streams: dict[str, tuple[int, StreamId | None]] = {}  # of each file, with its size when we looked into it
        self._sizes: dict[str, int] = {}
        self._bytes_written = 0  # by the job, to anything but its console, before those sizes were taken

    def find(self, saves: list[Path], *, console_trains: bool) -> dict[StreamId, bool]:
        """Return the streams that are new, each with whether all that it holds is from this job."""
        table = ProcessTable()
        job = table.descendants(self._plan.launcher, but={*self._plan.others, os.getpid()})
        self._note_launch(job)
        held = {path for one in job for path in one.files_written() if may_be_a_log(path)}
        outputs = {base / one for base in self.launch.working for one in self.launch.outputs()}
        outputs |= {save.parent for save in saves} | {Path(one).parent for one in held if one.endswith(".wandb")}
        inside = {path for folder in outputs for path in self._recent(_logs_of(folder))}
        self._proven |= held | {path for path in inside if _stream_of(path).kind == "rollouts"}
        near = (path for top in self.launch.working for path in logs_in_newest_folders(str(top), _FOLDERS_SEARCHED))
        grown = self._grown_by(job, {*self._recent(near), *inside} - self._proven)
        unproven = {path for path in grown if _has_other_writers(Path(path), table, job, self._plan.launcher)}
        self._proven |= grown - unproven
        self.unproven = set() if console_trains else {path for path in unproven if self._stream_in(path)}
        found = {
            stream: self._is_fresh(stream)
            for path in self._recent(iter(self._proven))
            if not (console_trains and _stream_of(path).kind == "console") and (stream := self._stream_in(path))
        }
        # A console that trains needs no second copy of its records, at the risk of an earlier run's.
        return {
            stream: is_fresh
            for stream, is_fresh in found.items()
            if (is_fresh or not console_trains) and len(self._taken) < _MOST_STREAMS
        }

    def take(self, stream: StreamId) -> None:
        self._taken.add(stream)

    def _note_launch(self, job: list[Process]) -> None:
        """Note the trainer's folder and arguments, which a script may change before it starts the trainer."""
        if trainers := [one for one in job if one.is_python and one.link("cwd")]:
            working = list(dict.fromkeys(Path(one.link("cwd")) for one in trainers))
            arguments = [word for line in dict.fromkeys(tuple(one.arguments()) for one in trainers) for word in line]
            self.launch = KnownLaunch(working, [*self._plan.command, *arguments], self._plan.output_dir)

    def _recent(self, paths: Iterator[str]) -> Iterator[str]:
        for path in map(os.path.realpath, paths):
            is_known = path in (self._plan.log, self._plan.echo) or _stream_of(path) in self._taken
            if not (is_known or is_excluded(self._config.exclude, [path])) and _status(path)[1] >= self._plan.began_at:
                yield path

    def _grown_by(self, job: list[Process], paths: set[str]) -> set[str]:
        """Return the files that have grown since the last look, by no more than the job has written."""

        def bytes_written() -> int:
            launcher = filter(None, [Process.of(self._plan.launcher)])  # it has the count of those that have ended
            return sum(one.bytes_written for one in (*launcher, *job)) - _status(self._plan.log)[0]

        earlier, sizes_before = self._bytes_written, self._sizes
        self._bytes_written, self._sizes = bytes_written(), {path: _status(path)[0] for path in paths}
        most = bytes_written() - earlier
        return {path for path, size in self._sizes.items() if 0 < size - sizes_before.get(path, 0) <= most}

    def _stream_in(self, path: str) -> StreamId | None:
        """Return the file's stream if it shows training. One that did not is looked into again once it has grown."""
        size, (size_before, stream) = _status(path)[0], self._streams.get(path, (0, None))
        if stream is None and size > 1.25 * size_before:
            given = streams_of(path, self._config, is_named=False)
            stream = given[0] if isinstance(given, list) and len(given) == 1 and given[0].run_id is None else None
            if stream and stream.kind == "console" and not facts_of_the_start(stream, self._config).shows_training:
                stream = None
            self._streams[path] = size, stream
        return stream

    def _is_fresh(self, stream: StreamId) -> bool:
        if stream.kind in _APPENDED_TO:
            return (birth_time(Path(stream.path)) or 0.0) >= self._plan.began_at
        is_a_snapshot = stream.kind in ("state", "checkpoints")  # which repeats what the job has resumed from
        return not is_a_snapshot and all(_status(path)[1] >= self._plan.began_at for path in stream.files())


def _has_other_writers(path: Path, table: ProcessTable, job: list[Process], launcher: int) -> bool:
    """Whether another host, or another Python program that works in a folder above the file, may have written it."""
    ours = {launcher, *(one.pid for one in job)}
    ours |= {one.pid for one in table.ancestors(table.by_pid[launcher])} if launcher in table.by_pid else set()
    others = [one for one in table.by_pid.values() if one.pid not in ours]
    programs = (one for one in others if one.is_python and "rollwatch" not in " ".join(one.arguments()[:4]))
    folders = (Path(folder) for one in programs if (folder := one.link("cwd")) and folder != "/")
    is_held = any(one.pid not in ours for one in table.holding([path]))
    return is_on_a_network(path) or is_held or any(map(path.is_relative_to, folders))


def _logs_of(folder: Path) -> Iterator[str]:
    with suppress(OSError):
        if folder.is_dir():
            yield from find_logs(str(folder))


def _stream_of(path: str) -> StreamId:
    return StreamId.series_of(path) or StreamId(path)


def _status(path: str) -> tuple[int, float]:
    """Return a file's size, and when it was last written."""
    with suppress(OSError):
        return (status := Path(path).stat()).st_size, status.st_mtime
    return 0, 0.0

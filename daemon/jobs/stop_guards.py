"""Checks this machine's processes just before a stop, for signs that it would reach the wrong one. It may block."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollwatch.daemon.jobs.supervisor import NotRunError
from rollwatch.daemon.processes import Process, ProcessTable, file_id

_PID_FILE = re.compile(r"[\w./~-]*(?:\.pid|/pid|\.jobid)\b")
_SIGNALS_A_PID = re.compile(r"kill")
_CLOCK_SLACK_SECONDS = 2.0  # a pid file may lie on a file server


@dataclass(frozen=True)
class Attempt:
    """The attempt that is to be stopped."""

    source: str
    logs: list[str]
    alive_at: float  # every process that began later is no part of it, or may be a relaunch
    has_halted: bool
    other_logs: list[str]


def check(attempt: Attempt, arguments: list[str]) -> None:
    """Raise `NotRunError` if there is such a sign."""
    table = ProcessTable()
    writers = table.printing_to(list(map(Path, attempt.logs)))
    # A trainer that is at work starts helpers all the time, and one that has halted starts none.
    suspects = writers if attempt.has_halted else table.eldest(writers)
    newer = [one for one in suspects if one.started_at > attempt.alive_at]
    if newer and (len(newer) == len(suspects) or any(one.is_python for one in newer)):
        reason = f"process {newer[0].pid} began after the attempt's last step and writes its log, as a relaunch would"
        raise NotRunError("skipped" if attempt.has_halted else None, reason)
    command = " ".join(arguments)
    for file in _pid_files(attempt, command):
        _check_not_copied(attempt, file)
        if _SIGNALS_A_PID.search(command) and (number := _content(file)).isdecimal():
            _check_process(attempt, file, table.by_pid.get(int(number)), table, writers)


def _pid_files(attempt: Attempt, command: str) -> Iterator[Path]:
    """Those that the command may read: as it spells them, or beside the log where a variable hides the rest."""
    log = Path(attempt.source)
    for word in _PID_FILE.findall(command):
        suffix = Path(f"x{word}").suffix
        beside = (log.parent / Path(word).name, Path(f"{log}{suffix}"), log.parent / f"{log.stem}{suffix}")
        yield from [file for file in (Path(word), *beside) if file != log and file_id(file)][:1]


def _check_not_copied(attempt: Attempt, file: Path) -> None:
    """Refuse a file that `cp -r` took along with the log. The copy is the one whose inode is younger."""
    log, content = Path(attempt.source), _content(file)
    for other in map(Path, attempt.other_logs):
        twin = other.parent / file.name.replace(log.stem, other.stem, 1)
        with suppress(OSError):
            is_older = twin.stat().st_ctime_ns < file.stat().st_ctime_ns
            if is_older and content and _content(twin) == content:
                raise NotRunError("failed", f"{file} names the same process as {twin}, which is another run's")


def _check_process(
    attempt: Attempt, file: Path, process: Process | None, table: ProcessTable, writers: list[Process]
) -> None:
    if process is None:
        return
    if process.started_at > attempt.alive_at:
        raise NotRunError("skipped", f"{file} names a process that began after the attempt's last step")
    if process.started_at > file.stat().st_mtime + _CLOCK_SLACK_SECONDS:
        raise NotRunError("failed", f"{file} is stale: process {process.pid} began after it was written")
    is_anothers = (output := process.output_file()) and any(file_id(Path(one)) == output for one in attempt.other_logs)
    family = {process, *table.ancestors(process)}
    is_kin = any(one in family or process in table.ancestors(one) for one in writers)
    if is_anothers or (writers and not is_kin):
        raise NotRunError("failed", f"{file} names process {process.pid}, which is not the one that writes this log")


def _content(file: Path) -> str:
    with suppress(OSError), file.open(errors="replace") as opened:
        return opened.read(32).strip()
    return ""

"""This machine's processes as /proc shows them: which write a log, and how to end them. Only Linux has any."""

import os
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")
# These only start a trainer and wait for it. They may have other runs to start afterwards.
_WAITERS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh", "busybox", "make", "xargs", "wandb"})
# These pass on what is piped into them.
_FILTERS = frozenset({"tee", "cat", "ts", "grep", "sed", "awk", "gawk", "mawk", "tr", "cut", "pv", "ansi2txt"})
_KILL_SECONDS = 10.0

FileId = tuple[int, int]


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    group: int
    name: str
    start_ticks: int  # since boot. With the pid, it tells this process from any other.

    @classmethod
    def of(cls, pid: int) -> "Process | None":
        """Return the process with this pid, or None if it has ended."""
        with suppress(OSError):
            head, _, rest = (_PROC / f"{pid}/stat").read_text(errors="replace").rpartition(") ")
            state, parent, group, *fields = rest.split()
            if state != "Z":
                return cls(pid, int(parent), int(group), head.partition("(")[2], int(fields[16]))
        return None

    @property
    def is_alive(self) -> bool:
        return (now := Process.of(self.pid)) is not None and now.start_ticks == self.start_ticks

    @property
    def started_at(self) -> float:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.start_ticks / os.sysconf("SC_CLK_TCK")

    @property
    def is_python(self) -> bool:
        return Path(self.link("exe")).name.startswith("python")

    def is_one_of(self, programs: Collection[str]) -> bool:
        return self.name in programs or Path(self.link("exe")).name in programs

    def link(self, name: str) -> str:
        """Where `cwd`, `exe` or `fd/N` leads. Empty if we may not know."""
        with suppress(OSError):
            return str((_PROC / f"{self.pid}/{name}").readlink())
        return ""

    def arguments(self) -> list[str]:
        with suppress(OSError):
            return os.fsdecode((_PROC / f"{self.pid}/cmdline").read_bytes()).split("\0")
        return []

    @property
    def command(self) -> str:
        return " ".join(self.arguments())

    def environment(self) -> dict[str, str]:
        with suppress(OSError):
            entries = os.fsdecode((_PROC / f"{self.pid}/environ").read_bytes()).split("\0")
            return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
        return {}

    def has_pending(self, number: int) -> bool:
        """Whether it has been sent this signal, and blocks it."""
        return bool(int(self._field("status", "ShdPnd") or "0", 16) >> (number - 1) & 1)

    @property
    def bytes_written(self) -> int:
        """Return how much it has written, with the children that it has waited for."""
        return int(self._field("io", "wchar") or 0)

    def files_written(self) -> list[str]:
        """Return the paths that it holds open for writing."""
        links = ((number, self.link(f"fd/{number}")) for number in self.descriptors())
        return [path for number, path in links if path.startswith("/") and self.may_write(number)]

    def output_file(self) -> FileId | None:
        """The regular file that is its standard output."""
        return file_id(_PROC / f"{self.pid}/fd/1")

    def descriptors(self) -> list[str]:
        with suppress(OSError):
            return [path.name for path in (_PROC / f"{self.pid}/fd").iterdir()]
        return []

    def may_write(self, descriptor: str) -> bool:
        with suppress(OSError):  # the link's own mode is that of the descriptor
            return bool((_PROC / f"{self.pid}/fd/{descriptor}").lstat().st_mode & stat.S_IWUSR)
        return False

    def _field(self, file: str, name: str) -> str:
        with suppress(OSError):
            text = (_PROC / f"{self.pid}/{file}").read_text(errors="replace")
            return text.partition(f"\n{name}:")[2].partition("\n")[0].strip()
        return ""


class ProcessTable:
    """Every process at one moment. Reading it may block."""

    def __init__(self) -> None:
        pids = (int(path.name) for path in _PROC.glob("[0-9]*"))
        self.by_pid = {process.pid: process for process in map(Process.of, pids) if process}

    def printing_to(self, logs: Collection[Path], outputs: Collection[str] = "12") -> list[Process]:
        """Those whose output ends in one of these files, directly or through pipes, less shells and filters."""
        files = _by_name(logs)
        found = [
            one
            for one in self.by_pid.values()
            if _writes_to(one, one.descriptors() if one.name == "tee" else outputs, files)
        ]
        for process in found:
            if process.is_one_of(_FILTERS) and (pipe := process.link("fd/0")).startswith("pipe:"):
                feeding = (one for one in self.by_pid.values() if pipe in (one.link(f"fd/{n}") for n in outputs))
                found += [one for one in feeding if one not in found]
        return [one for one in found if not one.is_one_of(_WAITERS | _FILTERS)]

    def holding(self, logs: Collection[Path]) -> list[Process]:
        """Those that have one of these files open for writing, in any way."""
        files = _by_name(logs)
        return [one for one in self.by_pid.values() if _writes_to(one, one.descriptors(), files)]

    def ancestors(self, process: Process) -> Iterator[Process]:
        for _ in self.by_pid:  # pids that were reused while the table was read could form a circle
            if (parent := self.by_pid.get(process.parent)) is None:
                return
            yield (process := parent)

    def children(self, process: Process) -> list[Process]:
        return [one for one in self.by_pid.values() if one.parent == process.pid]

    def descendants(self, pid: int, *, but: Collection[int] = ()) -> list[Process]:
        """Return the descendants of a process, less some and theirs."""
        children: dict[int, list[Process]] = {}
        for one in (one for one in self.by_pid.values() if one.pid not in but):
            children.setdefault(one.parent, []).append(one)
        family = children.pop(pid, [])
        for one in family:
            family += children.pop(one.pid, [])
        return family

    def leaders(self, process: Process) -> list[Process]:
        """Return it and, since a shell passes no signal on, whatever it is waiting for if it is one."""
        awaited = (one for one in self.children(process) if not one.is_one_of(_FILTERS))
        return [process, *(its for one in awaited for its in self.leaders(one) if process.is_one_of(_WAITERS))]

    def eldest(self, processes: Collection[Process]) -> list[Process]:
        """Those that descend from none of the others."""
        return [one for one in processes if set(processes).isdisjoint(self.ancestors(one))]


def end_processes(leaders: list[Process], family: Callable[[], list[Process]], grace_seconds: float) -> list[Process]:
    """Ask the leaders to end, so that they can save and end their workers. Then end the rest, and return survivors."""
    deadline, members = time.monotonic() + grace_seconds, {*leaders, *family()}
    _signal(leaders, signal.SIGTERM)
    _wait_for(leaders, deadline)
    members.update(family())
    asked = {one.pid for one in leaders}
    _signal({one.pid: one for one in members if one.pid not in asked}.values(), signal.SIGTERM)
    _wait_for(members, deadline)
    members.update(family())
    _signal(members, signal.SIGKILL)
    return _wait_for(members, time.monotonic() + _KILL_SECONDS)


def _signal(processes: Collection[Process], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            if process.is_alive:  # and so its pid has not gone to another
                os.kill(process.pid, number)


def _wait_for(processes: Collection[Process], deadline: float) -> list[Process]:
    while (alive := [one for one in processes if one.is_alive]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


def file_id(path: Path) -> FileId | None:
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_dev, status.st_ino
    return None


def _by_name(logs: Collection[Path]) -> dict[str, set[FileId]]:
    """Return the logs by their real names, under which a process has them open though we may watch a link."""
    files: dict[str, set[FileId]] = {}
    for log in logs:
        if identity := file_id(log):
            files.setdefault(log.resolve().name, set()).add(identity)
    return files


def _writes_to(process: Process, descriptors: Collection[str], files: Mapping[str, set[FileId]]) -> bool:
    """Whether it writes one of the files. Names come first, since `stat` on a stranger's may hang on a dead mount."""
    return any(
        process.may_write(number) and file_id(_PROC / f"{process.pid}/fd/{number}") in files[name]
        for number in descriptors
        if (name := Path(process.link(f"fd/{number}")).name) in files
    )

"""Finds the processes of one launch by the logs that they write, and refuses where a stop could reach another run."""

import re
import socket
from contextlib import suppress
from pathlib import Path

from rollwatch._writers import Attempt, pid_in
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.processes import Process, ProcessTable

# These only show the output of a job that runs elsewhere, and that would go on without them.
_VIEWERS = frozenset({"ssh", "kubectl", "docker", "podman", "tail", "journalctl", "sattach", "modal", "sky"})
_RAY_CLIENT = re.compile(r"\bray job (?:submit|logs)\b")
_SERVER = re.compile(r"\b(?:vllm[ -]serve|vllm\.entrypoints|sglang\.launch_server|ray start|tensorboard --logdir)")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_RANK_OPTION = re.compile(r"--(?:(?:local|node|machine)[-_])?rank[ =](\d+)")
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<time>\d{10})\.(?P<host>.+)\.(?P<pid>\d{1,9})\.\d+(?:\.v2)?")


def launch_of(logs: list[Path], alive_at: float, other_logs: list[Path]) -> list[Process]:
    """The eldest processes of the one launch that writes these logs. The others are those of other live runs."""
    table = ProcessTable()
    printing = table.printing_to(logs, outputs="1") or table.printing_to(logs)  # runs may share a file for their errors
    recording = [] if printing else _recorders(logs, table)
    writers = printing or recording or [one for one in table.holding(logs) if _trains_by_itself(one, table)]
    if not writers:
        raise _unclear("no Slurm job, and no process that we can see on this host, writes its log")
    unwrapped = table.eldest([one for one in writers if one.is_python or _is_a_viewer(one)])
    if viewer := next(filter(_is_a_viewer, unwrapped), None):
        raise _unclear(f"its log comes through {viewer.name}, so it needs a `command` that stops it")
    eldest = table.eldest(writers)
    clients = [one for one in eldest if not _SERVER.search(one.command)]
    launch = [one for one in clients if {*table.descendants(one.pid), one} & {*unwrapped}] or clients or eldest
    if relaunch := next((one for one in launch if one.started_at > alive_at), None):
        raise UserError(f"process {relaunch.pid} began after the attempt's last step", Exit.COULD_NOT_CHECK)
    if len(launch) > 1 and not (_are_ranks(launch) or (recording and _are_spawned_together(launch, table))):
        raise _unclear(f"separate launches write its log: {listed(launch)}")
    _check_nobody_depends_on(launch, other_logs, table)
    return launch


def listed(processes: list[Process]) -> str:
    return ", ".join(f"{one.name} (pid {one.pid})" for one in processes)


def _unclear(reason: str) -> UserError:
    return UserError(reason, Exit.CHECK_FAILED)


def _check_nobody_depends_on(launch: list[Process], other_logs: list[Path], table: ProcessTable) -> None:
    """Refuse to stop what other runs need. A sweep may train in threads, or in a pool that breaks if a worker dies."""
    pools = [parent for one in launch if (parent := _spawner_of(one, table))]
    affected = {process for one in (*launch, *pools) for process in (one, *table.descendants(one.pid))}
    for log in other_logs:
        if not affected.isdisjoint(_recorders([log], table)):
            raise _unclear(f"stopping {listed(launch)} could also end the run that writes {log}")


def _recorders(logs: list[Path], table: ProcessTable) -> list[Process]:
    """Return the processes that `rollwatch.log` and TensorBoard name, since they open their files only for a moment."""
    pids = [pid_in(one) for log in filter(_is_a_recording, logs) for one in Attempt.of(log).living_writers()]
    found = [process for pid in pids if (process := table.by_pid.get(pid))]
    for name in filter(None, (_EVENT_FILE.fullmatch(log.name) for log in logs)):
        process = table.by_pid.get(int(name["pid"])) if name["host"] == socket.gethostname() else None
        # One that began later has only inherited the pid.
        found += [process] if process and process.is_python and process.started_at < int(name["time"]) + 1 else []
    return list(dict.fromkeys(found))


def _is_a_recording(log: Path) -> bool:
    with suppress(OSError), log.open("rb") as file:
        return file.read(13) == b'{"rollwatch":'
    return False


def _is_a_viewer(process: Process) -> bool:
    return process.is_one_of(_VIEWERS) or bool(_RAY_CLIENT.search(process.command))


def _are_ranks(processes: list[Process]) -> bool:
    """Whether they were started one by one, as the ranks of one job."""
    ranks = [(*map(one.environment().get, _RANK_VARIABLES), *_RANK_OPTION.findall(one.command)) for one in processes]
    return all(map(any, ranks)) and len(set(ranks)) == len(ranks)


def _are_spawned_together(processes: list[Process], table: ProcessTable) -> bool:
    spawners = {_spawner_of(one, table) for one in processes}
    return len(spawners) == 1 and None not in spawners


def _spawner_of(process: Process, table: ProcessTable) -> Process | None:
    """Its parent, if that has started it through `multiprocessing` or the like, and not as a program of its own."""
    parent = table.by_pid.get(process.parent)
    is_a_worker = parent and (parent.command == process.command or re.search("multiprocessing|loky", process.command))
    return parent if parent and parent.is_python and is_a_worker else None


def _trains_by_itself(process: Process, table: ProcessTable) -> bool:
    """Whether it is no mere driver or supervisor, which also holds a log and copies what a child prints into it."""

    def has_own_pipe(child: Process, descriptor: str) -> bool:
        return (pipe := child.link(descriptor)).startswith("pipe:") and pipe != process.link(descriptor)

    # A child that is also fed through a pipe answers requests, as a reward's sandbox does.
    relayed = (one for one in table.children(process) if has_own_pipe(one, "fd/1") and not has_own_pipe(one, "fd/0"))
    return process.is_python and all(one.name.startswith("wandb") for one in relayed)

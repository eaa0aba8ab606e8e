"""The built-in stop. It finds a run's Slurm job or processes by the log that they write, and by nothing else.

It exits with 0 once they are stopped, with 3 if what writes the log is a relaunch, and with 1 if it cannot tell.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.processes import Process, ProcessTable, end_processes, file_id
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.workers.launch import launch_of, listed

_SLURM_SECONDS = 20.0
_SLURM_OUTPUT = re.compile(r"^ *Std(?:Out|Err)=(/.*)$", re.MULTILINE)
_SLURM_ARRAY_TASK = re.compile(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+) ")
_SLURM_RUN_TIME = re.compile(r"^ *RunTime=(?:(\d+)-)?(\d+):(\d+):(\d+)", re.MULTILINE)


def slurm_job_of(logs: list[Path], alive_at: float) -> str | None:
    """The running job whose output Slurm itself sends to one of these logs."""
    if not (shutil.which("squeue") and logs):
        return None
    files, owners = set(filter(None, map(file_id, logs))), {str(log.stat().st_uid) for log in logs}
    jobs = {}
    for job in _ask_slurm(
        "squeue", "--noheader", "--states=RUNNING", "--format=%A", f"--user={','.join(owners)}"
    ).split():
        for record in _ask_slurm("scontrol", "show", "job", job).split("\n\n"):  # an array's id gives all its tasks
            outputs = (file_id(Path(path)) for path in _SLURM_OUTPUT.findall(record))
            if record.startswith(f"JobId={job} ") and not files.isdisjoint(outputs):
                # One task has the array's own id, and `scancel` would take that for all of them.
                task = _SLURM_ARRAY_TASK.match(record)
                jobs["_".join(task.groups()) if task else job] = record
    if len(jobs) > 1:
        raise UserError(f"the Slurm jobs {', '.join(jobs)} all write this log", Exit.CHECK_FAILED)
    for job, record in jobs.items():
        run_time = _SLURM_RUN_TIME.search(record)
        days, hours, minutes, seconds = map(int, run_time.groups("0") if run_time else "0000")
        if ((days * 24 + hours) * 60 + minutes) * 60 + seconds + 1 < time.time() - alive_at:
            raise UserError(f"Slurm job {job} began after the attempt's last step", Exit.COULD_NOT_CHECK)
    return next(iter(jobs), None)


def cancel(job: str) -> None:
    """Cancel a job, and wait for its end. `scancel` can exit with 0 and have cancelled nothing."""
    subprocess.run(["scancel", job], check=True, timeout=_SLURM_SECONDS)
    deadline = time.monotonic() + _SLURM_SECONDS
    while "JobState=RUNNING" in _ask_slurm("scontrol", "show", "job", job):
        if time.monotonic() > deadline:
            raise UserError(f"Slurm job {job} is still running after `scancel`", Exit.CHECK_FAILED)
        time.sleep(1)


def stop(launch: list[Process], grace_seconds: float) -> None:
    known = list(launch)

    def family() -> list[Process]:
        known[:] = _with_descendants([one for one in known if one.is_alive])
        return known

    if survivors := end_processes(launch, family, grace_seconds):
        raise UserError(f"SIGKILL has not ended {listed(survivors)}", Exit.CHECK_FAILED)


def main(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser()
    parser.add_argument("--grace-seconds", type=float, required=True)
    parser.add_argument("--alive-at", type=float, required=True)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--other", action="append", type=Path, default=[], help="a log of another live run")
    parser.add_argument("logs", type=Path, nargs="*")
    args = parser.parse_args(arguments)
    consoles = [one for one in args.logs if StreamId(str(one)).kind == "console" and file_id(one)]
    if job := slurm_job_of(consoles, args.alive_at):
        if not args.dry_run:
            cancel(job)
        return f"{'would cancel' if args.dry_run else 'cancelled'} Slurm job {job}"
    launch = launch_of(args.logs, args.alive_at, args.other)
    if not args.dry_run:
        stop(launch, args.grace_seconds)
    return f"{'would stop' if args.dry_run else 'stopped'} {listed(launch)}"


def _ask_slurm(*command: str) -> str:
    """Return a Slurm command's output, or nothing if it fails. The run may still be found among our processes."""
    with suppress(OSError, subprocess.SubprocessError):
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True, timeout=_SLURM_SECONDS).stdout)
    return ""


def _with_descendants(processes: list[Process]) -> list[Process]:
    """Add the descendants, but none with a log of its own, which may be another run or a server that others use."""
    table, family = ProcessTable(), list(processes)
    outputs = {None, *(one.output_file() for one in processes)}
    for process in family:
        family += [one for one in table.children(process) if one.output_file() in outputs and one not in family]
    return family


if __name__ == "__main__":
    try:
        print(main(sys.argv[1:]))
    except (UserError, OSError, subprocess.SubprocessError) as error:
        print(f"not stopped: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, UserError) else Exit.CHECK_FAILED)

"""Reads a run from the files that wandb keeps on disk, through the package's own `wandb leet` command."""

import json
from pathlib import Path

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.wandb_check.history import CouldNotCheckError, History, RunInfo, join_on_step
from rollwatch.daemon.workers.wandb_client import client_process

_EVERY_RUN = "1000000"  # `leet runs` would stop at 200.


class _StoredRun(msgspec.Struct, frozen=True):
    file: str
    state: str
    run_id: str | None = None
    name: str | None = None
    project: str | None = None
    start_time: str | None = None


class _Listing(msgspec.Struct, frozen=True):
    runs: list[_StoredRun]


def read_offline(path: Path, project: str | None, run_name: str | None) -> History:
    """Read the newest matching run of a `wandb` folder, a run's folder or a .wandb file."""
    runs = _list_runs(path)
    matches = [
        run
        for run in runs
        if (project is None or project == run.project) and (run_name is None or run_name in (run.name, run.run_id))
    ]
    if not matches:
        named = f" with the name or id '{run_name}'" if run_name else ""
        raise CouldNotCheckError(f"{path} holds no run of project '{project}'{named}")
    # Start times are whole seconds; the last write breaks a tie.
    newest = max(matches, key=lambda run: (run.start_time or "", Path(run.file).stat().st_mtime_ns))

    # `leet history` would drop nulls, which must fail the check. `inspect` gives each record as it was logged.
    with client_process("wandb", ["leet", "inspect", "--json", newest.file]) as client:
        records = (json.loads(line) for line in client.stdout if b'"history"' in line)
        validations = join_on_step(record["history"].get("item", {}) for record in records if "history" in record)
        damage = client.last_complaint()
    run = RunInfo(newest.name or newest.run_id or path.name, newest.file, newest.run_id, newest.state, len(matches))
    return History(run, validations, (f"The run's file was read only in part ({damage}).",) if damage else ())


def _list_runs(path: Path) -> list[_StoredRun]:
    remedy = "give --offline a wandb folder, a run's folder or a .wandb file"
    if not (path.is_dir() or (path.is_file() and path.suffix == ".wandb")):
        raise UserError(f"{path}: no such folder or .wandb file; {remedy}")
    with client_process("wandb", ["leet", "runs", "--limit", _EVERY_RUN, str(path.resolve())]) as client:
        output = client.stdout.read()
    runs = msgspec.json.decode(output, type=_Listing).runs
    if not runs:
        raise UserError(f"{path}: holds no W&B run; {remedy}")
    return runs

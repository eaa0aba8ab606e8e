"""Reads a run from the files that wandb keeps on disk, through the package's own `wandb leet` command."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.wandb_check.history import CouldNotCheckError, History, RunInfo, join_on_step
from rollwatch.daemon.workers.wandb_check.other_trainers import (
    by_own_step,
    may_be_another_trainers,
    with_other_evaluations,
)
from rollwatch.daemon.workers.wandb_client import ClientProcess, client_process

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

    run = RunInfo(newest.name or newest.run_id or path.name, newest.file, newest.run_id, newest.state, len(matches))
    with _inspection_of(newest) as client:
        validations, damage = join_on_step(_rows(client)), client.last_complaint()
    history = History(run, validations, (f"The run's file was read only in part ({damage}).",) if damage else ())
    if may_be_another_trainers(history):
        with _inspection_of(newest) as client:
            return with_other_evaluations(history, by_own_step(_rows(client)))
    return history


def _inspection_of(run: _StoredRun) -> AbstractContextManager[ClientProcess]:
    """`leet history` would drop nulls, which must fail the check. `inspect` gives each record as it was logged."""
    return client_process("wandb", ["leet", "inspect", "--json", run.file])


def _rows(client: ClientProcess) -> Iterator[dict[str, Any]]:
    records = (json.loads(line) for line in client.stdout if b'"history"' in line)
    return (record["history"].get("item", {}) for record in records if "history" in record)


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

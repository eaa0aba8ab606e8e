"""Reads a run's validations from its console log, from wandb's files or from a W&B server, within one deadline."""

import json
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.wandb_check.history import (
    CouldNotCheckError,
    History,
    Rows,
    RunInfo,
    Validation,
    by_own_step,
    join_on_step,
    may_be_another_trainers,
    validation_values,
    with_other_evaluations,
)
from rollwatch.daemon.workers.wandb_client import ClientProcess, client_process

_FIRST_TRAINING_STEP = 1


def history_of_log(
    path: Path, run_name: str | None, rows: Iterable[tuple[int | None, Mapping[str, object]]], assembled: Rows = ()
) -> History:
    """Keep the validations that led to the end of the log.

    When the step goes back, the run was restarted. What it had logged from that step on describes weights that were
    thrown away; so does all of it, if training began again from the start.

    Other trainers may print no steps, so theirs are read from the `assembled` run.
    """
    kept: dict[int, Validation] = {}
    abandoned = 0
    previous_step: int | None = None
    for step, row in rows:
        if step is None:  # A validation always has a step; "Final validation metrics" merely repeats one.
            continue
        if previous_step is not None and step < previous_step:
            resumed = step > _FIRST_TRAINING_STEP
            survivors = {at: validation for at, validation in kept.items() if resumed and at < step}
            abandoned += len(kept) - len(survivors)
            kept = survivors
        previous_step = step
        if values := validation_values(row):
            kept[step] = Validation(step, values)

    caveats = (
        (f"The run was restarted; validations of abandoned steps were left out: {abandoned}.",) if abandoned else ()
    )
    history = History(RunInfo(run_name or path.name, str(path)), tuple(kept.values()), caveats)
    if may_be_another_trainers(history):
        history = with_other_evaluations(history, assembled)
    if previous_step is None and history.score is None:
        raise CouldNotCheckError(f"{path} has no metrics that we can read; is the trainer's console logger on?")
    return history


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
    """Start `leet inspect`, which gives records as logged. `leet history` would drop nulls, which must fail."""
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


def read_online(entity: str | None, project: str, run_name: str) -> History:
    with client_process("rollwatch.daemon.workers.wandb_check.fetch", [entity or "", project, run_name]) as client:
        output = client.stdout.read()
    answer: History | str = msgspec.convert(json.loads(output.splitlines()[-1]), History | str)
    if isinstance(answer, str):
        raise CouldNotCheckError(answer)
    return answer


class _Expired(BaseException):
    """Not an Exception, so that no handler on the way out mistakes it for one bad line and carries on."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Interrupt the block after this long. SIGTERM unwinds it too, so that it can clear up. Main thread only."""
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGALRM, signal.SIGTERM)}
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    except _Expired:
        raise CouldNotCheckError(f"the run was not read within {seconds:g} s; --timeout allows longer") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Expired if number == signal.SIGALRM else SystemExit(128 + number)

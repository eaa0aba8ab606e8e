"""The child process that talks to W&B.

Takes ENTITY (may be empty), PROJECT and RUN_NAME. Prints one line of JSON: a History, or the reason there is none.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
import wandb
from wandb.apis import public

from rollwatch.daemon.workers.wandb_check.history import (
    KEYS,
    CouldNotCheckError,
    History,
    RunInfo,
    by_own_step,
    join_on_step,
    may_be_another_trainers,
    with_other_evaluations,
)
from rollwatch.daemon.workers.wandb_errors import explain


def fetch(entity: str, project: str, run_name: str) -> History:
    api = wandb.Api()
    owner = entity or api.settings["entity"] or api.default_entity
    if not owner:
        raise CouldNotCheckError("this W&B account has no default entity; name one with --entity")
    path = f"{owner}/{project}"
    run, matches = _newest_run(api, path, run_name)
    history = History(RunInfo(run.name or run.id, path, run.id, run.state, matches), join_on_step(_rows(run)))
    if may_be_another_trainers(history):
        return with_other_evaluations(history, by_own_step(run.scan_history(use_cache=False)))
    return history


def _newest_run(api: wandb.Api, path: str, run_name: str) -> tuple[public.Run, int]:
    for field in ("displayName", "name"):  # The server calls a run's id its name.
        runs = api.runs(path, filters={field: run_name}, order="-created_at")
        for run in runs:
            return run, len(runs)
    raise CouldNotCheckError(f"no run in {path} has the name or id '{run_name}'")


def _rows(run: public.Run) -> Iterator[dict[str, Any]]:
    """The full history, one key at a time: `run.history` samples, and a scan drops rows that lack any of its keys."""
    # A live run grows between scans. A fixed end keeps its next validation from being seen with half its keys.
    end = run.lastHistoryStep + 1

    def scan(key: str) -> Iterator[dict[str, Any]]:
        return run.scan_history(keys=["_step", key], max_step=end, use_cache=False)

    # History that W&B has exported to Parquet drops no rows: it answers for every step, with null where the key was
    # not logged. Asking for a key that nobody logs shows which steps those are. Anywhere else, a null is a fault.
    exported = {row["_step"] for row in scan("rollwatch/never_logged")}
    for key in KEYS:
        yield from (row for row in scan(key) if row.get(key) is not None or row["_step"] not in exported)


def _exit_with_parent() -> None:
    """Exit when stdin ends, as it does with the parent. Without its deadline, a scan could retry for minutes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(entity: str, project: str, run_name: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    answer: History | str
    try:
        answer = fetch(entity, project, run_name)
    except CouldNotCheckError as error:
        answer = str(error)
    except Exception as error:  # The client's errors share no narrower base class.
        answer = explain(error)
    print(json.dumps(msgspec.to_builtins(answer)), flush=True)  # msgspec's encoder would turn NaN into null.


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs of the W&B service, for the commands that read logs once."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.replay import Replayed, Replayer
from rollwatch.daemon.sources.wandb_address import WandbAddress
from rollwatch.daemon.workers.wandb_mirror.worker import Failed, Fetching, Mirrored, Request, Worker, name_of


def replay_wandb_runs(
    logs: Sequence[str], names_taken: set[str], replayer: Replayer, settings: WandbSettings
) -> list[Replayed]:
    """Mirror the runs that `logs` name on W&B, and read each."""
    addresses, runs = {log: WandbAddress.of(log) for log in logs}, dict[bytes, Replayed]()
    with TemporaryDirectory(prefix="rollwatch-") as folder, closing(Worker(Path(folder), Path(folder))) as worker:
        for log, address in addresses.items():
            for run in _mirrored(log, Request(address, settings), worker):
                if run.path not in runs:
                    names_taken.add(name := name_of(run, names_taken))
                    runs[run.path] = replayer.replay_one(os.fsdecode(run.path), name, address.source_of(run.id))
    return list(runs.values())


def _mirrored(log: str, request: Request, worker: Worker) -> list[Mirrored]:
    """Mirror the runs that a request names, and return them oldest first."""
    runs, source = [], log
    for answer in worker.ask(request):
        match answer:
            case Fetching():
                source = request.address.source_of(answer.id)
            case Mirrored():
                runs.append(answer)
            case Failed():
                raise UserError(f"cannot read {source}: {answer.reason}", Exit.COULD_NOT_CHECK)
    if not runs:
        fault = "no run there has that id or name" if request.address.run else "the project has no runs"
        raise UserError(f"cannot read {log}: {fault}")
    return sorted(runs, key=lambda run: run.created_at)

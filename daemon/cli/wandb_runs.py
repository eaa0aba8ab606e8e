"""Runs of the W&B service, for the commands that read logs once."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.runs.pipeline import Stream
from rollwatch.daemon.runs.replay import FoundRun
from rollwatch.daemon.sources.wandb_address import WandbAddress, is_wandb
from rollwatch.daemon.workers.wandb_mirror.messages import Failed, Fetching, Mirrored, Request
from rollwatch.daemon.workers.wandb_mirror.worker import Worker, name_of


@contextmanager
def with_wandb_runs(logs: Sequence[str], local: list[FoundRun], settings: WandbSettings) -> Iterator[list[FoundRun]]:
    """The `local` runs and those that `logs` name on W&B, whose mirrors last as long as the block."""
    addresses = {log: WandbAddress.of(log) for log in logs if is_wandb(log)}
    if not addresses:
        yield local
        return
    names, remote = {run.name for run in local}, dict[bytes, FoundRun]()
    with TemporaryDirectory(prefix="rollwatch-") as folder:
        with closing(Worker(Path(folder), Path(folder))) as worker:
            for log, address in addresses.items():
                for run in _mirrored(log, Request(address, settings), worker):
                    if run.path not in remote:
                        names.add(name := name_of(run, names))
                        remote[run.path] = FoundRun(name, [os.fsdecode(run.path)], [Stream(address.source_of(run.id))])
        # `compare` holds the other runs against the first that was given.
        yield [*remote.values(), *local] if is_wandb(logs[0]) else [*local, *remote.values()]


def _mirrored(log: str, request: Request, worker: Worker) -> list[Mirrored]:
    """Oldest first, as they were made."""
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

"""Reads a run from a W&B server, by way of `fetch` in a child process."""

import json

import msgspec

from rollwatch.daemon.workers.wandb_check.history import CouldNotCheckError, History
from rollwatch.daemon.workers.wandb_client import client_process


def read_online(entity: str | None, project: str, run_name: str) -> History:
    with client_process("rollwatch.daemon.workers.wandb_check.fetch", [entity or "", project, run_name]) as client:
        output = client.stdout.read()
    answer: History | str = msgspec.convert(json.loads(output.splitlines()[-1]), History | str)
    if isinstance(answer, str):
        raise CouldNotCheckError(answer)
    return answer

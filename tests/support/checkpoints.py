"""Checkpoints on disk, as a Trainer leaves them."""

import json

from tests.support.folders import write
from tests.support.logs import collapsed, trl

LOG = trl(1, 30) + collapsed(31, 40)


def save(output, record, every=1, log=LOG):
    """As a Trainer that logs at every so many steps would."""
    rows = [
        json.loads(line.replace("'", '"')) | {"step": n * every} for n, line in enumerate(log.splitlines()[:record], 1)
    ]
    folder = f"checkpoint-{record * every}"
    write(output, f"{folder}/model.safetensors", f"weights after {record}")
    write(output, f"{folder}/trainer_state.json", json.dumps({"global_step": record * every, "log_history": rows}))

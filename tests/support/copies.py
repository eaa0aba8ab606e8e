"""One training, as each kind of log records it."""

import json
import random

from tests.support import files


def rows(first, last, seed=0, *, equal_until=0, collapse=10**6):
    """Every tenth step. Runs of any seed are equal in their first records."""

    def row(record):
        noise = random.Random(f"{seed * (record > equal_until)} {record}").gauss
        values = {"loss": noise(1, 0.1), "reward": noise(0.5, 0.03), "completions/mean_length": noise(300, 9)}
        return values | ({"completions/mean_length": 1.0} if record >= collapse else {}) | {"epoch": record / 1000}

    return [(10 * record, row(record)) for record in range(first, last + 1)]


def console(rows):
    return "".join(f"{ {key: float(f'{value:.4g}') for key, value in row.items()} }\n" for _, row in rows)


def prefixed(rows):
    return [(step, {f"train/{key}": value for key, value in row.items()}) for step, row in rows]


def events(rows):
    return files.event_file(prefixed(rows))


def wandb(rows):
    history = (files.history(n, row | {"train/global_step": step}) for n, (step, row) in enumerate(prefixed(rows)))
    return files.wandb_file(*history)


def state(rows):
    history = [row | {"step": step} for step, row in rows]
    return json.dumps({"global_step": rows[-1][0], "log_history": history, "max_steps": 1000}, indent=2) + "\n"

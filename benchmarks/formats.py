"""Each kind of file at one size and at ten times that, read by the daemon. Time must be linear, and memory flat.

python -m benchmarks.formats
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Cost, Daemon, Scoreboard, wait_for
from tests.support import files

STEPS = 8000
Rows = list[tuple[int, dict[str, float]]]

WRITERS: dict[str, Callable[[Rows], str | bytes]] = {
    "events.out.tfevents.1.host": files.event_file,
    "run-1.wandb": lambda rows: files.wandb_file(*(files.history(*row) for row in rows)),
    "metrics.csv": files.table,
    "metrics.jsonl": lambda rows: files.json_lines({"step": step, **fields} for step, fields in rows),
    "trainer_state.json": lambda rows: json.dumps({"log_history": [{"step": n, **one} for n, one in rows]}, indent=2),
    "loop.log": lambda rows: "".join(f"step {step} loss={one['loss']} reward=0.5\n" for step, one in rows),
    "rollouts.jsonl": lambda rows: files.json_lines(sample for step, _ in rows for sample in files.samples(step)[3:5]),
}


def cost_of(name: str, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        content = WRITERS[name](files.training(steps))
        (path := Path(folder, name)).write_bytes(content.encode() if isinstance(content, str) else content)
        with Daemon(Path(folder, "daemon"), path) as daemon:
            # The last step of some formats waits for the next.
            wait_for(lambda: (daemon.records() or 0) >= steps - 1, pause=0.2)
            return daemon.cost()


def main() -> int:
    board = Scoreboard()
    for name in WRITERS:
        small, large = cost_of(name, STEPS), cost_of(name, 10 * STEPS)
        growth, more = large.cpu_seconds / small.cpu_seconds, large.megabytes - small.megabytes
        figure = f"{large}: {growth:.1f} x the CPU time, {more:+.0f} MB"
        board.row(f"{name}, {10 * STEPS:,} steps", figure, "10 x, +15 MB", growth <= 10.5 and more <= 15)
    return int(board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())

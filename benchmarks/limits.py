"""Hostile input and a very long run: both must leave time and memory bounded.

python -m benchmarks.limits
"""

import random
import signal
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Cost, Daemon, Scoreboard, wait_for


def hostile_inputs() -> dict[str, Iterable[bytes]]:
    rng = random.Random(0)
    return {
        "a 200 MB line": (b"x" * 10**6 for _ in range(200)),
        "100,000 nested brackets": [b"{'loss': " + b"[" * 100_000 + b"}\n", b'{"loss": ' + b"[" * 100_000 + b"}"],
        "a dict of a million items": [b'{"loss": [' + b"[1]," * 10**6 + b"1]}"],
        "50 MB of binary": (rng.randbytes(10**6) for _ in range(50)),
    }


def read_all(folder: Path, log: Path, records: int) -> Cost:
    with Daemon(folder, log) as daemon:
        wait_for(lambda: daemon.records() == records and daemon.total("rollwatch_behind_bytes") == 0, pause=0.1)
        cost = daemon.cost()
        if incidents := daemon.runs()[0]["incidents"]:
            raise SystemExit(f"a false alarm: {incidents[0]['message']}")
        daemon.stop(signal.SIGKILL)
    return cost


def main() -> int:
    board, lines = Scoreboard(), [line.encode() for line in inputs.trl_lines()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (what, pieces) in enumerate(hostile_inputs().items()):
            with (log := folder / "hostile.log").open("wb") as file:
                file.writelines(lines[:5])
                file.writelines(pieces)
                file.writelines([b"\n", *lines[5:10]])
            cost = read_all(folder / f"hostile-{number}", log, 10)
            board.row(f"{what}, between records", str(cost), "10 s, 200 MB", cost.seconds < 10 and cost.megabytes < 200)
        short = read_all(folder / "short", inputs.one_long_run(100_000, folder / "short.log"), 100_000)
        long = read_all(folder / "long", log := inputs.one_long_run(1_000_000, folder / "long.log"), 1_000_000)
        board.row("a run of 100,000 records", str(short))
        board.row("a run of 1,000,000 records", str(long), "the same memory", long.megabytes < 1.1 * short.megabytes)
        restart = read_all(folder / "long", log, 1_000_000)
        board.row("a restart on it after kill -9, until caught up", str(restart), "5 s", restart.seconds < 5)
    return int(board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Kills the daemon with SIGKILL again and again while logs are written and rotated, then compares with a replay.

python -m benchmarks.chaos [--kills 200] [--seed 0]
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from benchmarks.harness import ROLLWATCH, Daemon, wait_for
from rollwatch.daemon.cli.toy_trainer import toy_steps

COMPARED = ("train_records", "attempts", "signals", "windows", "totals", "alerts", "checkpoints", "skipped")


def attempts(seed: int) -> Iterator[str]:
    """Runs one after another in the same log, of which every second one collapses."""
    for number in count(seed):
        yield from toy_steps(150, collapse_step=90 if number % 2 else None, seed=number)


def write(log: Path, whole: Path, seed: int, stop: threading.Event) -> None:
    """Cuts lines at random bytes, and rotates the log now and then. `whole` gets the same bytes, unrotated."""
    rng, rotations = random.Random(seed), count(1)
    for text in attempts(1000 * seed):
        data = text.encode()
        cut = rng.randrange(len(data))
        for piece in data[:cut], data[cut:]:
            for path in log, whole:
                with path.open("ab") as file:
                    file.write(piece)
            time.sleep(rng.uniform(0, 0.02))
        if stop.is_set():
            return
        if rng.random() < 0.004:
            log.rename(f"{log}.{next(rotations)}")


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill the daemon during writes, and compare with a replay.")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, stop = random.Random(args.seed), threading.Event()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logs = [folder / f"run-{number}.log" for number in range(2)]
        writers = [
            threading.Thread(target=write, args=(log, log.with_suffix(".whole"), args.seed + number, stop), daemon=True)
            for number, log in enumerate(logs)
        ]
        for log in logs:
            log.touch()
        with Daemon(folder, *logs) as daemon:
            wait_for(lambda: len(daemon.runs()) == len(logs))
            for writer in writers:
                writer.start()
            wait_for(daemon.records)
        for _ in range(args.kills):
            with Daemon(folder, *logs) as daemon:
                time.sleep(rng.choice([0.05, 0.3, 1.3]) * rng.random())
                daemon.stop(signal.SIGKILL)
        stop.set()
        for writer in writers:
            writer.join()
        written = sum(log.with_suffix(".whole").read_bytes().count(b"{'loss'") for log in logs)
        with Daemon(folder, *logs) as daemon:
            time.sleep(3)
            wait_for(lambda: daemon.total("rollwatch_behind_bytes") == 0)
            watched = {run["name"]: run for run in daemon.runs()}
        report = subprocess.check_output([*ROLLWATCH, "report", "--json", *(log.with_suffix(".whole") for log in logs)])
        rotations = len(list(folder.glob("*.log.*")))
    replayed = json.loads(report)["runs"]
    differences = [
        f"{run['name']} {key}" for run in replayed for key in COMPARED if watched[run["name"]][key] != run[key]
    ]
    read = sum(run["train_records"] for run in watched.values())
    print(f"{args.kills} kills, {rotations} rotations: {written:,} records written, {read:,} read")
    print(f"differences from a replay: {', '.join(differences) or 'none'}")
    return int(read != written or bool(differences))


if __name__ == "__main__":
    sys.exit(main())

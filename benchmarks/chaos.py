"""Kills the daemon with SIGKILL again and again while runs of two logs each, with printed samples, are written and
rotated, and then compares with a replay.

python -m benchmarks.chaos [--kills 200] [--seed 0]
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import count, product
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.harness import ROLLWATCH, Daemon, wait_for
from rollwatch.daemon.cli.demo import toy_steps

COMPARED = ("train_records", "attempts", "signals", "windows", "totals", "alerts", "checkpoints", "skipped", "answers")
RUNS = ("run-0", "run-1")
_BAR = re.compile(r"\r *\d+%\|[^\]]*\]|\r +\r")  # what tqdm writes, which goes to stderr

History = dict[tuple[str, int, int], object]  # by key, attempt and step


def attempts(seed: int) -> Iterator[str]:
    """Runs one after another in the same logs, of which every second one collapses."""
    for number in count(seed):
        for step, text in enumerate(toy_steps(150, collapse_step=90 if number % 2 else None, seed=number)):
            answer = f"We add {step} to {number}.\n\nAnswer: {step + number if step < 60 else 0}"
            yield f"[prompt] {step} + {number}?\n[response] {answer}\n[ground_truth] {step + number}\n[score] 1.0\n"
            yield text


def write(folder: Path, name: str, seed: int, stop: threading.Event) -> None:
    """Cuts lines at random bytes, and rotates the logs now and then. `whole/` gets the same bytes, unrotated."""
    rng, rotations = random.Random(seed), count(1)
    for text in attempts(1000 * seed):
        bars, rest = "".join(_BAR.findall(text)), _BAR.sub("", text)
        for file_name, data in (f"{name}.err", bars.encode()), (f"{name}.out", rest.encode()):
            cut = rng.randint(0, len(data))
            for piece in data[:cut], data[cut:]:
                for path in folder / "live" / file_name, folder / "whole" / file_name:
                    with path.open("ab") as file:
                        file.write(piece)
                time.sleep(rng.uniform(0, 0.01))
            if rng.random() < 0.004 and data.endswith(b"\n"):
                (folder / "live" / file_name).rename(folder / "live" / f"{file_name}.{next(rotations)}")
        if stop.is_set():
            return


def watched_history(daemon: Daemon, name: str, keys: Iterable[str]) -> History:
    series = json.loads(daemon.get("api/series?" + urlencode({"name": name, "key": list(keys)}, doseq=True)))["series"]
    return {
        (key, curve["attempt"], step): value
        for key, curves in series.items()
        for curve in curves
        for step, value in zip(curve["steps"], curve["values"], strict=True)
    }


def replayed_history(logs: Iterable[Path]) -> History:
    lines = subprocess.check_output([*ROLLWATCH, "export", "--format", "jsonl", "--keys", "*", *logs]).splitlines()
    return {
        (key, row["attempt"], row["step"]): value
        for row in map(json.loads, lines)
        for key, value in row.items()
        if key not in ("run", "attempt", "step")
    }


def differences(daemon: Daemon, whole: Path) -> tuple[list[str], int]:
    """What differs from a replay of the unrotated logs, and how many values of the history were compared."""
    watched, found, values = {run["name"]: run for run in daemon.runs()}, [], 0
    for run in json.loads(subprocess.check_output([*ROLLWATCH, "report", "--json", whole]))["runs"]:
        name, history = run["name"], replayed_history(run["sources"])
        found += [f"{name} {key}" for key in COMPARED if watched[name][key] != run[key]]
        if watched_history(daemon, name, {key for key, _, _ in history}) != history:
            found.append(f"{name} history")
        values += len(history)
    return found, values


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill the daemon during writes, and compare with a replay.")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, stop = random.Random(args.seed), threading.Event()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        live, whole = folder / "live", folder / "whole"
        live.mkdir(), whole.mkdir()
        for name, suffix in product(RUNS, ("out", "err")):
            (live / f"{name}.{suffix}").touch()
        writers = [
            threading.Thread(target=write, args=(folder, name, args.seed + number, stop), daemon=True)
            for number, name in enumerate(RUNS)
        ]
        with Daemon(folder, live) as daemon:
            wait_for(lambda: len(daemon.runs()) == len(RUNS))
            for writer in writers:
                writer.start()
            wait_for(daemon.records)
        for _ in range(args.kills):
            with Daemon(folder, live) as daemon:
                time.sleep(rng.choice([0.05, 0.3, 1.3]) * rng.random())
                daemon.stop(signal.SIGKILL)
        stop.set()
        for writer in writers:
            writer.join()
        written = sum(log.read_bytes().count(b"{'loss'") for log in whole.iterdir())
        with Daemon(folder, live) as daemon:
            time.sleep(3)
            wait_for(lambda: daemon.total("rollwatch_behind_bytes") == 0)
            read, (different, values) = int(daemon.records() or 0), differences(daemon, whole)
        rotations = len(list(live.glob("*.*.*")))
    print(f"{args.kills} kills, {rotations} rotations: {written:,} records written, {read:,} read")
    print(f"differences from a replay, with {values:,} values of the history: {', '.join(different) or 'none'}")
    return int(read != written or bool(different))


if __name__ == "__main__":
    sys.exit(main())

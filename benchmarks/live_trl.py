"""Watches the folder or the tracker of a real TRL run with no console log, and times the alert when its reward dies.

python -m benchmarks.live_trl PYTHON [--record-with tensorboard|callback|swanlab|trackio|mlflow] [--keep DIR]

PYTHON is an interpreter that has torch, trl and that tracker. Nothing is downloaded or sent.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Daemon, Scoreboard, wait_for
from tests.support.receiver import Receiver

DEATH_STEP = 41
ONCE_OR_AS_IT_WORSENS = ["critical"], ["warning", "critical"]
JOB = Path(__file__).resolve().with_name("trl_job.py")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(JOB.parent.parent / "src"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"SWANLAB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true", "TRACKIO_DIR": "trackio"}
ENVIRONMENT.pop("PYTHONUNBUFFERED", None)  # which few people set


# Where each tracker writes, from the job's working folder. Nothing else of its run is watched.
TRACKERS = {"swanlab": "swanlog", "trackio": "trackio", "mlflow": "mlflow.db"}


def scoring_times(path: Path) -> dict[int, float]:
    return {int(step): float(at) for step, at in map(str.split, path.read_text().splitlines())}


def watch(python: str, record_with: str, folder: Path) -> int:
    board, receiver, output, times = Scoreboard(), Receiver(), folder / "grpo", folder / "times"
    options = f"--every-step --record-with {record_with} --death-step {DEATH_STEP} --steps {DEATH_STEP + 30}".split()
    source = folder / TRACKERS.get(record_with, output.name)
    with Daemon(folder / "daemon", source, "--webhook", receiver.url) as daemon:
        job = subprocess.Popen(
            [python, JOB, output, "--times", times, *options], stdout=subprocess.DEVNULL, env=ENVIRONMENT, cwd=folder
        )
        wait_for(lambda: receiver.received or job.poll() is not None)
        announced_at, was_live = time.time(), job.poll() is None
        if job.wait():
            raise SystemExit("the training job failed")
        time.sleep(5)  # for its last rows, and any message that they cause
        runs = daemon.runs()
    receiver.close()

    scored_at = scoring_times(times)
    messages = [note for note in receiver.received if note["status"] == "firing"]
    steps = sum(scored_at[DEATH_STEP] <= at <= announced_at for at in scored_at.values())
    delay, step_seconds = (
        announced_at - scored_at[DEATH_STEP],
        (max(scored_at.values()) - scored_at[1]) / len(scored_at),
    )
    records = [run["train_records"] for run in runs]
    board.row("Records of each run", str(records), str(len(scored_at)), records == [len(scored_at)])
    board.row("State", ", ".join(states := [run["state"] for run in runs]), "finished", states == ["finished"])
    severities = [note["severity"] for note in messages]
    is_told_once = len({note["incident"] for note in messages}) == 1 and severities in ONCE_OR_AS_IT_WORSENS
    board.row("Messages", ", ".join(severities), "one incident, told again only if worse", is_told_once)
    figure = f"{delay:.1f} s, or {steps} steps of {step_seconds:.2f} s"
    board.row("From the first dead reward to the webhook", figure, "while it trains", was_live and delay > 0)
    for note in messages:
        print(f"{note['run']}: {note['message']}")
    return board.misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--record-with", choices=("tensorboard", "callback", *TRACKERS), default="tensorboard")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch, "work")).mkdir()
        return bool(watch(args.python, args.record_with, folder.resolve()))


if __name__ == "__main__":
    sys.exit(main())

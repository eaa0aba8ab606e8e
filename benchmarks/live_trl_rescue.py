"""Real TRL runs with default logging, launched in five ways. Each must be announced once when its reward dies, be
stopped by our job, and resume from the checkpoint that we kept.

python -m benchmarks.live_trl_rescue PYTHON [--only WAY] [--keep DIR]

PYTHON is an interpreter that has torch, trl and tensorboard. Nothing is downloaded.
"""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Daemon, Scoreboard, wait_for
from benchmarks.live_trl import ENVIRONMENT, JOB, scoring_times
from tests.support.receiver import Receiver

DEATH_STEP, GOOD_CHECKPOINT, STEPS = 111, 100, 400
# Each is run in the folder that the daemon watches.
LAUNCHES = {
    "nohup": "exec nohup {job} out > nohup.out 2>&1",
    "out-and-err": "exec {job} out > job.out 2> job.err",
    "another-folder": "mkdir ../elsewhere && exec > train.log 2>&1 && cd ../elsewhere && exec {job} out",
    "callback": "exec {job} out --record-with callback > /dev/null 2>&1",
    "tensorboard": "exec {job} out --record-with tensorboard > /dev/null 2>&1",
}
CONFIG = """
rules.stall.seconds = 20  # so that a second page would come while we wait

[[job]]
name = "keep"
on = "alert"
keep_checkpoint = {{ out = {kept} }}

[[job]]
name = "stop"
on = "alert"
severity = "critical"
rules = ["reward_zero", "reward_collapse", "no_signal"]
stop = true
"""
_AFTERMATH_SECONDS = 30


def rescue(python: str, way: str, folder: Path) -> tuple[str, bool]:
    """What happened, and whether that was right."""
    watched, kept, times = (folder / name for name in ("grpo", "kept", "times"))
    watched.mkdir(parents=True)
    config, receiver = folder / "config.toml", Receiver()
    config.write_text(CONFIG.format(kept=json.dumps(str(kept))))
    job = shlex.join(map(str, [python, JOB, "--times", times, "--steps", STEPS, "--death-step", DEATH_STEP]))
    with Daemon(folder / "daemon", watched, "--config", config, "--webhook", receiver.url) as daemon:
        training = subprocess.Popen(["sh", "-c", LAUNCHES[way].format(job=job)], cwd=watched, env=ENVIRONMENT)
        wait_for(lambda: receiver.received or training.poll() is not None, pause=0.05)
        announced_at = time.time()
        was_stopped, stopped_at = training.wait() == -signal.SIGTERM, time.time()
        time.sleep(_AFTERMATH_SECONDS)
        states = [run["state"] for run in daemon.runs()]
    receiver.close()

    pages = [note["rule"] for note in receiver.received if note["status"] == "firing"]
    scored_at = scoring_times(times)
    died_at, steps = scored_at[DEATH_STEP], sum(at <= announced_at for at in scored_at.values()) - DEATH_STEP + 1
    resumed_at = _resume(python, folder, [state.parent for state in kept.rglob("trainer_state.json")])
    account = (
        f"{pages} after {announced_at - died_at:.1f} s ({steps} steps), {states} after {stopped_at - died_at:.1f} s, "
        f"resumed at step {resumed_at}"
    )
    return account, (len(pages), was_stopped, states, resumed_at) == (1, True, ["stopped"], GOOD_CHECKPOINT + 1)


def _resume(python: str, folder: Path, checkpoints: list[Path]) -> int | None:
    """The first step that a healthy run takes from the one checkpoint that was kept."""
    if len(checkpoints) != 1:
        return None
    times = folder / "resumed-times"
    command = [
        python,
        JOB,
        folder / "resumed",
        "--times",
        times,
        "--steps",
        GOOD_CHECKPOINT + 3,
        "--resume",
        *checkpoints,
    ]
    done = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True)
    return min(scoring_times(times)) if done.returncode == 0 and times.exists() else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--only", action="append", choices=LAUNCHES)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args, board = parser.parse_args(), Scoreboard()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(LAUNCHES)) as pool:
        ways, root = args.only or list(LAUNCHES), (args.keep or Path(scratch)).absolute()
        for way, (account, holds) in zip(
            ways, pool.map(lambda way: rescue(args.python, way, root / way), ways), strict=True
        ):
            board.row(way, account, "one page, stopped, resumed", holds)
    return bool(board.misses)


if __name__ == "__main__":
    sys.exit(main())

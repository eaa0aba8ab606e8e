"""Real TRL runs under `rollwatch exec`. One whose reward dies must be stopped, and resume from what was kept. One that
is killed in mid-run must be relaunched, and finish.

python -m benchmarks.live_exec PYTHON [--sbatch] [--keep DIR]

PYTHON is an interpreter that has torch and trl. With --sbatch, each is submitted to Slurm, which must run on this host.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Scoreboard, wait_for
from benchmarks.live_trl import ENVIRONMENT, JOB, scoring_times
from rollwatch.daemon.processes import ProcessTable

FAULT_STEP, GOOD_CHECKPOINT = 71, 50
EXEC = [sys.executable, "-m", "rollwatch", "exec", "--stop", "--keep", "kept", "--retries", "2"]


def start(python: str, folder: Path, *options: object, by_sbatch: bool) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True)
    job = [python, JOB, "out", "--times", "times", *options]
    command = shlex.join(map(str, [*EXEC, "--resume", "--resume {checkpoint}", "--", *job]))
    launch = ["sbatch", "--wait", "-Q", "-o", "job.out", "--wrap"] if by_sbatch else ["sh", "-c"]
    return subprocess.Popen([*launch, command + ("" if by_sbatch else " > job.out 2>&1")], cwd=folder, env=ENVIRONMENT)


def steps_in(folder: Path) -> list[tuple[int, float]]:
    lines = (folder / "times").read_text().splitlines() if (folder / "times").exists() else []
    return [(int(step), float(at)) for step, at in map(str.split, lines)]


def dead_reward(python: str, folder: Path, *, by_sbatch: bool) -> tuple[str, bool]:
    status = start(python, folder, "--steps", 600, "--death-step", FAULT_STEP, by_sbatch=by_sbatch).wait()
    scored_at, said = scoring_times(folder / "times"), (folder / "job.out").read_text()
    (folder / "times").unlink()
    resume = shlex.split(re.findall(r"To resume: (.*)", said)[0])
    subprocess.run([*resume, "--steps", str(GOOD_CHECKPOINT + 3)], cwd=folder, env=ENVIRONMENT, capture_output=True)
    last, resumed_at = max(scored_at), steps_in(folder)[0][0]
    account = (
        f"stopped after {scored_at[last] - scored_at[FAULT_STEP]:.0f} s ({last - FAULT_STEP + 1} steps), "
        f"status {status}, resumed at step {resumed_at}"
    )
    return account, (status, resumed_at) == (1, GOOD_CHECKPOINT + 1) and "/kept/" in resume[-1]


def killed(python: str, folder: Path, *, by_sbatch: bool) -> tuple[str, bool]:
    job = start(python, folder, "--steps", 100, by_sbatch=by_sbatch)
    wait_for(lambda: len(steps_in(folder)) >= FAULT_STEP, pause=0.05)
    here = (one for one in ProcessTable().by_pid.values() if one.link("cwd") == str(folder))
    os.kill(next(one.pid for one in here if one.arguments()[1:2] == [str(JOB)]), signal.SIGKILL)
    killed_at = time.time()
    wait_for(lambda: "Launch 2" in (folder / "job.out").read_text(), pause=0.05)
    relaunched_at, status = time.time(), job.wait()
    later = [(step, at) for step, at in steps_in(folder) if at > relaunched_at]
    account = (
        f"relaunched after {relaunched_at - killed_at:.1f} s, took step {later[0][0]} after "
        f"{later[0][1] - killed_at:.0f} s, ended at step {later[-1][0]} with status {status}"
    )
    return account, (status, later[0][0], later[-1][0]) == (0, GOOD_CHECKPOINT + 1, 100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--sbatch", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args, board = parser.parse_args(), Scoreboard()
    with tempfile.TemporaryDirectory() as scratch:
        for trial, target in (dead_reward, "stopped, resumed"), (killed, "relaunched, finished"):
            folder = (args.keep or Path(scratch)).resolve() / trial.__name__
            account, holds = trial(args.python, folder, by_sbatch=args.sbatch)
            board.row(trial.__name__, account, target, holds)
    return bool(board.misses)


if __name__ == "__main__":
    sys.exit(main())

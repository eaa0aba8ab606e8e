"""Stands in for a training script. It saves as a Trainer does, keeps two checkpoints, and fails as it is told to."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--pace", type=float, default=0.0)
parser.add_argument("--dies-at", type=int, default=10**9, help="from this step, the reward is 0")
parser.add_argument("--fails", action="append", default=[], metavar="STEP:HOW", help="one for each launch")
parser.add_argument("--writes", metavar="FILE", help="in place of printing")
parser.add_argument("--holds", action="store_true", help="keep that file open")
parser.add_argument("--worker", action="store_true", help="start an orphan that is deaf to SIGTERM")
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()

with Path("launches").open("a") as launches:
    print(json.dumps({"pid": os.getpid(), "resumed": args.resume_from_checkpoint}), file=launches)
launch = len(Path("launches").read_text().splitlines())
fails_at, _, how = (args.fails[launch - 1 : launch] or ["0:"])[0].partition(":")
if args.worker:
    deaf = "trap '' TERM; echo $$ > worker.pid; exec sleep 600"
    subprocess.run(["setsid", "-f", "sh", "-c", deaf], check=True)
history = []
if args.resume_from_checkpoint:
    history = json.loads(Path(args.resume_from_checkpoint, "trainer_state.json").read_text())["log_history"]
held = Path(args.writes).open("a", buffering=1) if args.holds else None  # noqa: SIM115

for step in range(len(history) + 1, args.steps + 1):
    time.sleep(args.pace)
    if step == int(fails_at):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang-and-exit-well":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if how.startswith("hang"):
            time.sleep(600)
        raise RuntimeError(how)
    rng, is_alive = random.Random(step), step < args.dies_at
    row = {
        "loss": round(rng.gauss(0.3, 0.02), 4) * is_alive,
        "grad_norm": round(rng.uniform(0.5, 0.7), 4) * is_alive,
        "reward": round(rng.gauss(0.6, 0.03), 4) * is_alive,
        "reward_std": 0.3 * is_alive,
        "epoch": step / 10_000,
        "step": step,
    }
    history.append(row)
    if held:
        print(json.dumps(row), file=held)
    elif args.writes:
        with Path(args.writes).open("a") as file:
            print(json.dumps(row), file=file)
    else:
        print(row)
    if step % 10 == 0 and is_alive:
        (folder := Path(f"out/checkpoint-{step}")).mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").write_text(f"the weights of step {step}")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
        shutil.rmtree(f"out/checkpoint-{step - 20}", ignore_errors=True)
print("done", file=sys.stderr)

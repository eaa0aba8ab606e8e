"""Reads a large TensorBoard event file with `rollwatch report`, and with TensorBoard's own Python reader.

python -m benchmarks.event_files [MEGABYTES]
"""

import json
import random
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path

from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.harness import ROLLWATCH, Scoreboard, cpu_of, measure, side_by_side

LEAST_SPEEDUP = 5
MOST_MEGABYTES = 150
# Those of TRL's GRPO trainer, each with its usual value.
TAGS = {
    "loss": 0.01,
    "grad_norm": 0.5,
    "learning_rate": 1e-6,
    "num_tokens": 1e6,
    "completions/mean_length": 300,
    "completions/min_length": 40,
    "completions/max_length": 500,
    "completions/clipped_ratio": 0.02,
    "rewards/accuracy/mean": 0.6,
    "rewards/accuracy/std": 0.4,
    "rewards/format/mean": 0.9,
    "rewards/format/std": 0.1,
    "reward": 1.5,
    "reward_std": 0.4,
    "frac_reward_zero_std": 0.25,
    "kl": 0.05,
    "entropy": 0.6,
    "clip_ratio/low_mean": 0.01,
    "clip_ratio/high_mean": 0.01,
    "epoch": 0.5,
}
ACCUMULATE = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
print(len(EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload().Scalars("train/reward")))
"""


def _framed(event: Event) -> bytes:
    """TensorBoard's own writer computes its checksums in Python, and would take minutes."""
    payload, framed = event.SerializeToString(), b""
    for part in struct.pack("<Q", len(payload)), payload:
        crc = crc32c(part)
        framed += part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
    return framed


def write_event_file(path: Path, size_bytes: float) -> int:
    noise, step = random.Random(0).gauss, 0
    with path.open("wb") as file:
        file.write(_framed(Event(wall_time=1.7e9, file_version="brain.Event:2")))
        while file.tell() < size_bytes:
            step += 1
            for tag, usual in TAGS.items():
                summary = {"value": [{"tag": f"train/{tag}", "simple_value": usual * noise(1, 0.05)}]}
                file.write(_framed(Event(wall_time=1.7e9 + step, step=step, summary=summary)))
    return step


def main() -> int:
    megabytes, board = float(sys.argv[1]) if sys.argv[1:] else 50, Scoreboard()
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, "events.out.tfevents.1700000000.host"), Path(folder, "output")
        steps, report = write_event_file(path, megabytes * 1e6), Path(folder, "report")
        ours, theirs = side_by_side(
            partial(measure, [*ROLLWATCH, "report", "--json", path], report),
            partial(measure, [sys.executable, "-c", ACCUMULATE, path], output),
        )
        our_steps = json.loads(report.read_text())["runs"][0]["signals"]["reward"]["count"]
        their_steps = int(output.read_text())
    speedup = theirs.cpu_seconds / ours.cpu_seconds
    board.row("steps read by each", f"{our_steps:,}, {their_steps:,}", f"{steps:,}", our_steps == their_steps == steps)
    board.row(f"EventAccumulator, {megabytes:g} MB", cpu_of(theirs))
    board.row(f"report, {megabytes:g} MB", cpu_of(ours), f"under {MOST_MEGABYTES} MB", ours.megabytes < MOST_MEGABYTES)
    board.row("speed-up, by CPU time", f"{speedup:.1f}x", f"at least {LEAST_SPEEDUP}x", speedup >= LEAST_SPEEDUP)
    return board.misses


if __name__ == "__main__":
    sys.exit(main())

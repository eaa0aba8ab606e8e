"""Logs for the benchmarks."""

import random
from functools import cache
from pathlib import Path

import msgspec

from rollwatch.daemon.cli.demo import toy_steps


def trimode_log() -> bytes:
    return "".join(toy_steps(400, ranks=4)).encode()


@cache
def trl_lines(steps: int = 200) -> list[str]:
    return [line + "\n" for line in "".join(toy_steps(steps)).splitlines() if line.startswith("{'loss'")]


def repeat(content: bytes, times: int, path: Path) -> Path:
    with path.open("wb") as file:
        for _ in range(times):
            file.write(content)
    return path


def one_long_run(records: int, path: Path) -> Path:
    """A single attempt that goes on and on, at the level where the toy run ends."""
    rows = [line.rpartition("'epoch'")[0] for line in trl_lines(600)[300:]]
    with path.open("w") as file:
        file.writelines(f"{rows[step % len(rows)]}'epoch': {step / records}}}\n" for step in range(records))
    return path


def wide_run(keys: int, steps: int, path: Path) -> Path:
    """Write JSON lines with a reward, a loss, and other keys that no rule reads."""
    names, rng = ["reward", "loss", *(f"extra/key_{number}" for number in range(keys - 2))], random.Random(0)
    with path.open("wb") as file:
        for step in range(1, steps + 1):
            file.write(msgspec.json.encode({"step": step} | {name: round(rng.random(), 6) for name in names}) + b"\n")
    return path

"""Logs for the benchmarks."""

from functools import cache
from pathlib import Path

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

"""How long one big file holds up the daemon's loop: the slowest answer of /metrics while it is read.

python -m benchmarks.stalls [NAME...]
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow
from pyarrow import parquet

from benchmarks.harness import Daemon, Scoreboard

_LONGEST_STALL_SECONDS = 1.0
_AFTERMATH_SECONDS = 3.5  # in which a stream pauses, and its run is saved
_rng = random.Random(0)


def _steps(count: int) -> list[dict[str, float]]:
    return [
        {"step": step, "loss": round(_rng.random(), 4), "reward": round(_rng.random(), 4), "kl": 0.01}
        for step in range(1, count + 1)
    ]


def _samples(count: int) -> list[dict[str, object]]:
    answer = "Let me think. " + " ".join(f"word{number}" for number in range(40))
    return [
        {"step": 1 + n // 500, "prompt": f"Question {n // 8}?", "completion": f"{answer} {n}", "reward": n % 3 / 2}
        for n in range(count)
    ]


def _notebook(output: dict[str, object]) -> str:
    return json.dumps({"cells": [{"cell_type": "code", "outputs": [output]}], "nbformat": 4}, indent=1) + "\n"


def printed_cell(path: Path) -> int:
    lines = [f"step {one['step']} | loss {one['loss']} | reward {one['reward']}\n" for one in _steps(100_000)]
    path.write_text(_notebook({"output_type": "stream", "text": lines}))
    return len(lines)


def drawn_cell(path: Path) -> int:
    rows = [f"<tr><td>{one['step']}</td><td>{one['loss']}</td></tr>\n" for one in _steps(100_000)]
    html = ["<progress value='1' max='200000'></progress><table><tr><th>Step</th><th>Training Loss</th></tr>", *rows]
    path.write_text(_notebook({"output_type": "display_data", "data": {"text/html": html}}))
    return len(rows)


def completions(path: Path) -> int:
    parquet.write_table(pyarrow.Table.from_pylist(_samples(100_000)), path)
    return 200


def curves(path: Path) -> int:
    steps = _steps(200_000)
    path.write_text(json.dumps({key: [one[key] for one in steps] for key in steps[0]}, indent=1))
    return len(steps)


def history(path: Path) -> int:
    """Its rows are not alike, so they are judged one by one."""
    steps = [one | {"entropy": 1.0} if one["step"] % 2 else one for one in _steps(60_000)]
    path.write_text(json.dumps({"log_history": steps}))
    return len(steps)


def table(path: Path) -> int:
    samples = _samples(20_000)
    path.write_text(json.dumps({"columns": list(samples[0]), "data": [list(one.values()) for one in samples]}))
    return 0


def newest_first(path: Path) -> int:
    rows = [",".join(map(str, one.values())) + "\n" for one in reversed(_steps(100_000))]
    path.write_text("step,loss,reward,kl\n" + "".join(rows))
    return len(rows)


def by_key(path: Path) -> int:
    steps = _steps(50_000)
    rows = [f"{one['step']},{key},{one[key]}\n" for key in ("loss", "reward") for one in steps]
    path.write_text("step,key,value\n" + "".join(rows))
    return len(steps)


# Each writes a file, and returns its number of records.
FILES: dict[str, Callable[[Path], int]] = {
    "printed.ipynb": printed_cell,
    "drawn.ipynb": drawn_cell,
    "completions.parquet": completions,
    "curves.json": curves,
    "one_line.json": history,
    "answers.table.json": table,
    "newest_first.csv": newest_first,
    "by_key.csv": by_key,
}


def longest_stall(folder: Path, name: str) -> tuple[float, float]:
    """Return the slowest answer, and how long the file took."""
    records, slowest = FILES[name](draft := folder / "draft"), 0.0
    with Daemon(folder / "daemon", folder / name) as daemon:
        daemon.runs()
        draft.rename(folder / name)
        began, read_at = time.monotonic(), None
        while read_at is None or time.monotonic() < read_at + _AFTERMATH_SECONDS:
            asked_at = time.monotonic()
            has_all = daemon.records() == records
            slowest = max(slowest, time.monotonic() - asked_at)
            read_at = read_at or (time.monotonic() if has_all else None)
            if time.monotonic() > began + 60:
                raise SystemExit(f"{name} gave {daemon.records()} of {records} records")
            time.sleep(0.05)
    return slowest, read_at - began


def main(names: list[str]) -> int:
    board = Scoreboard()
    for name in names or FILES:
        with tempfile.TemporaryDirectory() as folder:
            stall, seconds = longest_stall(Path(folder), name)
            work = f"{name}, {Path(folder, name).stat().st_size / 1e6:.1f} MB, read in {seconds:.1f} s"
        board.row(work, f"{stall:.2f} s", f"{_LONGEST_STALL_SECONDS} s", stall < _LONGEST_STALL_SECONDS)
    return int(board.misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

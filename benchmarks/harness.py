"""Whole processes, timed and weighed from outside. Linux only, since it reads /proc."""

import compileall
import json
import os
import select
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any

ROLLWATCH = [sys.executable, "-P", "-m", "rollwatch"]
Command = Sequence[str | Path]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s CPU), {self.megabytes:.0f} MB"


def measure(command: Command, output: Path) -> Cost:
    """Memory is the sum of each process's peak. `ru_maxrss` would miss a helper, and count this process too."""
    peaks: dict[int, float] = {}
    with output.open("wb") as stdout:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL, cwd=output.parent)
    with os.fdopen(os.pidfd_open(process.pid)) as exited:
        while not select.select([exited], [], [], 0.02)[0]:
            with suppress(OSError, StopIteration):  # it has just ended
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                peaks |= {pid: _megabytes(pid) for pid in (process.pid, *map(int, children))}
    seconds = time.perf_counter() - began
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} exited with {process.returncode}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, sum(peaks.values()))


def mean_of(costs: list[Cost]) -> Cost:
    return Cost(*map(fmean, zip(*map(astuple, costs), strict=True)))


def side_by_side(short: Callable[[], Cost], long: Callable[[], Cost], rounds: int = 1) -> tuple[Cost, Cost]:
    """Return the mean costs of two jobs that share one core. The short one is repeated until the long one is done.

    A shared machine has slow spells of some seconds, which move the ratio of two successive runs by a third.
    """
    core = {max(os.sched_getaffinity(0))}
    with ThreadPoolExecutor(2, initializer=os.sched_setaffinity, initargs=(0, core)) as pool:
        longs, shorts = pool.submit(lambda: [long() for _ in range(rounds)]), list[Cost]()
        while not (shorts and longs.done()):
            shorts.append(pool.submit(short).result())
        return mean_of(shorts), mean_of(longs.result())


def cpu_of(cost: Cost) -> str:
    return f"{cost.cpu_seconds:.2f} s CPU, {cost.megabytes:.0f} MB"


def released(commit: str, folder: Path) -> Command:
    """Unpack an earlier commit into a new folder, and return the command that runs it."""
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(["git", "archive", commit]), check=True)
    compileall.compile_dir(folder, quiet=2)  # as an installed copy is
    return ["env", f"PYTHONPATH={folder / 'src'}", *ROLLWATCH]


def _megabytes(pid: int, field: str = "VmHWM") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1]) / 1024


def wait_for(condition: Callable[[], object], seconds: float = 600, pause: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("gave up waiting")
        time.sleep(pause)


class Scoreboard:
    def __init__(self) -> None:
        self.misses = 0

    def row(self, work: str, figure: str, target: str = "", holds: bool = True) -> None:
        self.misses += not holds
        print(
            f"{'' if not target else 'ok' if holds else 'MISSED':7}{work:52}{figure}{target and f'   [{target}]'}",
            flush=True,
        )


class Daemon:
    def __init__(self, folder: Path, *arguments: str | Path, command: Command = ROLLWATCH) -> None:
        folder.mkdir(exist_ok=True)
        command = [*command, "run", "--listen", "127.0.0.1:0", "--state-dir", folder / "state", *arguments]
        self.began = time.perf_counter()
        with (log := folder / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(command, stderr=stderr, stdin=subprocess.DEVNULL)
        self._log = log

    def __enter__(self) -> "Daemon":
        wait_for(lambda: "\n" in self._log.read_text())
        self.url = json.loads(self._log.read_text().splitlines()[0])["url"]
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop(signal.SIGTERM)

    def stop(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def get(self, path: str) -> bytes:
        with _opener.open(self.url + path, timeout=60) as reply:
            body: bytes = reply.read()
        return body

    def runs(self) -> list[dict[str, Any]]:
        runs: list[dict[str, Any]] = json.loads(self.get("api/runs"))["runs"]
        return runs

    def total(self, metric: str) -> float | None:
        lines = [line for line in self.get("metrics").splitlines() if line.startswith(metric.encode())]
        return sum(float(line.rpartition(b" ")[2]) for line in lines) if lines else None

    def records(self) -> float | None:
        return self.total("rollwatch_train_records_total")

    def cost(self) -> Cost:
        """So far, with memory at its peak."""
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
        cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return Cost(time.perf_counter() - self.began, cpu_seconds, _megabytes(self.process.pid))

    def resident_megabytes(self) -> float:
        return _megabytes(self.process.pid, "VmRSS")

"""The daemon beside many runs, live and ended, and a chart of a long run.

python -m benchmarks.fleet [--trl-log FILE] [--only live,ended,series]
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Daemon, Scoreboard, wait_for

ENDED_RUNS = 5000
_SUMMARY = b"{'train_runtime': 60.0, 'train_loss': 0.01, 'epoch': 1.0}\n"


def seconds_for(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def core_shares(daemon: Daemon) -> Iterator[float]:
    """Yield the share of a core that the daemon takes in each minute, which holds one of each routine chore."""
    while True:
        before = daemon.cost().cpu_seconds
        time.sleep(60)
        yield (daemon.cost().cpu_seconds - before) / 60


def is_ready(daemon: Daemon) -> bool:
    with suppress(urllib.error.HTTPError):
        return bool(daemon.get("readyz"))
    return False


class Benchmark:
    def __init__(self, log: bytes, folder: Path) -> None:
        self.folder, self.board = folder, Scoreboard()
        self.unfinished, last = log.rsplit(b"{'loss'", 1)
        self.next_record = b"{'loss'" + last.splitlines()[0] + b"\n"
        self.finished = self.unfinished + self.next_record + _SUMMARY
        self.records = self.unfinished.count(b"{'loss'")

    def live(self) -> None:
        for runs, most_megabytes, most_cpu in (1, 80, 0.01), (1000, 250, 0.1):
            logs = self._write(self.folder / f"live-{runs}", "run", self.unfinished, runs)
            with Daemon(self.folder / f"daemon-{runs}", logs[0].parent) as daemon:
                self._until_read(daemon, runs * self.records)
                _, cpu = islice(core_shares(daemon), 2)  # the first minute holds the last of the reading
                before, began = daemon.cost().cpu_seconds, time.monotonic()
                for log in logs:
                    with log.open("ab") as file:
                        file.write(self.next_record)
                    time.sleep(60 / runs)
                busy = (daemon.cost().cpu_seconds - before) / (time.monotonic() - began)
                scrape = seconds_for(lambda: daemon.get("metrics"))
                overview = seconds_for(daemon.runs)
                self._until_read(daemon, runs * (self.records + 1))
                megabytes = daemon.cost().megabytes
            figure = f"{megabytes:.0f} MB, {cpu:.2%} of a core idle, {busy:.2%} with a record a minute each"
            holds = megabytes < most_megabytes and busy < most_cpu
            self.board.row(f"live runs: {runs:,}", figure, f"{most_megabytes} MB, {most_cpu:.1%}", holds)
            self.board.row("  a scrape after every run has changed", f"{1000 * scrape:.0f} ms", "500 ms", scrape < 0.5)
            self.board.row("  /api/runs", f"{1000 * overview:.0f} ms")

    def ended(self) -> None:
        self._write(logs := self.folder / "ended", "ended", self.finished, ENDED_RUNS)
        live = self._write(logs, "live", self.unfinished, 10)
        (config := self.folder / "rollwatch.toml").write_text(f"limits.runs = {2 * ENDED_RUNS}")
        records = ENDED_RUNS * (self.records + 1) + len(live) * self.records
        for start in "first start", "restart after kill -9":
            with Daemon(self.folder / "daemon-ended", logs, "--config", config) as daemon:
                wait_for(lambda: is_ready(daemon), pause=0.05)
                ready = daemon.cost()
                self._until_read(daemon, records)
                caught_up, (settling, cpu) = daemon.cost(), islice(core_shares(daemon), 2)
                megabytes = daemon.cost().megabytes
                scrape = seconds_for(lambda: daemon.get("metrics"))
                settled = daemon.resident_megabytes()
                daemon.stop(signal.SIGKILL)
            figure = f"{megabytes:.0f} MB ({settled:.0f} MB at the end), {cpu:.2%} idle, scrape {1000 * scrape:.0f} ms"
            self.board.row(
                f"{ENDED_RUNS:,} ended runs and 10 live, {start}", figure, "150 MB, 2%", megabytes < 150 and cpu < 0.02
            )
            self.board.row("  in the minute after the last line was read", f"{settling:.2%}")
            if start == "first start":
                self.board.row("  until all are read", str(caught_up))
            else:
                self.board.row("  until ready", str(ready), "5 s", ready.seconds < 5)

    def series(self) -> None:
        log = inputs.one_long_run(100_000, self.folder / "long.log")
        keys = list(json.loads(inputs.trl_lines()[0].replace("'", '"')))[:10]
        query = "api/series?name=long&points=1000" + "".join(f"&key={key}" for key in keys)
        with Daemon(self.folder / "daemon-long", log) as daemon:
            self._until_read(daemon, 100_000)
            if not all(
                curves[0]["steps"][-1] == 100_000 for curves in json.loads(daemon.get(query))["series"].values()
            ):
                raise SystemExit("a series does not reach the last step")
            seconds = statistics.median(seconds_for(lambda: daemon.get(query)) for _ in range(7))
        self.board.row(
            f"{len(keys)} keys of 100,000 steps, 1,000 points", f"{1000 * seconds:.0f} ms", "200 ms", seconds < 0.2
        )

    @staticmethod
    def _write(folder: Path, stem: str, content: bytes, count: int) -> list[Path]:
        folder.mkdir(exist_ok=True)
        logs = [folder / f"{stem}-{number}.log" for number in range(count)]
        for log in logs:
            log.write_bytes(content)
        return logs

    @staticmethod
    def _until_read(daemon: Daemon, records: int) -> None:
        """A scrape of thousands of runs takes time from reading them, so it is seldom made."""
        wait_for(lambda: daemon.records() == records, seconds=1200, pause=min(records / 50_000, 15))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trl-log", type=Path, metavar="FILE", help="of 200 records; by default one is made")
    parser.add_argument("--only", default="live,ended,series")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = args.trl_log.read_bytes() if args.trl_log else "".join(inputs.trl_lines()).encode()
        benchmark = Benchmark(log, Path(folder))
        for part in args.only.split(","):
            getattr(benchmark, part)()
    return int(benchmark.board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())

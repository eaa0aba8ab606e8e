"""Times rollwatch beside the tools that it replaces, and checks that its results are right.

python -m benchmarks.speed [--trimode-log FILE --trl-log FILE] [--analyze-script FILE] [--dashboard-script FILE]
                           [--mtail-program FILE] [--release COMMIT] [--only report,catch-up,wide,scaling,latency,help]
"""

import argparse
import compileall
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import rollwatch.daemon
import rollwatch.exporters
import rollwatch.processors
from benchmarks import inputs
from benchmarks.harness import (
    ROLLWATCH,
    Command,
    Cost,
    Daemon,
    Scoreboard,
    cpu_of,
    mean_of,
    measure,
    released,
    side_by_side,
    wait_for,
)


@dataclass(frozen=True)
class Input:
    name: str
    content: bytes
    times: int
    path: Path

    @property
    def records(self) -> int:
        return self.content.count(b"{'loss'") * self.times


class Benchmark:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.board = args, folder, Scoreboard()
        trimode = args.trimode_log.read_bytes() if args.trimode_log else inputs.trimode_log()
        trl = args.trl_log.read_bytes() if args.trl_log else "".join(inputs.trl_lines()).encode()
        self.trimode = Input("TriMode x 100", trimode, 100, inputs.repeat(trimode, 100, folder / "trimode.log"))
        self.trl = Input("TRL x 300", trl, 300, inputs.repeat(trl, 300, folder / "trl.log"))

    def report(self) -> None:
        args, python = self.args, sys.executable
        scripts: dict[str, tuple[float, Command]] = {}
        if args.analyze_script:
            scripts[self.trimode.name] = 1.2, [python, args.analyze_script, self.trimode.path]
        if args.dashboard_script:
            scripts[self.trl.name] = 6, [python, args.dashboard_script, "--center-log", self.trl.path]
        for given in self.trimode, self.trl:
            report = partial(self._report, given.path, given.records)
            ours, size = mean_of([report() for _ in range(args.rounds)]), given.path.stat().st_size / 1e6
            work = f"report --json, {given.name} ({size:.0f} MB, {given.records:,} records)"
            self.board.row(work, str(ours), "under 150 MB", ours.megabytes < 150)
            if given.name in scripts:
                factor, script = scripts[given.name]
                self._compare("the script", report, partial(self._other, script), args.rounds, factor)
            if args.mtail_program:
                mtail = ["mtail", "--one_shot", "--progs", args.mtail_program, "--logs", given.path]
                self._compare("mtail", report, partial(self._other, mtail), args.rounds)

    def catch_up(self) -> None:
        for given in self.trimode, self.trl:
            rounds = [self._catch_up(given.path, given.records) for _ in range(self.args.rounds)]
            self.board.row(f"daemon start and catch-up, {given.name}", str(mean_of([cost for cost, _ in rounds])))
            slowest = max(seconds for _, seconds in rounds)
            self.board.row("  slowest /metrics meanwhile", f"{1000 * slowest:.0f} ms", "250 ms", slowest <= 0.25)

    def wide(self) -> None:
        log = inputs.wide_run(300, steps := 100_000, self.folder / "wide.jsonl")
        release = self.args.release and released(self.args.release, self.folder / "release")

        def export(command: Command) -> Cost:
            with self._scratch() as folder:
                cost = measure([*command, "export", log], folder / "out")
                if (folder / "out").read_bytes().count(b"\n") != steps + 1:
                    raise SystemExit("the export does not have a line for each step")
            return cost

        def catch_up(command: Command) -> Cost:
            return self._catch_up(log, steps, command)[0]

        for work, run in ("daemon start and catch-up, 300 keys x 100,000 steps", catch_up), ("export of it", export):
            self.board.row(work, "" if release else str(run(ROLLWATCH)))
            if release:
                self._compare("the release", partial(run, ROLLWATCH), partial(run, release), 1, 3)

    def scaling(self) -> None:
        for given in self.trimode, self.trl:
            large = inputs.repeat(given.content, 10 * given.times, self.folder / "large.log")
            for work, run in ("report", self._report), ("daemon", lambda *of: self._catch_up(*of)[0]):
                small, big = side_by_side(
                    partial(run, given.path, given.records), partial(run, large, 10 * given.records)
                )
                growth, more = big.cpu_seconds / small.cpu_seconds, big.megabytes - small.megabytes
                figure = f"{growth:.1f} x the CPU, {more:+.0f} MB"
                self.board.row(f"ten times {given.name}, {work}", figure, "10 x, +5 MB", growth <= 10 and more <= 5)
            large.unlink()

    def latency(self) -> None:
        delays, log, rng = [], self.folder / "live.log", random.Random(0)
        with log.open("w", buffering=1) as file, self._daemon(log) as daemon:
            for count, line in enumerate(inputs.trl_lines(), 1):
                time.sleep(rng.uniform(0, 0.2))
                file.write(line)
                began = time.perf_counter()
                wait_for(lambda count=count: daemon.records() == count, pause=0.005)  # type: ignore[misc]
                delays.append(time.perf_counter() - began)
        median, p99 = (sorted(delays)[int(share * len(delays))] for share in (0.5, 0.99))
        self.board.row(
            "a line written, to /metrics",
            f"median {1000 * median:.0f} ms, p99 {1000 * p99:.0f} ms",
            "250 ms",
            p99 < 0.25,
        )

    def help(self) -> None:
        cost = sorted(measure([*ROLLWATCH, "--help"], self.folder / "out") for _ in range(5))[2]
        self.board.row("rollwatch --help", str(cost), "0.3 s", cost.seconds < 0.3)

    def _compare(
        self, name: str, ours: Callable[[], Cost], theirs: Callable[[], Cost], rounds: int, least: float = 0
    ) -> None:
        our, their = side_by_side(ours, theirs, rounds)
        ratio = their.cpu_seconds / our.cpu_seconds
        figure = f"{cpu_of(their)}, against {cpu_of(our)}: {ratio:.2f} x"
        self.board.row(f"  {name}", figure, f"{least} x" if least else "", ratio >= least)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    @contextmanager
    def _daemon(self, source: Path, command: Command = ROLLWATCH) -> Iterator[Daemon]:
        with self._scratch() as folder, Daemon(folder, source, command=command) as daemon:
            yield daemon

    def _other(self, command: Command) -> Cost:
        with self._scratch() as folder:
            return measure(command, folder / "out")

    def _report(self, path: Path, records: int) -> Cost:
        with self._scratch() as folder:
            cost = measure([*ROLLWATCH, "report", "--json", path], folder / "out")
            (run,) = json.loads((folder / "out").read_bytes())["runs"]
        if (run["train_records"], run["incidents"]) != (records, []):
            raise SystemExit(f"{path}: read {run['train_records']} of {records} records: {run['verdict']}")
        return cost

    def _catch_up(self, path: Path, records: int, command: Command = ROLLWATCH) -> tuple[Cost, float]:
        slowest, read = 0.0, None
        with self._daemon(path, command) as daemon:
            while read != records:
                time.sleep(0.1)
                began = time.perf_counter()
                read = daemon.records()
                slowest = max(slowest, time.perf_counter() - began)
            return daemon.cost(), slowest


def main() -> int:
    parser = argparse.ArgumentParser(description="Time rollwatch beside the tools that it replaces.")
    for option in "trimode-log", "trl-log", "analyze-script", "dashboard-script", "mtail-program":
        parser.add_argument(f"--{option}", type=lambda text: Path(text).resolve(), metavar="FILE")
    parser.add_argument("--release", metavar="COMMIT", help="to hold the wide run against")
    parser.add_argument("--only", default="report,catch-up,wide,scaling,latency,help")
    parser.add_argument("--rounds", type=int, default=3, help="the mean is shown")
    args = parser.parse_args()
    for package in rollwatch, rollwatch.daemon, rollwatch.exporters, rollwatch.processors:
        compileall.compile_dir(package.__path__[0], quiet=1)  # as an installed copy is
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        for part in args.only.split(","):
            getattr(benchmark, part.replace("-", "_"))()
    return int(benchmark.board.misses > 0)


if __name__ == "__main__":
    sys.exit(main())

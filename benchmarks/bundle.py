"""Times `rollwatch bundle` against DuraSeed's own bundle script, and checks that both write the same bytes.

    python benchmarks/bundle.py --baseline build_bundle.py --tree-maker make-duraseed-tree [--quick]
    python benchmarks/bundle.py --baseline build_bundle.py --tree CHECKOUT

The baseline must take its tokenizer from BUNDLE_TOKENIZER. The tree maker is run as `MAKER FOLDER ROWS_PER_FILE`.
Exits 1 if the outputs differ or, without --quick, if a speed target is missed.
"""

import argparse
import filecmp
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FULL_ROWS, QUICK_ROWS = 8500, 20
LEAST_SOURCE_BYTES = 500_000_000
LEAST_REBUILD_SPEEDUP = 5
ROLLWATCH = [sys.executable, "-P", "-m", "rollwatch", "bundle", "--json"]


class Run(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Of the largest single process."""
    stdout: str


def timed(command: list[str], **environment: str) -> Run:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=os.environ | environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Run(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, stdout.read())


def differences(expected: Path, actual: Path) -> list[str]:
    def files(bundle: Path) -> set[str]:
        paths = {str(file.relative_to(bundle)) for file in bundle.rglob("*") if file.is_file()}
        return {path for path in paths if not path.startswith(".rollwatch-bundle/")}

    _, unequal, missing = filecmp.cmpfiles(expected, actual, sorted(files(expected) | files(actual)), shallow=False)
    return unequal + missing


def measure(args: argparse.Namespace, tree: Path, scratch: Path) -> dict[str, list[Run]]:
    theirs, ours = scratch / "baseline", scratch / "rollwatch"
    baseline = [sys.executable, str(args.baseline), "--duraseed", str(tree), "--out", str(theirs)]
    build = [*ROLLWATCH, "--duraseed", str(tree), "--out", str(ours), "--tokenizer", args.tokenizer]
    runs: dict[str, list[Run]] = {"baseline": [], "build": [], "unchanged rebuild": [], "verify": []}
    for _ in range(1 if args.quick else args.rounds):
        runs["baseline"].append(timed(baseline, BUNDLE_TOKENIZER=args.tokenizer))
        for name in ("build", "unchanged rebuild"):
            runs[name].append(timed(build))
            if unequal := differences(theirs, ours):
                sys.exit(f"after the {name}, these differ from the baseline's: {', '.join(unequal)}")
        runs["verify"].append(timed([*ROLLWATCH, "--verify", "--out", str(ours)]))
        shutil.rmtree(theirs)
        shutil.rmtree(ours)
    return runs


def missed_targets(runs: dict[str, list[Run]], source_bytes: int) -> list[str]:
    seconds = {name: statistics.median(run.wall_seconds for run in rounds) for name, rounds in runs.items()}
    targets = {
        f"an input of at least {LEAST_SOURCE_BYTES // 10**6} MB": source_bytes >= LEAST_SOURCE_BYTES,
        "a build no slower than the baseline": seconds["build"] <= seconds["baseline"],
        f"a rebuild {LEAST_REBUILD_SPEEDUP} times faster than the build": (
            seconds["unchanged rebuild"] * LEAST_REBUILD_SPEEDUP <= seconds["build"]
        ),
    }
    return [target for target, is_met in targets.items() if not is_met]


def print_table(runs: dict[str, list[Run]]) -> None:
    print(f"{'median':<18}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}  wall s of each round")
    for name, rounds in runs.items():
        wall, cpu, peak = (statistics.median(run[column] for run in rounds) for column in (0, 1, 2))
        each = ", ".join(f"{run.wall_seconds:.2f}" for run in rounds)
        print(f"{name:<18}{wall:>8.2f}{cpu:>8.2f}{peak / 1e6:>9.0f}  {each}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="the script to compare with")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--tree", type=Path, help="an existing DuraSeed checkout")
    source.add_argument("--tree-maker", type=Path, help="a Python script that writes one")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, of which the median counts")
    parser.add_argument("--quick", action="store_true", help="a small tree: compare the bytes, but not the speed")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    # The baseline works offline only, and a download should count against neither.
    fetch = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"
    timed([sys.executable, "-c", fetch, args.tokenizer])
    with tempfile.TemporaryDirectory(prefix="bundle-benchmark-") as scratch:
        tree = args.tree or Path(scratch, "tree")
        if args.tree_maker:
            timed([sys.executable, str(args.tree_maker), str(tree), str(QUICK_ROWS if args.quick else FULL_ROWS)])
        runs = measure(args, tree, Path(scratch))
    built = json.loads(runs["build"][0].stdout)
    print(f"{built['summary']}\nEvery file is identical to the baseline's.\n")
    print_table(runs)
    missed = [] if args.quick else missed_targets(runs, built["source_bytes"])
    for target in missed:
        print(f"missed: {target}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

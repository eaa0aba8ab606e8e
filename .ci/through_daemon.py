"""Scores sets of labelled logs through one real daemon, and fails if `run` and `report` differ on any of them.

    python .ci/through_daemon.py SCORER SET...

SCORER is the script that scores `report`, and each SET is a folder with a labels.json.
"""

import gzip
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROLLWATCH = [sys.executable, "-P", "-m", "rollwatch"]
AGE_SECONDS = 180  # long enough for silence to confirm an error, and too short for a stall
PATIENCE_SECONDS = 600
QUIET_SECONDS = 30

Run = dict[str, Any]


def main(scorer_path: str, *sets: str) -> int:
    scorer = runpy.run_path(scorer_path)
    labels = {Path(one): json.loads(Path(one, "labels.json").read_text()) for one in sets}
    with tempfile.TemporaryDirectory() as scratch:
        folders, sources = {}, []
        for number, log in enumerate(one / label["file"] for one, its in labels.items() for label in its):
            folders[log] = folder = Path(scratch, "logs", f"{number:03}", "only")
            folder.mkdir(parents=True)
            sources.append(str(scorer["lay_out"](folder, log.name, gzip.decompress(log.read_bytes()))))
            backdate([path for path in folder.rglob("*") if path.is_file()])
        with daemon(sources, Path(scratch)) as url:
            reported = by_source(report(sources))
            watched = settled_runs(url, reported)

    differences = [
        f"DIFFERS {log}: {one}" for log, folder in folders.items() for one in differ(folder, watched, reported)
    ]
    print(*differences, f"{len(differences)} differences between run and report in {len(folders)} logs", sep="\n")
    is_met = not differences
    for one, its in labels.items():
        totals = scorer["judge"](
            [(label, run_of(label, folders[one / label["file"]], watched, scorer)) for label in its]
        )
        print(f"{one.name}, through the daemon: {scorer['summary'](totals)}")
        is_met &= scorer["TARGETS"][one.name](totals)
    return 0 if is_met else 1


def report(sources: list[str]) -> bytes:
    """Its exit status is not 0 when a run's health is unknown."""
    return subprocess.run([*ROLLWATCH, "report", "--json", *sources], stdout=subprocess.PIPE, check=False).stdout


def backdate(files: list[Path]) -> None:
    """Their order stays, since it tells which of a run's logs came last."""
    shift = time.time() - AGE_SECONDS - max(file.stat().st_mtime for file in files)
    for file in files:
        os.utime(file, (file.stat().st_mtime + shift,) * 2)


def settled_runs(url: str, reported: dict[str, Run]) -> dict[str, Run]:
    """The daemon's runs, once they have stopped changing. A busy daemon joins logs late, so a difference waits."""
    deadline, runs, changed_at = time.monotonic() + PATIENCE_SECONDS, dict[str, Run](), time.monotonic()
    while time.monotonic() < deadline:
        time.sleep(2)
        if (latest := by_source(get(f"{url}api/runs")) if get(f"{url}readyz") else {}) != runs:
            runs, changed_at = latest, time.monotonic()
        elif runs and (not any(differ(Path("/"), runs, reported)) or time.monotonic() - changed_at > QUIET_SECONDS):
            return runs
    sys.exit(f"the daemon had not settled after {PATIENCE_SECONDS} s")


@contextmanager
def daemon(sources: list[str], scratch: Path) -> Iterator[str]:
    own_log = scratch / "daemon.log"
    command = [*ROLLWATCH, "run", *sources, "--listen", "127.0.0.1:0", "--state-dir", str(scratch / "state")]
    unhooked = {name: value for name, value in os.environ.items() if not name.startswith("ROLLWATCH_")}
    with own_log.open("wb") as stderr, subprocess.Popen(command, stderr=stderr, env=unhooked) as process:
        try:
            while not (listening := [line for line in own_log.read_text().split("\n")[:-1] if '"listening"' in line]):
                if process.poll() is not None:
                    sys.exit(own_log.read_text())
                time.sleep(0.1)
            yield json.loads(listening[0])["url"]
        finally:
            process.terminate()


def get(url: str) -> bytes:
    """Nothing while the daemon is not ready."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError:
        return b""


def by_source(document: bytes) -> dict[str, Run]:
    return {min(run["sources"]): run for run in json.loads(document)["runs"]}


def within(folder: Path, runs: dict[str, Run]) -> list[str]:
    return [source for source in runs if Path(source).is_relative_to(folder)]


def differ(folder: Path, watched: dict[str, Run], reported: dict[str, Run]) -> Iterator[str]:
    for source in sorted({*within(folder, watched), *within(folder, reported)}):
        if source not in watched or source not in reported:
            yield f"only {'run' if source in watched else 'report'} has {Path(source).relative_to(folder)}"
            continue
        ours, theirs = essence(watched[source]), essence(reported[source])
        yield from (f"{key} is {ours[key]} in run, {theirs[key]} in report" for key in ours if ours[key] != theirs[key])


def essence(run: Run) -> dict[str, Any]:
    """Only the end of a log shows that no record will come, and a daemon never sees that end."""
    alerts = [one for one in run["alerts"] if one["rule"] != "unreadable" or run["train_records"]]
    return {key: run[key] for key in ("train_records", "attempts", "state", "health")} | {
        "alerts": [[one["rule"], one["severity"], one["record"], one["status"], words(one)] for one in alerts]
    }


def words(alert: dict[str, Any]) -> str:
    """A busy daemon may read a console log before it finds the tracker that gives the same steps exactly."""
    return str(alert["message"]).replace("about step", "step")


def run_of(label: dict[str, Any], folder: Path, runs: dict[str, Run], scorer: dict[str, Any]) -> Run:
    found = [runs[source] for source in within(folder, runs)]
    if len(found) != label.get("runs", 1):
        return {"error": f"{len(found)} runs, expected {label.get('runs', 1)}"}
    return min(found, key=lambda run: len(scorer["misreads"](label, run)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)

"""Checks that need the labelled corpus: the dashboard against the script that it replaces, and three known runs.

usage: compare.py CORPUS DASHBOARD_SCRIPT
"""

import gzip
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))
from benchmarks.harness import ROLLWATCH, Daemon, wait_for


def differences(theirs: Any, ours: Any, place: str = "") -> Iterator[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key, value in theirs.items():
            yield from differences(value, ours.get(key, "absent"), f"{place}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for number, (one, other) in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(one, other, f"{place}[{number}]")
    elif theirs != ours and not (isinstance(theirs, float) and not math.isfinite(theirs)):
        yield f"{place}: {str(theirs)[:60]} != {str(ours)[:60]}"


def compare_dashboards(corpus: Path, script: Path, folder: Path) -> Iterator[str]:
    """On each log whose records the script counts correctly."""
    compared = 0
    for label in json.loads((corpus / "labels.json").read_text()):
        (log := folder / "run.log").write_bytes(content := gzip.decompress((corpus / label["file"]).read_bytes()))
        if b"{'loss'" not in content:
            continue
        documents = []
        for command in [sys.executable, script], [*ROLLWATCH, "dashboard"]:
            (output := folder / "dashboard.json").unlink(missing_ok=True)
            subprocess.run(
                [*command, "--center-grpo-log", log, "--output", output, "--updated-at", "now"], capture_output=True
            )
            documents.append(json.loads(output.read_text()) if output.exists() else {})
        if documents[0].get("training_summary", {}).get("center", {}).get("steps") == label.get("train_records", -1):
            compared += 1
            yield from (f"{label['file']} {difference}" for difference in list(differences(*documents))[:2])
    print(f"dashboard compared on {compared} logs")
    if not compared:
        yield "no dashboard was compared"


def check_recoveries(corpus: Path) -> Iterator[str]:
    for name in "gsm8k-dip-recovers", "gsm8k-clip-recovers":
        report = subprocess.check_output([*ROLLWATCH, "report", "--json", corpus / f"public/trl/{name}.log.gz"])
        if (endings := {incident["ending"] for incident in json.loads(report)["runs"][0]["incidents"]}) != {
            "recovered"
        }:
            yield f"{name}: its incidents ended as {endings}"


def check_live_collapse(corpus: Path, folder: Path) -> Iterator[str]:
    """Line by line, the alert comes with the first record of one-token answers."""
    log, firing = folder / "live.log", 'rollwatch_alert_firing{rule="eos_collapse"'
    lines = gzip.decompress((corpus / "public/verl/one-token-collapse.log.gz").read_bytes()).splitlines(keepends=True)
    proof = next(place for place, line in enumerate(lines) if b" response_length/mean:1.0 " in line)
    with log.open("wb", buffering=0) as file, Daemon(folder, log) as daemon:
        for line in lines[:proof]:
            file.write(line)
            time.sleep(0.002)
        wait_for(
            lambda: (
                daemon.records() == sum(b"critic/score/mean" in line or b"actor/" in line for line in lines[:proof])
            ),
            60,
        )
        if daemon.total(firing):
            yield "eos_collapse fired before its proof"
        file.write(lines[proof])
        began = time.perf_counter()
        wait_for(lambda: daemon.total(firing) == 1, 60)
        print(f"eos_collapse fired {time.perf_counter() - began:.2f} s after its proof")


if __name__ == "__main__":
    corpus, script = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        faults = [
            *compare_dashboards(corpus, script, Path(name)),
            *check_recoveries(corpus),
            *check_live_collapse(corpus, Path(name)),
        ]
    sys.exit("\n".join(faults) or None)

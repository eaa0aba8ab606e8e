"""Lets a released rollwatch watch some logs, kills it, and checks that this one carries on from its state.

python -m benchmarks.upgrade COMMIT LOG.gz...

The old daemon reads half of each log, and the new one the rest. Exits 1 if anything is lost, doubled or sent twice.
"""

import gzip
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import ROLLWATCH, Daemon, released, wait_for
from tests.support.receiver import Receiver

_KEPT = ("train_records", "validation_records", "attempts", "totals")


def caught_up(daemon: Daemon, runs: int) -> dict[str, dict[str, Any]]:
    wait_for(lambda: len(daemon.runs()) == runs and all(run["last_event_at"] for run in daemon.runs()), pause=0.2)
    time.sleep(2)
    wait_for(
        lambda: not daemon.total("rollwatch_behind_bytes") and not daemon.total("rollwatch_outbox_depth"), pause=0.2
    )
    return {run["name"]: run for run in daemon.runs()}


def _is_a_new_finding(note: dict[str, Any], before: dict[str, Any]) -> bool:
    """Whether a notification is graver than any incident that stood before, and of a rule that had not fired."""
    standing = {one["severity"] for one in before["incidents"] if one["ending"] is None}
    is_new_rule = all(alert["rule"] != note["rule"] for alert in before["alerts"])
    return note["status"] == "firing" and is_new_rule and not standing & {note["severity"], "critical"}


def main(commit: str, logs: list[Path]) -> int:
    texts = {
        f"run{number}{Path(log.stem).suffix}": gzip.decompress(log.read_bytes()) for number, log in enumerate(logs)
    }
    receiver, faults = Receiver(), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        release, paths = released(commit, folder / "old"), [folder / name for name in texts]
        halves = {path: texts[path.name].rfind(b"\n", 0, len(texts[path.name]) // 2) + 1 for path in paths}
        with Daemon(folder, *paths, "--webhook", receiver.url, command=release) as daemon:
            for path in paths:
                path.write_bytes(texts[path.name][: halves[path]])
            before = caught_up(daemon, len(paths))
            daemon.stop(signal.SIGKILL)
        sent = len(receiver.received)
        with Daemon(folder, *paths, "--webhook", receiver.url) as daemon:
            for name, run in caught_up(daemon, len(paths)).items():
                faults += [f"{name}: {key} changed" for key in _KEPT if run[key] != before[name][key]]
                faults += [f"{name}: alerts are gone"] * (len(run["alerts"]) < len(before[name]["alerts"]))
            for note in receiver.received[sent:]:
                if _is_a_new_finding(note, before[note["run"]]):
                    print(f"found only now: {note['run']} {note['rule']}")
                else:
                    faults.append(f"sent on upgrade: {note['run']} {note['rule']}")
            for path in paths:
                with path.open("ab") as file:
                    file.write(texts[path.name][halves[path] :] + b"\n")
            after = caught_up(daemon, len(paths))
        for run in json.loads(subprocess.check_output([*ROLLWATCH, "report", "--json", *paths]))["runs"]:
            watched = after[run["name"]]
            faults += [f"{run['name']}: {key} differs from a report" for key in _KEPT if watched[key] != run[key]]
    ids = [note["id"] for note in receiver.received]
    faults += ["a notification was sent twice"] * (len(ids) != len(set(ids)))
    print(*faults, f"{len(logs)} runs upgraded from {commit}, with {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], [Path(log) for log in sys.argv[2:]]))

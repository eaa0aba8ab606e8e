"""Installs a released rollwatch, and checks that this one offers all that it did and opens what it stored.

    python .ci/promises.py COMMIT

Each release is asked the same questions, as a program would ask them. Exits 1 if the new one lacks an answer.
`benchmarks.upgrade` tries the state file.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(CHECKOUT := Path(__file__).parent.parent))

from benchmarks import inputs
from benchmarks.harness import ROLLWATCH, Daemon, wait_for
from tests.support.logs import TRACEBACK, collapsed, trl
from tests.support.receiver import Receiver

ROUTES = ("api/runs", "api/runs?name=collapsed&detail=1", "api/jobs", "dashboard.json")
COLUMNS = ("Metric", "Labels", "Source", "Table", "Key", "Trigger", "Placeholder", "Variable", "Outcome", "WHAT")
VALIDATION = "val/reward:0.5 - val/n_rollouts_w_reward:8 - val/n_rollouts_w_trace:8 - val/mean_response_length:90"
ROLE_LINES = [
    {"message": "reward_batch", "role": "center", "mean_reward": 0.5, "count": 4, "invalid_payloads": 1},
    {"message": "eval_result", "role": "center", "label": "base", "mean_reward": 0.4},
]
FILES = {
    "logs/collapsed.log": trl(1, 30) + collapsed(31, 40),
    "logs/crashed.log": trl(1, 12) + TRACEBACK,
    "logs/trimode.log": inputs.trimode_log().decode(),
    "logs/center.log": trl(1, 12) + "".join(json.dumps(line) + "\n" for line in ROLE_LINES),
    "logs/verl.log": "".join(f"step:{step} - critic/score/mean:0.5 - {VALIDATION}\n" for step in (1, 2, 3)),
    "rollouts/a.jsonl": '{"id": "kept", "api_key": "k"}\n{"id": "private-1"}\n',
    "bundle.toml": "root = 'rollouts'\nredact.drop = ['api_key']\nwithhold.sources = ['private']\n"
    "[[files]]\ninclude = ['*.jsonl']\naction = 'gzip'",
    "daemon.toml": "[[job]]\nname = 'nothing'\ncommand = ['true']",
}


@dataclass(frozen=True)
class Release:
    command: list[str]
    folder: Path

    def says(self, *arguments: str | Path) -> str:
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True, cwd=self.folder)
        if done.returncode:
            raise SystemExit(f"{[*self.command, *arguments]} exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def json(self, *arguments: str | Path) -> Any:
        return json.loads(self.says(*arguments, "--json"))


def fields(value: Any, path: str) -> Iterator[str]:
    """Every field's path, and the JSON type of each that has a value."""
    yield path
    if value is not None:
        yield f"{path} is {'a number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from fields(member, f"{path}[]")


def of_commands(release: Release) -> Iterator[str]:
    for command in re.findall(r"^    (\S+)", release.says("--help"), re.MULTILINE):
        usage = release.says(command, "--help").split("\n\n")[0]
        yield from (f"{command} {flag}" for flag in re.findall(r"--[\w-]+", usage))
        for flag, choices in re.findall(r"(--[\w-]+) \{(.*?)\}", usage):
            yield from (f"{command} {flag} {choice}" for choice in choices.split(","))
    yield from fields(release.json("report", "--detail", *sorted(release.folder.glob("logs/*"))), "report")
    yield from fields(release.json("wandb-check", "--log", "logs/verl.log"), "wandb-check")
    yield from re.findall(r"alert: \w+", release.says("setup", "rules"))
    for rule in release.json("rules")["rules"]:
        yield from fields(rule, f"rules.{rule['name']}")
    with tempfile.TemporaryDirectory() as out:
        yield from fields(release.json("bundle", "--spec", "bundle.toml", "--out", out), "bundle")
        yield from fields(release.json("bundle", "--verify", "--out", out), "bundle --verify")
        release.says("dashboard", "--center-log", "logs/center.log", "--output", written := Path(out, "dashboard.json"))
        yield from fields(json.loads(written.read_text()), "dashboard")


def of_the_daemon(release: Release) -> Iterator[str]:
    receiver, config = Receiver(), release.folder / "daemon.toml"
    with tempfile.TemporaryDirectory() as name:
        arguments = release.folder / "logs", "--config", config, "--webhook", receiver.url
        with Daemon(Path(name), *arguments, command=release.command) as daemon:
            wait_for(lambda: len(daemon.runs()) == 5 and all(run["train_records"] for run in daemon.runs()), 60, 0.1)
            wait_for(lambda: "crashed" in [run["state"] for run in daemon.runs()], 60, 0.1)
            release.says("trigger", "nothing", "--wait", "--run", "verl", "--state-dir", Path(name, "state"))
            yield from fields(receiver.firing(1)[0], "webhook")
            yield from fields(release.json("status", "--url", daemon.url), "status")
            yield from (f"/{route}" for route in ("", "healthz", "readyz") if daemon.get(route))
            for route in ROUTES:
                yield from fields(json.loads(daemon.get(route)), f"/{route}")
            for metric, labels in re.findall(r"^(\w+)(\{.*\})? ", daemon.get("metrics").decode(), re.MULTILINE):
                yield f"{metric} by {', '.join(re.findall(r'(?:^.|,)(.+?)=', labels))}"


def of_the_manual(docs: Path) -> Iterator[str]:
    """The tests of each release hold these tables to its code: every metric, config key and placeholder."""
    for page in "metrics", "configuration", "jobs", "bundle", "deployment":
        for table in re.findall(r"(?:^\|.*\n)+", (docs / f"{page}.md").read_text(), re.MULTILINE):
            headings, *rows = (re.split(r" ?(?<!\\)\| ?", line) for line in table.splitlines())
            cells = (cell for row in rows for heading, cell in zip(headings, row, strict=True) if heading in COLUMNS)
            yield from (f"{page}: {name}" for cell in cells for name in re.findall(r"`([^`]+)`", cell))


def faults_in_what_was_stored(old: Release, new: Release, old_docs: Path) -> Iterator[str]:
    pages = ((old_docs / f"{page}.md").read_text() for page in ("configuration", "formats", "jobs"))
    examples = [example for page in pages for example in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)]
    for text in old.says("setup", "config"), *examples:
        (config := old.folder / "old.toml").write_text(text)
        new.says("rules", "--config", config)
    old.says("bundle", "--spec", "bundle.toml", "--out", "bundle")
    manifest = (old.folder / "bundle/MANIFEST.csv").read_bytes()
    new.says("bundle", "--verify", "--out", "bundle")
    if new.json("bundle", "--spec", "bundle.toml", "--out", "bundle")["built"]:
        yield "the old bundle's ledger was not believed"
    new.says("bundle", "--spec", "bundle.toml", "--out", "bundle", "--force")
    if (old.folder / "bundle/MANIFEST.csv").read_bytes() != manifest:
        yield "the same spec builds another bundle"
    dashboard, path = ("dashboard", "--center-log", "logs/center.log", "--output", "old.json"), old.folder / "old.json"
    old.says(*dashboard)
    before = json.loads(path.read_text())
    new.says(*dashboard)
    if json.loads(path.read_text()) != before:
        yield "the same log changes the old dashboard JSON"


def main(commit: str) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in FILES.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
        source, installed = folder / "source", folder / "installed"
        source.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-xC", source], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", installed, source], check=True)
        old, new = Release(["env", f"PYTHONPATH={installed}", *ROLLWATCH], folder), Release(ROLLWATCH, folder)
        offered, still_offered = (
            {*of_commands(release), *of_the_daemon(release), *of_the_manual(root / "docs")}
            for release, root in ((old, source), (new, CHECKOUT))
        )
        faults = [f"gone: {one}" for one in sorted(offered - still_offered)]
        faults += faults_in_what_was_stored(old, new, source / "docs")
    added = len(still_offered - offered)
    print(*faults, f"{len(offered)} things that {commit} offers, {added} added since, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

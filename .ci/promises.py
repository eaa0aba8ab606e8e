"""Installs a released rollwatch, and checks that what its user docs show still works, and that what it stored opens.

    python .ci/promises.py COMMIT

Each release is asked the same questions, as a program would ask them. Exits 1 if the new one lacks an answer that
the old docs speak of, unless `BREAKS` has it and CHANGELOG.md gives its upgrade step. `benchmarks.upgrade` tries the
state file.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, get_args

import msgspec

sys.path.insert(0, str(CHECKOUT := Path(__file__).parent.parent))

from benchmarks import inputs
from benchmarks.harness import ROLLWATCH, Daemon, wait_for
from rollwatch.daemon.cli import COMMANDS, _build_parser
from rollwatch.daemon.config.jobs import PLACEHOLDERS, JobSpec, Trigger
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.sources.pipes import JOURNAL_SCHEMES, STDIN
from rollwatch.daemon.workers.bundle.spec import Spec
from rollwatch.exporters.prometheus.metrics import DAEMON_METRICS, RUN_METRICS
from rollwatch.exporters.views import JobOutcome
from tests.support.logs import TRACEBACK, collapsed, trl
from tests.support.processes import http_get
from tests.support.receiver import Receiver

ROUTES = ("api/runs", "api/runs?name=collapsed&detail=1", "api/jobs", "dashboard.json")
# What no longer holds, and how its upgrade step begins in CHANGELOG.md.
BREAKS = {
    "`log` takes RANK alone for a rank": "Set `WORLD_SIZE` with `RANK`",
    "a console with only a bar joins the one run near it": "List in a `[[run]]` the logs",
    "whoever reaches the port may read": "Give the link to other users",
}
PYTHON_API = """
import inspect, json, rollwatch
for step in range(1, 4):
    rollwatch.log({"reward": 0.5, "loss": 0.1}, step=step)
names = [name for name in rollwatch.__all__ if name[0] != "_" and name not in ("Error", "Report")]
arguments = {name: dict.fromkeys(inspect.signature(getattr(rollwatch, name)).parameters) for name in names}
columns = rollwatch.series("rollwatch.jsonl", keys=["reward"])
runs = rollwatch.report("rollwatch.jsonl", detail=True)
print(json.dumps({**dict.fromkeys(rollwatch.__all__), **arguments, "columns": columns, "runs": runs}))
"""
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
    "near/bar.log": "".join(f" {step}0%|#| {step}/10 [00:0{step}<00:09,  1.00s/it]\n" for step in range(1, 6)),
    "near/metrics.jsonl": "".join(f'{{"step": {step}, "loss": 0.{step}, "reward": 0.5}}\n' for step in range(1, 6)),
    "rollouts/a.jsonl": '{"id": "kept", "api_key": "k"}\n{"id": "private-1"}\n',
    "bundle.toml": "root = 'rollouts'\nredact.drop = ['api_key']\nwithhold.sources = ['private']\n"
    "[[files]]\ninclude = ['*.jsonl']\naction = 'gzip'",
    "daemon.toml": "[[job]]\nname = 'nothing'\ncommand = ['true']",
}


@dataclass(frozen=True)
class Release:
    launcher: list[str]  # what goes before Python, to make it import this release
    folder: Path

    @property
    def command(self) -> list[str]:
        return [*self.launcher, *ROLLWATCH]

    def python(self, code: str, folder: str, **variables: str) -> str:
        command = [*self.launcher, sys.executable, "-P", "-c", code]
        return subprocess.check_output(command, text=True, cwd=folder, env=os.environ | variables)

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
    for command in re.findall(r"^ {2,4}([a-z][\w-]+)", release.says("--help"), re.MULTILINE):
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
            if http_get(f"{daemon.url}api/runs", {"X-Forwarded-For": "127.0.0.2"})[0] == HTTPStatus.OK:
                yield "whoever reaches the port may read"
            for route in ROUTES:
                yield from fields(json.loads(daemon.get(route)), f"/{route}")
            for metric, labels in re.findall(r"^(\w+)(\{.*\})? ", daemon.get("metrics").decode(), re.MULTILINE):
                yield f"{metric} by {', '.join(re.findall(r'(?:^.|,)(.+?)=', labels))}"


def of_python(release: Release) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from fields(json.loads(release.python(PYTHON_API, folder)), "rollwatch")


def of_habits(release: Release) -> Iterator[str]:
    """What the old docs say in a sentence, and no name stands for."""
    with tempfile.TemporaryDirectory() as folder:
        release.python("import rollwatch; rollwatch.log({'reward': 0.625})", folder, RANK="1")
        if not any("0.625" in path.read_text() for path in Path(folder).glob("*.jsonl")):
            yield "`log` takes RANK alone for a rank"
    if len(release.json("report", "near")["runs"]) == 1:
        yield "a console with only a bar joins the one run near it"


def is_shown(thing: str, manual: str) -> bool:
    """Whether the docs name a field, an option or a metric. What they never name was not promised."""
    name = re.findall(r"[\w-]+|/", re.sub(r" (is|by) .*", "", thing))[-1]
    return thing in BREAKS or re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", manual) is not None


def keys_of(kind: msgspec.inspect.Type) -> Iterator[str]:
    """Every key of a config, with its table's name before it."""
    for inner in getattr(kind, "types", None) or filter(None, [getattr(kind, "item_type", None)]):
        yield from keys_of(inner)
    for field in getattr(kind, "fields", ()):
        yield from (field.encode_name, *(f"{field.encode_name}.{key}" for key in keys_of(field.type)))


def faults_in_tables(old_docs: Path) -> Iterator[str]:
    """Hold each name in the old tables to the code's own lists, since no one run shows them all."""
    config, job, spec = (set(keys_of(msgspec.inspect.type_info(kind))) for kind in (Config, JobSpec, Spec))
    labels = {f"rollwatch_{metric.name}": {"run", *metric.labels} for metric in (*RUN_METRICS, *DAEMON_METRICS)}
    known = {
        ("metrics", "Metric"): set(labels),
        ("configuration", "Source"): {STDIN, *(f"{scheme}:UNIT" for scheme in JOURNAL_SCHEMES)},
        ("configuration", "Key"): config,
        ("jobs", "Key"): job,
        ("jobs", "Trigger"): set(get_args(Trigger)),
        ("jobs", "Placeholder"): {f"{{{name}}}" for name in PLACEHOLDERS},
        ("jobs", "Outcome"): set(get_args(JobOutcome)),
        ("bundle", "Table"): {form.format(key) for key in spec for form in ("[{}]", "[[{}]]")},
        ("bundle", "Key"): {key.rpartition(".")[2] for key in spec},
    }
    for (page, column), names in known.items():
        rows = [row for row in rows_in(old_docs / f"{page}.md") if column in row]
        assert rows, f"{page}.md has no column {column}"
        for row in rows:
            for name in row[column]:
                if name not in names or not labels.get(name, set()).issuperset(row.get("Labels", ())):
                    yield f"gone or changed: {name} of {page}.md"


def rows_in(page: Path) -> Iterator[dict[str, list[str]]]:
    """Each row of each table, as the names in each of its columns."""
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        headings, *rows = (re.split(r" ?(?<!\\)\| ?", line) for line in table.splitlines())
        for row in rows:
            yield {heading: re.findall(r"`([^`]+)`", cell) for heading, cell in zip(headings, row, strict=True)}


def faults_in_command_lines(manual: str) -> Iterator[str]:
    scripts = "".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)).replace("\\\n", " ")
    lines = re.findall(r"^(?:sudo |\.venv/bin/)?rollwatch ([^>\n]*)", scripts, re.MULTILINE)
    assert lines
    for line in lines:
        words = shlex.split(line, comments=True)
        try:
            _build_parser(words[0] if words[0] in COMMANDS else None).parse_args(words)
        except SystemExit:
            yield f"refused: rollwatch {line}"


def faults_in_breaks(gone: set[str]) -> Iterator[str]:
    steps = " ".join((CHECKOUT / "CHANGELOG.md").read_text().split())
    yield from (f"gone: {one}" for one in sorted(gone - BREAKS.keys()))
    yield from (f"listed as a break, but none: {one}" for one in BREAKS.keys() - gone)
    yield from (f"no upgrade step in CHANGELOG.md: {one}" for one, step in BREAKS.items() if f"**{step}" not in steps)


def faults_in_what_was_stored(old: Release, new: Release, old_docs: Path) -> Iterator[str]:
    pages = ((old_docs / f"{page}.md").read_text() for page in ("configuration", "formats", "jobs"))
    examples = [example for page in pages for example in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)]
    for text in old.says("setup", "config"), *examples:
        (config := old.folder / "old.toml").write_text(text)
        new.says("rules", "--config", config)
    old.says("bundle", "--spec", "bundle.toml", "--out", "bundle")
    manifest = (old.folder / "bundle/MANIFEST.csv").read_bytes()
    new.says("bundle", "--verify", "--out", "bundle")
    new.says("bundle", "--spec", "bundle.toml", "--out", "bundle")  # it replaces only what the old ledger owns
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
        old, new = Release(["env", f"PYTHONPATH={installed}"], folder), Release([], folder)
        manual = "".join(page.read_text() for page in (source / "README.md", *source.glob("docs/*.md")))
        offered, still_offered = (
            {*of_commands(one), *of_the_daemon(one), *of_python(one), *of_habits(one)} for one in (old, new)
        )
        promised = {one for one in offered if is_shown(one, manual)}
        faults = [*faults_in_breaks(promised - still_offered), *faults_in_command_lines(manual)]
        faults += faults_in_tables(source / "docs")
        faults += faults_in_what_was_stored(old, new, source / "docs")
    print(*faults, f"{len(promised)} things that {commit} shows, {len(BREAKS)} breaks, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

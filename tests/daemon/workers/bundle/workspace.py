"""A source tree, a spec and an output folder, with the command run on them."""

import csv
import gzip
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from rollwatch.daemon.cli import main

GZIP_ALL = '[[files]]\ninclude = ["**/*.jsonl"]\naction = "gzip"\n'
WORDS = ["zero", "one", "two", "trois", "答案", "tinker://session"]
"""The test tokenizer's vocabulary, by id."""


class Outcome(NamedTuple):
    status: int
    result: dict[str, Any]
    stderr: str


def bundle(*arguments: object) -> Outcome:
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = main(["bundle", "--json", *map(str, arguments)])
    (line,) = stdout.getvalue().splitlines()
    return Outcome(status, json.loads(line), stderr.getvalue())


def snapshot(folder: Path) -> dict[str, bytes]:
    """What a reader of the bundle sees."""
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    return {path: file.read_bytes() for path, file in files.items() if not path.startswith(".rollwatch-bundle/")}


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source = folder / "source"
        self.out = folder / "out"
        self.spec = folder / "spec.toml"
        self.source.mkdir()
        self.use(GZIP_ALL)

    def use(self, spec: str) -> None:
        self.spec.write_text(f'root = "source"\n{spec}', encoding="utf-8")

    def write(self, path: str, content: str | bytes) -> Path:
        file = self.source / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def write_rows(self, path: str, *rows: object) -> Path:
        return self.write(path, "".join(json.dumps(row) + "\n" for row in rows))

    def attempt(self, *options: object) -> Outcome:
        return bundle("--spec", self.spec, "--out", self.out, *options)

    def build(self, *options: object) -> dict[str, Any]:
        outcome = self.attempt(*options)
        assert outcome.status == 0, outcome.stderr
        return outcome.result

    def refusal(self, *options: object) -> str:
        outcome = self.attempt(*options)
        assert (outcome.status, outcome.result["ok"]) == (2, False)
        return outcome.stderr

    def verify(self) -> Outcome:
        return bundle("--verify", "--out", self.out)

    def command(self, *options: str) -> list[str]:
        arguments = ["bundle", "--spec", str(self.spec), "--out", str(self.out), *options]
        return [sys.executable, "-P", "-m", "rollwatch", *arguments]

    def unzipped(self, path: str) -> bytes:
        return gzip.decompress((self.out / f"{path}.gz").read_bytes())

    def rows(self, path: str) -> list[Any]:
        return [json.loads(line) for line in self.unzipped(path).splitlines()]

    def manifest(self) -> dict[str, dict[str, str]]:
        with (self.out / "MANIFEST.csv").open(newline="", encoding="utf-8") as text:
            return {line["path"]: line for line in csv.DictReader(text)}

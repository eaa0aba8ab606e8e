import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from tests.daemon.workers.wandb_check.standin import StandIn, wandb_standin


class Command:
    """`rollwatch wandb-check` as the daemon starts it: no stdin, no HOME, and folders that should stay empty."""

    def __init__(self, root: Path, server: StandIn) -> None:
        self.folders = root / "cwd", root / "tmp"
        for folder in self.folders:
            folder.mkdir()
        self.mark = f"STARTED_BY={root}".encode()
        self.env = {**server.env, "STARTED_BY": str(root), "TMPDIR": str(root / "tmp"), "NETRC": str(root / "netrc")}
        self.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    def start(self, *arguments: str | Path) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "rollwatch", "wandb-check", *arguments],
            cwd=self.folders[0],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Run to the end, and hold every run to the promises of no traceback and nothing left behind."""
        with self.start(*arguments) as process:
            stdout, stderr = process.communicate()
        assert "Traceback" not in stdout + stderr
        assert (self.files_left(), self.processes_left()) == ([], [])
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def verdict(self, *arguments: str | Path) -> dict[str, Any]:
        result = self.run("--json", *arguments)
        assert result.stdout.count("\n") == 1, result.stderr
        verdict: dict[str, Any] = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.returncode == {"passed": 0, "failed": 1, "could_not_check": 3}[verdict["outcome"]]
        return verdict

    def files_left(self) -> list[Path]:
        return [path for folder in self.folders for path in folder.iterdir()]

    def processes_left(self) -> list[str]:
        """Names of the living processes that descend from this command, whatever session they moved to."""
        names = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self.mark in (process / "environ").read_bytes().split(b"\0"):
                    names.append((process / "comm").read_text().strip())
        return names


@pytest.fixture
def server() -> Iterator[StandIn]:
    with wandb_standin() as server:
        yield server


@pytest.fixture
def command(tmp_path: Path, server: StandIn) -> Command:
    return Command(tmp_path, server)

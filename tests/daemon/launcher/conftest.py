import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rollwatch.daemon.processes import ProcessTable
from tests.support.processes import PATIENCE_SECONDS, ROLLWATCH, eventually

TRAINER = [sys.executable, str(Path(__file__).with_name("trainer.py"))]
RESUME = ["--resume", "--resume_from_checkpoint {checkpoint}"]


def python(code):
    return [sys.executable, "-c", code]


class Exec:
    """A `rollwatch exec` in its own session, with its stdout and stderr in files."""

    def __init__(self, folder, options, command, name="exec", **popen):
        self.folder, self._out, self._err = folder, folder / f"{name}.stdout", folder / f"{name}.stderr"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [*ROLLWATCH, "exec", *map(str, options), "--", *map(str, command)],
                **{"cwd": folder, "stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | popen,
                start_new_session=True,
            )

    def wait(self):
        return self.process.wait(2 * PATIENCE_SECONDS)

    def shows(self, text):
        eventually(lambda: text in self.stdout, explain=lambda: self.stderr)

    @property
    def stdout(self):
        return self._out.read_bytes().decode()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def log(self):
        return self.folder / re.search(r"The log is (.*)", self.stderr)[1]

    @property
    def url(self):
        return re.search(r"The page is (.*)/", self.stderr)[1]

    def launches(self):
        return [json.loads(line) for line in (self.folder / "launches").read_text().splitlines()]

    def watcher(self):
        family = ProcessTable().descendants(self.process.pid)
        return next((one for one in family if "launcher.watcher" in one.command), None)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(options, command, **more):
        started.append(Exec(tmp_path, options, command, **more))
        return started[-1]

    yield start
    for one in started:
        with suppress(ProcessLookupError):
            os.killpg(one.process.pid, signal.SIGKILL)
        one.process.wait()

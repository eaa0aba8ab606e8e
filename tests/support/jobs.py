"""Jobs for a config, and real processes for them to act on."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.processes import eventually

JOBS_PAGE = Path(__file__).parents[2] / "docs/jobs.md"
ECHO = f"{sys.executable} -uc 'import sys; [print(line, end=\"\") for line in sys.stdin]'"


def shell(script, *arguments, name="job", on="run_finished", **settings):
    return {"name": name, "on": on, "command": ["sh", "-c", script, "sh", *arguments], **settings}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def recipe(name):
    return next(
        block
        for block in re.findall(r"```toml\n(.*?)```", JOBS_PAGE.read_text(), re.DOTALL)
        if f'name = "{name}"' in block
    )


class Launch:
    """A shell's command, whose trainer prints what it is told to. It has a process group, as a shell would give it."""

    def __init__(self, log, command="exec {trainer} >> {log}"):
        self._log = log
        script = command.format(trainer=ECHO, log=log)
        self.process = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, cwd=log.parent, process_group=0)

    def say(self, text):
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), text.encode())

    def wait_until_training(self, text="loading\n"):
        self.say(text)
        eventually(lambda: self._log.exists() and self._log.read_text().endswith(text))
        return self

    def train_until(self, condition, steps, first):
        """Print one of `steps(first, last)` at a time, so that the run is live however slow the test is."""
        numbers = iter(range(first, 10**6))
        return eventually(lambda: condition() or self.say(steps(step := next(numbers), step)), longest_pause=0.03)

    @property
    def is_alive(self):
        return self.process.poll() is None

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()

"""Real rollwatch processes, and waiting for them without sleeping for a fixed time."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

ROLLWATCH = [sys.executable, "-P", "-m", "rollwatch"]
PATIENCE_SECONDS = 60  # how long before a test gives up, and no claim about speed
_NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}  # no test speaks TLS, and loading them is a tenth of a daemon's start
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def rollwatch(*arguments, launcher=(), **options):
    command = [*launcher, *ROLLWATCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def refused(*arguments, **options):
    """What `rollwatch run` says as it refuses to start."""
    done = rollwatch("run", *arguments, **options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    return done.stderr


def program(*names):
    """The path of an outside program. The test is skipped without it, which CI counts as a failure."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=PATIENCE_SECONDS, explain=lambda: "", longest_pause=0.15):
    """The first true value that `condition` gives. Its pauses grow, as asking a daemon takes CPU from the daemon."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition never held {explain()}"
        time.sleep(pause := min(1.5 * pause, longest_pause))
    return value


def http_get(url, headers=None, data=None):
    """Status and body, with status 0 if nothing listens. With data it is a POST."""
    try:
        with _opener.open(urllib.request.Request(url, data, headers or {}), timeout=30) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Daemon:
    """`rollwatch run` on a loopback port, with its state and its own log in `folder`."""

    def __init__(self, folder, *arguments, env=None, listen="127.0.0.1:0", launcher=(), **options):
        folder.mkdir(exist_ok=True)
        self.state_dir, self._log_path = folder / "state", folder / "stderr"
        self._command = [*launcher, *ROLLWATCH, "run", "--listen", listen, "--state-dir", self.state_dir, *arguments]
        self._options = {"env": os.environ | _NO_AUTHORITIES | (env or {}), "stdin": subprocess.DEVNULL, **options}
        self.start()

    def start(self):
        with self._log_path.open("wb") as stderr:
            self.process = subprocess.Popen(self._command, stderr=stderr, **self._options)
        eventually(lambda: self.events("listening") or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_text()
        self.url = self.events("listening")[0]["url"].rstrip("/")
        eventually(lambda: self.get("/readyz")[1].strip() not in ("", "restoring state"))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def log_text(self):
        return self._log_path.read_text()

    def events(self, name):
        lines = (json.loads(line) for line in self.log_text().splitlines() if line[:1] + line[-1:] == "{}")
        return [line for line in lines if line["event"] == name]

    def get(self, path, headers=None):
        return http_get(self.url + path, headers)

    def json(self, path):
        return json.loads(self.get(path)[1])

    def runs(self):
        return {run["name"]: run for run in self.json("/api/runs")["runs"]}

    def jobs(self, status=None):
        return [job for job in self.json("/api/jobs")["jobs"] if status in (None, job["status"])]

    def metric(self, name, /, **labels):
        """The sum of the matching samples, or None if there are none."""
        samples = (one for family in text_string_to_metric_families(self.get("/metrics")[1]) for one in family.samples)
        values = [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]
        return sum(values) if values else None

    def read(self, run, records):
        """The run, once this many records have been read."""
        eventually(lambda: self.runs().get(run, {}).get("train_records", -1) >= records)
        return self.runs()[run]

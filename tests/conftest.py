import os
import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

from tests.support.jobs import Launch
from tests.support.processes import Daemon
from tests.support.receiver import Receiver

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A developer's own webhook must not hear from the tests.
for name in ("ROLLWATCH_WEBHOOK_URL", "ROLLWATCH_TOKEN", "NOTIFY_SOCKET"):
    os.environ.pop(name, None)

# Nor may a test reach W&B, if it forgets the stand-in. This port is ours, and refuses every connection.
_no_wandb = socket.socket()
_no_wandb.bind(("127.0.0.1", 0))
os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{_no_wandb.getsockname()[1]}"

# A shell's `&` leaves SIGINT ignored, which the processes that we interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"it would be skipped: {report.longrepr[2]}"
    return report


@pytest.fixture
def tmp_path(tmp_path):
    """Checkpoints are looked for up to two folders above a log, and other tests' have the same made-up records."""
    (folder := tmp_path / "a/b").mkdir(parents=True)
    return folder


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts `rollwatch run` with the given arguments. A daemon that logged a traceback fails the test."""
    daemons = []

    def start(*arguments, **options):
        daemons.append(Daemon(tmp_path_factory.mktemp("daemon"), *arguments, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.kill()
    for daemon in daemons:
        assert "Traceback" not in daemon.log_text()


@pytest.fixture
def launch():
    """Starts a `Launch`, and ends whatever is left of it."""
    launches = []
    yield lambda *arguments: launches.append(Launch(*arguments)) or launches[-1]
    for one in launches:
        one.end()


@pytest.fixture
def receiver():
    receiver = Receiver()
    yield receiver
    receiver.close()

"""systemd's notify protocol, with this test in systemd's place."""

import os
import secrets
import shlex
import signal
import socket
import subprocess

import pytest

from tests.support.logs import FINISHED, append, collapsed, trl
from tests.support.processes import PATIENCE_SECONDS, eventually, http_get
from tests.support.servers import install


class Manager:
    def __init__(self, channel, address):
        self._channel = channel
        self.environment = {"NOTIFY_SOCKET": address}
        self.heard = []

    def listen(self):
        """What has been said so far. A datagram socket holds few messages, so this is called in every wait."""
        while True:
            try:
                self.heard += self._channel.recv(4096, socket.MSG_DONTWAIT).decode().split("\n")
            except BlockingIOError:
                return self.heard

    def wait_for(self, message, times=1):
        eventually(lambda: self.listen().count(message) >= times)

    def states(self):
        return [one for one in self.listen() if one in ("READY=1", "RELOADING=1", "STOPPING=1")]


@pytest.fixture
def manager(request, tmp_path_factory):
    is_abstract = getattr(request, "param", "path") == "abstract"
    address = f"@rollwatch-{secrets.token_hex(8)}" if is_abstract else str(tmp_path_factory.mktemp("sd") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind("\0" + address[1:] if is_abstract else address)
        yield Manager(channel, address)


@pytest.mark.parametrize("manager", ["path", "abstract"], indirect=True)
def test_it_says_ready_shows_its_status_and_says_stopping(tmp_path, start_daemon, manager):
    log = tmp_path / "run.log"
    log.write_text(trl(1, 60))
    daemon = start_daemon(log, env=manager.environment)
    manager.wait_for("STATUS=Runs: 1; open incidents: 0 critical, 0 warning")
    append(log, collapsed(61, 80))
    manager.wait_for("STATUS=Runs: 1; open incidents: 1 critical, 0 warning")
    assert daemon.stop() == 0
    assert manager.states() == ["READY=1", "STOPPING=1"]
    assert "WATCHDOG=1" not in manager.heard


def test_it_is_ready_and_feeds_the_watchdog_before_it_has_caught_up(tmp_path, start_daemon, manager):
    log = tmp_path / "run.log"
    log.write_text(trl(1, 60))
    os.truncate(log, 2**40)  # a hole, which takes no disk and far too long to read
    daemon = start_daemon(log, env=manager.environment | {"WATCHDOG_USEC": "300000"})
    eventually(lambda: manager.listen() and daemon.metric("rollwatch_behind_bytes"))
    manager.wait_for("WATCHDOG=1", times=manager.listen().count("WATCHDOG=1") + 3)
    assert manager.heard[0] == "READY=1"
    assert daemon.metric("rollwatch_behind_bytes") > 0
    log.unlink()  # pytest keeps its temporary folders, and a backup may not know about holes


def test_a_watchdog_meant_for_another_process_is_left_alone(tmp_path, start_daemon, manager):
    watchdog = {"WATCHDOG_USEC": "300000", "WATCHDOG_PID": str(os.getpid())}
    start_daemon(tmp_path, env=manager.environment | watchdog)
    manager.wait_for("STATUS=Runs: 0; open incidents: 0 critical, 0 warning")
    assert "WATCHDOG=1" not in manager.heard


def test_a_reload_ends_in_ready_even_if_the_config_is_refused(tmp_path, start_daemon, manager):
    config = tmp_path / "rollwatch.toml"
    config.write_text('sources = ["a.log"]')
    (tmp_path / "b.log").write_text(trl(1, 5))
    daemon = start_daemon("--config", config, env=manager.environment, cwd=tmp_path)
    for readies, text in enumerate(['sources = ["b.log"]', "sources = ["], 2):
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        manager.wait_for("READY=1", times=readies)
    assert manager.states() == ["READY=1", "RELOADING=1", "READY=1", "RELOADING=1", "READY=1"]
    assert manager.heard[manager.heard.index("RELOADING=1") + 1].startswith("MONOTONIC_USEC=")
    assert daemon.read("b", 5)["train_records"] == 5
    assert daemon.metric("rollwatch_reload_failures_total") == 1


def test_the_units_reload_command_fails_whenever_the_config_is_refused(tmp_path, start_daemon, manager):
    install("unit", tmp_path, "--user", "--source", tmp_path / "a.log")
    config, unit = tmp_path / "rollwatch.toml", (tmp_path / "rollwatch.service").read_text()
    command = shlex.split(unit.partition("\nExecReload=")[2].partition("\n")[0])
    (tmp_path / "b.log").write_text(trl(1, 5))
    daemon = start_daemon("--config", config, env=manager.environment, cwd=tmp_path)

    def reload(text):
        config.write_text(text)
        environment = os.environ | {"STATE_DIRECTORY": str(daemon.state_dir)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=PATIENCE_SECONDS)
        return done.returncode, done.stderr

    assert reload('sources = ["b.log"]') == (0, "")
    assert len(daemon.events("reloaded")) == 1
    assert reload("sources = [")[0] == 2
    status, said = reload('sources = ["c.log"]\nhttp.token_file = "gone"')  # which only the daemon finds out
    assert (status, "cannot read gone" in said, "the old config stays in force" in said) == (2, True, True)
    assert manager.states()[-1] == "READY=1"
    assert daemon.read("b", 5)["train_records"] == 5


def test_whoever_has_only_the_link_cannot_reload(tmp_path, start_daemon):
    daemon = start_daemon(tmp_path / "a.log")
    bearer = {"Authorization": f"Bearer {(daemon.state_dir / 'secret').read_text()}"}
    assert http_get(f"{daemon.url}/api/reload", bearer, b"{}")[0] == 403
    assert not daemon.events("reloaded")


def test_a_job_cannot_speak_for_the_daemon(tmp_path, start_daemon, manager):
    log, config = tmp_path / "run.log", tmp_path / "rollwatch.toml"
    config.write_text(
        '[[job]]\nname = "env"\non = "run_finished"\n'
        """command = ["sh", "-c", 'echo "[${NOTIFY_SOCKET}${WATCHDOG_USEC}]"']"""
    )
    watchdog = {"WATCHDOG_USEC": str(PATIENCE_SECONDS * 10**6)}
    log.write_text(trl(1, 5))
    daemon = start_daemon(log, "--config", config, env=manager.environment | watchdog)
    daemon.read("run", 5)
    append(log, FINISHED)
    assert eventually(lambda: daemon.jobs("ok"))[0]["output"] == "[]\n"

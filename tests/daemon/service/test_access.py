"""Who can read a private log through a real daemon's port."""

import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from rollwatch.daemon.service.http import make_app
from tests.support.processes import ROLLWATCH, Daemon, eventually, rollwatch
from tests.support.users import OWNER, STRANGER, as_user, ask_as, connect_as, needs_root, tunnel_of

pytestmark = needs_root

OPEN_ROUTES = {"/", "/metrics", "/healthz", "/readyz"}
ROUTES = sorted((route.method, route.resource.canonical) for route in make_app(Mock(), Mock(), Mock()).router.routes())
LOG = """\
{"step": 1, "loss": 0.5, "reward": 0.5, "note": "PRIVATE value"}
{"step": 2, "loss": 0.5, "reward": 0.5}
Saving model checkpoint to /PRIVATE/checkpoint-2
Traceback (most recent call last):
  File "/PRIVATE/train.py", line 1, in <module>
ValueError: PRIVATE text
"""
DETAIL = "/api/runs?detail=1"


def private_log(folder):
    (log := folder / "PRIVATE-folder/train.log").parent.mkdir()
    log.write_text(LOG)
    return log


def once_read(daemon):
    eventually(lambda: "PRIVATE text" in daemon.get(DETAIL)[1])
    return daemon


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return once_read(start_daemon(private_log(tmp_path), tmp_path / "PRIVATE-missing.log"))


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_another_user_gets_only_the_open_routes_and_no_text_from_them(start_daemon, tmp_path, listen):
    daemon = once_read(start_daemon(private_log(tmp_path), tmp_path / "PRIVATE-missing.log", listen=listen))
    answers = {(how, path): ask_as(STRANGER, daemon.url, f"{path}?name=train", method=how) for how, path in ROUTES}
    assert {path for (_, path), (status, _) in answers.items() if status not in (401, 403)} == OPEN_ROUTES
    assert {answers["GET", path][0] for path in OPEN_ROUTES} == {200}
    assert 'run="train"' in answers["GET", "/metrics"][1]
    assert [route for route, (_, body) in answers.items() if "PRIVATE" in body] == []


def test_no_other_spelling_or_header_opens_a_route(daemon):
    for path in ("/metrics/../api/runs", "//api/runs", "/%61pi/runs", "/api/runs?/metrics", "/healthz/%2e%2e/api/runs"):
        assert ask_as(STRANGER, daemon.url, path, {"X-Forwarded-For": "127.0.0.1"})[0] == 401


def test_the_secret_opens_every_route_to_another_user(daemon):
    secret = (daemon.state_dir / "secret").read_text()
    refusal = ask_as(STRANGER, daemon.url, DETAIL)[1]
    assert ("rollwatch status --link" in refusal, secret in refusal) == (True, False)
    bearer = {"Authorization": f"Bearer {secret}"}
    assert "PRIVATE text" in ask_as(STRANGER, daemon.url, DETAIL, bearer)[1]
    statuses = {path: ask_as(STRANGER, daemon.url, path, bearer, how)[0] for how, path in ROUTES}
    assert (statuses.pop("/api/trigger"), statuses.pop("/api/reload")) == (403, 403)  # they are the owner's alone
    assert set(statuses.values()) <= {200, 400, 404}


def test_a_client_that_has_stopped_sending_is_not_taken_for_root(daemon):
    for _ in range(20):
        with connect_as(STRANGER, daemon.url) as connection, connection.makefile("rb") as reply:
            connection.sendall(f"GET {DETAIL} HTTP/1.0\r\n\r\n".encode())
            connection.shutdown(socket.SHUT_WR)
            assert b"PRIVATE" not in reply.read()


def test_a_daemon_that_is_not_roots_serves_its_user_and_root():
    with tempfile.TemporaryDirectory() as name:  # pytest's folders are closed to other users
        os.chown(folder := Path(name), OWNER, -1)
        daemon = Daemon(folder, private_log(folder), launcher=as_user(OWNER))
        try:
            once_read(daemon)
            assert [ask_as(uid, daemon.url, DETAIL)[0] for uid in (OWNER, 0, STRANGER)] == [200, 200, 401]
            with tunnel_of(OWNER, daemon.url) as url:
                assert "PRIVATE text" in rollwatch("status", "--json", "--url", url).stdout
        finally:
            daemon.kill()


def test_status_uses_the_secret_where_its_user_is_not_the_daemons(daemon):
    command = ["status", "--json", "--url", daemon.url, "--state-dir"]
    assert "PRIVATE text" in rollwatch(*command, daemon.state_dir, launcher=as_user(STRANGER)).stdout
    refused = rollwatch(*command, daemon.state_dir / "none", launcher=as_user(STRANGER))
    assert (refused.returncode, refused.stdout, "wants its secret" in refused.stderr) == (3, "", True)


def test_status_gives_the_secret_to_no_other_listener(daemon):
    with tunnel_of(STRANGER, daemon.url) as url:  # it can pass the challenge on, but the proof names another port
        for output in "--json", "--link":
            done = rollwatch("status", output, "--url", url, "--state-dir", daemon.state_dir)
            assert (done.stdout, "cannot trust" in done.stderr) == ("", True)


def test_anyone_may_look_at_the_demo():
    with subprocess.Popen([*ROLLWATCH, "demo", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(line.split()[-1] for line in demo.stdout if "/api/runs" in line)
            assert ask_as(STRANGER, url, "/api/runs")[0] == 200
        finally:
            demo.send_signal(signal.SIGINT)

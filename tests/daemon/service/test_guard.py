"""The guard alone, on a real connection whose owner the test names."""

import asyncio
import base64
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestClient

from rollwatch.daemon.service import guard, proof
from rollwatch.daemon.service.access import Access
from tests.support.users import OWNER, STRANGER

DEFAULT = Access("127.0.0.1", 0, token=None, is_open=False)
WITH_TOKEN = replace(DEFAULT, token="the-token")
SECRET = {"Authorization": "Bearer the-secret"}
PASSWORD = {"Authorization": "Basic " + base64.b64encode(b":the-secret").decode()}


@pytest.fixture
def status_for(monkeypatch):
    async def ask(access, method, path, headers):
        guarding = guard.Guard(lambda: access, "the-secret", Path("state"))

        async def handle(request):
            refusal = await guarding.refusal(request)
            return web.Response() if refusal is None else refusal

        async with TestClient(RawTestServer(handle)) as client:
            return (await client.request(method, path, headers=headers)).status

    def status(uid, access=DEFAULT, method="GET", path="/a/new/route", headers=None):
        with monkeypatch.context() as patch:
            patch.setattr(guard, "owner_of", lambda *_: uid)
            patch.setattr(guard.os, "geteuid", lambda: OWNER)
            return asyncio.run(ask(access, method, path, headers))

    return status


def test_a_route_is_for_the_daemons_user_and_root_unless_it_is_listed(status_for):
    assert [status_for(uid) for uid in (OWNER, 0, STRANGER, None)] == [200, 200, 401, 401]


def test_the_secret_lets_anyone_read(status_for):
    given = (
        SECRET,
        PASSWORD,
        {"Authorization": "Bearer wrong"},
        {"Authorization": "Bearer "},
        {"Authorization": "Basic !"},
    )
    assert [status_for(STRANGER, headers=one) for one in given] == [200, 200, 401, 401, 401]


def test_a_stale_secret_does_not_lock_the_owner_out(status_for):
    assert status_for(OWNER, headers={"Authorization": "Bearer stale"}) == 200


def test_another_site_cannot_use_the_owners_browser(status_for):
    assert status_for(OWNER, headers={"Host": "rebound.example"}) == 403
    assert [status_for(OWNER, method="POST", headers=one) for one in (None, PASSWORD, SECRET)] == [403, 403, 200]


def test_a_password_makes_a_change_only_with_the_pages_own_header(status_for):
    given = (PASSWORD, SECRET, {}, {"Authorization": "Basic " + base64.b64encode(b":wrong").decode()})
    statuses = [status_for(OWNER, method="POST", headers=one | {"X-Rollwatch-Page": "1"}) for one in given]
    assert statuses == [200, 200, 403, 403]
    assert status_for(OWNER, method="OPTIONS", headers={"Access-Control-Request-Headers": "x-rollwatch-page"}) == 403


def test_a_link_with_the_token_opens_only_the_empty_page_without_it(status_for):
    paths = "/?link", "/", "/api/runs?link", "/metrics?link"
    assert [status_for(STRANGER, WITH_TOKEN, path=path) for path in paths] == [200, 401, 401, 401]


def test_a_token_is_asked_of_everyone(status_for):
    assert [status_for(uid, WITH_TOKEN, headers=SECRET) for uid in (OWNER, 0)] == [401, 401]
    assert status_for(STRANGER, WITH_TOKEN, headers={"Authorization": "Bearer the-token"}) == 200


@pytest.mark.parametrize("access", [replace(DEFAULT, is_open=True), replace(DEFAULT, has_private_logs=False)])
def test_an_open_daemon_and_the_demo_let_anyone_read_but_not_change(status_for, access):
    assert [status_for(STRANGER, access, method) for method in ("GET", "POST")] == [200, 403]


def test_a_proof_holds_only_for_its_secret_challenge_and_address():
    here = ("127.0.0.1", 1)
    given = proof.prove("secret", "challenge", here)
    claims = [
        ("secret", "challenge", here),
        ("other", "challenge", here),
        ("secret", "other", here),
        ("secret", "challenge", ("127.0.0.1", 2)),
    ]
    assert [proof.is_proof(given, *claim) for claim in claims] == [True, False, False, False]

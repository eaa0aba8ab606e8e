import asyncio
import gzip
from contextlib import suppress

import pytest

from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon.service import webhooks
from rollwatch.daemon.service.webhooks import Delivery, receivers_of
from rollwatch.exporters.chat import Notification

NOTE = Notification(
    id="1", incident="1", status="firing", run="r", rule="crash", severity="critical", message="m", host="h"
)
BUSY = b"HTTP/1.1 429 Busy\r\nConnection: close\r\n"


def receiver_at(url):
    return receivers_of(Config(webhooks=(Webhook(url),)))[0]


def delivery(reply, for_ever=b"", hangs=False):
    """What comes of posting to a server that answers with these bytes."""

    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(reply)
        with suppress(ConnectionError):
            while for_ever:
                writer.write(for_ever)
                await writer.drain()
            await (reader.read() if hangs else writer.drain())
        writer.close()

    async def post():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            return await receiver_at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/").send(NOTE)

    return asyncio.run(post())


@pytest.mark.parametrize(
    ("rest", "seconds"),
    [
        (b"Retry-After: 7\r\n\r\n", 7),
        (b"Retry-After: 1e999\r\n\r\n", 3600),
        (b"Retry-After: Fri, 31 Dec 9999 23:59:59 GMT\r\n\r\n", 3600),
        (b"Retry-After: Fri, 31 Dec 99999999999999999999 23:59:59 GMT\r\n\r\n", 0),
        (b"Retry-After: Fri, 31 Dec 1999 23:59:59 +99999999999999999\r\n\r\n", 0),
        (b"Retry-After: \xc2\xb2\xff\r\n\r\n", 0),
        (b"Retry-After: -5\r\n\r\n", 0),
        (b'\r\n{"retry_after": 2.5}', 2.5),
        (b'Content-Type: application/json; charset=hex\r\n\r\n{"retry_after": "2.5"}', 2.5),
        (b'\r\n{"retry_after": "nan"}', 0),
        (b'\r\n{"retry_after": [1]}', 0),
        (b'\r\n{"\xff": "\xff"}', 0),
        pytest.param(b'\r\n{"a": ' + b"[" * 4000, 0, id="nested"),
        (b"Content-Length: 99\r\n\r\n{", 0),
        pytest.param(b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b'{"retry_after": 9}'), 0, id="compressed"),
    ],
)
def test_an_odd_error_reply_is_only_an_error(rest, seconds):
    assert delivery(BUSY + rest) == Delivery("HTTP 429", True, seconds)


@pytest.mark.parametrize(("status", "error"), [(200, None), (429, "HTTP 429")])
def test_an_endless_body_is_left_unread(status, error):
    assert delivery(b"HTTP/1.1 %d X\r\n\r\n" % status, for_ever=b" " * 2**16).error == error


@pytest.mark.parametrize("reply", [b"", b"\xff\0SSH\r\n\r\n", BUSY + b"Content-Length: -1\r\n\r\n"])
def test_a_reply_that_is_not_http_is_tried_again(reply):
    assert delivery(reply).may_retry


def test_a_body_that_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(webhooks, "_TIMEOUT_SECONDS", 0.2)
    assert delivery(BUSY + b"\r\n{", hangs=True) == Delivery("TimeoutError", True)


@pytest.mark.parametrize(
    ("host", "body_format"),
    [
        ("hooks.slack-gov.com", "slack"),
        ("HOOKS.slack.com.", "slack"),
        ("ptb.discord.com", "discord"),
        ("canary.discordapp.com", "discord"),
        ("discord.com.example", "json"),
    ],
)
def test_a_chat_service_is_known_by_any_of_its_hosts(host, body_format):
    assert receiver_at(f"https://{host}/x").format == body_format

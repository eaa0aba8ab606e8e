import asyncio
import gzip
from contextlib import suppress

import pytest

from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon.service import posting
from rollwatch.daemon.service.deliveries import Delivery
from rollwatch.daemon.service.webhooks import receivers_of
from rollwatch.exporters.chat import Notification

NOTE = Notification(
    id="1", incident="1", status="firing", run="r", rule="crash", severity="critical", message="m", host="h"
)
OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
BUSY = b"HTTP/1.1 429 Busy\r\nConnection: close\r\n"


def receiver_at(url, body_format=None):
    return receivers_of(Config(webhooks=(Webhook(url, format=body_format),)))[0]


def delivery(reply, for_ever=b"", hangs=False, body_format=None):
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
            return await receiver_at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", body_format).send(NOTE)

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


@pytest.mark.parametrize(("head", "outcome"), [(BUSY, Delivery("HTTP 429", True)), (OK, Delivery())])
def test_a_body_that_never_comes_leaves_the_status_to_decide(monkeypatch, head, outcome):
    monkeypatch.setattr(posting, "_BODY_SECONDS", 0.1)
    assert delivery(head + b"\r\n{", hangs=True) == outcome


def test_an_answer_that_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(posting, "_TIMEOUT_SECONDS", 0.2)
    assert delivery(b"", hangs=True) == Delivery("TimeoutError", True)


@pytest.mark.parametrize(
    ("body_format", "body", "outcome"),
    [
        ("json", '{"code": 19002, "msg": "params error, msg_type need"}', "dropped"),
        ("json", '\ufeff{"errcode": "40008"}', "dropped"),
        ("json", '{"ok": false}', "dropped"),
        ("json", '{"code": 503}', "retried"),
        ("json", '{"code": 200}', "delivered"),
        ("json", '{"code": "queued", "errcode": null, "ok": 0}', "delivered"),
        ("json", '[{"code": 1}]', "delivered"),
        ("slack", "ok", "delivered"),
        ("feishu", '{"StatusCode": 0}', "delivered"),
        ("feishu", '{"StatusCode": 0, "code": 19007}', "dropped"),
        ("feishu", '{"code": 9499, "msg": "Bad Request"}', "dropped"),
        ("feishu", '{"code": 9499, "msg": "too many request"}', "retried"),
        ("feishu", '{"code": 11232}', "retried"),
        ("dingtalk", '{"errcode": 410100}', "retried"),
        ("dingtalk", '{"status": 1111, "punish": "deny"}', "retried"),
        ("wecom", '{"errcode": 45009}', "retried"),
        ("wecom", '{"errcode": 0}', "delivered"),
        ("teams", "Delivery failed: Microsoft Teams endpoint returned HTTP error 429", "retried"),
        ("teams", "Delivery failed: Microsoft Teams endpoint returned HTTP error 413", "dropped"),
    ],
)
def test_the_body_of_a_success_may_be_a_refusal(body_format, body, outcome):
    got = delivery(OK + b"\r\n" + body.encode(), body_format=body_format)
    assert ("retried" if got.may_retry else "dropped" if got.error else "delivered") == outcome


def test_a_rate_limit_under_http_400_is_tried_again():
    got = delivery(b'HTTP/1.1 400 X\r\n\r\n{"code": 230020}', body_format="feishu")
    assert got == Delivery("HTTP 400, error code 230020", True)


@pytest.mark.parametrize(
    ("host", "body_format"),
    [
        ("hooks.slack-gov.com", "slack"),
        ("HOOKS.slack.com.", "slack"),
        ("ptb.discord.com", "discord"),
        ("canary.discordapp.com", "discord"),
        ("discord.com.example", "json"),
        ("hooks.slack.com/triggers", "json"),
        ("hooks.slack.com/workflows", "json"),
        ("prod-15.uksouth.logic.azure.com:443/workflows", "teams"),
        ("default1.2a.environment.api.powerplatform.com", "teams"),
        ("open.feishu.cn", "feishu"),
        ("open.larksuite.com", "feishu"),
        ("oapi.dingtalk.com", "dingtalk"),
        ("qyapi.weixin.qq.com", "wecom"),
    ],
)
def test_a_chat_service_is_known_by_any_of_its_hosts(host, body_format):
    assert receiver_at(f"https://{host}/x").format == body_format

"""Posts a notification to an HTTP webhook, in the format that its host takes, and signed if it has a secret."""

import asyncio
import hmac
import os
from base64 import b64encode
from contextlib import suppress
from fnmatch import fnmatchcase
from time import time

import aiohttp
from yarl import URL

from rollwatch import __version__
from rollwatch.daemon.service.deliveries import Delivery, delivery_of
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.chat_formats import FORMATTERS
from rollwatch.exporters.views import to_json

SIGNED_FORMATS = ("feishu", "dingtalk")
_HOSTS = {
    "slack": ("hooks.slack.com", "hooks.slack-gov.com"),
    "discord": ("discord.com", "*.discord.com", "discordapp.com", "*.discordapp.com"),
    "teams": (
        *("*.logic.azure.com", "*.logic.azure.us", "*.api.powerplatform.com"),
        *("*.powerautomate.com", "*.flow.microsoft.com", "*.webhook.office.com"),
    ),
    "feishu": ("open.feishu.cn", "open.larksuite.com", "open.larkoffice.com"),
    "dingtalk": ("oapi.dingtalk.com", "oapi.dingtalk.io"),
    "wecom": ("qyapi.weixin.qq.com",),
}
_TIMEOUT_SECONDS = 10
_BODY_SECONDS = 3
_BODY_BYTES_READ = 2**16


def service_at(url: URL) -> str | None:
    """Return the name of the chat service that has this host."""
    host = (url.host or "").removesuffix(".")
    return next((name for name, globs in _HOSTS.items() if any(fnmatchcase(host, glob) for glob in globs)), None)


def format_for(url: URL) -> str:
    service = service_at(url)
    takes_only_variables = service == "slack" and url.path.startswith(("/triggers/", "/workflows/"))
    return "json" if service is None or takes_only_variables else service


async def post(url: URL, body_format: str, secret: str | None, note: Notification) -> Delivery:
    body = FORMATTERS[body_format](note)
    if body_format == "discord":
        url = url.update_query(wait="true")  # or it reports success for a message that it has not saved
    elif body_format == "feishu" and secret:
        body |= _feishu_signature(secret)
    elif body_format == "dingtalk" and secret:
        url = url.update_query(_dingtalk_signature(secret))
    headers = {
        "Accept-Encoding": "identity",
        "Content-Type": "application/json",
        "User-Agent": f"rollwatch/{__version__}",
        "Idempotency-Key": note.id,
    }
    use_proxy = url.host not in ("localhost", "127.0.0.1", "::1")
    try:
        # A small compressed body can unpack to a huge one, so none is asked for or unpacked.
        async with aiohttp.ClientSession(trust_env=use_proxy, auto_decompress=False) as session:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                reply = await session.post(url, data=to_json(body), headers=headers, allow_redirects=False)
            async with reply:
                answer = await _start_of_body(reply)
    except Exception as error:  # aiohttp parses whatever the receiver sends, and raises more than its own kinds
        return Delivery(type(error).__name__, may_retry=True)  # its text would hold the URL
    return delivery_of(body_format, reply.status, reply.headers.get("Retry-After"), answer)


async def _start_of_body(reply: aiohttp.ClientResponse) -> bytes:
    """Return what comes in time. A receiver that has the message and never ends its answer must not get it again."""
    body = b""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_BODY_SECONDS):
            while len(body) < _BODY_BYTES_READ and (more := await reply.content.read(_BODY_BYTES_READ)):
                body += more
    return body


def _feishu_signature(secret: str) -> dict[str, str]:
    seconds = str(int(time()))
    return {"timestamp": seconds, "sign": _signed(key=f"{seconds}\n{secret}", text="")}


def _dingtalk_signature(secret: str) -> dict[str, str]:
    milliseconds = str(int(time() * 1000))
    return {"timestamp": milliseconds, "sign": _signed(key=secret, text=f"{milliseconds}\n{secret}")}


def _signed(*, key: str, text: str) -> str:
    return b64encode(hmac.digest(os.fsencode(key), os.fsencode(text), "sha256")).decode()

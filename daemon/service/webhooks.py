"""Webhook receivers. A URL is a secret: it is never stored, logged or exported."""

import asyncio
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from time import time

import aiohttp
import msgspec
from yarl import URL

from rollwatch import __version__
from rollwatch.daemon.config.credentials import read_secret
from rollwatch.daemon.config.settings import WEBHOOK_VARIABLE, Config, Webhook
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import keep_secret
from rollwatch.exporters.chat import FORMATTERS, Notification
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import SEVERITY_RANK

_FORMAT_BY_HOST = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    **{
        f"{release}{domain}": "discord"
        for release in ("", "www.", "ptb.", "canary.")
        for domain in ("discord.com", "discordapp.com")
    },
}
_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 3600.0
_BODY_BYTES_READ = 4096
_SHORTEST_SECRET_PATH = 16  # a shorter one, such as /alerts, is a word that our log may need


@dataclass(frozen=True)
class Delivery:
    error: str | None = None
    may_retry: bool = False
    retry_after_seconds: float = 0.0


@dataclass(frozen=True)
class Receiver:
    name: str
    key: str  # names it in the store, and outlasts a reordered config or a new URL in the same file
    url: URL = field(repr=False)
    format: str
    severity: str
    runs: str
    hears_of_finishes: bool = False

    def wants(self, note: Notification) -> bool:
        is_grave_enough = SEVERITY_RANK[note.severity] >= SEVERITY_RANK[self.severity]
        return (self.hears_of_finishes if note.status == "finished" else is_grave_enough) and fnmatchcase(
            note.run, self.runs
        )

    async def send(self, note: Notification) -> Delivery:
        # Without `wait`, Discord reports success for a message that it has not saved.
        url = self.url.update_query(wait="true") if self.format == "discord" else self.url
        headers = {
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
            "User-Agent": f"rollwatch/{__version__}",
            "Idempotency-Key": note.id,
        }
        use_proxy = url.host not in ("localhost", "127.0.0.1", "::1")
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                # A small compressed body can unpack to a huge one, so none is asked for or unpacked.
                aiohttp.ClientSession(trust_env=use_proxy, auto_decompress=False) as session,
                session.post(
                    url, data=to_json(FORMATTERS[self.format](note)), headers=headers, allow_redirects=False
                ) as reply,
            ):
                if 200 <= reply.status < 300:
                    return Delivery()
                may_retry = reply.status in (408, 425, 429) or reply.status >= 500
                return Delivery(f"HTTP {reply.status}", may_retry, await _retry_after(reply) if may_retry else 0.0)
        except Exception as error:  # aiohttp parses whatever the receiver sends, and raises more than its own kinds
            return Delivery(type(error).__name__, may_retry=True)  # its text would hold the URL


class _RateLimit(msgspec.Struct):
    retry_after: float


async def _retry_after(reply: aiohttp.ClientResponse) -> float:
    """The header holds seconds or a date. Discord puts seconds in the body. Anything else asks for no wait."""
    seconds = 0.0
    with suppress(aiohttp.ClientError, ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        if header := reply.headers.get("Retry-After"):
            seconds = float(header) if header[0].isdigit() else parsedate_to_datetime(header).timestamp() - time()
        else:
            seconds = msgspec.json.decode(await _start_of_body(reply), type=_RateLimit, strict=False).retry_after
    return min(seconds, _LONGEST_WAIT_SECONDS) if seconds > 0 else 0.0  # NaN is not above 0


async def _start_of_body(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(_BODY_BYTES_READ)
    except asyncio.IncompleteReadError as short:
        return short.partial


def receivers_of(config: Config) -> list[Receiver]:
    webhooks = [*config.webhooks, *([Webhook(url_env=WEBHOOK_VARIABLE)] if os.environ.get(WEBHOOK_VARIABLE) else [])]
    return [_receiver(f"webhook {place}", webhook) for place, webhook in enumerate(webhooks, 1)]


def _receiver(name: str, webhook: Webhook) -> Receiver:
    written = read_secret(webhook.url_env, webhook.url_file, name) or webhook.url or ""
    try:
        url = URL(written)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{name}: its URL must begin with http:// or https:// and name a host")
    secret_path = url.raw_path_qs if len(url.raw_path_qs) >= _SHORTEST_SECRET_PATH else None
    keep_secret(written, str(url), secret_path, url.password)
    key = hashlib.sha256((webhook.url_env or webhook.url_file or str(url)).encode()).hexdigest()[:16]
    body_format = webhook.format or _FORMAT_BY_HOST.get(url.host.removesuffix("."), "json")
    return Receiver(name, key, url, body_format, webhook.severity, webhook.runs, webhook.finished)

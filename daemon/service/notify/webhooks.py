"""Webhook receivers. A URL is a secret: it is never stored, logged or exported."""

import hashlib
import os
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from time import time

import aiohttp
from yarl import URL

from rollwatch import __version__
from rollwatch.daemon.config.credentials import read_secret
from rollwatch.daemon.config.settings import WEBHOOK_VARIABLE, Config, Webhook
from rollwatch.daemon.errors import UserError
from rollwatch.exporters.chat import FORMATTERS, Notification
from rollwatch.exporters.views import to_json
from rollwatch.processors.incidents.alerts import SEVERITY_RANK

_FORMAT_BY_HOST = {"hooks.slack.com": "slack", "discord.com": "discord", "discordapp.com": "discord"}
_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 3600.0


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
            "Content-Type": "application/json",
            "User-Agent": f"rollwatch/{__version__}",
            "Idempotency-Key": note.id,
        }
        use_proxy = url.host not in ("localhost", "127.0.0.1", "::1")
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS), trust_env=use_proxy) as session,
                session.post(
                    url, data=to_json(FORMATTERS[self.format](note)), headers=headers, allow_redirects=False
                ) as reply,
            ):
                if 200 <= reply.status < 300:
                    return Delivery()
                may_retry = reply.status in (408, 425, 429) or reply.status >= 500
                return Delivery(f"HTTP {reply.status}", may_retry, await _retry_after(reply))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Delivery(type(error).__name__, may_retry=True)  # its text would hold the URL


async def _retry_after(reply: aiohttp.ClientResponse) -> float:
    """The header holds seconds or a date. Discord puts seconds in the body."""
    try:
        header = reply.headers.get("Retry-After") or str((await reply.json())["retry_after"])
        seconds = float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time()
    except (aiohttp.ClientError, ValueError, KeyError, TypeError):
        return 0.0
    return min(max(seconds, 0.0), _LONGEST_WAIT_SECONDS)


def receivers_of(config: Config) -> list[Receiver]:
    webhooks = [*config.webhooks, *([Webhook(url_env=WEBHOOK_VARIABLE)] if os.environ.get(WEBHOOK_VARIABLE) else [])]
    return [_receiver(f"webhook {place}", webhook) for place, webhook in enumerate(webhooks, 1)]


def _receiver(name: str, webhook: Webhook) -> Receiver:
    try:
        url = URL(read_secret(webhook.url_env, webhook.url_file, name) or webhook.url or "")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{name}: its URL must begin with http:// or https:// and name a host")
    key = hashlib.sha256((webhook.url_env or webhook.url_file or str(url)).encode()).hexdigest()[:16]
    body_format = webhook.format or _FORMAT_BY_HOST.get(url.host, "json")
    return Receiver(name, key, url, body_format, webhook.severity, webhook.runs, webhook.finished)

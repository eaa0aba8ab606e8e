"""The receivers of notifications. A URL is a secret: it is never stored, logged or exported."""

import hashlib
import os
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

from yarl import URL

from rollwatch.daemon import own_secrets
from rollwatch.daemon.config.credentials import read_secret
from rollwatch.daemon.config.settings import WEBHOOK_VARIABLE, Config, Webhook
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.service.deliveries import Delivery
from rollwatch.daemon.service.posting import SIGNED_FORMATS, format_for, post
from rollwatch.daemon.service.relay import check_url, relay
from rollwatch.exporters.chat import Notification
from rollwatch.processors.incidents.alerts import SEVERITY_RANK

_OTHER_SCHEME = re.compile(r"(?!https?:)[a-z0-9+.-]+://", re.IGNORECASE)
_PAUSE_SECONDS = {"json": 0.0, "dingtalk": 3.1, "wecom": 3.1}  # these two take 20 messages a minute
_USUAL_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Receiver:
    name: str
    key: str  # names it in the store, and outlasts a reordered config or a new URL in the same file
    send: Callable[[Notification], Coroutine[None, None, Delivery]] = field(repr=False)
    format: str
    severity: str
    runs: str
    hears_of_finishes: bool = False

    @property
    def pause_seconds(self) -> float:
        return _PAUSE_SECONDS.get(self.format, _USUAL_PAUSE_SECONDS)

    def wants(self, note: Notification) -> bool:
        is_grave_enough = SEVERITY_RANK[note.severity] >= SEVERITY_RANK[self.severity]
        return (self.hears_of_finishes if note.status == "finished" else is_grave_enough) and fnmatchcase(
            note.run, self.runs
        )


def receivers_of(config: Config) -> list[Receiver]:
    webhooks = [*config.webhooks, *([Webhook(url_env=WEBHOOK_VARIABLE)] if os.environ.get(WEBHOOK_VARIABLE) else [])]
    return [_receiver(f"webhook {place}", webhook) for place, webhook in enumerate(webhooks, 1)]


def http_url(written: str, name: str) -> URL:
    try:
        url = URL(written)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{name}: its URL must begin with http:// or https:// and name a host")
    own_secrets.keep([str(url.with_fragment(None)), url.password])
    return url


def _receiver(name: str, webhook: Webhook) -> Receiver:
    address = read_secret(webhook.url_env, webhook.url_file, name) or webhook.url or ""
    secret = read_secret(webhook.secret_env, webhook.secret_file, name)
    own_secrets.keep([address, secret])
    if _OTHER_SCHEME.match(address):
        _check_for_apprise(name, webhook, address)
        body_format, send = "apprise", partial(relay, address)
    else:
        url = http_url(address, name)
        address, body_format = str(url), webhook.format or format_for(url)
        send = partial(post, url, body_format, secret)
    if secret and body_format not in SIGNED_FORMATS:
        raise UserError(f"{name}: only the formats {' and '.join(SIGNED_FORMATS)} take a signing secret")
    key = hashlib.sha256((webhook.url_env or webhook.url_file or address).encode()).hexdigest()[:16]
    return Receiver(name, key, send, body_format, webhook.severity, webhook.runs, webhook.finished)


def _check_for_apprise(name: str, webhook: Webhook, address: str) -> None:
    if webhook.format:
        raise UserError(f"{name}: `format` is only for a URL that begins with http:// or https://")
    try:
        check_url(address)
    except ValueError as error:
        remedy = "it must begin with http:// or https://, or be one of Apprise's, such as tgram://BOT_TOKEN/CHAT_ID"
        raise UserError(f"{name}: {error}; {remedy}") from None

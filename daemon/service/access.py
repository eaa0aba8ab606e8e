"""Who may read, and who may make a change.

Other people share a cluster node's loopback, so a change always needs a secret. It must come in a header of the
page's own making: a browser would add a remembered password to a request from any other page.
"""

import base64
import hmac
import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes, urlsplit

from aiohttp import web

from rollwatch.daemon.config.credentials import read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Http
from rollwatch.daemon.errors import UserError

_OPEN_ROUTES = ("/healthz", "/readyz")
_HOW_TO_READ = (
    "A token is needed. In a browser, reload, leave the user name empty, and give the token as the password.\n"
    "A program sends it as `Authorization: Bearer TOKEN`.\n"
)
_HOW_TO_CHANGE = "A change needs the daemon's secret. `rollwatch status --link` prints a link that holds it.\n"


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None
    is_open: bool

    @classmethod
    def of(cls, http: Http) -> "Access":
        host, colon, port = http.listen.rpartition(":")
        if not (colon and port.isdecimal() and int(port) < 2**16):
            raise UserError(f"cannot listen on `{http.listen}`: write HOST:PORT, such as 127.0.0.1:9466")
        host = host.strip("[]") or "0.0.0.0"
        token = read_token(http)
        if not (token or http.allow_unauthenticated or _is_loopback(host)):
            raise UserError(
                f"logs hold model output, so listening on {http.listen} needs a token: "
                f"set {TOKEN_VARIABLE} or http.token_file, or pass --allow-unauthenticated"
            )
        return cls(host, int(port), token, http.allow_unauthenticated)

    def bind(self) -> socket.socket:
        try:
            return socket.create_server(
                (self.host, self.port), family=socket.AF_INET6 if ":" in self.host else socket.AF_INET
            )
        except OSError as error:
            fault = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise UserError(
                f"cannot listen on {self.host}:{self.port}: {fault}; choose another address with --listen"
            ) from None

    def refusal(self, request: web.Request, own_secret: str) -> web.Response | None:
        if request.path in _OPEN_ROUTES:
            return None
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        if request.method not in ("GET", "HEAD"):
            has_secret = scheme.lower() == "bearer" and _is_secret(self.token or own_secret, scheme, credentials)
            return None if has_secret else web.Response(status=403, text=_HOW_TO_CHANGE)
        if self.token is not None:
            if _is_secret(self.token, scheme, credentials):
                return None
            # Basic is how a browser can ask for the token: it goes in the password box.
            challenge = {"WWW-Authenticate": 'Basic realm="rollwatch: the token is the password", charset="UTF-8"'}
            return web.Response(status=401, text=_HOW_TO_READ, headers=challenge)
        # A web page can point its own name at loopback, and would then be allowed to read our answers.
        if self.is_open or request.path == "/metrics" or _is_loopback(_host_of(request)):
            return None
        return web.Response(status=403, text="use localhost in the URL, or set a token\n")


def _host_of(request: web.Request) -> str:
    with suppress(ValueError):
        return urlsplit("//" + request.headers.get("Host", "localhost")).hostname or ""
    return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_secret(secret: str, scheme: str, credentials: str) -> bool:
    """Clients send a letter beyond ASCII as UTF-8, as Latin-1 or percent-encoded."""
    given = credentials.strip().encode(errors="surrogateescape")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2].strip()
    readings = given, given.decode("latin-1").encode(), unquote_to_bytes(given)
    return any(hmac.compare_digest(reading, os.fsencode(secret)) for reading in readings)

"""Who may read, and who may make a change.

Other people share a cluster node's loopback. With no token, reading is for the daemon's own user, root and whoever has
its secret. A change always needs a secret, and a header that only our own page can add: any other page can make the
owner's browser send a request, and the browser would add a remembered password to it.
"""

import asyncio
import base64
import hmac
import os
import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from aiohttp import web

from rollwatch.daemon.service import proof
from rollwatch.daemon.service.access import SECRET_REALM, TOKEN_REALM, Access, address_text, is_loopback, owner_of
from rollwatch.daemon.text import clean_text

_OWNERS_COMMANDS = {"/api/trigger": "trigger", "/api/reload": "reload"}
_HEALTH_ROUTES = ("/healthz", "/readyz")
_EMPTY_PAGE = "/"  # it holds no data, and has to load before it can send the secret that a link has after its #
_LINKED_PAGE = "/?link"  # the same, for a link that holds the token
_PAGE_HEADER = "X-Rollwatch-Page"  # another origin would need leave to send it, which we never give
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")
_ROOT_UID = 0
_LOOKUPS = 3  # a table that changes while it is read may leave a row out
_HOW_TO_GIVE_THE_TOKEN = (
    "A token is needed. In a browser, reload, leave the user name empty, and give the token as the password.\n"
    "A program sends it as `Authorization: Bearer TOKEN`.\n"
)
_HOW_TO_GET_THE_SECRET = (
    "This needs the daemon's secret. As the daemon's user or with sudo, run `{command}`, and open the link.\n"
    "The secret is what follows key= in it. A browser also takes it as the password, with no user name.\n"
    "A program sends it as `Authorization: Bearer SECRET`.\n"
)
_HOW_TO_CHANGE = "A change needs the daemon's secret. `rollwatch status --link` prints a link that holds it.\n"


class Guard:
    def __init__(self, access: Callable[[], Access], own_secret: str, state_dir: Path) -> None:
        self.control_key = secrets.token_urlsafe(24)
        self._access, self._own_secret, self._state_dir = access, own_secret, state_dir.absolute()
        # By the connection itself, since its addresses can be another user's as soon as it has closed.
        self._owners: WeakKeyDictionary[asyncio.BaseTransport, int | None] = WeakKeyDictionary()
        self._one_lookup = asyncio.Lock()  # a flood of connections must not take all the threads

    async def refusal(self, request: web.Request) -> web.Response | None:
        """The answer to a request that may not go on, or None if it may."""
        access = self._access()
        if request.path in _HEALTH_ROUTES or (_is_bearer(request) and _holds(request, self.control_key)):
            return None
        if command := _OWNERS_COMMANDS.get(request.path):  # a link is for sharing; its holder must not stop a run
            return web.Response(status=403, text=f"Use `rollwatch {command}`, as the daemon's user.\n")
        if request.method not in ("GET", "HEAD"):
            may_change = (_is_bearer(request) or _PAGE_HEADER in request.headers) and self.has_secret(request)
            return None if may_change else web.Response(status=403, text=_HOW_TO_CHANGE)
        if access.token is not None:
            may_read = self.has_secret(request) or request.path_qs == _LINKED_PAGE
            return None if may_read else _asking(_HOW_TO_GIVE_THE_TOKEN, TOKEN_REALM)
        if access.is_open or request.path == "/metrics":
            return None
        # A web page can point its own name at loopback, and would then be allowed to read our answers.
        if not is_loopback(_host_of(request)):
            return web.Response(status=403, text="use localhost in the URL, or set a token\n")
        is_public = request.path == _EMPTY_PAGE or not access.has_private_logs
        if is_public or _holds(request, self._own_secret) or await self._owner(request) in (os.geteuid(), _ROOT_UID):
            return None
        advice = _HOW_TO_GET_THE_SECRET.format(command=self.link_command(request))
        # The page sends a link's secret as a bearer, and can say more about a wrong one than a password box can.
        return _asking(advice, SECRET_REALM, "Bearer" if _is_bearer(request) else "Basic")

    def has_secret(self, request: web.Request) -> bool:
        """Whether the request gives what a change needs, as a bearer or as a browser's password."""
        return _holds(request, self._access().token or self._own_secret)

    def link_command(self, request: web.Request) -> str:
        """Return the command that prints this daemon's link."""
        access = self._access()
        address = address_text(request.get_extra_info("sockname", (access.host, access.port)))
        words = ["rollwatch", "status", "--link", "--url", address, "--state-dir", str(self._state_dir)]
        return clean_text(shlex.join(words))

    def proof_for(self, request: web.Request) -> dict[str, str]:
        """The header that answers a command's challenge, if the request has one."""
        challenge, listener = request.headers.get(proof.CHALLENGE_HEADER), request.get_extra_info("sockname")
        if not (challenge and listener):
            return {}
        return {proof.PROOF_HEADER: proof.prove(self._own_secret, challenge, listener[:2])}

    async def _owner(self, request: web.Request) -> int | None:
        """Return the user who asks, if the connection shows it. A proxy's user asks for someone else."""
        if (connection := request.transport) is None or any(name in request.headers for name in _PROXY_HEADERS):
            return None
        if connection not in self._owners:
            async with self._one_lookup:
                self._owners[connection] = await _look_up_owner(connection)
        return self._owners[connection]


async def _look_up_owner(connection: asyncio.BaseTransport) -> int | None:
    client, server = connection.get_extra_info("peername"), connection.get_extra_info("sockname")
    for _ in range(_LOOKUPS):
        if connection.is_closing() or not (client and server):
            break
        if (uid := await asyncio.to_thread(owner_of, client[:2], server[:2])) is not None:
            return uid
    return None


def _asking(text: str, realm: str, scheme: str = "Basic") -> web.Response:
    """A refusal that asks for a secret. Basic is how a browser can ask: the secret goes in the password box."""
    challenge = f'{scheme} realm="{realm}", charset="UTF-8"'
    return web.Response(status=401, text=text, headers={"WWW-Authenticate": challenge})


def _host_of(request: web.Request) -> str:
    with suppress(ValueError):
        return urlsplit("//" + request.headers.get("Host", "localhost")).hostname or ""
    return ""


def _is_bearer(request: web.Request) -> bool:
    return request.headers.get("Authorization", "").lower().startswith("bearer ")


def _holds(request: web.Request, secret: str) -> bool:
    """Whether the request gives this secret. A letter beyond ASCII comes as UTF-8."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    given = credentials.strip().encode(errors="surrogateescape")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2].strip()
    return bool(secret) and hmac.compare_digest(given, os.fsencode(secret))

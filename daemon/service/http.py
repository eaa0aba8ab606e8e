"""The read-only HTTP interface."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from aiohttp import BasicAuth, web

from rollwatch.daemon.config.credentials import read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Http
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.page_routes import PageRoutes, Studied
from rollwatch.daemon.service.queries import SeriesQuery
from rollwatch.exporters.prometheus import metrics
from rollwatch.exporters.views import to_json

_OPEN_ROUTES = ("/healthz", "/readyz")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Served(Studied, Protocol):
    async def series_json(self, name: str, query: SeriesQuery) -> bytes | None: ...
    async def scrape(self) -> bytes: ...
    async def dashboard_json(self) -> bytes: ...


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

    def refusal(self, request: web.Request) -> web.Response | None:
        if request.path in _OPEN_ROUTES:
            return None
        if self.token is not None:
            if hmac.compare_digest(_presented(request).encode(errors="replace"), self.token.encode()):
                return None
            # Basic is how a browser can ask for the token: it goes in the password box.
            return web.Response(
                status=401, text="a token is needed\n", headers={"WWW-Authenticate": 'Basic realm="rollwatch"'}
            )
        # A web page can point its own name at loopback, and would then be allowed to read our answers.
        if self.is_open or request.path == "/metrics" or _is_loopback(request.url.host or ""):
            return None
        return web.Response(status=403, text="use localhost in the URL, or set a token\n")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _presented(request: web.Request) -> str:
    header = request.headers.get("Authorization", "")
    scheme, _, token = header.partition(" ")
    try:
        return token.strip() if scheme.lower() == "bearer" else BasicAuth.decode(header).password
    except ValueError:
        return ""


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")


def make_app(served: Served, access: Callable[[], Access], faults: Faults) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse | None = access().refusal(request)
        try:
            response = await handler(request) if response is None else response
        except web.HTTPException:
            raise
        except UserError as error:
            response = web.Response(status=500, text=f"{error}\n")
        except Exception as error:
            faults.record("exporter", error)
            response = web.Response(status=500, text="internal error; see the daemon's log\n")
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        return response

    async def page(_: web.Request) -> web.Response:
        from rollwatch.exporters.web.page import live_page  # Jinja costs memory that most daemons never need

        return web.Response(text=live_page(), content_type="text/html")

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=await served.scrape(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def dashboard(_: web.Request) -> web.Response:
        return _json(await served.dashboard_json())

    async def runs(request: web.Request) -> web.Response:
        return _json(
            to_json({"runs": await served.runs(request.query.get("name"), detail=request.query.get("detail") == "1")})
        )

    async def series(request: web.Request) -> web.Response:
        try:
            name, query = request.query["name"], SeriesQuery.of(request.query.getall("key", ()), request.query)
        except KeyError:
            return web.Response(status=400, text="give a run's name, as in ?name=train\n")
        except ValueError as error:
            return web.Response(status=400, text=f"{error}\n")
        body = await served.series_json(name, query)
        return _json(body) if body else web.Response(status=404, text="no run has that name; /api/runs lists them\n")

    async def jobs(_: web.Request) -> web.Response:
        return _json(to_json({"jobs": served.job_views()}))

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        fault = served.why_not_ready()
        return web.Response(status=503 if fault else 200, text=f"{fault or 'ready'}\n")

    app = web.Application(middlewares=[guard])
    routes = {
        "/": page,
        "/metrics": scrape,
        "/dashboard.json": dashboard,
        "/api/runs": runs,
        "/api/series": series,
        "/api/jobs": jobs,
        "/healthz": health,
        "/readyz": ready,
        **PageRoutes(served).table(),
    }
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app

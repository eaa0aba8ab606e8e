"""The HTTP interface."""

from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from aiohttp import web

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.requests import TriggerRequest
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.api import Api, SeriesQuery
from rollwatch.daemon.service.changes import AckRequest, JobAckRequest, MuteRequest, ReloadRequest, Request
from rollwatch.daemon.service.guard import Guard
from rollwatch.daemon.service.page_routes import PageRoutes, json_response, no_such_run
from rollwatch.exporters.prometheus.metrics import CONTENT_TYPE
from rollwatch.exporters.views import to_json

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# A browser sends the password that it was given for /page/overview only to the routes beside that one.
_CHANGES: dict[str, type[Request]] = {
    "/api/ack": AckRequest,
    "/api/mute": MuteRequest,
    "/page/ack": AckRequest,
    "/page/ack-job": JobAckRequest,
    "/page/mute": MuteRequest,
    "/api/reload": ReloadRequest,
    "/api/trigger": TriggerRequest,
}
_WITHOUT_RUNS = ("/", "/healthz", "/readyz", "/metrics")  # the metrics say themselves that the daemon is not ready


async def _one_by_one(pieces: list[bytes], rest: AsyncIterator[bytes] | None = None) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
    if rest is not None:
        async for piece in rest:
            yield piece


def make_app(api: Api, guard: Guard, faults: Faults) -> web.Application:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response: web.StreamResponse | None = await guard.refusal(request)
            if response is None and request.path not in _WITHOUT_RUNS and not await api.is_restored():
                response = web.Response(status=503, text="The daemon is still restoring its state.\n")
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
        return web.Response(body=_one_by_one(await api.scrape()), headers={"Content-Type": CONTENT_TYPE})

    async def dashboard(_: web.Request) -> web.Response:
        return json_response(await api.dashboard_json())

    async def runs(request: web.Request) -> web.Response:
        pieces = await api.runs_json(request.query.get("name"), detail=request.query.get("detail") == "1")
        return json_response(_one_by_one(pieces))

    async def change(request: web.Request) -> web.Response:
        body = await request.read()
        try:
            return json_response(to_json(await api.grant(msgspec.json.decode(body, type=_CHANGES[request.path]))))
        except (msgspec.DecodeError, UnicodeDecodeError, UserError) as error:
            return web.Response(status=400, text=f"{error}\n")

    async def series(request: web.Request) -> web.Response:
        try:
            name, query = request.query["name"], SeriesQuery.of(request.query.getall("key", ()), request.query)
        except KeyError:
            return web.Response(status=400, text="give a run's name, as in ?name=train\n")
        except ValueError as error:
            return web.Response(status=400, text=f"{error}\n")
        if (pieces := api.series_json(name, query)) is None:
            return no_such_run()
        return json_response(
            _one_by_one([await anext(pieces)], pieces)
        )  # a damaged history is met before the status is sent

    async def jobs(_: web.Request) -> web.Response:
        return json_response(to_json({"jobs": api.job_views()}))

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n", headers=guard.proof_for(request))

    async def ready(_: web.Request) -> web.Response:
        fault = api.why_not_ready()
        return web.Response(status=503 if fault else 200, text=f"{fault or 'ready'}\n")

    app = web.Application(middlewares=[guarded])
    routes = {
        "/": page,
        "/metrics": scrape,
        "/dashboard.json": dashboard,
        "/api/runs": runs,
        "/api/series": series,
        "/api/jobs": jobs,
        "/healthz": health,
        "/readyz": ready,
        **PageRoutes(api, guard).table(),
    }
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    app.add_routes(web.post(path, change) for path in _CHANGES)
    return app

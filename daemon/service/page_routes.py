"""The routes that the page reads, and the summary and comparison of live runs."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import TYPE_CHECKING, Annotated

from aiohttp import web
from msgspec import Meta, Struct, ValidationError, convert

from rollwatch.daemon.jobs.supervisor import MAX_STORED_OUTPUT_CHARS
from rollwatch.daemon.service.api import Api
from rollwatch.daemon.service.guard import Guard
from rollwatch.exporters.cards import cards_of
from rollwatch.exporters.views import MOST_COMPARED, to_json
from rollwatch.processors.answers.browse import LAST_STEP, Order, Query, find_groups
from rollwatch.processors.snapshot import RunSnapshot

# Whatever reads a history needs numpy, which costs memory that many daemons never need. It is imported on first use.
if TYPE_CHECKING:
    from rollwatch.processors.history.compare import Profile
    from rollwatch.processors.history.summary import Outcome

_GROUPS_A_PAGE = 10


class _SamplesQuery(Struct):
    name: str
    first: int = 0
    last: int = LAST_STEP
    search: Annotated[str, Meta(max_length=200)] = ""
    validation: bool = False
    attempt: int | None = None
    order: Order = "last"
    skip: Annotated[int, Meta(ge=0, le=1000)] = 0


class PageRoutes:
    def __init__(self, api: Api, guard: Guard) -> None:
        self._api, self._guard = api, guard
        self._outcomes: dict[Hashable, Outcome] = {}

    def table(self) -> dict[str, Callable[[web.Request], Awaitable[web.Response]]]:
        return {
            "/page/overview": self._overview,
            "/page/run": self._run,
            "/page/samples": self._samples,
            "/page/sweep": self._sweep,
            "/page/compare": self._compare_with_bands,
            "/api/summary": self._summary,
            "/api/compare": self._compare,
        }

    async def _overview(self, request: web.Request) -> web.Response:
        from rollwatch.exporters.web.documents import Overview, shown_jobs

        api, runs, now = self._api, await self._api.runs(), time.time()
        jobs = shown_jobs(api.job_views(), runs, api.is_acknowledged, MAX_STORED_OUTPUT_CHARS, now)
        command = None if self._guard.has_secret(request) else self._guard.link_command(request)
        return _json(Overview(now, cards_of(runs, now), jobs, api.watching(), api.why_not_ready(), command))

    async def _run(self, request: web.Request) -> web.Response:
        from rollwatch.exporters.web.documents import run_page

        page = await self._api.study(request.query.get("name", ""), lambda past: run_page(past, time.time()))
        return _json(page) if page else no_such_run()

    async def _samples(self, request: web.Request) -> web.Response:
        try:
            asked = convert(dict(request.query), _SamplesQuery, strict=False)
        except ValidationError as error:
            return web.Response(status=400, text=f"{error}\n")
        steps = range(asked.first, asked.last + 1) if asked.first or asked.last < LAST_STEP else None
        query = Query(steps, asked.search, asked.validation, asked.order, asked.skip, _GROUPS_A_PAGE, asked.attempt)
        found = await self._api.study(asked.name, lambda past: find_groups(past.history, query))
        return no_such_run() if found is None else _json(found)

    async def _sweep(self, _: web.Request) -> web.Response:
        from rollwatch.exporters.sweep import sweep_table

        return _json(sweep_table(await self._current_outcomes()))

    async def _summary(self, _: web.Request) -> web.Response:
        return _json({"runs": await self._current_outcomes()})

    async def _current_outcomes(self) -> list["Outcome"]:
        """Return each run's outcome. Most runs of a sweep have ended, and their histories are read only once."""
        from rollwatch.processors.history.summary import outcome_of

        current = {}
        for run in await self._api.runs():
            version = _version(run)
            if outcome := self._outcomes.get(version) or await self._api.study(run.name, outcome_of):
                current[version] = outcome
        self._outcomes = current
        return list(current.values())

    async def _compare(self, request: web.Request) -> web.Response:
        from rollwatch.processors.history.groups import compare_runs

        return await self._compared(request, compare_runs)

    async def _compare_with_bands(self, request: web.Request) -> web.Response:
        from rollwatch.exporters.web.documents import seeds_of
        from rollwatch.processors.history.compare import compare

        return await self._compared(
            request, lambda runs: {"runs": [compare(runs[0], one) for one in runs], "seeds": seeds_of(runs)}
        )

    async def _compared(self, request: web.Request, judge: Callable[[list["Profile"]], object]) -> web.Response:
        from rollwatch.processors.history.compare import Profile

        names = list(dict.fromkeys(request.query.getall("name", ())))
        if not 2 <= len(names) <= MOST_COMPARED:
            return web.Response(status=400, text=f"give from 2 to {MOST_COMPARED} runs, as in ?name=base&name=new\n")
        profiles = [profile for name in names if (profile := await self._api.study(name, Profile.of))]
        return _json(await asyncio.to_thread(judge, profiles)) if len(profiles) == len(names) else no_such_run()


def _version(run: RunSnapshot) -> Hashable:
    progress = run.train_records, run.validation_records, run.step, run.totals.get("reward_batches")
    incidents = tuple((one.revision, one.ending) for one in run.incidents)
    return run.name, run.state, run.verdict, progress, incidents, run.resume_from


def json_response(body: bytes | AsyncIterator[bytes]) -> web.Response:
    return web.Response(body=body, content_type="application/json")


def _json(document: object) -> web.Response:
    return json_response(to_json(document))


def no_such_run() -> web.Response:
    return web.Response(status=404, text="no run has that name; /api/runs lists them\n")

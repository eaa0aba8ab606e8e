"""A daemon that has just started never passes off what it knew, or has yet to find, as good news."""

import asyncio
import os
import time
from unittest.mock import patch

from aiohttp.test_utils import TestClient, TestServer

from rollwatch.daemon.service import api
from rollwatch.daemon.service.guard import Guard
from rollwatch.daemon.service.http import make_app
from tests.support.in_process import driven
from tests.support.logs import FINISHED, TRACEBACK, append, trl


def test_an_ended_run_is_not_ok_until_its_log_has_been_looked_at_again(tmp_path):
    async def scenario():
        async with driven(tmp_path / "state", log) as daemon:
            assert [run.health for run in await daemon.settle()] == ["ok"]
            await daemon.parts.store.commit()
        async with driven(tmp_path / "state", log) as daemon:
            assert [run.health for run in daemon.runs()] == ["unknown"]
            await daemon.registry.context.poller.sweep(lambda: 0)
            assert [run.health for run in daemon.runs()] == ["ok"]
        append(log, trl(1, 9) + TRACEBACK)
        async with driven(tmp_path / "state", log) as daemon:
            await daemon.registry.context.poller.sweep(lambda: 0)
            assert [(run.state, run.health) for run in daemon.runs()] == [("finished", "unknown")]
            assert [run.health for run in await daemon.settle()] == ["critical"]

    append(log := tmp_path / "train.log", trl(1, 30) + FINISHED)
    os.utime(log, (time.time() - 10,) * 2)
    asyncio.run(scenario())


def test_runs_are_not_listed_until_they_are_restored(tmp_path):
    async def scenario():
        async with driven(tmp_path / "state", tmp_path) as daemon:
            parts = daemon.parts
            app = make_app(api.Api(parts), Guard(lambda: parts.settings.access, "s", tmp_path), parts.faults)
            async with TestClient(TestServer(app)) as client:
                with patch.object(api, "_RESTORING_SECONDS", 0):
                    paths = "/api/runs", "/page/overview", "/dashboard.json", "/healthz"
                    assert [(await client.get(path)).status for path in paths] == [503, 503, 503, 200]
                waiting = asyncio.ensure_future(client.get("/api/runs"))
                await daemon.settle()
                parts.restored.set()
                assert [run["name"] for run in (await (await waiting).json())["runs"]] == ["train"]

    append(tmp_path / "train.log", trl(1, 30))
    asyncio.run(scenario())


def test_a_source_whose_files_have_not_all_been_looked_at_is_a_problem(tmp_path):
    async def scenario():
        with patch("rollwatch.daemon.service.searches._SECONDS_A_SCAN", -1):
            async with driven(tmp_path / "state", tmp_path) as daemon:
                assert api.Api(daemon.parts).watching().problems == [f"{tmp_path} is still being searched."]

    append(tmp_path / "train.log", trl(1, 30))
    asyncio.run(scenario())


def test_a_run_that_a_bug_keeps_out_of_the_list_is_named(tmp_path):
    async def scenario():
        async with driven(tmp_path / "state", tmp_path) as daemon:
            await daemon.settle()
            served = api.Api(daemon.parts)
            with patch.object(daemon.registry.named("train"), "snapshot", side_effect=KeyError):
                assert await served.runs() == []
            assert "train cannot be shown" in served.watching().problems[0]
            assert (len(await served.runs()), served.watching().problems) == (1, [])
            daemon.parts.faults.counts.clear()

    append(tmp_path / "train.log", trl(1, 30))
    asyncio.run(scenario())

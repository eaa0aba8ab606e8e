"""The daemon's real parts and store inside the test's own loop, which decides when they commit and when they die."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, closing, suppress
from unittest.mock import patch

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.service.parts import Parts, ResolvedConfig
from rollwatch.daemon.store.database import FILE_NAME, Database
from rollwatch.daemon.store.store import Store
from tests.support.processes import PATIENCE_SECONDS

_LONG_ENOUGH_FOR_A_VERDICT = 200.0  # on an error, and too short for a stall


class _OverError(Exception):
    pass


class Driven:
    def __init__(self, parts):
        self.parts, self.registry = parts, parts.registry

    def runs(self):
        return [run.snapshot() for run in self.registry.visible()]

    async def look(self, turns):
        """Scan for logs and poll them, and then let the daemon work for so many turns of the loop."""
        await self.parts.searches.configure(self.registry.config.sources)
        for reader in self.registry._readers.values():
            reader.nudge()
        for _ in range(turns):
            await asyncio.sleep(0)

    async def settle(self):
        """Let everything be read, grouped and judged, as after some quiet minutes, and return the runs."""
        await self.look(0)
        await self._until_idle()
        with patch("time.time", lambda real=time.time: real() + _LONG_ENOUGH_FOR_A_VERDICT):
            for _ in range(4):
                self.registry.tick(time.time())
                await self._until_idle()
            return self.runs()

    async def _until_idle(self):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while any(one._task for one in self.registry._readers.values()) or not all(
                run.is_caught_up and run.is_grouped for run in self.registry.runs.values()
            ):
                self.registry._is_urgent.set()
                await asyncio.sleep(0.002)


@asynccontextmanager
async def driven(state_dir, *sources):
    """When it ends, the state is left as `kill -9` would leave it: with what was committed, and no more."""
    settings = ResolvedConfig.of(Config(sources=tuple(map(str, sources))))
    with closing(sqlite3.connect(":memory:")) as committed:
        with closing(Store(Database(state_dir))) as store:
            try:
                async with asyncio.TaskGroup() as tasks:
                    parts = Parts(settings, store, state_dir, tasks)
                    await parts.configure(settings)
                    tasks.create_task(_regroup(parts.registry))
                    yield Driven(parts)
                    with closing(sqlite3.connect(state_dir / FILE_NAME)) as database:
                        database.backup(committed)
                    parts.is_stopping = True
                    raise _OverError
            except* _OverError:
                pass
            finally:
                with suppress(NameError):
                    await parts.close()
        assert not any(parts.faults.counts.values())
        with closing(sqlite3.connect(state_dir / FILE_NAME)) as database:
            committed.backup(database)


async def _regroup(registry):
    while True:
        await registry.regroup_when_due()

"""How reading and committing share the process, against the real store."""

import asyncio
import threading
from contextlib import closing, suppress

import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.context import Context
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store
from tests.support.logs import verl

RECORDS = 50


class HeldDatabase(Database):
    def __init__(self, folder):
        super().__init__(folder)
        self.released = threading.Event()

    def commit(self, changes):
        self.released.wait()
        super().commit(changes)


async def until_caught_up(run):
    while not run.is_caught_up:
        await asyncio.sleep(0.01)


async def records_during_and_after_a_commit(folder, held_seconds):
    """The commit is held for that long, or until the backlog has been read."""
    (log := folder / "job.log").write_text("".join(verl(step) for step in range(1, RECORDS + 1)))
    with closing(Store(database := HeldDatabase(folder / "state"))) as store:
        registry = Registry(Context(Config(), store, Faults()))
        store.put("setting", "note", 1)
        commit = asyncio.create_task(store.commit())
        await asyncio.sleep(0)
        registry.adopt([Found(StreamId(str(log)), str(log), str(log), 0.0, is_backlog=True)])
        (run,) = registry.runs.values()
        with suppress(TimeoutError):
            await asyncio.wait_for(until_caught_up(run), held_seconds)
        during = run.life.records
        database.released.set()
        await asyncio.gather(commit, until_caught_up(run))
        await registry.close()
        return during, run.life.records


@pytest.mark.parametrize(
    ("patience_seconds", "held_seconds", "read_meanwhile"),
    [pytest.param(600, 0.3, 0, id="a slow commit"), pytest.param(0.01, 60, RECORDS, id="a commit that hangs")],
)
def test_a_backlog_waits_for_a_commit_but_not_for_ever(
    tmp_path, monkeypatch, patience_seconds, held_seconds, read_meanwhile
):
    monkeypatch.setattr("rollwatch.daemon.store.store._PATIENCE_SECONDS", patience_seconds)
    assert asyncio.run(records_during_and_after_a_commit(tmp_path, held_seconds)) == (read_meanwhile, RECORDS)

"""New logs that are adopted while a search of the old ones is under way."""

import asyncio
from contextlib import closing

import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.service.grouping import Grouping
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store
from tests.support.logs import TRACEBACK, verl

LOGS = {
    "train.log": "".join(map(verl, range(1, 26))) + TRACEBACK,
    "train_resume.log": "".join(map(verl, range(21, 41))),
}


def written(folder, name):
    (log := folder / name).write_text(LOGS[name])
    return [Found(path=str(log), source=str(log), pattern=str(folder), modified=log.stat().st_mtime, is_backlog=False)]


async def runs_after_a_stale_search(folder, first, second):
    with closing(Store(Database(folder / "state"))) as store:
        grouping = Grouping(fleet := Fleet(Surroundings(Config(), store, Faults(), lambda _: None)))
        await grouping.adopt(written(folder, first))
        await fleet.until_caught_up(60)
        async with fleet.changing:  # they get the lock in this order, after the search has seen only the first log
            both = asyncio.gather(grouping.adopt(written(folder, second)), grouping.settle())
            await asyncio.sleep(0)
            await grouping._search
        await both
        runs = {run.name: len(run.header.streams) for run in fleet.runs.values()}
        await fleet.close()
        return runs


@pytest.mark.parametrize("order", [list(LOGS), list(LOGS)[::-1]])
def test_a_stale_search_does_not_part_logs_that_were_joined_meanwhile(tmp_path, order):
    assert asyncio.run(runs_after_a_stale_search(tmp_path, *order)) == {"train": 2}

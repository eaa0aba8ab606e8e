"""A crash at any point between commits, against the real store."""

import asyncio
import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.service.watched import WatchedRun
from rollwatch.daemon.sources.file import Follower
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.schema import RunHeader, StoredStream
from rollwatch.daemon.store.store import Store
from rollwatch.processors.history.steps import each_step
from tests.support.consoles import one_stream
from tests.support.logs import TRACEBACK, verl

RUNS = {
    "a Trainer": {
        "job.out": one_stream("out", 1, 24, 60, 2) + one_stream("out", 21, 60, 60, 2),
        "job.err": one_stream("err", 1, 24, 60, 2) + "\n" + TRACEBACK + one_stream("err", 21, 60, 60, 2),
    },
    "ranks": {f"rank{rank}.log": "".join(verl(step, mine=step + rank) for step in range(1, 60)) for rank in (0, 1)},
}


async def watch(folder, logs, moves):
    """Read a little at a time. After each round the next move says whether to commit, to crash or to go on."""
    moves, is_saved = iter(moves), False
    while True:
        with closing(Store(Database(folder))) as store:
            around = Surroundings(Config(), store, Faults(), lambda _: None)
            streams = [StoredStream(path=bytes(log), source=log.name, pattern=b"") for log in logs]
            header = RunHeader(id="run", name="run", streams=streams, active_at=0)
            run = await WatchedRun.resume("run", header, around) if is_saved else WatchedRun.begin(header, around)
            followers = [Follower(str(log), one.cursor) for log, one in zip(logs, run.header.streams, strict=True)]
            while not run.is_caught_up and (move := next(moves, "go on")) != "crash":
                run.take({number: followers[number].poll(700, 1.0) for number in run.pipeline.wanted()}, 1.0)
                if move == "commit":
                    await store.commit()
                    is_saved = True
            for follower in followers:
                follower.close()
            if run.is_caught_up:
                assert not any(around.faults.counts.values())
                return await store.read_history("run", lambda history: list(each_step(history))), run.snapshot()


@settings(max_examples=40)
@given(st.sampled_from(list(RUNS)), st.lists(st.sampled_from(["commit", "commit", "crash", "go on"]), max_size=40))
def test_the_history_after_crashes_equals_an_unbroken_runs(name, moves):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        logs = [folder / file for file in RUNS[name]]
        for log in logs:
            log.write_text(RUNS[name][log.name])
        steps, run = asyncio.run(watch(folder / "unbroken", logs, []))
        assert asyncio.run(watch(folder / "broken", logs, moves)) == (steps, run)
        assert len(steps) == run.train_records == {"a Trainer": 32, "ranks": 59}[name]

"""A kill at any point between commits, against the real store."""

import asyncio
import random
import time

import pytest

from rollwatch.processors.history.entries import each_step
from tests.support.consoles import one_stream
from tests.support.folders import void_caches, write
from tests.support.in_process import driven
from tests.support.logs import TRACEBACK, verl

RUNS = {
    "a Trainer": {
        "job.out": one_stream("out", 1, 24, 60, 2) + one_stream("out", 21, 60, 60, 2),
        "job.err": one_stream("err", 1, 24, 60, 2) + "\n" + TRACEBACK + one_stream("err", 21, 60, 60, 2),
    },
    "ranks": {f"rank{rank}.log": "".join(verl(step, mine=step + rank) for step in range(1, 60)) for rank in (0, 1)},
}


async def outcome(folder, state_dir):
    async with driven(state_dir, folder) as daemon:
        (snapshot,), (key,) = await daemon.settle(), daemon.registry.runs
        steps = await daemon.parts.store.read_history(key, lambda history: list(each_step(history)))
        return steps, snapshot.train_records, snapshot.attempts, snapshot.state, snapshot.signals


async def kill_a_few_times(pick, folder, state_dir):
    for _ in range(4):
        async with driven(state_dir, folder) as daemon:
            for _ in range(pick.randrange(6)):
                await asyncio.sleep(pick.random() / 200)
                await daemon.parts.store.commit()
            await asyncio.sleep(pick.random() / 200)
        if pick.random() < 0.3:
            void_caches(state_dir)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", RUNS)
def test_the_history_after_kills_equals_an_unbroken_runs(tmp_path, monkeypatch, name, seed):
    monkeypatch.setattr("rollwatch.daemon.service.context._CHUNK_BYTES", (700, 700))
    for file, text in RUNS[name].items():
        write(folder := tmp_path / "logs", file, text)
    asyncio.run(kill_a_few_times(random.Random(seed), folder, tmp_path / "broken"))
    unbroken = asyncio.run(outcome(folder, tmp_path / "unbroken"))
    assert asyncio.run(outcome(folder, tmp_path / "broken")) == unbroken
    assert len(unbroken[0]) == unbroken[1] == {"a Trainer": 32, "ranks": 59}[name]


def test_work_that_comes_up_while_the_daemon_stops_is_left_for_the_next_start(tmp_path):
    begun = []

    async def begin(name):
        begun.append(name)

    async def stop_between_two():
        async with driven(tmp_path / "state") as daemon:
            daemon.parts._spawn(begin("before"))
            await daemon.look(2)
        daemon.parts._spawn(begin("after"))
        await asyncio.sleep(0)

    asyncio.run(stop_between_two())
    assert begun == ["before"]


@pytest.mark.parametrize("what_is_left", [None, "", verl(1)])
def test_a_run_whose_log_is_no_longer_whole_is_not_read_again(tmp_path, what_is_left):
    async def ask_for_rereading():
        async with driven(tmp_path / "state", tmp_path / "logs") as daemon:
            await daemon.settle()
            await daemon.parts.store.commit()
        log.unlink() if what_is_left is None else log.write_text(what_is_left)
        void_caches(tmp_path / "state")
        async with driven(tmp_path / "state", tmp_path / "logs") as daemon:
            for run in daemon.registry.runs.values():
                run.speaker.revise(wants_rereading=True)
            return await daemon.settle()

    write(tmp_path, "logs/train.log", "".join(map(verl, range(1, 31))))
    log = tmp_path / "logs/train.log"
    (run,) = asyncio.run(ask_for_rereading())
    assert run.train_records >= 30


def test_only_new_records_call_for_a_routine_regrouping(tmp_path):
    async def is_due_before_and_after_a_record():
        async with driven(tmp_path / "state", tmp_path / "logs") as daemon:
            await daemon.settle()
            daemon.registry._regroup([])
            daemon.registry.tick(time.time())
            before = daemon.registry._has_unseen_records
            with log.open("a") as file:
                file.write(verl(31))
            await daemon.registry.read_to_the_end(*daemon.registry.visible())
            return before, daemon.registry._has_unseen_records

    (log := tmp_path / "logs" / "train.log").parent.mkdir()
    log.write_text("".join(map(verl, range(1, 31))))
    assert asyncio.run(is_due_before_and_after_a_record()) == (False, True)

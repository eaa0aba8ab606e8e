"""Files that give all their records at once are parsed off the loop, and judged piece by piece."""

import asyncio
import json
import os
import random
import threading

import pyarrow
import pytest
from pyarrow import parquet

from rollwatch.daemon.runs.ingest import Ingest
from rollwatch.daemon.runs.pipeline import Pipeline
from rollwatch.daemon.sources.framing import MAX_DOCUMENT_BYTES
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.processors.assembly.batching import PIECE_VALUES, values_in
from tests.daemon.service.test_recovery import kill_a_few_times, outcome
from tests.support.in_process import driven

STEPS = [{"step": step, "loss": step % 7 / 8 + 1, "reward": step % 5 / 8} for step in range(1, 6001)]
PADDING = "." * 200  # so that few steps span several chunks


def notebook(path):
    lines = [json.dumps(one) + " " * 200 + "\n" for one in STEPS]
    path.write_text(json.dumps({"cells": [{"outputs": [{"text": lines}]}], "nbformat": 4}, indent=1) + "\n")


def curves(path):
    """With no newline at its end, it is given up when it pauses."""
    path.write_text(json.dumps({key: [one[key] for one in STEPS] for key in STEPS[0]}, indent=30))


def one_line(path):
    path.write_text(json.dumps({"log_history": [one | {"note": PADDING} for one in STEPS]}) + "\n")


def newest_first(path):
    rows = (f"{one['step']},{one['loss']},{one['reward']},{PADDING}\n" for one in reversed(STEPS))
    path.write_text("step,loss,reward,note\n" + "".join(rows))


def completions(path):
    rows = [{"step": 1 + n // 4, "prompt": "a", "completion": "b", "reward": n % 2} for n in range(2000)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)


FILES = {
    "a.ipynb": (notebook, len(STEPS)),
    "metrics.json": (curves, len(STEPS)),
    "trainer_state.json": (one_line, len(STEPS)),
    "metrics.csv": (newest_first, len(STEPS)),
    "a.parquet": (completions, 500),
}


@pytest.fixture
def work_on_the_loop(monkeypatch):
    """The number of values in each thing that the loop parses or judges in one go."""
    sizes = []

    def watch(kind, method, items_of):
        real = getattr(kind, method)

        def watched(self, *arguments, **options):
            arguments = [list(arguments[0])] if kind is Pipeline else arguments
            result = real(self, *arguments, **options)
            if threading.current_thread() is threading.main_thread():
                sizes.append(sum(map(values_in, items_of(arguments, result))))
            return result

        monkeypatch.setattr(kind, method, watched)

    watch(Ingest, "take", lambda _, items: items)
    watch(Ingest, "pause", lambda _, items: items)
    watch(Pipeline, "feed", lambda arguments, _: [item for read in arguments[0] for item in read.items])
    return sizes


async def settled(path, state_dir):
    async with driven(state_dir, path) as daemon:
        return await daemon.settle()


@pytest.mark.parametrize("name", FILES)
def test_the_loop_is_never_given_a_whole_big_file(tmp_path, name, work_on_the_loop):
    write, records = FILES[name]
    write(tmp_path / name)
    (run,) = asyncio.run(settled(tmp_path / name, tmp_path / "state"))
    assert (run.train_records, run.attempts) == (records, 1)
    assert max(work_on_the_loop) < 1.1 * PIECE_VALUES < sum(work_on_the_loop) / 2


@pytest.mark.parametrize("name", ["a.ipynb", "metrics.csv"])
def test_a_kill_while_a_thread_parses_loses_and_doubles_nothing(tmp_path, name):
    FILES[name][0](path := tmp_path / name)
    asyncio.run(kill_a_few_times(random.Random(0), path, tmp_path / "killed"))
    assert asyncio.run(outcome(path, tmp_path / "killed")) == asyncio.run(outcome(path, tmp_path / "unbroken"))


def test_a_table_beyond_its_own_limit_is_still_offered_so_that_it_is_counted(tmp_path):
    paths = [tmp_path / f"generations_{step}_82d7999db8811fce7afa.table.json" for step in range(1, 5)]
    for path, size_bytes in zip(paths, (1, 2, MAX_DOCUMENT_BYTES + 1, MAX_DOCUMENT_BYTES + 2), strict=True):
        path.touch(), os.truncate(path, size_bytes)
    assert StreamId(str(tmp_path), "tables").files() == [str(paths[1]), str(paths[3])]


def test_a_table_of_answers_beyond_the_limit_of_a_line_is_read(tmp_path):
    rows = [[step, "a", "\\boxed{" + "b " * 2**19, 1] for step in range(9)]
    table = {"columns": ["step", "input_1", "output_1", "score_1"], "data": rows}
    (tmp_path / "val").mkdir()
    (tmp_path / "val/generations_9_82d7999db8811fce7afa.table.json").write_text(json.dumps(table))
    (run,) = asyncio.run(settled(tmp_path / "val", tmp_path / "state"))
    assert run.answers.validation_samples == len(rows)

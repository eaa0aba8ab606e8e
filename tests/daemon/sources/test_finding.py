import asyncio
import threading
from pathlib import PurePath
from types import SimpleNamespace

import pytest

from rollwatch.daemon.runs.naming import folders_below, name_runs
from rollwatch.daemon.sources.discovery import find_logs
from rollwatch.daemon.sources.file import Follower
from rollwatch.daemon.sources.poller import BlockingPool, FileSource, Poller


@pytest.mark.parametrize(
    ("paths", "taken", "names"),
    [
        (["/x/train.log", "/x/eval.log.gz"], [], ["train", "eval"]),
        (["/x/a/train.log", "/x/b/train.log"], [], ["a/train", "b/train"]),
        (["/a/logs/train.log", "/b/logs/train.log"], [], ["a/logs/train", "b/logs/train"]),
        (["/x/job.out", "/x/job.err"], [], ["job.out", "job.err"]),
        (["/x/b/train.log"], ["train"], ["b/train"]),
        (["/x/caf\udce9.log", "/x/caf\udce8.log"], [], ["caf?-1", "caf?-2"]),
    ],
)
def test_runs_get_short_distinct_names(paths, taken, names):
    assert name_runs(list(map(PurePath, paths)), taken) == names


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("/x[1]/runs/a/train.log", "train"),
        ("/x[[]1]/runs/a/*.log", "train"),
        ("/x[1]/runs", "a/train"),
        ("/x[[]1]/runs/*/train.log", "a/train"),
        ("/x[[]1]/**/*.log", "runs/a/train"),
    ],
)
def test_a_lone_run_keeps_the_folders_that_its_source_leaves_open(source, name):
    path = PurePath("/x[1]/runs/a/train.log")
    assert name_runs([path], kept_folders={path: folders_below(source, str(path))}) == [name]


def test_a_folder_gives_its_logs_and_not_their_copies(tmp_path):
    logs = ["a.log", "deep/slurm-7.out", "deep/logging.jsonl", "checkpoint-5/trainer_state.json", "wandb/x/run-1.wandb"]
    others = ["a.log.1", "a.log.2.gz", "wandb/x/output.log", "checkpoint-5/notes.txt", "model.bin", "merges.txt"]
    for name in logs + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert sorted(find_logs(str(tmp_path))) == sorted(str(tmp_path / name) for name in logs)
    assert list(find_logs(f"{tmp_path}/a.log*")) == [str(tmp_path / "a.log")]


def test_a_name_with_brackets_is_not_a_glob(tmp_path):
    (path := tmp_path / "run[1].log").touch()
    assert list(find_logs(str(path))) == [str(path)]


def test_files_that_hang_do_not_starve_another(tmp_path):
    never = threading.Event()

    class Hung(Follower):
        def _signature(self):
            never.wait()

    async def watch():
        poller = Poller(BlockingPool())
        (path := tmp_path / "good.log").write_text("hello\n")
        hung = [FileSource(Hung(f"/mount/{n}/train.log"), poller) for n in range(12)]
        for source in hung:
            source.follower._look_again_at = float("inf")
        good = FileSource(Follower(str(path)), poller)

        async def follow(source):
            news = asyncio.Event()
            poller.watch(source.follower, SimpleNamespace(is_resting=False, nudge=news.set))
            await news.wait()
            return await source.read(100)

        async def sweep():
            while True:
                await poller.sweep(lambda: 0.01)

        stuck = [asyncio.create_task(follow(source)) for source in hung[:2]]
        stuck += [asyncio.create_task(source.read(100)) for source in hung[2:]]
        reading, sweeping = asyncio.create_task(follow(good)), asyncio.create_task(sweep())
        while not reading.done():
            await asyncio.sleep(0.01)
            poller.pool.relieve()
        assert not any(task.done() for task in [*stuck, sweeping])
        return reading.result().block

    assert asyncio.run(asyncio.wait_for(watch(), 60)) == b"hello\n"

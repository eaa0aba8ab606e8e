"""However a file's bytes arrive, and whenever the daemon dies, each format gives the same records."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from rollwatch.daemon.sources.framing import LineSplitter
from tests.support import files
from tests.support.files import read, records, training
from tests.support.logs import Watch, append
from tests.support.processes import eventually, rollwatch

STEPS = 12
_SLIME = [
    row
    for step in range(1, STEPS + 1)
    for row in [(step // 2, {"rollout/raw_reward": step / 64})] * (step % 2) + [(step, {"train/loss": 0.5})]
]
_SAMPLES = [one for step in range(1, STEPS + 1) for one in files.samples(step)]
_LONG = "".join(f"{step},{key},{value}\n" for step, fields in training(STEPS) for key, value in fields.items())
WRITERS = {
    "tensorboard": lambda: files.event_file(training(STEPS, "train/")),
    "slime": lambda: files.event_file(_SLIME),
    "wandb": lambda: files.wandb_file(*(files.history(at, one | {"text": "x" * 5000}) for at, one in training(STEPS))),
    "table": lambda: files.table([(at, one | {"note": '"é,\n1,2"'}) for at, one in training(STEPS)]).encode("utf-16"),
    "long table": lambda: f"step,key,value\n{_LONG}".encode(),
    "notebook": lambda: files.notebook(
        [files.progress(training(4), 4)], [files.progress(training(STEPS - 4))]
    ).encode(),
    "json": lambda: json.dumps([{"step": at, **one} for at, one in training(STEPS)], indent=1).encode() + b"\n",
    "rollouts": lambda: files.json_lines(_SAMPLES).encode(),
    "parquet": lambda: files.parquet(_SAMPLES),
}


@cache
def written(name):
    return WRITERS[name]()


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=12)
@given(shares=st.lists(st.floats(0, 1), max_size=6), early=st.integers(0, 40))
def test_any_chunking_with_a_restart_at_each_cut_gives_the_same_records(name, shares, early):
    data = written(name)
    cuts = sorted([0, early, *(int(share * len(data)) for share in shares), len(data)])
    watch, splitter = Watch(), LineSplitter()
    for start, end in pairwise(cuts):
        files.give(watch.restart(), splitter.feed(data[start:end]))
        splitter = msgpack.decode(msgpack.encode(splitter), type=LineSplitter)
    files.give(watch, splitter.flush()).pause().pipeline.end()
    assert records(watch) == records(read(data))
    assert watch.run.train_records == STEPS


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(damage=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=4))
def test_damage_raises_nothing_and_invents_few_records(name, damage):
    data = bytearray(written(name))
    for share, length, noise in damage:
        at = int(share * len(data))
        data[at : at + length] = noise
    assert read(bytes(data)).run.train_records <= STEPS + 2 * len(damage)


def test_a_kill_in_the_middle_of_each_format_loses_and_doubles_nothing(tmp_path, start_daemon):
    paths = {name: tmp_path / f"run{number}" / f"{name}.log" for number, name in enumerate(WRITERS)}
    middles = {name: len(written(name)) * 3 // 5 for name in WRITERS}
    for name, path in paths.items():
        path.parent.mkdir()
        path.write_bytes(written(name)[: middles[name]])
    daemon = start_daemon(*paths.values())

    def has_read_them_all():
        have_news = [run["last_event_at"] != before.get(name) for name, run in daemon.runs().items()]
        return sum(have_news) == len(paths) and not daemon.metric("rollwatch_behind_bytes")

    before = {}
    eventually(has_read_them_all)
    before = {name: run["last_event_at"] for name, run in daemon.runs().items()}
    daemon.stop()  # so that the torn tails are surely saved
    daemon.start()
    for name, path in paths.items():
        append(path, written(name)[middles[name] : middles[name] + 99])
    eventually(has_read_them_all)
    daemon.kill()
    for name, path in paths.items():
        append(path, written(name)[middles[name] + 99 :])
    daemon.start()
    for run in json.loads(rollwatch("report", "--json", *paths.values()).stdout)["runs"]:
        live = daemon.read(run["name"], STEPS)
        facts = ("train_records", "attempts", "signals", "skipped")
        assert [live[fact] for fact in facts] == [run[fact] for fact in facts], run["name"]
    assert len(daemon.runs()) == len(paths)

"""Made-up projects of several runs, whose logs appear in any order and in pieces while the daemon is killed."""

import asyncio
import math
import os
import random
import time
from dataclasses import dataclass, field

import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.finding import find_streams
from rollwatch.daemon.runs.replay import Replayer
from tests.support.copies import console, events, rows, state, wandb
from tests.support.folders import write
from tests.support.in_process import driven
from tests.support.logs import TRACEBACK

SEEDS = int(os.environ.get("ROLLWATCH_TEST_PROJECTS", 30))
MONTH_SECONDS = 30 * 86400
LAST, ONSET, SAVE = 40, 31, 20


@dataclass
class MadeRun:
    fate: str
    logs: dict = field(default_factory=dict)
    age_seconds: int = 0


def with_steps(records):
    return console([(step, row | {"step": step}) for step, row in records]).replace("nan", "'nan'")


def make_run(pick, number, equal_until):
    run, name = MadeRun(pick.choice(["healthy", "healthy", "collapse", "nan", "crash"])), f"exp{'abc'[number]}"
    records = rows(1, LAST, number + 1, equal_until=equal_until, collapse=ONSET if run.fate == "collapse" else 10**6)
    for _, row in records[ONSET:] if run.fate == "nan" else ():
        row["loss"] = math.nan
    ending, text = TRACEBACK * (run.fate == "crash"), pick.choice([console, with_steps])
    saved = f"/ckpt/{name}/checkpoint-{10 * SAVE}"
    layouts = {
        "alone": {f"{name}.log": text(records) + ending},
        "LoRA": {f"lora_rank{[1, 16, 2][number]}.log": text(records) + ending},
        "pair": {f"slurm-{101 + number}.out": text(records), f"slurm-{101 + number}.err": "loading\n" + ending},
        "ranks": {f"{name}_rank0.log": text(records), f"{name}_rank1.log": text(records[:-1]) + ending},
        "resume": {
            f"slurm-{101 + number}.out": f"{with_steps(records[:SAVE])}Saving model checkpoint to {saved}\n",
            f"slurm-{111 + number}.out": f"Loading model from {saved}.\n{with_steps(records[SAVE:])}{ending}",
        },
        "no console": {f"{name}.log": ending} if ending else {},
    }
    run.logs = layouts[layout := pick.choice(list(layouts))]
    copies = {
        f"{name}/runs/Dec25_09-00-00_node0/events.out.tfevents.1798190000.node0.1.0": lambda: events(records),
        f"wandb/run-20261225_09000{number}-{name}/run-{name}.wandb": lambda: wandb(records),
        f"{name}/checkpoint-{10 * SAVE}/trainer_state.json": lambda: state(records[:SAVE]),
    }
    chosen = [
        path for place, path in enumerate(copies) if pick.random() < 0.4 or (layout == "no console" and not place)
    ]
    run.logs |= {path: copies[path]() for path in chosen}
    return run


def make_project(pick):
    equal_until = pick.choice([0, 1, 3])  # the first records of runs that share a seed
    runs = [make_run(pick, number, equal_until) for number in range(pick.choice([2, 3]))]
    if pick.random() < 0.5 and not any(path.startswith("expa/check") for path in runs[0].logs):
        last_month = rows(1, 90, 1, equal_until=equal_until)[:ONSET] + rows(ONSET + 1, 90, 9)
        runs.append(MadeRun("healthy", {"expa/checkpoint-900/trainer_state.json": state(last_month)}, MONTH_SECONDS))
    return runs


def writes_of(pick, runs):
    """Each log in one or two pieces, shuffled so that a log's own pieces keep their order."""
    pieces = {}
    for run in runs:
        for path, content in run.logs.items():
            data = content.encode() if isinstance(content, str) else content
            cut = len(data) if path.endswith(".json") else pick.randrange(len(data) + 1)
            pieces[path] = [(path, piece, run.age_seconds) for piece in (data[:cut], data[cut:]) if piece]
    turns = [path for path, its in pieces.items() for _ in its]
    pick.shuffle(turns)
    # A launch has ended before the one that resumes it begins.
    turns.sort(key=lambda path: path.startswith("slurm-11"))
    return [pieces[path].pop(0) for path in turns]


def owners(run, made, folder):
    def holds(one, source):
        return any(str(folder / path).startswith(source) for path in one.logs if ("checkpoint-" in path) == is_saves)

    found = set()
    for source in run.sources:
        is_saves = "checkpoint" in source or source.endswith(tuple(f"/exp{letter}" for letter in "abc"))
        found |= {number for number, one in enumerate(made) if holds(one, source.partition("*")[0])}
    return found


def verdicts(runs):
    def verdict(run):
        alerts = sorted((one.rule, one.severity, one.onset_step) for one in run.alerts if one.severity != "info")
        return run.train_records, run.attempts, run.step, run.state == "crashed", run.health, alerts

    return {" ".join(sorted(one.partition("project/")[2] for one in run.sources)): verdict(run) for run in runs}


async def watch(pick, folder, made, state_dir):
    writes = writes_of(pick, made)
    while True:
        async with driven(state_dir, folder) as daemon:
            while writes and pick.random() > 0.2:
                path, piece, age_seconds = writes.pop(0)
                write(folder, path, piece)
                os.utime(folder / path, (time.time() - age_seconds,) * 2)
                await daemon.look(pick.choice([0, 20, 2000]))
                if pick.random() < 0.5:
                    await daemon.parts.store.commit()
                assert all(len(owners(run, made, folder)) == 1 for run in daemon.runs())
            if not writes:
                return await daemon.settle()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_two_runs_are_joined_no_failure_is_hidden_and_the_daemon_equals_a_report(tmp_path, seed):
    made = make_project(pick := random.Random(seed))
    (folder := tmp_path / "project").mkdir()
    watched = asyncio.run(watch(pick, folder, made, tmp_path / "state"))
    replayed = Replayer(Config()).replay_all(find_streams([str(folder)], Config()))
    reported = [one.snapshot(detail=False) for one in replayed]
    assert not [run.sources for run in reported if len(owners(run, made, folder)) != 1]
    for number, one in enumerate(made):
        its = [run for run in reported if owners(run, made, folder) == {number}]
        assert max(run.train_records for run in its) == (90 if one.age_seconds else LAST)
        assert any(run.health == "critical" for run in its) == (one.fate != "healthy")
    assert verdicts(watched) == verdicts(reported)

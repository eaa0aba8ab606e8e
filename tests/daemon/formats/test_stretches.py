"""The short cut must give the batches that the same lines give when they are read one by one."""

import json
import random

import pytest

from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter, unfiltered
from rollwatch.processors.assembly.batching import batched, unbatched
from rollwatch.processors.assembly.items import Bar, Row, Rows
from tests.support.logs import TRACEBACK, bar, trl

WIPE = "\r" + " " * 40 + "\r"


def parsed(log, way=prefilter):
    return Parser(ParserState(at_start_of_file=False)).parse(way(log.replace("\r", "\n").encode()))


def with_bars(steps, every=1):
    return "".join(
        "".join(bar(done, 900) for done in range(step - every + 1, step + 1)) + WIPE + trl(step, step) + bar(step, 900)
        for step in steps
    )


def json_lines(steps, **more):
    return "".join(json.dumps({"step": step, "reward": step / 7} | more) + "\n" for step in steps)


def rows_and_their_bars(items):
    """Return every item but the bars that no row was drawn at, with no trace of how rows were batched."""
    said = []
    for item in unbatched(items):
        if isinstance(item, Row):
            said.append((item.format, {key: float(value) for key, value in item.fields.items()}))
        elif not isinstance(item, Bar):
            said.append(item)
        elif not said or not isinstance(said[-1], int) or item.done < said[-1]:
            said.append(item.done)
        else:
            said[-1] = item.done
    return said


@pytest.mark.parametrize(
    "log",
    [trl(1, 30), json_lines(range(30)), with_bars(range(1, 31)), with_bars(range(5, 155, 5), every=5)],
    ids=["dicts", "json", "bars", "sparse"],
)
def test_like_rows_are_read_as_one_batch(log):
    items = parsed("start\n" + log + "\n")
    (batch,) = (item for item in items if isinstance(item, Rows))
    assert batch.size >= 26
    assert rows_and_their_bars(items) == rows_and_their_bars(parsed("start\n" + log + "\n", unfiltered))


def test_whole_numbers_in_json_stay_whole():
    (batch,) = (item for item in parsed(json_lines(range(30))) if isinstance(item, Rows))
    assert {type(step) for step in batch.fields["step"]} == {int}


@pytest.mark.parametrize(
    "log",
    [
        "".join(json.dumps({"step": step, "reward": 1, "max_steps": 100 + step}) + "\n" for step in range(30)),
        json_lines(range(30), prompt=3),
        json_lines(range(30), tokens=2**70),
        trl(1, 1) * 30,
    ],
    ids=["a plan that changes", "samples", "huge numbers", "copies"],
)
def test_rows_whose_values_may_say_more_go_one_by_one(log):
    assert parsed(log) == parsed(log, unfiltered)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_interrupts_a_stretch_is_kept_in_its_place(seed):
    rng, log, step = random.Random(seed), "", 1
    for _ in range(6):
        steps = range(step, step := step + rng.choice([3, 8, 9, 20]))
        log += rng.choice([with_bars(steps), trl(steps[0], steps[-1]), json_lines(steps)])
        log += rng.choice(["", "\n", "\n{'eval_loss': 0.5}\n", "\n" + TRACEBACK, bar(0, 900), bar(3, 7), "\n{\n"])
    quick, plain = (batched(parsed(log + "\n", way)) for way in (prefilter, unfiltered))
    assert rows_and_their_bars(quick) == rows_and_their_bars(plain)


def test_colours_are_taken_out_wherever_they_fall():
    lines = [b"x" * (number % 700) + b"\n" for number in range(0, 9000, 37)]
    for gap in 1, 5, 40:
        coloured = (
            line if place % gap else b"\x1b[1;34m" + line[:-1] + b"\x1b[0m\n" for place, line in enumerate(lines)
        )
        assert prefilter(b"".join(coloured)).lines == lines

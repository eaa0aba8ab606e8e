"""A batch is judged exactly as its rows are one by one, and a calm band only ever saves time."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.store import stream_log
from rollwatch.exporters.views import to_json
from rollwatch.processors.assembly.items import Rows
from rollwatch.processors.incidents.bands import CalmBands
from rollwatch.processors.rules import RULES
from rollwatch.processors.signals import SIGNALS, Label, Signal, parse_name
from tests.support.consoles import WIPE, unbuffered
from tests.support.logs import Watch, bar, trl, verl

FAULTS = {
    "length": [1.0, 40.0, 512.0],
    "accuracy": [0.0, 0.2, float("nan"), None],
    "entropy": [5.0, 0.001],
    "kl": [500.0, float("inf")],
    "grad_norm": [0.0, 900.0, float("nan")],
    "truncated": [0.9],
    "tied": [1.0],
    "step_time": [90.0],
    "importance_ratio": [9.0],
}


def lines_of(seed):
    """A run with some faults that come and go, and with a bar, with its own steps, or with neither."""
    pick, changes = random.Random(seed), {"step_time": 3.0}
    for name in pick.sample(list(FAULTS), pick.randrange(4)):
        onset, bad, good = (
            pick.randrange(5, 200),
            pick.choice(FAULTS[name]),
            {"length": 300.0, "step_time": 3.0, "importance_ratio": 1.0}.get(name, 0.25),
        )
        steps = range(onset, onset + pick.choice([2, 9, 200]))
        changes[name] = lambda step, steps=steps, bad=bad, good=good: (
            bad if step in steps else good * random.Random(-step).uniform(0.9, 1.1)
        )
    style = pick.choice(["bar", "steps", "plain"])
    changes |= {"step": lambda step: step} if style == "steps" else {}
    for step in [*range(1, 260), *range(pick.choice([1, 150]), 200)]:
        line = trl(step, step, **changes)
        yield bar(step, 999) + WIPE + line + bar(step, 999) + "\r" if style == "bar" else line


def outcome(pieces):
    watch = Watch()
    for piece in pieces:
        watch.write(piece)
    return to_json([watch.end().run, list(watch.history.rows("records"))])


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_log_gives_the_same_whole_as_line_by_line_with_every_rule_looking_at_every_record(seed):
    lines = list(lines_of(seed))
    whole = outcome(["".join(lines)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CalmBands, "roused", lambda _: {f"{rule.name}/{rule.case}".rstrip("/") for rule in RULES})
        assert outcome(lines) == whole


@pytest.mark.parametrize(
    "log", [trl(1, 50), unbuffered(1, 50, 99), unbuffered(1, 250, 999, 5), "".join(map(verl, range(50)))]
)
def test_routine_rows_are_stored_as_one_batch(log):
    (batch,) = (item for item in stream_log.unpack(Watch(log).logs[0][0]) if isinstance(item, Rows))
    assert batch.size >= 45


def test_every_signal_that_a_rule_reads_is_in_the_table():
    assert {name.partition("{")[0] for rule in RULES for name in (*rule.needs, *rule.also_reads)} <= SIGNALS.keys()


def test_a_labelled_series_is_named_and_found_again(monkeypatch):
    phase, stage = Label("mode", is_in_path=True), Label("stage")
    monkeypatch.setitem(SIGNALS, "seconds", seconds := Signal("seconds", "", labels=(phase, stage)))
    names = [seconds.labelled(phase, "a/b"), seconds.labelled(stage, "x=}")]
    assert [(one.family, one.label, one.value) for one in map(parse_name, names)] == [
        ("seconds", "mode", "a/b"),
        ("seconds{stage}", "stage", "x=}"),
    ]

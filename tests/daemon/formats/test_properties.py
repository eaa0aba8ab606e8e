import json
import math
import re
from itertools import pairwise

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.cli.demo import toy_steps
from rollwatch.daemon.formats.prefilter import unfiltered
from rollwatch.exporters import dashboard
from rollwatch.exporters.views import to_json
from tests.support.logs import FINISHED, TRACEBACK, Watch, bar, events_of, items_of, trl, verl
from tests.support.trainers import SLIME, state_file

PIECES = [
    trl(1, 3),
    trl(4, 4, reward=None),
    verl(1) + verl(2, **{"val/n_rollouts": 4, "val/n_rollouts_w_reward": 2, "val/reward": 0.1}),
    SLIME,
    TRACEBACK,
    FINISHED,
    bar(0, 9) + bar(3, 9) + "\r" + " " * 40 + "\r",
    "".join(toy_steps(1)),
    state_file(2, indent=2) + "\n",
    '{"message": "reward_batch", "count": 4, "invalid_payloads": 1, "mean_reward": 0.5, "role": "center"}\n',
    '{"message": "eval_result", "role": "center", "label": "base", "score": 1}\n',
    "{'loss': 0.5, 'global_step/max_steps': '3/9'}\n",
    "Total training steps: 9\nSaving model checkpoint to out/checkpoint-5\n  Num Epochs = 2\n",
    "\x1b[1m其 é\x1b[0m\r\n",
]
ODD_VALUES = [
    "nan",
    "-inf",
    "1e999",
    "1e308",
    "-1e308",
    "0",
    "-1",
    "None",
    "True",
    "'x'",
    "[]",
    "{}",
    "9" * 30,
    '"\\ud800"',
    "",
    "1e-320",
]
logs = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


@settings(max_examples=150)
@given(logs, st.sampled_from(["utf-8", "utf-16", "utf-32"]), st.lists(st.floats(0, 1), max_size=12))
def test_any_chunking_gives_the_same_events(log, encoding, cuts):
    data = log.encode(encoding)
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    assert events_of(*(data[start:end] for start, end in pairwise(edges))) == events_of(data)


def test_one_byte_at_a_time_gives_the_same_events():
    data = "".join(PIECES).encode("utf-16")
    assert events_of(*(data[place : place + 1] for place in range(len(data)))) == events_of(data)


@st.composite
def damaged_logs(draw):
    """Real lines with odd values in place of numbers, and raw bytes spliced in."""
    parts = re.split(r"(-?\d+(?:\.\d+)?)", draw(logs))
    rng = draw(st.randoms(use_true_random=True))
    share = draw(st.sampled_from([0.02, 0.2, 0.6]))
    data = "".join(
        rng.choice(ODD_VALUES) if place % 2 and rng.random() < share else part for place, part in enumerate(parts)
    ).encode()
    splice = rng.randrange(len(data) + 1)
    return data[:splice] + draw(st.binary(max_size=20)) + data[splice:]


@settings(max_examples=300)
@given(damaged_logs() | st.binary(max_size=300))
def test_no_input_makes_anything_raise_or_spoils_the_state(data):
    waited = Watch().write(data * 2).wait(1e4).end()
    assert to_json(waited.run) == to_json(waited.restart().run)
    watch = Watch().write(data * 2).end()  # a replay has no clock, so no time passes here
    run, state = watch.run, watch.pipeline.state.run
    watch.restart(keeps_memory=False).pipeline.end()
    again = watch.run
    assert (again.totals, again.verdict, to_json(again.signals)) == (run.totals, run.verdict, to_json(run.signals))
    rows = dashboard.read_rows(watch.history, state.history.rows, math.inf)
    summary = dashboard.with_ends(dashboard.summary_entry(state), watch.history)
    assert len(msgspec.json.decode(to_json(rows))["steps"]) == summary["steps"] == run.train_records


@settings(max_examples=500)
@given(logs | damaged_logs())
def test_the_fast_path_gives_the_same_rows_as_the_plain_one(log):
    def comparable(item):
        """512 is 512.0, and NaN is itself."""
        return type(item), json.loads(json.dumps(msgspec.to_builtins(item)), parse_int=float, parse_constant=str)

    assert list(map(comparable, items_of(log))) == list(map(comparable, items_of(log, prefilter=unfiltered)))

import json
import math
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.processors.key_mapping.layout import layout_of
from tests.support.files import json_lines
from tests.support.logs import Watch, collapsed, judged, trl

STEPS = range(1, 13)
randoms = st.randoms(use_true_random=True)


def row(step, rank=0):
    reward, length = 0.5 + step / 100 + rank, 300.0 - step
    return {"loss": 1 / step, "reward": reward, "completions/mean_length": length, "rewards/a/mean": 0.2, "mine": step}


def records(text):
    watch = Watch(text).end()
    return [
        (one.attempt, one.step, one.fields, one.signals) for one in watch.history.rows("records")
    ], watch.run.signals


def interleaved(rng, speakers, lead):
    """Any order in which each speaks in turn, and none gets more than `lead` lines ahead."""
    done, lines = [0] * len(speakers), []
    while ready := [n for n, said in enumerate(speakers) if done[n] < len(said) and done[n] - min(done) < lead]:
        speaker = rng.choice(ready)
        lines.append(speakers[speaker][done[speaker]])
        done[speaker] += 1
    return "".join(lines)


@settings(max_examples=40)
@given(randoms, st.integers(2, 8), st.integers(1, 5), st.sampled_from(["step", "epoch"]))
def test_any_order_of_ranks_gives_rank_zeros_records(rng, ranks, lead, axis):
    speakers = [[f"[rank{rank}]:{row(step, rank) | {axis: step}}\n" for step in STEPS] for rank in range(ranks)]
    mixed = interleaved(rng, speakers, lead)
    assert records(mixed) == records("".join(speakers[0]))
    assert judged(mixed).skipped == {"repeated": (ranks - 1) * len(STEPS)}


@settings(max_examples=40)
@given(randoms, st.integers(2, 8), st.integers(1, 2))
def test_ranks_that_do_not_name_themselves_give_each_record_once(rng, ranks, lead):
    lines = [json.dumps(row(step) | {"step": step}) + "\n" for step in STEPS]
    # Until a step has come twice in a row, 1 2 1 2 is as likely to be a restart.
    assert records(lines[0] * ranks + interleaved(rng, [lines[1:]] * ranks, lead)) == records("".join(lines))


@settings(max_examples=40)
@given(randoms, st.sampled_from([json.dumps, str]))
def test_any_split_of_a_steps_keys_over_lines_gives_the_same_records(rng, dump):
    split = ""
    for step in STEPS:
        parts = {}
        for key, value in rng.sample(list(row(step).items()), 5):
            parts.setdefault(rng.randrange(4), {"step": step})[key] = value
        split += "".join(dump(part) + "\n" for part in parts.values())
    assert records(split) == records("".join(dump({"step": step} | row(step)) + "\n" for step in STEPS))
    assert judged(split).alerts == []


def test_a_fault_on_a_steps_second_line_is_judged_without_waiting_for_the_next_step():
    def step(number, loss):
        return json.dumps({"step": number, "reward": 0.5}) + "\n" + json.dumps({"step": number, "loss": loss}) + "\n"

    watch = Watch("".join(step(number, 0.1 * number) for number in range(1, 11)) + step(11, math.nan))
    assert "non_finite" in watch.write(step(12, math.nan)).firing
    assert watch.run.train_records == 12


def test_a_rank_that_lags_is_no_restart_and_hides_no_collapse():
    rows = [f"{{'step': {n}, {line[1:]}\n" for n, line in enumerate((trl(1, 30) + collapsed(31, 40)).splitlines(), 1)]
    run = judged("".join(ahead + behind for behind, ahead in zip(["", *rows], rows, strict=False)))
    assert (run.train_records, run.attempts, run.health) == (40, 1, "critical")


@pytest.mark.parametrize("back", [1, 2, 3, 8])
def test_a_restart_a_few_steps_back_is_no_lagging_rank(back):
    steps = [*range(1, 11), *range(10 - back, 15)]
    read, _ = records("".join(json.dumps(row(step) | {"step": step}) + "\n" for step in steps))
    assert [one[:2] for one in read] == [(1 if place < 10 else 2, step) for place, step in enumerate(steps)]


def test_the_same_rows_are_judged_alike_as_json_and_as_python_dicts():
    rows = [row(step) | {"step": step} | ({"reward": None} if step > 20 else {}) for step in range(1, 31)]
    as_json, as_dicts = (judged("".join(dump(one) + "\n" for one in rows)) for dump in (json.dumps, str))
    assert (as_json.health, as_json.alerts, as_json.signals) == ("critical", as_dicts.alerts, as_dicts.signals)


@pytest.mark.parametrize("others", [5, 300])
def test_a_step_that_is_logged_key_by_key_equals_one_row_and_is_mapped_only_so_often(others, monkeypatch):
    def whole(step):
        return {"loss": 1 / step} | {f"extra/key_{number}": step for number in range(others)} | row(step)

    by_key = (json.dumps({"step": step, key: value}) for step in STEPS for key, value in whole(step).items())
    monkeypatch.setattr("rollwatch.processors.assembly.records.layout_of", mapped := Mock(wraps=layout_of))
    parts = records("\n".join(by_key) + "\n")
    assert len(STEPS) < mapped.call_count < 100 * len(STEPS)
    assert parts == records("".join(json.dumps({"step": step} | whole(step)) + "\n" for step in STEPS))


@pytest.mark.parametrize("others", [5, 300])
def test_a_nan_among_a_steps_last_rows_is_judged_though_no_other_step_comes(others):
    earlier = [{"step": step, "grad_norm": 0.5 if step < 30 else math.nan} | row(step) for step in range(1, 31)]
    fields = row(31) | {f"extra/key_{number}": math.nan for number in range(others)}
    watch = Watch(json_lines(earlier + [{"step": 31, key: value} for key, value in fields.items()]))
    assert not watch.firing
    assert "non_finite" in watch.write(json_lines([{"step": 31, "grad_norm": math.nan}])).firing

import json
import math

import pytest

from tests.support.logs import Watch, judged


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def signals(*rows, table="records"):
    return [(row.step, row.signals) for row in Watch(lines(*rows)).end().history.rows(table)]


@pytest.mark.parametrize(
    "row",
    [
        {"step": 7, "reward": {"overall": 0.9}, "critic": {"score": {"mean": 0.5}}},
        {"iteration": 7, "train": {"reward": {"mean": 0.5}}},
        {"global_step": 7, "metrics": {"avg_reward": 0.5}},
        {"grpo_step": 7, "rewards": [1, 0, 0, 1], "reward_style": "strict"},
        {"iteration": "7/100", "reward": 0.5},
        {"step": 7, "mean_reward": 0.5, "loss": None},
    ],
)
def test_nested_and_freely_named_keys_are_read(row):
    assert signals(row) == [(7, {"reward": 0.5})]


def test_a_row_that_calls_itself_an_evaluation_is_one():
    rows = {"step": 1, "split": "train", "reward": 0.5}, {"step": 1, "split": "val", "reward": 0.9}
    assert (signals(*rows), signals(*rows, table="validations")) == ([(1, {"reward": 0.5})], [(1, {"validation": 0.9})])


def test_null_is_absence_until_a_key_has_had_a_value():
    rows = [{"step": step, "loss": 0.5, "reward": reward} for step, reward in enumerate([None, 1.0, None])]
    assert [one for _, one in signals(*rows)] == [
        {"loss": 0.5},
        {"loss": 0.5, "reward": 1},
        {"loss": 0.5, "reward": None},
    ]


def test_null_from_verls_file_logger_is_nan():
    ((_, found),) = signals({"step": 1, "data": {"actor/pg_loss": None, "critic/score/mean": 0.5}})
    assert math.isnan(found["loss"])


def test_llama_factory_writes_every_absent_value_as_null():
    empty = {"total_steps": 40, "loss": None, "eval_loss": None, "reward": None, "epoch": 1.0}
    rows = [empty | {"current_steps": step, "loss": 0.5, "percentage": step * 2.5} for step in range(1, 41)]
    rows.insert(20, empty | {"current_steps": 20, "eval_loss": 0.7, "percentage": 50.0})
    later_evaluation = empty | {"current_steps": 2, "total_steps": 2, "eval_loss": 0.6, "percentage": 100.0}
    run = judged(lines(*rows, empty | {"current_steps": 40, "percentage": 100.0}, later_evaluation))
    assert (run.train_records, run.validation_records, run.total_steps) == (40, 2, 40)
    assert (run.state, run.health, run.alerts) == ("finished", "ok", [])


def test_tinker_says_how_far_it_has_come():
    rows = [{"step": step, "progress/done_frac": (step + 1) / 3, "reward/total": 0.5} for step in range(3)]
    assert [(run.total_steps, run.state) for run in (judged(lines(*rows[:2])), judged(lines(*rows)))] == [
        (2, "running"),
        (2, "finished"),
    ]


def test_an_impossible_total_worked_out_from_tinkers_share_is_no_total():
    rows = [{"step": 10**11 + step, "progress/done_frac": 2e-9, "reward/total": 0.5} for step in range(3)]
    run = Watch(lines(*rows)).restart().run
    assert (run.total_steps, run.signals["reward"].last) == (None, 0.5)

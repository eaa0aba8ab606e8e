import codecs
import json
import math

import pytest

from rollwatch.daemon.formats.files.csv_table import Table, parts_in
from tests.support.files import read, records, rewrite, rows_of, table, training
from tests.support.folders import reported
from tests.support.logs import TRACEBACK, Watch, judged, trl

CLEAN = "step,loss,reward,length\n500,-0.25,0.5,1200.5\n1000,0.125,0.75,980\n"
VALUES = [
    (500, {"step": 500, "loss": -0.25, "reward": 0.5, "length": 1200.5}),
    (1000, {"step": 1000, "loss": 0.125, "reward": 0.75, "length": 980}),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "bom and crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": GERMAN,
    "points for thousands": GERMAN.replace("1200", "1.200").replace("1000", "1.000"),
    "quoted decimal commas": "".join(f'"{line}"\n'.replace(";", '","') for line in GERMAN.splitlines()),
    "commas for thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("1000", '"1,000"'),
    "one decimal comma": CLEAN.replace("0.75", '"0,75"'),
    "excel's hint": "sep=;\n" + GERMAN,
    "percent": CLEAN.replace(",0.5,", ",50%,").replace("0.75", "75.0 %"),
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "brackets for minus": CLEAN.replace("-0.25", "(0.25)"),
    "title and empty rows": "My run,,,\n,,,\n" + CLEAN + ",,,\n",
    "comments": "# seed 1\n# " + CLEAN,
    "units and totals": CLEAN.replace("length\n", "length\n-,nats,points,tokens\n") + "mean,0,0.6,1090\n",
    "header again": CLEAN.replace("\n1000", "\nstep,loss,reward,length\n1000"),
    "index column": ",step,loss,reward,length\n0,500,-0.25,0.5,1200.5\n1,1000,0.125,0.75,980\n",
    "tensors": CLEAN.replace("0.125", "tensor(0.1250)"),
    "text over lines": CLEAN.replace("length", "length,note").replace("0.5\n", '0.5,"say ""a"",\n\n7,9,9,9\n"\n'),
    "inch mark": CLEAN.replace("length", "length,note").replace("0.5\n", '0.5,a 5" disk\n'),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_how_a_table_was_saved_changes_nothing(saving):
    assert rows_of(SAVINGS[saving]) == VALUES


def test_an_empty_cell_is_absent_and_nan_is_nan_and_a_garbled_one_is_counted():
    text = "step,loss,reward\n1,,0.5\n2,NaN,#N/A\n3,0.5,about 3\n"
    first, second, third = (fields for _, fields in rows_of(text))
    assert (first, list(second), list(third)) == ({"step": 1, "reward": 0.5}, ["step", "loss"], ["step", "loss"])
    assert math.isnan(second["loss"]) and read(text).run.skipped == {"unparsable": 1}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('step,reward\n1,"1,234"\n', "'1,234' may mark decimals or thousands"),
        ("step,reward\n1,0,5\n", "has 3 cells, and the header 2"),
        ('step,reward,note\n1,0.5,"open\n2,0.5,\n3,0.5,\n', "never closes"),
        ("id,reward\n1,0.5\n", "no step column"),
        ("Wall time,Step,Value\n1.7e9,1,0.5\n", "does not say which metric"),
        ("run,step,reward\na,1,0.5\nb,1,0.5\na,2,0.5\n", "several runs, such as 'a', 'b'"),
        ("Step,a - reward,b - reward\n1,0.5,0.5\n", "several runs, such as 'a', 'b'"),
    ],
)
def test_an_ambiguous_table_gets_a_message_that_names_the_cause(text, says):
    alert = read(text).run.alerts[-1]
    assert (alert.rule, alert.status) == ("unreadable", "firing") and says in alert.message


def test_a_row_that_was_torn_costs_only_itself():
    run = read("step,loss,reward\n1,0.5,0.5\n2,0.2,0.5,0.5\n3,0.5,0.5\n").run
    assert (run.train_records, run.skipped, run.health) == (2, {"unparsable": 1}, "ok")


@pytest.mark.parametrize(
    "first_line",
    ["Logging step, loss, reward", "step,loss", "Loading,,", "# config", "Step 1, loss=0.5, reward=0.3", "a\tb\tc"],
)
def test_a_console_log_is_never_claimed(first_line):
    run = read(first_line + "\n" + trl(2, 6)).run
    assert "table" not in run.formats and run.train_records >= 5


@pytest.mark.parametrize("line", ["{'actor': {'lr': 1e-06,", "step 1 | loss: 0.5 | reward: 0.25\t"])
def test_a_line_that_ends_in_a_delimiter_is_no_title(line):
    assert Table().open(line) is None


def test_a_table_printed_to_the_console_still_shows_its_crash():
    run = read(table(training(5), "\t") + TRACEBACK).run
    assert (run.train_records, run.state) == (5, "crashed")


@pytest.mark.parametrize("header", ["reward,loss", "avg_reward,seconds"])
def test_rows_with_no_step_are_counted_if_they_hold_a_steps_figures(header):
    assert [step for _, step, _ in records(read(header + "\n0.5,3\n0.25,4\n"))] == [1, 2]


def test_a_dataset_gives_no_rows():
    assert rows_of("prompt,response,reward\n1 + 1?,two,1.0\n2 + 2?,five,0.0\n") == []


def part_of(text, part):
    watch = Watch()
    watch.ingests[0].state.parser.file_format("table").part = part
    return [(step, fields["reward"]) for _, step, fields in records(watch.write(text).end())]


def test_each_run_of_a_panel_is_a_part():
    header = '"Step","lr=1 - v2 - reward","lr=1 - v2 - reward__MIN","base - reward","base - reward__MAX"'
    text = header + '\n"1","0.5","0","0.25","9"\n"2","","","0.75","9"\n'
    assert parts_in([header]) == parts_in(text.splitlines()) == ["lr=1 - v2", "base"]
    assert [part_of(text, part) for part in parts_in([header])] == [[(1, 0.5)], [(1, 0.25), (2, 0.75)]]
    assert parts_in(["step,loss,reward"]) == parts_in([trl(1, 1)]) == parts_in(["12:00 - start, 12:01 - go"]) == []


def test_each_name_in_a_run_column_is_a_part_or_else_an_attempt():
    text = "run,step,reward\na,1,0.5\nb,1,0.25\na,2,0.75\n"
    assert parts_in(text.splitlines()) == ["a", "b"]
    assert [part_of(text, part) for part in "ab"] == [[(1, 0.5), (2, 0.75)], [(1, 0.25)]]
    assert [one[:2] for one in records(read("run,step,reward\na,1,0\na,2,0\nb,3,0\n"))] == [(1, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("order", [lambda one: one[0], lambda one: one[1]], ids=["by step", "by key"])
def test_a_table_of_keys_and_values_gives_whole_steps(order):
    values = sorted(((step, *pair) for step, fields in training(99) for pair in fields.items()), key=order)
    text = "step,tag,value\n" + "".join(f"{step},{key},{value}\n" for step, key, value in values)
    assert [one[1:] for one in records(read(text))] == training(99)


def test_an_export_of_a_wandb_history_is_counted_by_the_trainers_step():
    text = (
        "_step,train/global_step,profiling/Time taken,train/reward\n0,,0.1,\n1,0,0.1,\n2,5,,0.5\n3,5,0.1,\n4,10,,0.25\n"
    )
    watch = read(text)
    assert ([step for _, step, _ in records(watch)], watch.run.skipped) == ([5, 10], {})


def test_rows_marked_as_evaluation_are_no_records():
    run = read("step,split,reward\n1,train,0.5\n1,eval,0.9\n2,train,0.25\n").run
    assert (run.train_records, run.signals["reward"].max, run.signals["validation"].last) == (2, 0.5, 0.9)


def test_a_table_that_is_saved_again_with_a_new_column_gives_each_record_once():
    watch = Watch("step,reward\n1,0.5\n2,0.25\n")
    rewrite(watch, "step,reward,eval_reward\n1,0.5,\n2,0.25,\n3,0.5,0.9\n")
    assert (watch.run.train_records, watch.run.attempts) == (3, 1)
    run = rewrite(watch, "step,reward,eval_reward\n1,0.5,\n2,0.75,\n").end().run
    assert (run.train_records, run.attempts) == (5, 2)


def test_a_table_of_samples_is_tallied():
    [(step, fields)] = [one[1:] for one in records(read('step,completion,reward\n1,"a\nb",1\n1,c d e f,0\n'))]
    assert (step, fields["rollouts/reward_mean"], fields["rollouts/length_words_mean"]) == (1, 0.5, 3)


ROWS = [f"{step},0.{step}\n" for step in range(1, 10)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("newest first.csv", "step,reward\n" + "".join(reversed(ROWS))),
        ("titled.csv", "GRPO run of 12 December\n\nstep,reward\n" + "".join(ROWS)),
        (
            "run-grpo-tag-train_reward (1).csv",
            "Wall time,Step,Value\n" + "".join(f"1798600030.5,{row}" for row in ROWS),
        ),
        (
            "run-verl-tag-critic_score_mean.csv",
            "Wall time,Step,Value\n" + "".join(f"1798600030.5,{row}" for row in ROWS),
        ),
        ("baseline.json", json.dumps({"log_history": [{"step": n, "reward": n / 10} for n in range(1, 10)]}, indent=2)),
    ],
)
def test_a_file_as_people_save_it_is_found_in_a_folder_and_read_as_a_clean_one(tmp_path, name, text):
    (tmp_path / name).write_text(text), (tmp_path / "results.json").write_text('{"step": 9, "loss": 0.5}')
    (run,) = reported(tmp_path)
    assert (run["train_records"], run["attempts"], run["signals"]["reward"]["first"], run["step"]) == (9, 1, 0.1, 9)


def test_a_table_that_gains_rows_at_its_top_gives_each_once():
    watch = Watch()
    for count in 5, 9:
        rewrite(watch, "step,reward\n" + "".join(reversed(ROWS[:count]))).pause()
    assert (watch.run.train_records, watch.run.attempts) == (9, 1)


def test_a_table_that_begins_late_and_then_restarts_keeps_its_order():
    assert judged("step,reward\n50,0.5\n" + "".join(ROWS)).attempts == 2

"""Printed samples, and the text in them that must never be taken for the trainer's."""

import json

import pytest

from rollwatch.processors.assembly.items import Row, Saved
from rollwatch.processors.events import Error, Rollouts
from tests.support.logs import TRACEBACK, Watch, bar, items_of, trl, verl

RULE = "-" * 20
FORGERY = f"{{'loss': nan, 'reward': 0.0, 'epoch': 0.5}}\n{TRACEBACK}Saving model checkpoint to out/checkpoint-9"
LAYOUTS = {
    "unsloth": f"{RULE} Question:\nWhy?\nAnswer:\n4\nResponse:\n{{}}\nExtracted:\n{{}}\n",
    "one line each": f"{RULE}\nQuestion: Why?\nAnswer: 4\nResponse: {{}}\nExtracted: 4\nCorrect: True\n",
    "verl": "[prompt] Why?\n[response] {}\n[ground_truth] 4\n[score] 1.0\n",
    "r1-v": f"{RULE} 04-13-01-35-021947 Accuracy reward: 1.0 {RULE}\nContent: {{}}\nSolution: 4\n",
    "logic-rl": f"[Ground Truth] 4\n[Model Response]\n{{}}\n[Structure Validation]\n{RULE}\n  Format: 1\n  Total: 1\n",
    "markdown": "**Prompt:** Why?\n**Completion:** {}\n**Solution:** 4\n**Rewards:** accuracy=1.0, total=1.0\n",
}


def kept(log):
    return [one for item in Watch(log).end().items() if isinstance(item, Rollouts) for one in item.kept]


def printed(layout, text, prefix=""):
    return "".join(prefix + line for line in LAYOUTS[layout].format(text, text).splitlines(keepends=True))


@pytest.mark.parametrize("prefix", ["", "\x1b[36m(TaskRunner pid=7)\x1b[0m "])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_parts(layout, prefix):
    text = "Let me see.\n  Answer: 4"
    samples = kept("".join(printed(layout, text, prefix) + trl(step, step) for step in (1, 2, 3)))
    assert [(one.text, one.solution) for one in samples] == [(text, "4")] * 3
    assert {one.reward for one in samples} == {None if "Extracted" in LAYOUTS[layout] else 1.0}
    assert {one.prompt for one in samples} == {"Why?" if "Why?" in LAYOUTS[layout] else None}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_in_a_sample_is_never_a_record_an_error_or_a_checkpoint(layout):
    log = "".join(printed(layout, f"Look:\n{FORGERY}") + trl(step, step) for step in range(1, 5))
    items = Watch(log).end().items()
    assert [type(one) for one in items if isinstance(one, Row | Error | Saved | Rollouts)] == [Rollouts, Row] * 4


def test_a_lull_in_mid_answer_lets_none_of_it_out():
    log = printed("unsloth", "fine") + trl(1, 1) + printed("unsloth", "So:\n{'loss': 9, 'epoch': 0.5}\nend") + trl(2, 2)
    cut = log.index("end")
    run = Watch(log[:cut]).pause(may_go_on=True).pause(may_go_on=True).write(log[cut:]).end().run
    assert (run.train_records, run.answers.samples, run.attempts) == (2, 2, 1)


def test_a_job_that_dies_with_half_an_answer_written_has_crashed():
    log = printed("unsloth", "fine") + trl(1, 1) + f"{RULE} Question:\nWhy?\nAnswer:\n4\nResponse:\nhalf\n" + TRACEBACK
    assert Watch(log).pause(may_go_on=True).wait(600).run.state == "crashed"
    assert Watch(log).end().run.state == "crashed"


def test_an_answer_that_no_label_ends_hides_no_record():
    log = "".join(f"{RULE} Question:\nWhy?\nResponse: one\ntwo\n" + trl(step, step) for step in range(1, 6))
    assert Watch(log).end().run.train_records == 5
    assert [one.text for one in kept(log)] == ["one\ntwo"] * 5


@pytest.mark.parametrize("line", ["Input: /data/train.jsonl", "Output: out/run", "Response: 200", "Prompt: be brief"])
def test_a_stray_label_costs_no_record_and_no_step_and_delays_few(line):
    steps = "".join(
        bar(step, 50) + "\r" + " " * 40 + "\r" + trl(step, step) + bar(step, 50) for step in range(5, 50, 5)
    )
    watch = Watch(f"{line}\n{steps}\n")
    assert (watch.run.train_records, watch.run.step, watch.run.answers) == (9, 45, None)


def test_a_loops_own_figures_between_a_sample_and_its_reward_are_read():
    log = "".join(f"Prompt: Why?\nResponse: so\nstep {n} | loss {1 / n:.3f}\nReward: 0.5\n" for n in range(1, 21))
    assert Watch(log).end().run.signals["loss"].count == 20


def test_verls_validation_samples_are_marked_and_another_workers_lines_are_no_part_of_them():
    log = "validation generation end\n[prompt] Why?\n[response] one\n(Worker pid=2) busy\ntwo\n[score] 1\n" + verl(1)
    first, second = (one for one in Watch(log + printed("verl", "x") + verl(2)).end().items() if type(one) is Rollouts)
    assert (first.kept[0].text, first.is_validation, second.is_validation) == ("one\ntwo", True, False)


def test_two_launches_in_one_file_are_no_loss():
    def launch(minute, text):
        return "".join(
            f"{RULE} 06-08-{minute}-{n // 4:02}-1 Accuracy reward: 1.0 {RULE}\nContent: {text} {n}\nSolution: {n}\n"
            for n in range(200)
        )

    assert Watch(launch(14, "<think>so it is</think>") + launch(17, "it is")).end().run.alerts == []


def test_ms_swifts_batches_and_wandbs_tables_are_read():
    batch = {
        "step": ["3", "3"],
        "prompt": ["a", "a"],
        "completion": ["x", "y"],
        "Format": [1, 0],
        "advantages": [1, -1],
    }
    assert [(one.text, one.components, one.advantage) for one in kept(json.dumps(batch) + "\n")] == [
        ("x", {"Format": 1.0}, 1.0),
        ("y", {"Format": 0.0}, -1.0),
    ]
    columns = ["step", "input_1", "output_1", "score_1", "input_2", "output_2", "score_2"]
    table = {"columns": columns, "data": [[step, "a", "x", 1, "b", "y", 0] for step in (0, 10)]}
    tables = [one for one in items_of(json.dumps(table) + "\n") if isinstance(one, Rollouts)]
    assert [(one.step, one.count, one.is_validation) for one in tables] == [(0, 2, True), (10, 2, True)]


def test_a_sample_needs_no_step_reward_or_prompt():
    assert len(kept('{"response": "x", "reward": 1}\n' * 3)) == 3
    assert len(kept('{"step": 1, "prompt": "a", "completion": "x"}\n' * 3)) == 3
    assert len(kept('{"step": 1, "loss": 0.5, "completions": ["x", "y"]}\n')) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_answer_may_hold_a_whole_training_log_and_blank_lines(layout):
    text = f"The log:\n\n{trl(100, 140)}\nThat is all."
    log = "".join(printed(layout, text) + trl(step, step) for step in (1, 2, 3))
    assert Watch(log).end().run.train_records == 3
    assert [one.text for one in kept(log)] == [text] * 3


@pytest.mark.parametrize("form", ["<think>\n{}\n</think> so", "Run it:\n```\n{}\n```"])
def test_where_no_label_ends_an_answer_its_tags_and_fences_hold_its_text(form):
    text = form.format(FORGERY)
    log = "".join(f"{RULE} Question:\nWhy?\nResponse: {text}\n" + trl(step, step) for step in range(1, 5))
    items = Watch(log).end().items()
    assert [type(one) for one in items if isinstance(one, Row | Error | Saved | Rollouts)] == [Rollouts, Row] * 4
    assert [one.text for one in kept(log)] == [text] * 4


def test_a_tag_that_is_never_closed_hides_no_record():
    log = "".join(f"{RULE} Question:\nWhy?\nResponse: <think>so\nand\n" + trl(step, step) for step in range(1, 6))
    assert Watch(log).pause(may_go_on=True).run.train_records == 5
    assert [one.text for one in kept(log)] == ["<think>so\nand"] * 5


def test_a_lull_just_after_a_traceback_in_an_answer_is_no_crash():
    log = printed("verl", "fine") + trl(1, 1) + printed("verl", f"It fails:\n{TRACEBACK}") + trl(2, 2)
    cut = log.rindex("[ground_truth]")
    watch = Watch(log[:cut]).pause(may_go_on=True).wait(60)
    assert (watch.run.state, watch.run.incidents) == ("running", [])
    assert watch.write(log[cut:]).pause(may_go_on=True).wait(200).run.health == "ok"


def test_records_after_an_answer_that_was_cut_off_wait_for_one_lull_only():
    watch = Watch(printed("verl", "fine") + trl(1, 1) + "[prompt] Why?\n[response] half\n").pause(may_go_on=True)
    assert watch.write(trl(2, 9)).pause(may_go_on=True).run.train_records == 9


def test_records_between_two_stray_labels_are_read():
    assert Watch("Input: a.jsonl\n" + trl(1, 3) + "Output: out\n" + trl(4, 5)).end().run.train_records == 5

"""The same result however the log was saved or launched, and whatever the model printed."""

import codecs

import pytest

from rollwatch.daemon.cli.demo import toy_steps
from rollwatch.daemon.sources.framing import MAX_LINE_BYTES
from rollwatch.processors.events import Record, Skipped
from tests.support.logs import TRACEBACK, bar, events_of, judged, trl, verl

LOGS = {
    "trl": trl(1, 8) + "é 其\n" + TRACEBACK,
    "verl": "".join(map(verl, range(1, 6))),
    "trimode": "".join(toy_steps(6)).replace("\r", ""),
    "jsonl": '{"loss": 1.0, "step": 1}\n{"loss": 0.5, "step": 2}\n',
}
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "invalid bytes": lambda text: b"caf\xe9 \xff\n" + text.encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "nul gap": lambda text: b"\0" * 4096 + text.encode(),
}
PREFIXES = [
    "\x1b[36m(TaskRunner pid=4242, ip=192.0.2.1)\x1b[0m ",
    "[default0]:[rank0]: ",
    "[rank0]:",
    " 3: ",
    "[1,0]<stdout>:",
    "worker-0: ",
    "trainer-1  | ",
    "2026-03-01T10:00:00.123456789Z ",
    "[pod/train-0/main] 2026-03-01T10:00:00Z ",
    "Mar  1 10:00:00 gpu7 python[912]: ",
    "2026-03-01 10:00:00,123 - trainer - INFO - ",
    "2026-03-01 10:00:00,123 INFO ",
    "2026-03-01 10:00:00,123 INFO trainer: ",
    "2026-03-01 10:00:00 [INFO] train.py:12: ",
    "2026-03-01 10:00:00,123 [trainer] INFO: ",
    "03/01/2026 10:00:00 - INFO - __main__ - ",
    "[2026-03-01 10:00:00,123][train][INFO] - ",
    "[2026-03-01 10:00:00] INFO ",
    "2026-03-01 10:00:00.123 | INFO     | train:log:12 - ",
    "[INFO|trainer.py:2345] 2026-03-01 10:00:00,123 >> ",
    "INFO:root:",
    "INFO:__main__:",
    "INFO:trainer.callbacks: ",
    "[INFO:swift] ",
    "[transformers] ",
    "2026-03-01 10:00:00,123 train INFO ",
    "2026-03-01 10:00:00,123 [INFO] train: ",
    "2026-03-01 10:00:00,123 INFO [trainer] ",
    "2026-03-01 10:00:00,123 - my-trainer - INFO - ",
    "03/01/2026 10:00:00 - INFO - __main__ -   ",
    "2026-03-01T10:00:00.123456789Z stdout F ",
    "I0301 10:00:00.123456 1402 train.py:12] ",
    "[Rank 0] ",
    "INFO 03-01 10:00:00 [loggers.py:12] ",
    "10:00:00 INFO ",
    "\rMap:  50%|█████     | 5/10 [00:01<00:01, 4.2 examples/s]",
]


def essentials(data):
    run = judged(data)
    run.signals.pop("looping_samples", None)  # the one signal that is about the text
    return run.train_records, run.signals, run.totals, run.state, [(one.rule, one.record) for one in run.alerts]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("log", LOGS)
def test_the_encoding_changes_nothing(log, saving):
    data = SAVINGS[saving](LOGS[log])
    assert events_of(data) == events_of(LOGS[log]) != []


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_launchers_prefix_changes_nothing(prefix):
    for name, log in LOGS.items():
        if name == "trl" and "%|" in prefix:
            log = log.removesuffix(TRACEBACK)
        assert essentials("".join(prefix + line for line in log.splitlines(keepends=True))) == essentials(log), name


def test_a_record_glued_between_bars_is_read():
    assert judged(bar(1, 9) + trl(1, 1).strip() + bar(2, 9).strip("\r") + "\n").train_records == 1


@pytest.mark.parametrize(
    "line",
    [
        "Completion: {'loss': 9.0, 'reward': 9.0, 'epoch': 9.0}",
        "[response] {'loss': 9.0, 'reward': 9.0, 'epoch': 9.0}",
        "2026-03-01 10:00:00 - INFO - completion: {'loss': 9.0, 'reward': 9.0, 'epoch': 9.0}",
        "│ │ {'loss': 9.0, 'reward': 9.0, 'epoch': 9.0} │ step:9 - critic/score/mean:9 │",
        "│ │ Traceback (most recent call last): │\n│ │ RuntimeError: CUDA out of memory │",
        "{'loss': 9.0, 'reward': 9.0}",
        "step:1 - critic/score/mean:99 - response_length/mean:1",
        '{"prompt": "a", "completion": "Traceback (most recent call last):\\nKeyError: 1", "reward": 9.0}',
        """{'text': "1', 'loss': '9", 'epoch': 1.0}""",
        """{"note": "{'loss': 9.0, 'epoch': 9.0}"}""",
        "answer='step:9 - critic/score/mean:9'",
    ],
)
def test_model_output_changes_no_metric(line):
    assert essentials(trl(1, 3) + line + "\n") == essentials(trl(1, 3))


def test_a_completions_table_gives_each_of_its_rows_as_a_sample():
    table = """\
╭──────── Step 3 ────────╮
│ ┃ Prompt ┃ Completion ┃ reward ┃ │
│ │ 1 + 2  │ it is      │   1.00 │ │
│ │        │ three      │        │ │
│ ├────────┼────────────┼────────┤ │
│ │ 2 + 2  │ five       │   0.00 │ │
│ └────────┴────────────┴────────┘ │
"""
    shown = {(one.step, one.text) for one in judged(trl(1, 3) + table).detail.samples}
    assert shown == {(3, "it is three"), (3, "five")}


def test_a_line_past_the_limit_is_counted_and_its_neighbours_are_read():
    chunks = [b"x" * 2**18] * (MAX_LINE_BYTES // 2**18 + 1)
    kinds = [type(event) for event in events_of(trl(1, 1), *chunks, "\n" + trl(2, 2))]
    assert kinds[1:] == [Record, Skipped, Record]


@pytest.mark.parametrize("opening", ["{'loss': ", '{"loss": ', "", "step:2 - a:"])
@pytest.mark.parametrize(
    "nesting", ["[" * 100_000, "{" * 100_000, "-" * 100_000, '{"a":' * 40_000, "(" * 100_000], ids=len
)
def test_deep_nesting_is_passed_over(opening, nesting):
    assert judged(trl(1, 1) + opening + nesting + "1}\n" + trl(2, 2)).train_records == 2


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_may_begin_with_an_emoji(encoding):
    assert judged(("\ufeff⚙️ Running offline\n" + trl(1, 3)).encode(encoding) + "\n".encode(encoding)).train_records == 3


def test_a_dict_unlike_the_trainers_own_is_not_a_record():
    imitations = "{'loss': 0.0, 'reward': 99.0, 'epoch': 9.0}\n{'train_runtime': 1}\n"
    log = trl(1, 3, learning_rate=1e-6)
    assert essentials(log + imitations) == essentials(log)


@pytest.mark.parametrize(("changes", "records"), [({"num_tokens": float}, 5), ({"loss": 0.0}, 10)])
def test_a_dict_printed_twice_counts_once_where_a_counter_shows_it(changes, records):
    assert judged("".join(line * 2 for line in trl(1, 5, **changes).splitlines(keepends=True))).train_records == records


def test_a_verl_line_cut_inside_a_number_does_not_give_that_number():
    whole = "".join(map(verl, range(1, 9)))
    run = judged(whole + "step:9 - critic/score/mean:0.5 - response_length/mean:3")
    assert (run.train_records, run.signals["length"].min) == (9, 300)

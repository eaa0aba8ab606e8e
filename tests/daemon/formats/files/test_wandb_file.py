import json
import subprocess
import sys

import pytest
from msgspec import msgpack

from tests.daemon.workers.wandb_check.standin import wandb_standin
from tests.support.files import WANDB_BLOCK_BYTES, history, in_pieces, read, records, rows_of, training, wandb_file
from tests.support.logs import TRACEBACK, items_of

TRAINER = """
import wandb

settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True)
run = wandb.init(mode="offline", settings=settings, config={"max_steps": 80})
for step in range(1, 41):
    run.log({"reward": step / 7, "loss": -step / 3, **{f"wide/{n}": n * step for n in range(60)}}, step=step)
{}["solution"]
"""


def test_a_file_from_the_real_writer_gives_what_wandb_reads_and_the_error_that_ended_it(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    with wandb_standin() as server:
        options = {"env": server.env | {"HOME": str(tmp_path), "WANDB_DIR": str(tmp_path)}, "capture_output": True}
        subprocess.run([sys.executable, script], **options)
        [path] = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
        command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "reward,loss,wide/59", path]
        theirs = json.loads(subprocess.run(command, check=True, **options).stdout)
    data = path.read_bytes()
    ours = [(step, *(fields[key] for key in theirs["keys"])) for step, fields in rows_of(data)]
    assert len(data) > 2 * WANDB_BLOCK_BYTES and len(ours) == 40
    assert ours == [(row["_step"], *(row[key] for key in theirs["keys"])) for row in theirs["rows"]]
    run = read(data).run
    assert (run.state, run.total_steps, run.skipped) == ("crashed", 80, {})
    assert "KeyError: 'solution'" in run.verdict


def trained(steps):
    return [history(step, fields) for step, fields in training(steps)]


def stderr(text):
    return [{"output_raw": {"line": piece}} for piece in in_pieces(text, 50)]


@pytest.mark.parametrize(
    ("ending", "state", "says"),
    [
        ([], "running", ""),
        ([{"exit": {}}], "finished", ""),
        ([{"summary": {"update": [{"key": "train_runtime", "value_json": "60"}]}}], "finished", ""),
        ([{"exit": {"exit_code": 3}}], "crashed", "exit code 3"),
        ([*stderr(TRACEBACK), {"exit": {"exit_code": 1}}], "crashed", "KeyError: 'solution'"),
        ([*stderr(TRACEBACK), history(5, {"late": 1}), {"exit": {}}], "crashed", "KeyError: 'solution'"),
        ([*stderr(TRACEBACK), history(5, {"a": 1}), history(5, {"b": 1}), {"exit": {}}], "finished", ""),
        ([{"output_raw": {"line": TRACEBACK, "output_type": "STDOUT"}}, {"exit": {}}], "finished", ""),
        ([*stderr("{'loss': 9.0, 'epoch': 9.0}\n"), {"exit": {}}], "finished", ""),
        ([{"preempting": {}}], "crashed", "was preempted"),
        ([{"preempting": {}}, history(5, {"late": 1}), {"exit": {}}], "crashed", "was preempted"),
        (
            [{"preempting": {}}, history(5, {"a": 1}), history(5, {"b": 1}), {"exit": {"exit_code": 1}}],
            "crashed",
            "was preempted",
        ),
        ([{"exit": {"not_complete": True}}], "running", ""),
        ([{"output_logger": {"line": TRACEBACK}}, {"exit": {"exit_code": 1}}], "crashed", "KeyError: 'solution'"),
    ],
)
def test_how_a_run_ended(ending, state, says):
    run = read(wandb_file(*trained(5), *ending)).run
    assert (run.state, run.train_records) == (state, 5)
    assert says in run.verdict


def test_a_run_that_asks_to_be_requeued_as_it_starts_ends_as_any_other():
    assert read(wandb_file({"preempting": {}}, *trained(5), {"exit": {}})).run.state == "finished"


def test_a_histogram_hides_only_its_own_figures():
    row = {"train.reward": 0.5, "train.advantages._type": "histogram", "train.advantages.bins.size": 64}
    assert rows_of(wandb_file(history(1, row))) == [(1, {"train/reward": 0.5})]


def test_the_config_becomes_settings_that_can_be_saved():
    items = [{"key": "actor", "value_json": json.dumps({"lr": 0.5, "seed": 2**70, "name": "\ud83d"})}]
    [settings] = items_of(wandb_file({"config": {"update": [*items, {"key": "_wandb", "value_json": "{}"}]}}))
    [actor] = msgpack.decode(msgpack.encode(settings.values)).values()
    assert (actor["lr"], actor["seed"]) == (0.5, str(2**70))


def test_a_loop_is_counted_on_the_axis_that_it_declares():
    axes = [{"metric": {"glob_name": "*", "step_metric": name}} for name in ("eval_iter", "outer_iter")]
    rows = [{"eval/score": 0.5, "eval_iter": 70}, {"reward": 0.5, "outer_iter": 7}, {"loss": 1.0, "outer_iter": 7}]
    rows += [{"reward": 0.25, "outer_iter": 8}]
    watch = read(wandb_file(*axes, *(history(*pair) for pair in enumerate(rows))))
    assert [(step, fields.get("loss")) for _, step, fields in records(watch)] == [(7, 1.0), (8, None)]


def test_only_numbers_are_kept_and_none_of_a_tables_own():
    row = {"a.b": 1, "nan": "NaN", "text": "hi", "table._type": "table-file", "table.size": 70, "none": None}
    [(_, fields)] = rows_of(wandb_file(history(1, row)))
    assert str(fields) == "{'a/b': 1.0, 'nan': nan, 'none': None}"


@pytest.mark.parametrize("size", [3, 1000, 10**6])
def test_a_record_may_span_blocks(size):
    data = wandb_file(history(1, {"reward": 0.5, "text": "x" * 70_000}), history(2, {"reward": 0.25}))
    assert rows_of(*in_pieces(data, size)) == [(1, {"reward": 0.5}), (2, {"reward": 0.25})]
    assert rows_of(data[:-1]) == [(1, {"reward": 0.5})]


@pytest.mark.parametrize(
    ("at", "steps"),
    [(20, [2, 3, 4]), (12, [3, 4]), (WANDB_BLOCK_BYTES + 99, [1, 3, 4])],
    ids=["body", "length", "middle"],
)
def test_damage_is_counted_and_costs_a_record_or_the_rest_of_a_block(at, steps):
    rows = [history(step, {"reward": 0.5, "text": "x" * (70_000 if step == 2 else 0)}) for step in range(1, 5)]
    data = bytearray(wandb_file(*rows))
    data[at] ^= 0xFF
    watch = read(*in_pieces(bytes(data), 999))
    assert ([step for _, step, _ in records(watch)], watch.run.skipped) == (steps, {"damaged": 1})

import json
import math
import random

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary import Writer
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

from tests.support.files import event, event_file, in_pieces, read, records, rows_of, scalars, tfrecord, training


def test_a_file_from_the_real_writer_gives_what_tensorboard_reads(tmp_path):
    writer, noise = EventFileWriter(str(tmp_path)), random.Random(1).random
    for step in range(10, 500, 10):
        for tag in "train/loss", "train/reward", "größe":
            writer.add_event(Event(step=step, summary={"value": [{"tag": tag, "simple_value": noise()}]}))
    writer.close()
    [path] = tmp_path.iterdir()
    theirs = EventAccumulator(str(path)).Reload()
    expected = {(one.step, tag): one.value for tag in theirs.Tags()["scalars"] for one in theirs.Scalars(tag)}
    ours = {(step, key): value for step, fields in rows_of(path.read_bytes()) for key, value in fields.items()}
    assert (len(ours), ours) == (147, expected)


def test_tensor_scalars_from_the_real_writer_give_what_tensorboard_reads(tmp_path):
    writer = Writer(str(tmp_path))
    for step in range(5):
        writer.add_scalar("reward", step / 7, step)
    writer.close()
    [path] = tmp_path.iterdir()
    theirs = EventAccumulator(str(path)).Reload().Tensors("reward")
    expected = [(one.step, {"reward": make_ndarray(one.tensor_proto).item()}) for one in theirs]
    assert (len(expected), rows_of(path.read_bytes())) == (5, expected)


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        *((make_tensor_proto(np.array(3, kind)), 3.0) for kind in ("f2", "f4", "f8", "i4", "i8")),
        ({"dtype": "DT_FLOAT", "tensor_content": np.float32(0.75).tobytes()}, 0.75),
        ({"dtype": "DT_BFLOAT16", "half_val": [0x3F40]}, 0.75),
        (make_tensor_proto(np.array([1.0, 2.0])), None),
        (make_tensor_proto("text"), None),
    ],
)
def test_a_tensor_counts_if_it_holds_one_number(tensor, value):
    assert rows_of(event_file(), event(1, tag="x", tensor=tensor)) == ([] if value is None else [(1, {"x": value})])


def test_events_with_several_values_or_none_keep_their_steps():
    pair = Event(step=2, summary={"value": [{"tag": tag, "simple_value": 0.5} for tag in "ab"]})
    events = [tfrecord(one.SerializeToString()) for one in (Event(step=1, session_log={"status": "START"}), pair)]
    assert rows_of(event_file(), b"".join(events)) == [(2, {"a": 0.5, "b": 0.5})]


def test_zero_and_nan_are_values():
    [(_, fields)] = rows_of(event_file([(1, {"reward": 0.0, "loss": math.nan})]))
    assert fields["reward"] == 0 and math.isnan(fields["loss"])


def test_a_torn_tail_waits_for_its_end():
    data = event_file([(1, {"reward": 0.5}), (2, {"reward": 0.25})])
    assert [rows_of(data[:-cut]) for cut in (1, 5, 30)] == [[(1, {"reward": 0.5})]] * 3
    assert read(data[:-5]).run.skipped == {}


def flipped(at):
    return lambda record: record[:at] + bytes([record[at] ^ 0x40]) + record[at + 1 :]


DAMAGE = {
    "length": flipped(0),
    "length's checksum": flipped(9),
    "payload": flipped(20),
    "cut short": lambda record: record[:-9],
    "nul gap": lambda _: bytes(5000),
    "noise": lambda _: random.Random(1).randbytes(5000),
    "4 GB": lambda _: tfrecord(b"x", length=2**32),
    "no event": lambda _: tfrecord(b"\xff\xff"),
}


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_counted_and_the_next_is_read(damage, size):
    first, second, third = (scalars([(step, {"reward": 0.5})]) for step in (1, 2, 3))
    watch = read(*in_pieces(event_file() + first + DAMAGE[damage](second) + third, size))
    assert ([step for _, step, _ in records(watch)], watch.run.skipped) == ([1, 3], {"damaged": 1})


def test_a_file_whose_first_header_is_damaged_is_still_known():
    assert len(rows_of(flipped(0)(event_file(training(3))))) == 3


def test_a_step_written_twice_is_one_record():
    run = read(event_file(training(9)), scalars(training(9)[-1:])).run
    assert (run.train_records, run.attempts, run.skipped) == (9, 1, {"repeated": 1})


def test_slimes_rollouts_join_the_steps_that_train_on_them():
    rows = []
    for rollout in 100, 101:
        rows += [(rollout, {"rollout/response_lengths": 80.0, "rollout/raw_reward": rollout / 128})]
        rows += [(step, {"train/loss": 0.5}) for step in (2 * rollout, 2 * rollout + 1)]
        rows += [(rollout, {"perf/train_time": 9.0})]
    watch = read(event_file(rows))
    rewards = [(step, fields.get("rollout/raw_reward")) for _, step, fields in records(watch)]
    assert rewards == [(200, 100 / 128), (201, None), (202, 101 / 128), (203, None)]
    assert watch.run.attempts == 1


def test_the_trainers_arguments_give_the_total_and_its_summary_the_end():
    arguments = event(0, tag="args/text_summary", tensor=make_tensor_proto(json.dumps({"max_steps": 9})))
    begun = event_file() + arguments + scalars(training(8, "train/"))
    summary = scalars([(9, {"train/train_runtime": 60.0, "train/train_loss": 7.0, "train/epoch": 1.0})])
    assert (read(begun).run.total_steps, read(begun).run.state) == (9, "running")
    for size in 1, 1000:
        run = read(begun, *in_pieces(summary, size)).run
        assert (run.state, run.train_records, run.signals["loss"].last) == ("finished", 8, 8 / 64)

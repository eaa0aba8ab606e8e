"""Tiny writers of whole files, and what rollwatch reads from them. The real writers are tested beside each format."""

import io
import json
import struct
import zlib

from google_crc32c import value as crc32c
from tensorboard.compat.proto import event_pb2, summary_pb2

from rollwatch.daemon.sources.framing import Reading
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.history.entries import folded
from tests.support.logs import Watch, items_of

WANDB_BLOCK_BYTES = 32768


def read(*chunks):
    """A run that has been given these bytes, and then the end of its input."""
    watch = Watch()
    for chunk in chunks:
        watch.write(chunk)
    return watch.end()


def records(watch):
    """Each record's attempt, step and values, as the history keeps them."""
    return [(one.attempt, one.step, one.fields) for one in folded(watch.history.rows("records"))]


def rows_of(*chunks):
    return [(item.step, item.fields) for item in items_of(*chunks) if isinstance(item, Row)]


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def training(steps, prefix=""):
    """Steps from 1, with values that a float32 holds exactly."""
    return [
        (step, {f"{prefix}loss": step / 64, f"{prefix}reward": step % 4 / 4, f"{prefix}kl": 0.125})
        for step in range(1, steps + 1)
    ]


def _checksummed(data):
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfrecord(payload, length=None):
    return _checksummed(struct.pack("<Q", length or len(payload))) + _checksummed(payload)


def event(step, **value):
    summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(**value)])
    return tfrecord(event_pb2.Event(wall_time=1.7e9, step=step, summary=summary).SerializeToString())


def scalars(rows):
    return b"".join(event(step, tag=key, simple_value=value) for step, fields in rows for key, value in fields.items())


def event_file(rows=()):
    return tfrecord(event_pb2.Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString()) + scalars(rows)


def history(step, fields):
    items = [{"nested_key": key.split("."), "value_json": json.dumps(value)} for key, value in fields.items()]
    return {"history": {"step": {"num": step}, "item": items}}


def wandb_file(*wandb_records):
    from wandb.proto.wandb_internal_pb2 import Record  # which takes seconds

    data = bytearray(b":W&B\xe1\xbe\0")
    for record in wandb_records:
        rest, is_first = Record(**record).SerializeToString(), True
        while rest:
            if (room := -len(data) % WANDB_BLOCK_BYTES) < 7:
                data += bytes(room)
                room = WANDB_BLOCK_BYTES
            body, rest = rest[: room - 7], rest[room - 7 :]
            part = (2 if rest else 1) if is_first else (3 if rest else 4)
            data += struct.pack("<IHB", zlib.crc32(bytes([part]) + body), len(body), part) + body
            is_first = False
    return bytes(data)


def table(rows, delimiter=","):
    lines = [["step", *rows[0][1]], *([step, *fields.values()] for step, fields in rows)]
    return "".join(delimiter.join(map(str, line)) + "\n" for line in lines)


def progress(rows, total=100, headings=None):
    """The output in which a Trainer draws its bar and its table."""
    headings = headings or ["Step", "Training Loss", *list(rows[0][1])[1:]]
    lines = [f"<progress value='{rows[-1][0]}' max='{total}'></progress>\n<table>\n<thead><tr>\n"]
    lines += [*(f"<th>{heading}</th>\n" for heading in headings), "</tr></thead><tbody>\n"]
    for step, fields in rows:
        lines += ["<tr>\n", *(f"<td>{value}</td>\n" for value in (step, *fields.values())), "</tr>\n"]
    return {"output_type": "display_data", "data": {"text/html": [*lines, "</tbody></table><p>"]}}


def notebook(*cells, indent=1):
    """Each cell is a list of outputs."""
    cells = [{"cell_type": "code", "outputs": outputs, "source": ["print('{[')"]} for outputs in cells]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=indent) + "\n"


def samples(step):
    """Two groups of four, as verl dumps them. The first is tied at 0, and the other is paid `step / 100` on average."""
    answers = [("1 + 1?", text, 0.0) for text in ("2", "", "it is 3", "so " * 30)]
    answers += [("2 + 2?", "it is four", paid * step / 50) for paid in (0, 1, 0, 1)]
    return [
        {"input": prompt, "output": text, "gts": "4", "score": paid, "step": step, "acc": float(paid > 0)}
        for prompt, text, paid in answers
    ]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def give(watch, block, *, begins_file=False):
    watch.take(Reading(block, begins_file=begins_file))
    return watch


def rewrite(watch, text):
    """The file is saved again, from its first byte."""
    return give(watch, text.encode(), begins_file=True)

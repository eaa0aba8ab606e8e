"""TensorBoard event files. Each scalar is an event of its own, so those of one step are gathered into a row."""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.protobuf import DAMAGED, Parser, Schema, parser_for
from rollwatch.daemon.formats.files.run_config import described_by
from rollwatch.daemon.formats.files.tracked import Scalar, TrackedRows
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Item

_SCHEMA: Schema = {
    "Event": {"step": (2, "int64"), "summary": (5, "Summary")},
    "Summary": {"values": (1, "Value[]")},
    "Value": {"tag": (1, "bytes"), "simple_value": (2, "float"), "tensor": (8, "Tensor")},
    "Tensor": {
        "dtype": (1, "int32"),
        "content": (4, "bytes"),
        "floats": (5, "float[]"),
        "doubles": (6, "double[]"),
        "ints": (7, "int32[]"),
        "texts": (8, "bytes[]"),
        "longs": (10, "int64[]"),
        "bools": (11, "bool[]"),
        "halves": (13, "uint32[]"),
        "unsigned_ints": (16, "uint32[]"),
        "unsigned_longs": (17, "uint64[]"),
    },
}
# Messages that are joined merge into one, so this reads many events as columns.
_COLUMNS_SCHEMA: Schema = {
    "Events": {"steps": (2, "int64[]"), "summary": (5, "Summary"), "session_logs": (7, "bytes[]")},
    "Summary": {"value": (1, "Values")},
    "Values": {"tags": (1, "bytes[]"), "numbers": (2, "float[]")},
}
_EVENTS_AT_ONCE = 512
_BFLOAT16 = 14  # the upper half of a float32
_LAYOUTS = {1: "<f", 2: "<d", 3: "<i", 4: "<B", 5: "<h", 6: "<b", 9: "<q", 10: "<?", _BFLOAT16: "<f", 19: "<e"}
_LAYOUTS |= {17: "<H", 22: "<I", 23: "<Q"}
_TRAINER_ARGUMENTS = b"args/text_summary"
_HPARAMS = b"_hparams_/"  # its tensor is a placeholder


class TensorBoard(Struct):
    rows: TrackedRows = field(default_factory=TrackedRows)
    curve: tuple[str, str] | None = None  # in a folder of `add_scalars`, the tag that all its curves share and its own

    def read(self, frames: Frames) -> list[Item]:
        items: list[Item] = [DAMAGED] * frames.damaged
        starts = range(0, len(frames.payloads), _EVENTS_AT_ONCE)
        batches = (frames.payloads[start : start + _EVENTS_AT_ONCE] for start in starts)
        scalars: Iterator[Scalar] = chain.from_iterable(
            _plain_scalars_in(one) or _scalars_in(one, items) for one in batches
        )
        if self.curve is not None:
            tag, own = self.curve
            scalars = ((step, own if key == tag else key, number) for step, key, number in scalars)
        rows = self.rows.read_scalars("tensorboard", scalars)
        return items + rows


def only_tag(frames: Frames) -> str | None:
    """Return the tag of these events' scalars, if they all have the same."""
    tags = {key for _, key, _ in _scalars_in(frames.payloads, [])}
    return tags.pop() if len(tags) == 1 else None


@cache
def _parsers() -> tuple[Parser, Parser]:
    return parser_for(_SCHEMA), parser_for(_COLUMNS_SCHEMA)


def _scalars_in(payloads: list[bytes], others: list[Item]) -> Iterator[Scalar]:
    """Yield the events' scalars, and add whatever else they say to `others`."""
    for event in map(_parsers()[0], payloads):
        if event is None:
            others.append(DAMAGED)
            continue
        for value in event.summary.values:
            number = value.simple_value if value.HasField("simple_value") else _scalar_in(value)
            if number is None:
                others += _described_in(value)
            else:
                yield event.step, _key_of(value.tag), number


def _plain_scalars_in(payloads: list[bytes]) -> Iterator[Scalar] | None:
    """The same at three times the speed, if each event is a step and one plain value, as nearly all are."""
    if (events := _parsers()[1](b"".join(payloads))) is None:
        return None
    steps, tags, numbers = events.steps, events.summary.value.tags, events.summary.value.numbers
    # Only a session log has a step and no value, and could make up for an event that has two.
    is_plain = len(steps) == len(tags) == len(numbers) == len(payloads) and not events.session_logs
    return zip(steps[:], map(_key_of, tags[:]), numbers[:], strict=True) if is_plain else None


@lru_cache(maxsize=1024)
def _key_of(tag: bytes) -> str:
    return tag[: limits.TEXT_CHARS].decode(errors="replace")


def _scalar_in(value: Any) -> float | None:
    """The one number in a tensor. Histograms, text and pictures have none."""
    tensor = value.tensor
    if (layout := _LAYOUTS.get(tensor.dtype)) is None or value.tag.startswith(_HPARAMS):
        return None
    whole_numbers = tensor.ints or tensor.longs or tensor.unsigned_ints or tensor.unsigned_longs
    if listed := tensor.floats or tensor.doubles or whole_numbers or tensor.bools:
        return float(listed[0]) if len(listed) == 1 else None
    packed = struct.pack("<H", tensor.halves[0] & 0xFFFF) if len(tensor.halves) == 1 else tensor.content
    packed = b"\0\0" + packed if tensor.dtype == _BFLOAT16 else packed
    return float(struct.unpack(layout, packed)[0]) if len(packed) == struct.calcsize(layout) else None


def _described_in(value: Any) -> list[Item]:
    if value.tag != _TRAINER_ARGUMENTS or not value.tensor.texts:
        return []
    arguments = mappings.parse(value.tensor.texts[0].decode(errors="replace"))
    return described_by(arguments) if isinstance(arguments, dict) else []

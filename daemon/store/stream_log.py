"""A stream's log: the items of each read, masked and numbered from 0. Runs are worked out again from it.

An item is stored as its code and its values in order, so the names of classes and fields may change freely.
Never change a code's meaning or the order of its fields; `tests/daemon/store/test_schema.py` holds them.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Union

import msgspec
from msgspec import Struct, msgpack
from msgspec.structs import astuple, fields, replace

from rollwatch.daemon.store.chunks import deflated, inflated
from rollwatch.processors import events, limits
from rollwatch.processors.assembly import items
from rollwatch.processors.masking import excerpt, mask, masked_fields
from rollwatch.processors.trimode import events as trimode

TABLE = """CREATE TABLE stream_log (
    stream TEXT NOT NULL, number INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (stream, number)
)"""

CODES: dict[int, type[Struct]] = {
    1: items.Row,
    2: items.Bar,
    3: items.Wiped,
    4: items.Started,
    5: items.Resumed,
    6: items.Plan,
    7: items.NextStep,
    8: items.Saved,
    9: items.Reprint,
    10: items.Completion,
    11: items.Ended,
    12: items.TrackerRun,
    13: items.TimeRange,
    14: items.Rows,
    15: items.Rotated,
    16: items.Late,
    20: events.RewardBatch,
    21: events.Comparison,
    22: events.Identity,
    23: events.Settings,
    24: events.Recognised,
    25: events.Sample,
    26: events.Busy,
    28: events.CheckpointWritten,
    29: events.CheckpointDeleted,
    30: events.Error,
    31: events.LastLines,
    32: events.Skipped,
    33: events.Unreadable,
    34: events.Progress,
    35: events.Complaint,
    36: events.Rollouts,
    40: events.Arrival,
    41: events.EndOfInput,
    42: events.StopRequested,
    43: events.JobResult,
    44: events.CheckpointKept,
    45: events.CheckpointsSeen,
    50: trimode.Probe,
    51: trimode.Routing,
    52: trimode.RankRouting,
    53: trimode.RewardStats,
    54: trimode.SampleReward,
    55: trimode.GenerationStats,
    56: trimode.Losses,
    57: trimode.SyncPoints,
}
_CODE_OF = {kind: code for code, kind in CODES.items()}
_COMPLETION_END_CHARS = 2000  # the test for a loop reads this much of a completion's end


def pack(read: Sequence[items.Item]) -> bytes:
    """Encode one read's items, without their secrets."""
    return deflated(msgpack.encode([(_CODE_OF[type(item)], *astuple(_masked(item))) for item in read]))


def unpack(body: bytes) -> list[items.Item]:
    """Decode what `pack` gave. Damage raises one of `chunks.DAMAGE`."""
    decoder, kinds = _decoder()
    stored = decoder.decode(inflated(body))
    return [kinds[type(one)](*astuple(one)) for one in stored]


def append(connection: sqlite3.Connection, stream: str, bodies: Mapping[int, bytes]) -> None:
    connection.executemany("REPLACE INTO stream_log VALUES (?, ?, ?)", ((stream, *pair) for pair in bodies.items()))


def remove(connection: sqlite3.Connection, stream: str) -> None:
    connection.execute("DELETE FROM stream_log WHERE stream = ?", (stream,))


def read(connection: sqlite3.Connection, stream: str, first: int) -> Iterator[bytes]:
    """Yield the packed reads from this number on."""
    return (body for _, body in numbered(connection, stream, first))


def numbered(connection: sqlite3.Connection, stream: str, first: int) -> Iterator[tuple[int, bytes]]:
    query = "SELECT number, body FROM stream_log WHERE stream = ? AND number >= ? ORDER BY number"
    return connection.execute(query, (stream, first))


def stored_form(code: int) -> type[Struct]:
    """Return a struct with the types of an item's fields in order, and none of their names."""
    types = [(f"field_{place}", one.type) for place, one in enumerate(fields(CODES[code]))]
    return msgspec.defstruct(f"Item{code}", types, tag=code, array_like=True, gc=False)


@cache
def _decoder() -> tuple[msgpack.Decoder[Any], dict[type, Any]]:
    kinds: dict[type, Any] = {stored_form(code): kind for code, kind in CODES.items()}
    any_item: Any = Union[tuple(kinds)]  # noqa: UP007 (the members are known only now)
    return msgpack.Decoder(list[any_item]), kinds


def _masked(item: items.Item) -> items.Item:
    match item:
        case items.Row() | events.RewardBatch() | events.Comparison():
            return replace(item, fields=masked_fields(item.fields))
        case items.Bar():
            return replace(item, text="", title=item.title and mask(item.title))
        case items.Completion() | events.Sample():
            return replace(item, text=_ends_of(item.text))
        case events.Settings():
            return replace(item, values=masked_fields(item.values))
        case events.Unreadable():
            return replace(item, reason=mask(item.reason))
        case events.JobResult():
            return replace(item, summary=excerpt(item.summary, limits.TEXT_CHARS))
    return item


def _ends_of(completion: str) -> str:
    """Return the start, which is shown, and the end, which is judged. It is masked before it is cut."""
    text = mask(completion)
    is_short = len(text) <= limits.TEXT_CHARS + _COMPLETION_END_CHARS
    return text if is_short else text[: limits.TEXT_CHARS] + text[-_COMPLETION_END_CHARS:]

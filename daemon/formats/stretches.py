"""Reads a stretch of like dicts of numbers straight into columns, with the bars that tqdm draws around them.

It is the prefilter's short cut to the batch that `batching.py` would make of the same lines, read one by one.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from itertools import islice
from operator import iadd, itemgetter
from typing import Annotated, Any, final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from rollwatch.daemon.formats.console import bars
from rollwatch.daemon.formats.mappings import MAX_KEYS
from rollwatch.processors.assembly.batching import FEWEST_ROWS, LEADING_ROWS
from rollwatch.processors.assembly.items import Bar
from rollwatch.processors.batch import Columns


def _bar(done: bytes, total: bytes) -> bytes:
    return rb"\n++[ 1][ 0-9][0-9]%%\|[^|{\n]*+\| *+%b/%b \[[0-9:<?., it/s]*+\] *+(?=\n)" % (done, total)


_COUNT = rb"(?!0\d)[0-9]{1,12}+"  # with no leading zero, so that two compare by their length and digits
# A dict, the bar that is drawn again after it, and the later bars up to the one that is wiped for the next dict.
_DICT_AND_BARS = re.compile(
    rb"\n(?P<dict>\{[^\n]*+)(?:(?P<redraw>%b)(?P<between>(?:%b)*?)%b\n++ {11,}+(?=\n))?(?:\n(?=\n))*+"
    % (
        _bar(b"(?P<done>%b)" % _COUNT, b"(?P<total>%b)" % _COUNT),
        _bar(_COUNT, b"(?P=total)"),
        _bar(b"(?P<next>%b)" % _COUNT, b"(?P=total)"),
    )
)
_OF_THE_BARS = [_DICT_AND_BARS.groupindex[name] for name in ("done", "total", "between", "next")]
_DONE = re.compile(rb"\| *+(\d++)/")
_QUOTE = ord('"')
_StorableInt = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]

_Match = re.Match[bytes]


@final
class Stretch(Struct, frozen=True):
    """Some lines of a block, which follow a dict with the same keys."""

    block: bytes
    start: int
    end: int
    fields: Columns
    size: int
    last_chars: int  # of the last dict
    bar_steps: list[int] | None
    last_bar: Bar | None
    # Row by row, as they were allocated. Freed by column, they would scatter the next block's values over memory,
    # which slows a report by a twelfth. So this holds them last: slots are cleared in the order of their names.
    values: list[Any]


def find_stretches(block: bytes) -> Iterator[Stretch]:
    """Yield the stretches of a block, in order. The first and the last rows of each are left to be read singly."""
    for dicts in _adjacent_dicts(block):
        place = 0
        while len(dicts) - place >= FEWEST_ROWS:
            keys, rows = _like_rows(dicts, place)
            if len(rows) >= FEWEST_ROWS:
                yield _stretch(keys, rows[LEADING_ROWS:-1], dicts[place + LEADING_ROWS - 1 : place + len(rows) - 1])
            place += len(rows) or 1


def _adjacent_dicts(block: bytes) -> Iterator[list[_Match]]:
    """Yield runs of dicts that have nothing between them, or nothing but one bar that moves on."""
    dicts, expected = list[_Match](), None
    for match in _DICT_AND_BARS.finditer(block):
        (done, total, between, wiped_at), (start, end) = match.group(*_OF_THE_BARS), match.span()
        if (start, done, total) != expected:
            yield dicts
            dicts = []
        dicts.append(match)
        moves_on = done is None or (
            (len(done), done) < (len(wiped_at), wiped_at) and not (between and _goes_back(between, int(done)))
        )
        expected = (end, wiped_at, total) if moves_on else None
    yield dicts


def _goes_back(bars_between: bytes, done: int) -> bool:
    return min(map(int, _DONE.findall(bars_between))) < done


def _like_rows(dicts: list[_Match], first: int) -> tuple[tuple[str, ...], list[Struct]]:
    """Decode from the first dict on, until one has other keys, holds more than numbers, or repeats the one before."""
    is_json, rows = b'"' in dicts[first]["dict"], list[Struct]()
    keys = _keys_of(dicts[first]["dict"], is_json)
    if not 0 < len(keys) < MAX_KEYS or keys != _keys_of(dicts[first + 1]["dict"], is_json):
        return keys, rows
    decode, last = _row_decoder(keys, is_json), None
    for match in islice(dicts, first, None):
        text = match[1]
        try:
            row = decode(_as_json(text, is_json))
        except (ValueError, msgspec.DecodeError):
            break
        if row == last or (_QUOTE in text) != is_json:
            break
        rows.append(last := row)
    return keys, rows


def _as_json(text: bytes, is_json: bool) -> bytes | str:
    return text if is_json else text.decode().replace("'", '"')


def _keys_of(text: bytes, is_json: bool) -> tuple[str, ...]:
    try:
        return () if b"\\" in text else tuple(_dict_decoder(is_json)(_as_json(text, is_json)))
    except (ValueError, msgspec.DecodeError):
        return ()


def _number(is_json: bool) -> Any:
    return _StorableInt | float if is_json else float


@lru_cache
def _dict_decoder(is_json: bool) -> Callable[[bytes | str], dict[str, Any]]:
    number = _number(is_json)
    return msgspec.json.Decoder(dict[str, number], strict=is_json).decode  # type: ignore[valid-type]


@lru_cache(maxsize=16)
def _row_decoder(keys: tuple[str, ...], is_json: bool) -> Callable[[bytes | str], Struct]:
    """Return a decoder of dicts with just these keys. A Trainer may quote its numbers, which JSON may not."""
    names = {f"field_{place}": key for place, key in enumerate(keys)}
    fields = [(name, _number(is_json)) for name in names]
    row = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row, strict=is_json).decode


def _stretch(keys: tuple[str, ...], rows: list[Struct], dicts: list[_Match]) -> Stretch:
    """Make a stretch of these rows. `dicts` begins with the one before the first."""
    before, last = dicts[0], dicts[-1]
    values: list[Any] = reduce(iadd, map(astuple, rows), [])
    fields = {key: values[place :: len(keys)] for place, key in enumerate(keys)}
    has_bars = last["redraw"] is not None
    start, end = (one.end("redraw" if has_bars else "dict") + 1 for one in (before, last))
    bar_steps = list(map(int, map(itemgetter(_OF_THE_BARS[0]), dicts[1:]))) if has_bars else None
    last_bar = bars.parse(last["redraw"].decode(errors="replace").lstrip("\n")) if has_bars else None
    return Stretch(last.string, start, end, fields, len(rows), len(last["dict"].decode()), bar_steps, last_bar, values)

"""Gathers a stream's routine rows into batches, and takes batches apart again where rows must go one by one."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any

from rollwatch.processors.assembly.items import Bar, Item, Meanings, Row, Rows, Wiped
from rollwatch.processors.batch import columns_of, rows_of
from rollwatch.processors.events import Rollouts

LEADING_ROWS = 2  # go singly, since whatever is new about a stretch of rows shows in these
FEWEST_ROWS = 8
PIECE_VALUES = 8000  # are judged in about a tenth of a second, even row by row
_VALUES_A_SAMPLE = 8
_WIPED = Wiped()
_LETTERS: dict[type, str] = {Bar: "b", Wiped: "w", Row: "r"}
# tqdm wipes its bar for a Trainer's dict, and then draws it again.
_ROW_WITH_ITS_BARS = re.compile(r"(?P<bars>b{1,1000}+w)?(?P<row>r)(?(bars)b)")
_ENOUGH_ROWS = re.compile(rf"r(?:[bw]*+r){{{FEWEST_ROWS - 1}}}")

_Span = tuple[int, int, Row, Bar | None]  # where a row's items begin and end, the row, and the bar that it is drawn at


def batched(items: list[Item]) -> list[Item]:
    """Return the same items, with the middle of each long stretch of like rows as one batch."""
    if len(items) < FEWEST_ROWS:
        return items
    gathered, taken = list[Item](), 0
    for stretch in _stretches(items):
        if len(stretch) >= FEWEST_ROWS and (batch := _batch_of(middle := stretch[LEADING_ROWS:-1])):
            gathered += (*items[taken : middle[0][0]], batch)
            taken = middle[-1][1]
    return gathered + items[taken:] if taken else items


def unbatched(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        if not isinstance(item, Rows):
            yield item
            continue
        for number, fields in enumerate(rows_of(item.fields, item.size)):
            step = item.steps[number] if item.steps else None
            row = Row(item.format, fields, step, *_traits(item))
            if item.bar_steps:
                bar = Bar("", "", item.bar_steps[number], item.bar_total, item.bar_step_seconds)
                yield from (bar, _WIPED, row, bar)
            else:
                yield row


def in_pieces(items: list[Item]) -> Iterator[list[Item]]:
    """Yield the same items, batched afresh, with about `PIECE_VALUES` at a time."""
    piece, values = list[Item](), 0
    for item in unbatched(items):
        piece.append(item)
        if (values := values + values_in(item)) >= PIECE_VALUES:
            yield batched(piece)
            piece, values = [], 0
    if piece:
        yield batched(piece)


def values_in(item: Item) -> int:
    """Return a rough measure of the work that an item makes."""
    if isinstance(item, Rollouts):
        return _VALUES_A_SAMPLE * len(item.kept) + len(item.groups)
    return len(item.fields) * getattr(item, "size", 1) if isinstance(item, Row | Rows) else 1


def _stretches(items: list[Any]) -> Iterator[list[_Span]]:
    """Yield runs of like rows that have nothing between them, or nothing but one bar that moves on."""
    kinds, stretch, end = "".join(map(_LETTERS.get, map(type, items), repeat("x"))), list[_Span](), 0
    last_likeness, last_fields, last_bar = None, None, None
    for match in _ROW_WITH_ITS_BARS.finditer(kinds) if _ENOUGH_ROWS.search(kinds) else ():
        begin, row, bar = end, items[place := match.start("row")], None
        is_adjacent, end = match.start() == end, match.end()
        if end > place + 1:
            before, bar = items[place - 2], items[place + 1]
            is_adjacent &= (
                last_bar is not None
                and last_bar.done < bar.done == before.done
                and before.total == bar.total
                and not (bar.title or before.title)
            )
            is_adjacent = is_adjacent and (place - begin == 2 or _moves_on(items[begin : place - 1], last_bar))
        likeness = (
            list(row.fields),
            row.format,
            row.rank,
            row.meanings,
            row.is_certain,
            row.step is None,
            bar and bar.total,
        )
        may_be_copy = row.step is None and row.fields == last_fields
        if not is_adjacent or likeness != last_likeness or may_be_copy:
            yield stretch
            stretch = []
        stretch.append((begin, end, row, bar))
        last_likeness, last_fields, last_bar = likeness, row.fields, bar
    yield stretch


def _traits(row: Row | Rows) -> tuple[int | None, int, Meanings, bool, bool]:
    return row.rank, row.size_bytes, row.meanings, row.is_certain, row.may_be_last


def _moves_on(bars: list[Bar], last: Bar | None) -> bool:
    """Whether these are all later drawings of one untitled bar."""
    return last is not None and all(not one.title and one.total == last.total and one.done >= last.done for one in bars)


def _batch_of(spans: list[_Span]) -> Rows | None:
    """Return None unless every value is a number. Text must be masked, and a missing value judged, row by row."""
    _, _, rows, bars = zip(*spans, strict=True)
    fields, last, bar = columns_of([row.fields for row in rows]), rows[-1], bars[-1]
    with suppress(TypeError):
        sum(map(sum, fields.values()))
        steps = None if last.step is None else [row.step for row in rows]
        batch = last.format, fields, len(rows), steps, *_traits(last)
        return Rows(*batch) if bar is None else Rows(*batch, [one.done for one in bars], bar.total, bar.step_seconds)
    return None

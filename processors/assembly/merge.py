"""Puts the items of several streams back in the order in which they were probably written.

Two files keep no record of how their lines interleaved, but each knows how far training had come. So while there
is a backlog, the stream that is furthest behind goes next, and a stream with more to be read holds up the others.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from rollwatch.processors import events
from rollwatch.processors.assembly import items
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.writers import SAME_MOMENT_SECONDS
from rollwatch.processors.key_mapping.layout import as_number

# Of items at one step, rows come first, and whatever ends or begins an attempt comes last.
# A snapshot knows nothing of restarts, so its rows wait for all else unless they are asked for their steps.
_ROW, _BAR, _SAVE, _END, _ERROR, _RESTART, _EARLY, _SNAPSHOT = range(8)
_Due = tuple[float, int]  # a step, and one of the above
_AT_ONCE: _Due = (-math.inf, _ROW)


@dataclass
class Buffer:
    """One stream's items that have been read, and not yet assembled."""

    held: deque[Item] = field(default_factory=deque)
    has_more: bool = True  # further items may be read without waiting
    step: int | None = None  # how far its own rows and bars have come
    attempt: int = 1  # the one in which they did
    time: float = 0.0  # when its next item arrived
    arrivals: deque[events.Arrival] = field(default_factory=deque)  # those that are ahead of the run's clock


def in_order(buffers: list[Buffer], assembler: Assembler) -> Iterator[tuple[int, Item]]:
    """Yield each item with its stream's number. It must be given to the assembler before the next is asked for."""
    while True:
        for buffer in buffers:
            while buffer.held and type(arrival := buffer.held[0]) is events.Arrival:
                buffer.time = arrival.time
                buffer.arrivals.append(arrival)
                buffer.held.popleft()
        current = _current(buffers, assembler)
        yield from _arrivals_until(min((buffer.time for _, buffer in current), default=math.inf), buffers)
        if not (current and all(buffer.held for _, buffer in current)):
            return
        number, buffer = current[0] if len(current) == 1 else _most_due(current, assembler)
        if assembler.attempts.has_copies and _next_record(number, buffer, assembler) == "estimated":
            number, buffer = yield from _with_own_step((number, buffer), current, assembler)
        item = buffer.held.popleft()
        yield number, item
        _advance(buffer, number, item, assembler)


def _arrivals_until(watermark: float, buffers: list[Buffer]) -> Iterator[tuple[int, Item]]:
    """Move the run's clock as far as every stream has come, so that a replay sees the pace that the run really had."""
    while due := [(one.arrivals[0].time, number) for number, one in enumerate(buffers) if one.arrivals]:
        time, number = min(due)
        if time > watermark:
            return
        yield number, buffers[number].arrivals.popleft()


def _current(buffers: list[Buffer], assembler: Assembler) -> list[tuple[int, Buffer]]:
    """Of each kind, the buffers of the earliest launch that has anything left to say."""
    streams, segments = assembler.streams, dict[str, int]()
    unfinished = [(number, buffer) for number, buffer in enumerate(buffers) if buffer.held or buffer.has_more]
    for number, _ in unfinished:
        kind, segment = streams[number].kind, streams[number].segment
        segments[kind] = min(segments.get(kind, segment), segment)
    return [one for one in unfinished if streams[one[0]].segment == segments[streams[one[0]].kind]]


def _most_due(waiting: list[tuple[int, Buffer]], assembler: Assembler) -> tuple[int, Buffer]:
    return min(waiting, key=lambda one: (_due(one[0], one[1], assembler), assembler.streams[one[0]].rank or 0))


def _with_own_step(
    due: tuple[int, Buffer], waiting: list[tuple[int, Buffer]], assembler: Assembler
) -> Generator[tuple[int, Item], None, tuple[int, Buffer]]:
    """Let a copy that knows the next step go first. A snapshot may be of a later attempt, so it lends only that."""
    number, buffer = next((one for one in waiting if _next_record(*one, assembler) == "own step"), due)
    row = buffer.held[0]
    if assembler.streams[number].is_snapshot and isinstance(row, items.Row):
        step = assembler.rows.read(row)[1]
        if step is not None and step > assembler.state.attempt.records.step and assembler.state.attempt.number == 1:
            yield due[0], items.NextStep(step)
            return due
    return number, buffer


def _next_record(number: int, buffer: Buffer, assembler: Assembler) -> Literal["estimated", "own step", None]:
    """How the buffer's next item would place a record, if it is the next row of this attempt."""
    row, attempts = buffer.held[0], assembler.attempts
    if type(row) is not items.Row or attempts.would_begin_attempt(number) or _is_early(number, assembler):
        return None
    if assembler.state.rotations.lags(number):
        return None
    (layout, step), writer = assembler.rows.read(row), attempts.writer(number, row.rank)
    if step is None:
        is_next = writer.rows >= assembler.state.attempt.records.count
        goes_back = writer.epoch_goes_back(as_number(row.fields.get("epoch"))) and not writer.owes_restart
        return "estimated" if layout.defining and is_next and not goes_back else None
    return None if writer.goes_back(step, layout.defining) and not writer.owes_restart else "own step"


def _due(number: int, buffer: Buffer, assembler: Assembler) -> _Due:
    item, steps = buffer.held[0], assembler.state.steps
    # Once another stream has begun the next attempt, what ends or restarts this one is overdue.
    here = -math.inf if buffer.attempt < assembler.state.attempt.number and buffer.step is not None else buffer.step
    if _is_early(number, assembler):
        return (math.inf, _EARLY)
    if assembler.attempts.has_copies and assembler.attempts.would_begin_attempt(number):
        return (_seam(number, buffer, assembler), _RESTART)
    match item:
        case _ if assembler.streams[number].is_snapshot and isinstance(item, items.Row | items.Ended):
            return (math.inf, _SNAPSHOT)
        case items.Row():
            return _row_due(number, item, assembler)
        case items.Bar() if assembler.state.bar_stream in (None, number) and steps.is_training_bar(item):
            if steps.begins_again(item):
                return (steps.bar, _RESTART)
            # The bar runs ahead until it shows the step of a row, and then waits for that row.
            return (item.done, _BAR) if steps.logged_steps else _AT_ONCE
        case items.Started() if here is not None:
            return (here, _RESTART)
        case items.Saved(step=step) if step is not None:
            return (step, _SAVE)
        case items.Ended(when="at_exit"):  # after any error that another stream has for this attempt
            return _AT_ONCE if here == -math.inf else (math.inf, _RESTART)
        case items.Ended():
            return (math.inf if here is None else here, _END)
        case events.Error() if here is not None:
            return (here, _ERROR)
        case events.Error() if not _fell_silent_first(number, assembler):
            return (math.inf, _ERROR)
    return _AT_ONCE


def _seam(number: int, buffer: Buffer, assembler: Assembler) -> float:
    """Return the step after which a later launch begins, where it repeats none, so that a copy may show no restart."""
    streams, writers = assembler.streams, assembler.state.writers.items()
    last = max((one.step or 0 for (its, _), one in writers if streams[its].kind == streams[number].kind), default=0)
    read = (assembler.rows.read(item) for item in buffer.held if type(item) is items.Row)
    first, second, *_ = *islice((step or 0 for layout, step in read if layout.defining), 2), 0, 0
    return last if last and first - last == second - first > 0 else math.inf


def _is_early(number: int, assembler: Assembler) -> bool:
    """Whether the attempt with which a stream begins is not even the next."""
    return assembler.streams[number].first_attempt > assembler.state.attempt.number + 1


def _row_due(number: int, row: items.Row, assembler: Assembler) -> _Due:
    (layout, step), writer = assembler.rows.read(row), assembler.attempts.writer(number, row.rank)
    if not layout.defining:
        may_be_part_of_a_record = assembler.attempts.has_copies or row.is_certain
        return (step, _ROW) if step is not None and may_be_part_of_a_record else _AT_ONCE
    epoch = as_number(row.fields.get("epoch"))
    goes_back = writer.returns(step, epoch, layout.defining)
    if goes_back and not (writer.owes_restart or assembler.state.rotations.lags(number)):
        return (math.inf, _RESTART)
    if step is not None:
        return _AT_ONCE if goes_back else (step, _ROW)
    return _AT_ONCE if writer.rows < assembler.state.attempt.records.count else (assembler.state.steps.expected(), _ROW)


def _fell_silent_first(number: int, assembler: Assembler) -> bool:
    """Whether the others were written to long after this stream. If not, its error came last, as it has no steps."""
    latest = max(stream.written_at for stream in assembler.streams)
    return latest - assembler.streams[number].written_at >= SAME_MOMENT_SECONDS


def _advance(buffer: Buffer, number: int, item: Item, assembler: Assembler) -> None:
    state = assembler.state
    if type(item) is items.Row and (writer := assembler.attempts.writer(number, item.rank)).rows:
        buffer.step, buffer.attempt = writer.step or state.steps.last, state.attempt.number
    elif type(item) is items.Bar and state.bar_stream == number:
        buffer.step, buffer.attempt = state.steps.bar, state.attempt.number
    elif type(item) is items.Started:
        buffer.step = None

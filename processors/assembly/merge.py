"""Puts the items of several streams back in the order in which they were probably written.

Two files keep no record of how their lines interleaved, but each knows how far training had come. So while there
is a backlog, the stream that is furthest behind goes next, and a stream with more to be read holds up the others.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from rollwatch.processors import events
from rollwatch.processors.assembly import items
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.assembly.voices import SAME_MOMENT_SECONDS

# Of items at one step, rows come first, and whatever ends or begins an attempt comes last.
_ROW, _BAR, _SAVE, _END, _ERROR, _RESTART = range(6)
_Due = tuple[float, int]  # a step, and one of the above
_AT_ONCE: _Due = (-math.inf, _ROW)


class Lane:
    """One stream's items that have been read, and not yet assembled."""

    def __init__(self) -> None:
        self.held: deque[Item] = deque()
        self.has_more = True  # further items may be read without waiting
        self.step: int | None = None  # how far its own rows and bars have come
        self.attempt = 1  # the one in which they did


def in_order(lanes: list[Lane], assembler: Assembler) -> Iterator[tuple[int, Item]]:
    """Each item must be given to the assembler before the next is asked for."""
    streams = assembler.streams
    for turn in sorted({stream.turn for stream in streams}):
        side_by_side = [(number, lane) for number, lane in enumerate(lanes) if streams[number].turn == turn]
        while all(lane.held or not lane.has_more for _, lane in side_by_side):
            waiting = [(number, lane) for number, lane in side_by_side if lane.held]
            if not waiting:
                break
            number, lane = waiting[0] if len(waiting) == 1 else _most_due(waiting, assembler)
            item = lane.held.popleft()
            yield number, item
            _advance(lane, number, item, assembler)
        else:
            return


def _most_due(waiting: Iterable[tuple[int, Lane]], assembler: Assembler) -> tuple[int, Lane]:
    return min(waiting, key=lambda one: (_due(one[0], one[1], assembler), assembler.streams[one[0]].rank or 0))


def _due(number: int, lane: Lane, assembler: Assembler) -> _Due:
    item, steps = lane.held[0], assembler.state.steps
    # Once another stream has begun the next attempt, what ends or restarts this one is overdue.
    here = -math.inf if lane.attempt < assembler.state.attempt.number and lane.step is not None else lane.step
    match item:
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
        case items.Ended() if item.when != "at_last_step":
            return (math.inf if here is None else here, _END)
        case events.Error() if here is not None:
            return (here, _ERROR)
        case events.Error() if not _fell_silent_first(number, assembler):
            return (math.inf, _ERROR)
    return _AT_ONCE


def _row_due(number: int, row: items.Row, assembler: Assembler) -> _Due:
    (layout, step), voice = assembler.rows.read(row), assembler.attempts.voice(number, row.rank)
    if not layout.defining:
        return _AT_ONCE
    epoch = as_number(row.fields.get("epoch"))
    goes_back = voice.epoch_goes_back(epoch) if step is None else voice.goes_back(step, layout.defining)
    if goes_back:
        return _AT_ONCE if voice.owes_restart else (math.inf, _RESTART)
    if step is not None:
        return (step, _ROW)
    return _AT_ONCE if voice.rows < assembler.state.attempt.records.count else (assembler.state.steps.expected(), _ROW)


def _fell_silent_first(number: int, assembler: Assembler) -> bool:
    """An error in a stream with no steps came last, unless the others were written to long after it."""
    latest = max(stream.written_at for stream in assembler.streams)
    return latest - assembler.streams[number].written_at >= SAME_MOMENT_SECONDS


def _advance(lane: Lane, number: int, item: Item, assembler: Assembler) -> None:
    state = assembler.state
    if type(item) is items.Row and (voice := assembler.attempts.voice(number, item.rank)).rows:
        lane.step, lane.attempt = voice.step or state.steps.last, state.attempt.number
    elif type(item) is items.Bar and state.bar_stream == number:
        lane.step, lane.attempt = state.steps.bar, state.attempt.number
    elif type(item) is items.Started:
        lane.step = None

"""The seam: what a format may say. Rows hold values, and marks tell of the run's life.

A format reports what one stream says, and decides nothing: steps, ranks, repeats and attempts are the assembler's.
An event that needs no placing, such as `Error` or `Skipped`, may be yielded as it is.
"""

from typing import Literal, final

from msgspec import Struct

from rollwatch.processors.batch import Columns
from rollwatch.processors.events import Event, Fields

Meanings = tuple[tuple[str, str], ...]  # pairs of a signal's name and the key that holds it


class _Item(Struct, frozen=True, gc=False):
    pass


@final
class Row(_Item, frozen=True):
    """Values that were logged together: a whole step, a part of one, an evaluation, or none of these."""

    format: str
    fields: Fields
    step: int | None = None  # where the format has a place for it; a key such as `global_step` needs no help
    rank: int | None = None
    size_bytes: int = 0
    meanings: Meanings = ()  # keys that this format understands better than the shared tables do
    is_certain: bool = False  # no model or reward function could have printed it
    may_be_last: bool = False  # its trainer prints nothing after the last step's row


@final
class Rows(_Item, frozen=True):
    """A batch of rows that hold only numbers. `batching.py` makes it, and a format need not."""

    format: str
    fields: Columns
    size: int
    steps: list[int] | None = None
    rank: int | None = None
    size_bytes: int = 0  # of the latest
    meanings: Meanings = ()
    is_certain: bool = False
    may_be_last: bool = False
    bar_steps: list[int] | None = None  # where a bar was wiped for each row, and then drawn again
    bar_total: int | None = None
    bar_step_seconds: float | None = None


@final
class Started(_Item, frozen=True):
    """A trainer's start-up banner."""

    rank: int | None = None


class Resumed(_Item, frozen=True):
    """The trainer says where it picks up."""

    step: int | None = None
    path: str | None = None


class Plan(_Item, frozen=True):
    """Something that the trainer says about how far it will go."""

    total_steps: int | None = None
    epochs: float | None = None
    epoch_steps: float | None = None
    is_capped: bool = False  # by `max_steps`, so the total need not cover the epochs


@final
class Bar(_Item, frozen=True):
    """One drawing of a progress bar."""

    text: str
    title: str
    done: int
    total: int | None  # None for a bar that counts something other than steps, such as bytes
    step_seconds: float | None


class Wiped(_Item, frozen=True):
    """A bar was blanked out, as tqdm does before it prints a line."""


class NextStep(_Item, frozen=True):
    """The step of the next row, which will not say so itself."""

    step: int


class Saved(_Item, frozen=True):
    """A checkpoint. With no step it is the bar's if it has no path either, and otherwise the latest record's."""

    step: int | None = None
    path: str | None = None
    is_whole: bool = False  # the line is printed after the save, where most are printed before it


class Reprint(_Item, frozen=True):
    """Up to this many of the lines that follow are the log's last ones again. With 0, a reprint is over."""

    lines: int


class Rotated(_Item, frozen=True):
    """A newer file has taken this one's place as the log. Whoever holds it open may go on writing to it."""

    file: int


class Late(_Item, frozen=True):
    """What follows is out of turn, until a mark with no file says that this is over."""

    file: int | None = None  # a rotated one, or `NO_FILE` for a tracker's values that were stored out of order


NO_FILE = 0


class Completion(_Item, frozen=True):
    """A printed completion, as version 2 of the state database held one."""

    text: str
    step: int | None = None


class Ended(_Item, frozen=True):
    """The trainer's normal end. Some lines mean that only once it has trained.

    A tracker that closes its run `at_exit` does so however the script has ended, and yields to any sign of a failure.
    So does an exit status of 0, which a shell script gives whatever has become of the trainer that it ran.
    """

    when: Literal["now", "after_training", "at_exit", "exited_well"] = "now"
    is_certain: bool = False  # the launcher says so, which counts even where the records give no steps


class TrackerRun(_Item, frozen=True):
    """The id of the tracker's run, as the console or the tracker itself gives it."""

    id: str


class TimeRange(_Item, frozen=True):
    """The first and the latest time that the log has printed, in its own time zone."""

    first: str
    last: str


_RunMark = Started | Resumed | Plan | Bar | Wiped | NextStep | Saved | Completion | Ended | TrackerRun
LogMark = Reprint | Rotated | Late | TimeRange  # these tell of the log itself, whoever is writing it
Mark = _RunMark | LogMark
Item = Row | Rows | Mark | Event


def as_late(items: list[Item], file: int | None) -> list[Item]:
    """Return the items between the marks which say that they are out of turn, if a file is given."""
    return [Late(file), *items, Late()] if items and file is not None else items

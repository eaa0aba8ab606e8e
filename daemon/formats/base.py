"""The contract of a format. An instance reads one stream, its fields are all that it remembers, and it shares none."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.events import Skipped

UNPARSABLE = Skipped("unparsable")

Said = Sequence[Item] | None  # None if the line is not this format's, so that the next one may try it


class LineFormat(Protocol):
    def read(self, line: str, speaker: Speaker) -> Said:
        """Take a line without its prefixes and bars. Match only its start: the middle is where logs quote the model."""


class DocumentFormat(Protocol):
    """A format that claims a whole file by its first line."""

    def open(self, line: str) -> Said: ...

    def read(self, line: str) -> Said:
        """Read the next line. None gives the rest of the file to the line formats."""

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        """Give what waited for a next line. The file has ended, or if it `may_go_on` has only stopped growing."""


class FrameFormat(Protocol):
    def read(self, frames: Frames) -> Iterable[Item]: ...

"""A file that the splitter knows we cannot read."""

from msgspec import Struct

from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors.events import Unreadable


class Refusal(Struct):
    def read(self, frames: Frames) -> list[Unreadable]:
        return [Unreadable(reason.decode()) for reason in frames.payloads]

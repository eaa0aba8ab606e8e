"""The errors in console text that a file of records holds beside them."""

from msgspec import Struct, field

from rollwatch.daemon.formats.console.errors import Errors
from rollwatch.daemon.formats.console.prefixes import NOBODY, strip_prefix
from rollwatch.processors import lazy
from rollwatch.processors.events import Error

_COLOURS = lazy.pattern(r"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_LINE_CHARS = 4096  # an error is known by how its line begins
_MOST_PREFIXES = 8


class ConsoleErrors(Struct):
    errors: Errors = field(default_factory=Errors)
    partial: str = ""

    def read(self, text: str) -> list[Error]:
        """Take text that may begin or end in the middle of a line."""
        *lines, partial = (self.partial + text).replace("\r", "\n").split("\n")
        self.partial = partial[:_LINE_CHARS]
        return [error for line in lines for error in self._in_line(line[:_LINE_CHARS])]

    def _in_line(self, line: str) -> list[Error]:
        line, speaker = _COLOURS.sub("", line), NOBODY
        for _ in range(_MOST_PREFIXES):
            if not (line and (stripped := strip_prefix(line, speaker))):
                break
            line, speaker = stripped
        said = self.errors.read(line, speaker) if line.strip() else None
        return [item for item in said or () if isinstance(item, Error)]

"""What the very end of a stream says: a line with no newline yet, a traceback that stops short, and the last lines."""

import re
from copy import deepcopy
from itertools import pairwise

from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.processors.events import Error, LastLines
from rollwatch.processors.masking import excerpt, mask

_KEPT_BYTES = 8192
_SHOWN_LINES = 20
_SHOWN_CHARS = 240
_FRAME_AT_THE_END = re.compile(rb'  File "[^\n]*+(?:\n[^\n]{0,200}?    [^\n]*+){0,3}\s*+\Z')
_CUT_SHORT = Error("unexplained", "caught", "a traceback that stops before its error")


class Tail:
    """A stream's last bytes. They are not masked, so they are never saved."""

    def __init__(self) -> None:
        self._bytes = b""
        self.unfinished = b""

    def add(self, block: bytes) -> None:
        if len(joined := self._bytes + block) >= _KEPT_BYTES:
            joined = joined[-_KEPT_BYTES:].partition(b"\n")[2]  # half a line may begin inside a secret
        self._bytes, self.unfinished = joined, b"" if block else self.unfinished

    def last_lines(self) -> list[LastLines]:
        """Of a bar that was drawn several times running, only the last drawing."""
        # It is masked whole, since a secret may stand on the line after its name.
        text = mask((self._bytes + self.unfinished[:_KEPT_BYTES]).decode(errors="replace"))
        lines = [line for line in text.split("\n") if line.strip()]
        shown = [line for line, after in pairwise([*lines, ""]) if not ("%|" in line and "%|" in after)]
        masked = [excerpt(line.rstrip(), _SHOWN_CHARS) for line in shown[-_SHOWN_LINES:]]
        return [LastLines(masked)] if masked else []  # after a restart of ours, those that were saved stand

    def broken_traceback(self, decoder: ParserState) -> list[Error]:
        """A kill or a full disk can end a log amid the frames."""
        is_broken = decoder.formats.errors.open and _FRAME_AT_THE_END.search(self._bytes)
        return [_CUT_SHORT] if is_broken else []


def errors_in_unfinished(line: bytes, decoder: ParserState) -> list[Error]:
    """The rest of the line may yet come, so it is read by a copy, and nothing in it is believed but an error."""
    trial = ParserState(at_start_of_file=False)
    trial.formats.errors = deepcopy(decoder.formats.errors)
    batches = () if decoder.document else Parser(trial).decode(prefilter(line + b"\n"))
    return [item for items in batches for item in items if isinstance(item, Error)]

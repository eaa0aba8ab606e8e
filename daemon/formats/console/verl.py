"""verl's console logger, which Agent Lightning shares: `step:N - key:value - key:value`."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.mappings import MAX_KEYS
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import layout_of

_STEP = lazy.pattern(r"step:(\d{1,12}) - ")
# The last value can have another stream's text glued to it.
_PAIR = lazy.pattern(
    r"(.{1,300}?):(?:(?:[\w.]+\()?(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b))|(True|False|None)\b)", re.ASCII
)
_REPEATED = lazy.pattern(r" \[repeated \d+x across cluster\].*")
_WORDS = {"True": 1.0, "False": 0.0, "None": None}


class Verl(Struct):
    line_endings: list[str] = []  # the keys that its lines have lately ended on
    whole_line: list[str] = []  # the first keys of such a line

    def read(self, line: str, speaker: Speaker) -> Said:
        if (head := _STEP.match(line)) is None:
            return None
        pairs = _REPEATED.sub("", line[head.end() :]).split(" - ", MAX_KEYS)[:MAX_KEYS]
        matches = filter(None, map(_PAIR.match, pairs))
        fields = {match[1]: float(match[2]) if match[2] else _WORDS[match[3]] for match in matches}
        if not fields:
            return None if ": " in line else [UNPARSABLE]  # with a space after the colon, it is some other loop's
        cut = [UNPARSABLE] if self._drop_cut_value(fields) else []
        # verl logs a step after validating and saving it, and prints nothing more if there is no validation.
        return [*cut, Row("verl", fields, int(head[1]), speaker.rank, len(line), may_be_last=True)]

    def _drop_cut_value(self, fields: Fields) -> bool:
        """Drop a last value that may be cut, as 1480 to 1. Only whole lines end on the same few keys."""
        last_key, endings = next(reversed(fields)), self.line_endings
        if last_key in endings or not (training := layout_of(tuple(fields)).training):
            return False
        # A trainer that logs a step in several lines ends each on a key of its own.
        is_cut = any(key == last_key for _, key in training) and not fields.keys().isdisjoint(self.whole_line)
        if is_cut:
            del fields[last_key]
        else:
            self.whole_line = list(fields)[:8]
        endings[:] = [*endings[-7:], last_key]
        return is_cut

"""Values that a loop shows only at the end of its progress bar."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.loops import lines
from rollwatch.daemon.formats.loops.course import IN_A_BAR
from rollwatch.daemon.formats.loops.lines import Counter, Reading
from rollwatch.processors.assembly.items import Bar

# Bars that start again within every step, and show one micro-batch or a running mean.
_INNER_BAR = re.compile(r"\s*(?:Train epoch|gather|make_experience)|.*?(?i:eval|valid|test|generat|rollout|sampl)")
_BAR_EPOCH = re.compile(r"(?:epoch|episode) ?\[?(\d{1,9})(?:/(\d{1,9}))?", re.IGNORECASE)


class Postfix(Struct):
    """As it was last drawn."""

    done: int = -1
    text: str = ""

    def read(self, bar: Bar) -> Reading | None:
        """A loop sets it once a step. tqdm draws it then, and again when the bar moves on."""
        bracket = bar.text.rfind("[", 0, bar.text.find("=", len(bar.title)))
        text = bar.text[bracket:].split(", ", 2)[-1].rstrip("]")  # after the times and the rate
        is_news = text != self.text or (bar.done == self.done and bar.done != bar.total)
        self.done, self.text = bar.done, text
        if not is_news or _INNER_BAR.match(bar.title) or (reading := lines.read(text)) is None:
            return None
        outer = _BAR_EPOCH.search(bar.title)
        epochs = (int(outer[1]), int(outer[2]) if outer[2] else None) if outer else (None, None)
        return Reading(Counter(IN_A_BAR, bar.done, bar.total, *epochs), reading.fields)

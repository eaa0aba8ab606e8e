"""For a log that no format reads: its commonest line of numbers, and a pattern that would read it."""

import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from rollwatch.daemon.formats.console.prefixes import NOBODY, strip_prefix
from rollwatch.processors import lazy
from rollwatch.processors.key_mapping.patterns import guess
from rollwatch.processors.signals import RECORD_SIGNALS

_NUMBER = lazy.pattern(r"([-+]?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?)")
_VALUE = r"[-+.\deE]++|nan|inf"
_NAME = lazy.pattern(r"[^\W\d][\w/]*+")
_LONGEST_LINE = 500
_FEWEST_LINES = 3


class Unread(Struct, frozen=True):
    example: str
    count: int
    pattern: str


def commonest(lines: Iterable[str]) -> Unread | None:
    """Return the commonest of lines that differ only in their numbers. A loop's have one with decimals."""
    counts: Counter[tuple[str, ...]] = Counter()
    ends: dict[tuple[str, ...], tuple[str, str]] = {}
    for line in map(_bare, lines):
        parts = _NUMBER.split(line) if len(line) <= _LONGEST_LINE and line.isprintable() else []
        if any("." in number for number in parts[1::2]):
            shape = tuple(" ".join(text.split()) for text in parts[::2])
            counts[shape] += 1
            ends[shape] = ends.get(shape, (line,))[0], line
    shape, count = max(counts.items(), key=lambda counted: counted[1], default=((), 0))
    return Unread(ends[shape][0], count, _pattern(*ends[shape])) if count >= _FEWEST_LINES else None


def _bare(line: str) -> str:
    while stripped := strip_prefix(line[: 2 * _LONGEST_LINE], NOBODY):
        line = stripped[0]
    return line.strip()


def _pattern(first_line: str, last_line: str) -> str:
    """Suggest a pattern. A whole number that grows is the step, and the reward is a decimal so named or the first."""
    parts, later = _NUMBER.split(first_line), _NUMBER.split(last_line)
    groups: dict[str, int] = {}
    unnamed = []
    for place in range(1, len(parts), 2):
        guessed = guess((_NAME.findall(parts[place - 1]) or [""])[-1])
        if parts[place].isdecimal() and later[place].isdecimal() and int(parts[place]) < int(later[place]):
            groups.setdefault("step", place)
        elif guessed and guessed.signal in RECORD_SIGNALS:
            groups.setdefault(guessed.signal, place)
        elif "." in parts[place] + later[place]:
            unnamed.append(place)
    if unnamed:
        groups.setdefault("reward", unnamed[0])
    names = {place: name for name, place in groups.items()}
    pattern = "^"
    for place in range(1, max(names, default=0) + 1, 2):
        pattern += "".join(rf"\s*{re.escape(word)}" for word in parts[place - 1].split())
        pattern += rf"\s*(?P<{names[place]}>{_VALUE})" if place in names else rf"\s*(?:{_VALUE})"
    return pattern

"""A user's regular expression, which cannot block the daemon however it backtracks.

It is written in the dialect of Python's `re`, and run by `regex`, which has the same features and takes a deadline.
"""

import re
import time
import warnings
from functools import lru_cache
from typing import Any

MAX_LINE_CHARS = 2**16
_MOST_SAVED_SECONDS = 0.1
_SECONDS_PER_CHAR = 2e-6
_SHORT_LINE_CHARS = 64
_MOST_PARTS = 100_000
_TOKEN = re.compile(
    r"(?P<set>\[\^?\]?(?:\\.|[^\]\\])*+\])|(?P<repeat>[*+?]|\{(?=[\d,])(?P<least>\d*+)(?:,\d*+)?\})[?+]?"
    r"|\(\?\#[^)]*+\)|\(\??|\\N\{[^}]*+\}|\\.|.",
    re.DOTALL,
)


class UserRegex:
    """Each line earns it time by its length, and what quick lines leave is saved for slow ones.

    A deadline for each line would not do, since one read can bring thousands of slow lines.
    """

    def __init__(self, pattern: str) -> None:
        """Raises a ValueError of one line if the pattern cannot be used."""
        self._compiled = _compile(pattern)
        self.groups: list[str] = sorted(self._compiled.groupindex, key=self._compiled.groupindex.get)
        self._saved_seconds = _MOST_SAVED_SECONDS

    def search(self, line: str) -> dict[str, str] | None:
        """The text of each named group that took part. Raises TimeoutError if the time ran out."""
        line = line[:MAX_LINE_CHARS]
        seconds = self._saved_seconds + max(len(line), _SHORT_LINE_CHARS) * _SECONDS_PER_CHAR
        self._saved_seconds, deadline = 0.0, time.thread_time() + seconds
        while seconds > 0:
            try:
                match = self._compiled.search(line, concurrent=False, timeout=seconds)
            except TimeoutError:  # its clock also counts our other threads, so there may be time left
                seconds = deadline - time.thread_time()
                continue
            except MemoryError:  # it refuses to backtrack any deeper
                break
            self._saved_seconds = min(max(deadline - time.thread_time(), 0.0), _MOST_SAVED_SECONDS)
            return match and {name: text for name, text in match.groupdict().items() if text is not None}
        raise TimeoutError


@lru_cache(maxsize=256)
def _compile(pattern: str) -> Any:
    import regex  # most configs have no pattern

    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
        if _parts_when_unrolled(pattern) > _MOST_PARTS:
            raise ValueError(f"its repeats come to more than {_MOST_PARTS:,} parts; use + or * for a long one")
        return regex.compile(_TOKEN.sub(_as_re_reads_it, pattern), regex.VERSION0)
    except RecursionError:
        raise ValueError("`pattern` is not a regular expression: its groups are nested too deeply") from None
    except (re.error, regex.error, OverflowError, ValueError) as error:
        raise ValueError(f"`pattern` is not a regular expression: {' '.join(str(error).split())}") from None


def _as_re_reads_it(token: re.Match[str]) -> str:
    """To `regex`, {e} asks for a fuzzy match and [[:alpha:]] is a class. To `re` they are plain characters."""
    if token["set"]:
        return "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", token[0][1:])
    return r"\{" if token[0] == "{" else token[0]


def _parts_when_unrolled(pattern: str) -> int:
    """`regex` writes out every repeat that must match, so a short pattern could take gigabytes to compile."""
    open_groups, latest = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("(", "(?"):
            open_groups.append(0)
            continue
        if token["repeat"]:
            latest *= int(token["least"] or 0) + (token["repeat"] == "+")
        else:
            latest = open_groups.pop() if token[0] == ")" and len(open_groups) > 1 else 1
        open_groups[-1] += latest
    return sum(open_groups)

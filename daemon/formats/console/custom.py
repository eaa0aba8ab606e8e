"""Any other trainer, described in the config by its keys or by a regular expression."""

import re
import time
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.picking import picked
from rollwatch.processors.assembly.items import Meanings, Row
from rollwatch.processors.events import Rollout, Skipped
from rollwatch.processors.key_mapping.layout import as_step
from rollwatch.processors.signals import COMPONENT_PREFIX, RECORD_SIGNALS, VALIDATION_SIGNALS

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
    """A user's pattern, with a budget of time. Each line adds by its length, and quick ones save for slow ones.

    A deadline for each line would not do, since one read can bring thousands of slow lines.
    """

    def __init__(self, pattern: str) -> None:
        """Compile a pattern, or raise a ValueError of one line."""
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
    """Escape what is plain to `re`. To `regex`, {e} asks for a fuzzy match and [[:alpha:]] is a class."""
    if token["set"]:
        return "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", token[0][1:])
    return r"\{" if token[0] == "{" else token[0]


def _parts_when_unrolled(pattern: str) -> int:
    """Count a pattern's parts with its repeats written out, as `regex` does. A short one could take gigabytes."""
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


OUT_OF_TIME = (Skipped("pattern_timeout"),)
_COMPONENT_GROUP = "component_"  # a group's name cannot hold a slash
_NAMES = ("step", *RECORD_SIGNALS, *VALIDATION_SIGNALS)


class CustomFormat(Struct, frozen=True, forbid_unknown_fields=True):
    runs: str = "*"
    keys: dict[str, str] = {}
    pattern: str | None = None

    def __post_init__(self) -> None:
        if not self.keys and self.pattern is None:
            raise ValueError("give `keys`, `pattern` or both")
        _check_names([name for name in self.keys if not can_be_given(name)], f"{COMPONENT_PREFIX}NAME")
        if self.pattern is not None:
            groups = UserRegex(self.pattern).groups
            if not groups:
                raise ValueError("`pattern` needs a named group, such as (?P<reward>\\S+)")
            named = [name for name in groups if not name.startswith(_COMPONENT_GROUP) and name != "completion"]
            _check_names(named, f"completion, {_COMPONENT_GROUP}NAME")


def can_be_given(signal: str) -> bool:
    """Whether a `[[format]]` can say which key this is."""
    return signal in _NAMES or signal.startswith(COMPONENT_PREFIX)


def _check_names(names: Iterable[str], others: str) -> None:
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"`{name}` is not a signal; use one of {', '.join(_NAMES)}, {others}")


def meanings_of(customs: Iterable[CustomFormat]) -> Meanings:
    return tuple(pair for custom in customs for pair in custom.keys.items())


def pattern_meanings(customs: Iterable[CustomFormat]) -> Meanings:
    return tuple(pair for custom in customs if custom.pattern is not None for pair in _group_meanings(custom.pattern))


def _group_meanings(pattern: str) -> Meanings:
    groups = (group for group in UserRegex(pattern).groups if group != "completion")
    return tuple((group.replace(_COMPONENT_GROUP, COMPONENT_PREFIX, 1), group) for group in groups)


class Pattern:
    """One of the user's patterns, as a line format. Each match is a row."""

    def __init__(self, pattern: str) -> None:
        self._pattern = UserRegex(pattern)
        self._meanings = _group_meanings(pattern)

    def read(self, line: str, speaker: Speaker) -> Said:
        try:
            texts = self._pattern.search(line)
        except TimeoutError:
            return OUT_OF_TIME
        if texts is None:
            return None
        completion = texts.pop("completion", None)
        try:
            fields = {name: _value(text) for name, text in texts.items()}
        except ValueError:
            return [UNPARSABLE]
        step = as_step(fields.get("step"))
        rows = [Row("custom", fields, step, speaker.rank, len(line), self._meanings, is_certain=True)] if fields else []
        return rows if completion is None else [*rows, picked([Rollout(completion)], step, is_printed=True)]


def _value(text: str) -> float | None:
    """Read a number. A list such as `1.0, -1.0` is a batch's values, and stands for their mean."""
    if text.strip() in ("None", "null"):
        return None
    values = [float(item) for item in text.split(", ")]
    return sum(values) / len(values)

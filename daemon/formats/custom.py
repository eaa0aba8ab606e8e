"""Any other trainer, described in the config by its keys or by a regular expression."""

from collections.abc import Iterable

from msgspec import Struct

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.text.prefixes import Speaker
from rollwatch.daemon.formats.user_regex import UserRegex
from rollwatch.processors.assembly.items import Completion, Meanings, Row
from rollwatch.processors.assembly.keys import as_step
from rollwatch.processors.events import Skipped
from rollwatch.processors.vocabulary import COMPONENT_PREFIX, RECORD_SIGNALS, VALIDATION_SIGNALS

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
        return rows if completion is None else [*rows, Completion(completion, step)]


def _value(text: str) -> float | None:
    """A list such as `1.0, -1.0` is a batch's values, and stands for their mean."""
    if text.strip() in ("None", "null"):
        return None
    values = [float(item) for item in text.split(", ")]
    return sum(values) / len(values)

"""Any other trainer, described in the config by its keys or by a regular expression."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript, as_step
from rollwatch.processors.events import Sample
from rollwatch.processors.vocabulary import COMPONENT_PREFIX, RECORD_SIGNALS, VALIDATION_SIGNALS

MAX_PATTERN_LINE_CHARS = 2**16
_COMPONENT_GROUP = "component_"  # a group's name cannot hold a slash
_NAMES = ("step", *RECORD_SIGNALS, *VALIDATION_SIGNALS)


class CustomFormat(Struct, frozen=True, forbid_unknown_fields=True):
    runs: str = "*"
    keys: dict[str, str] = {}
    pattern: str | None = None

    def __post_init__(self) -> None:
        if not self.keys and self.pattern is None:
            raise ValueError("give `keys`, `pattern` or both")
        _check_names([name for name in self.keys if not name.startswith(COMPONENT_PREFIX)], f"{COMPONENT_PREFIX}NAME")
        if self.pattern is not None:
            try:
                groups = re.compile(self.pattern).groupindex
            except re.error as error:
                raise ValueError(f"`pattern` is not a regular expression: {error}") from None
            if not groups:
                raise ValueError("`pattern` needs a named group, such as (?P<reward>\\S+)")
            named = [name for name in groups if not name.startswith(_COMPONENT_GROUP) and name != "completion"]
            _check_names(named, f"completion, {_COMPONENT_GROUP}NAME")


def _check_names(names: Iterable[str], others: str) -> None:
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"`{name}` is not a signal; use one of {', '.join(_NAMES)}, {others}")


class CustomDecoder:
    def __init__(self, formats: Iterable[CustomFormat]) -> None:
        self.keys: list[tuple[str, str]] = []  # our name, and the trainer's
        self.patterns: list[re.Pattern[str]] = []
        for custom in formats:
            self.keys += custom.keys.items()
            if custom.pattern is not None:
                self.patterns.append(pattern := re.compile(custom.pattern))
                groups = [group for group in pattern.groupindex if group not in ("step", "completion")]
                self.keys += [(group.replace(_COMPONENT_GROUP, COMPONENT_PREFIX, 1), group) for group in groups]

    def decode(self, line: str, transcript: Transcript) -> bool:
        """Whether one of the user's patterns matched."""
        match = next(filter(None, (pattern.search(line, 0, MAX_PATTERN_LINE_CHARS) for pattern in self.patterns)), None)
        if match is None:
            return False
        texts = {name: text for name, text in match.groupdict().items() if text is not None}
        completion = texts.pop("completion", None)
        try:
            fields: dict[str, Any] = {name: _value(text) for name, text in texts.items()}
        except ValueError:
            transcript.events.append(UNPARSABLE)
            return True
        step = as_step(fields.get("step"))
        transcript.add_row("custom", fields, step, len(line))
        if completion is not None:
            transcript.events.append(Sample(transcript.steps.last if step is None else step, completion))
        return True


def _value(text: str) -> float | None:
    """A list such as `1.0, -1.0` is a batch's values, and stands for their mean."""
    if text.strip() in ("None", "null"):
        return None
    values = [float(item) for item in text.split(", ")]
    return sum(values) / len(values)

"""The settings that a trainer prints as it starts: verl's, a Hugging Face Trainer's, Megatron's and argparse's."""

import re
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.processors import lazy
from rollwatch.processors.events import Settings

_LONGEST_LINE = 16_384
_DEEPEST = 8
_LIST_ITEMS = 16
_PATIENCE_LINES = 300  # other ranks print into a listing, and a chat template runs over many lines
_OPENING = lazy.pattern(
    r"""(?P<nested>\{'actor_rollout_ref':\ \{)
      | (?P<dotted>-{10,40}\ arguments\ -{10,40}$)
      | (?:[\w/ ]{0,40}(?:[Pp]arameters|[Aa]rg(?:ument)?s|[Cc]onfig)[:=]?\ )?
        (?:[A-Z]\w{0,30}(?:Config|Arguments)|TrainingArguments|Namespace)\((?:(?P<assigned>$)|(?P<call>(?=\w{1,80}=)))
    """,
    re.VERBOSE,
)
_NESTED_KEY = lazy.pattern(r"[ {]*'([\w.@/-]{1,80})': ")
_ITEM = lazy.pattern(r" +(['\d-].{0,200})")
_NEXT_SPEAKER = lazy.pattern(r"\(\w{0,80} ?pid=")  # Ray may run another worker's line into this one
_DOTTED = lazy.pattern(r"\s*(\w{1,80}) \.{2,80} (.*)")
_ASSIGNED = lazy.pattern(r"(\w{1,80})=(.*),$")
_ARGUMENT = lazy.pattern(r"(?:^|, )(\w{1,80})=")


class Configs(Struct):
    """Reads printed settings. Each line of a listing gives its own, so that one cut short loses nothing."""

    listing: Literal["nested", "dotted", "assigned"] | None = None
    worker: str | None = None
    other_lines: int = 0  # in a row
    path: list[tuple[int, str]] = []  # the column and name of each key above this line
    items: list[str] = []  # of a list that goes on in the next line

    def read(self, line: str, speaker: Speaker) -> Said:
        if self.listing and speaker.worker == self.worker and (said := self._go_on(line[:_LONGEST_LINE])) is not None:
            return said
        if (opening := _OPENING.match(line)) is None:
            return None
        if opening["call"] is not None:
            return [Settings(_arguments(line[opening.end() : _LONGEST_LINE].rstrip().removesuffix(")")))]
        self.worker, self.other_lines, self.path, self.items = speaker.worker, 0, [], []
        self.listing = "nested" if opening["nested"] else "dotted" if opening["dotted"] else "assigned"
        return self._nested(line[:_LONGEST_LINE]) if opening["nested"] else ()

    def _go_on(self, line: str) -> Said:
        if self.listing == "nested":
            said = self._nested(line) if line.startswith(" ") else None
            is_last = said is not None and line.endswith("}")
        else:
            found = (_DOTTED if self.listing == "dotted" else _ASSIGNED).match(line)
            said = [Settings({found[1]: mappings.setting_in(found[2])})] if found else None
            is_last = line == ")" or line.startswith("-" * 10)
        self.other_lines = self.other_lines + 1 if said is None else 0
        if is_last or self.other_lines > _PATIENCE_LINES:
            self.listing = None
        return said

    def _nested(self, line: str) -> Said:
        """Read a line of `pprint`, which puts each key on a line of its own, in a column that tells its depth."""
        end = 0
        while (key := _NESTED_KEY.match(line, end)) and len(self.path) <= _DEEPEST:
            self.path = [*(above for above in self.path if above[0] < key.start(1)), (key.start(1), key[1])]
            self.items, end = [], key.end()
        if not end and not (self.items and _ITEM.match(line)):
            return None
        text = _NEXT_SPEAKER.split(line[end:], 1)[0].strip().removesuffix(",")
        text = "{}" if text.startswith("{}") else text.rstrip("}")
        items = [*self.items, text[:200]][:_LIST_ITEMS]
        self.items = items if items[0].startswith("[") and not text.endswith("]") else []
        return [Settings({".".join(name for _, name in self.path): mappings.setting_in(", ".join(items))})]


def _arguments(text: str) -> dict[str, object]:
    _, *parts = _ARGUMENT.split(text)
    return {name: mappings.setting_in(value) for name, value in zip(parts[::2], parts[1::2], strict=True)}

"""`trainer_state.json`, and other JSON lists of steps. Each is rewritten whole, so old entries come round again."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.console.dicts import Dicts
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Ended, Item, Plan, Saved, Started
from rollwatch.processors.key_mapping.layout import layout_of

HISTORY = "log_history"  # and the name of a list that is the whole file
_NAMES_A_HISTORY = re.compile(r"hist|log|metric|record|train|eval|stat|curve", re.IGNORECASE)


class _Seen(Struct):
    first_entry: int  # its hash
    entries: int = 0


class StateFile(Struct):
    lists: dict[str, _Seen] = {}
    places: dict[str, int] = {}  # in each list, since the file began
    header: dict[str, int] = {}
    dicts: Dicts = field(default_factory=Dicts)
    output_dir: str | None = None  # set where each file is the state of a checkpoint in this folder

    def begin(self) -> None:
        self.places = {}

    def read_entry(self, name: str, entry: Any) -> Iterator[Item]:
        if not isinstance(entry, dict) or not (name == HISTORY or _is_a_step(name, entry)):
            return
        if name not in self.places and len(self.places) >= limits.LABELS:
            return
        place = self.places[name] = self.places.get(name, 0) + 1
        if place == 1:
            first_entry = zlib.crc32(ascii(entry).encode())
            if name in self.lists and self.lists[name].first_entry != first_entry:
                yield self._begin_again()
            self.lists = {one: self.lists[one] for one in list(self.lists)[-limits.LABELS :]}
            self.lists.setdefault(name, _Seen(first_entry))
        if (seen := self.lists.get(name)) and place > seen.entries:
            seen.entries = place
            yield from self.dicts.read_json(entry, "trainer_state" if name == HISTORY else "json", None, 0)

    def read_header(self, key: str, value: int | None) -> Iterator[Item]:
        if value is None:
            return
        if key == "global_step" and value < self.header.get(key, 0) and not self.places:
            yield self._begin_again()
        self.header[key] = value
        if key == "max_steps" and value:
            yield Plan(value)
            if self.output_dir and (step := self.header.get("global_step")):
                yield Saved(step, f"{self.output_dir}/checkpoint-{step}", is_whole=True)
            if self.places and self.header.get("global_step") == value:
                yield Ended()

    def _begin_again(self) -> Started:
        """Another run has written over the file."""
        self.lists = {}
        return Started()


def _is_a_step(list_name: str, entry: dict[str, Any]) -> bool:
    """Other lists hold samples, settings, or the turns of an episode, each with a step and a reward."""
    layout = layout_of(tuple(entry)[: mappings.MAX_KEYS])
    return layout.step_key is not None and (len(layout.training) > 1 or bool(_NAMES_A_HISTORY.search(list_name)))

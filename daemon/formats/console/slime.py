"""slime and miles, which log a rollout and then the steps that train on it, each on a line of its own."""

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.events import Fields

_LINE = lazy.pattern(r"\s*(step|critic-step|rollout|perf|eval) (\d{1,12}): (\{'(?:train|rollout|perf|eval)/.*\})")


class Slime(Struct):
    rollout: Fields = {}  # joins the first step that trains on it, since rollouts are counted on an axis of their own
    step: int | None = None

    def read(self, line: str, speaker: Speaker) -> Said:
        if (match := _LINE.match(line)) is None:
            return None
        kind, number, text = match[1], int(match[2]), match[3]
        if not isinstance(mapping := mappings.parse(text), dict):
            return [UNPARSABLE]
        fields = mappings.plain(mapping)
        if kind == "eval":
            return [Row("slime", {key: fields[key] for key in fields if key.startswith("eval/")}, self.step or 0)]
        if kind == "critic-step":  # it trains beside the actor, on the same axis
            return [Row("slime", {key: fields[key] for key in fields if "critic" in key}, number, speaker.rank)]
        if kind != "step":
            self.rollout = mappings.plain(self.rollout | fields)
            return ()
        if number != self.step:
            fields, self.rollout, self.step = fields | self.rollout, {}, number
        return [Row("slime", fields, number, speaker.rank, len(text), is_certain=True)]

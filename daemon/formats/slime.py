"""slime and miles, which log a rollout and then the steps that train on it, each on a line of its own."""

import re
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript

LINE = re.compile(r"(step|rollout|perf|eval) (\d{1,12}): (\{'(?:train|rollout|perf|eval)/.*\})")


class Slime(Struct):
    rollout: dict[str, Any] = {}  # joins the record of the first step that trains on it

    def decode(self, match: re.Match[str], transcript: Transcript) -> None:
        kind, number, text = match.groups()
        mapping = mappings.parse(text)
        if not isinstance(mapping, dict):
            transcript.events.append(UNPARSABLE)
            return
        fields = mappings.plain(mapping)
        if kind == "eval":
            transcript.add_row(
                "slime", {key: fields[key] for key in fields if key.startswith("eval/")}, transcript.steps.last
            )
        elif kind != "step":
            self.rollout = mappings.plain(
                self.rollout | {key: fields[key] for key in fields if key.startswith("rollout/")}
            )
        elif int(number) != transcript.position.own_step:
            transcript.add_row("slime", fields | self.rollout, int(number), len(text))
            self.rollout = {}

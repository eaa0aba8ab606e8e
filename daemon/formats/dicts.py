"""Dicts on a line of their own: Hugging Face Trainer, TRL, Unsloth, ms-swift, JSON-lines files and role logs."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats import roles
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.text.prefixes import Speaker
from rollwatch.processors.assembly.items import Ended, Item, Plan, Row
from rollwatch.processors.events import Fields, Recognised, Skipped

_MEANT_FOR_US = re.compile(r"""['"](?:loss|reward|message|train_runtime|eval_loss|step)['"]\s*:""")
_STEP_OF_TOTAL = re.compile(r"(\d{1,12})/(\d{1,12})")
_SWIFT_STEP = "global_step/max_steps"
_WRAPPERS = ("data", "logs", "metrics")
_ROLLOUT_KEYS = frozenset({"prompt", "completion", "response", "input", "output", "messages"})


class Dicts(Struct):
    logs_learning_rate: bool = False

    def read(self, line: str, speaker: Speaker) -> Said:
        text = line.lstrip()
        if not text.startswith("{"):
            return None
        if (mapping := _find_dict(text)) is None:
            return [UNPARSABLE] if _MEANT_FOR_US.search(text, 0, 4096) else ()
        if "log_history" in mapping:
            return [Skipped("repeated")]  # ms-swift ends its logs with every record again
        identity = roles.identity_of(mapping)
        if (said := roles.read(mapping, speaker.rank)) is None:
            name = "jsonl" if text[1:].lstrip().startswith('"') else "trainer"
            said = self.read_fields(_unwrap(mapping), name, speaker.rank, len(text))
        return [*identity, *said]

    def read_fields(self, fields: Fields, format_name: str, rank: int | None, size_bytes: int) -> Sequence[Item]:
        # A Trainer's summary has several figures, so a lone one in its log is some other program's.
        if "train_runtime" in fields and (len(fields) > 1 or not self.logs_learning_rate):
            return Recognised(format_name), Ended()
        if "learning_rate" in fields:
            self.logs_learning_rate = True
        if _SWIFT_STEP in fields and (swift := _STEP_OF_TOTAL.fullmatch(str(fields[_SWIFT_STEP]))):
            return Plan(int(swift[2])), Row("ms-swift", fields, int(swift[1]), rank, size_bytes)
        if "epoch" not in fields and not _ROLLOUT_KEYS.isdisjoint(fields):
            return (Skipped("stray"),)
        return (Row(format_name, fields, None, rank, size_bytes),)


def _find_dict(line: str) -> dict[str, Any] | None:
    """Another stream's text may follow the dict, and a killed attempt's half of a dict may precede it."""
    candidates = [line[: line.rfind("}") + 1], line[: line.find("}") + 1]]
    restart = max(line.rfind("{'loss': "), line.rfind('{"loss": '))
    if restart > 0 and "}" not in line[:restart] and line.startswith(line[restart : restart + 7]):
        candidates.append(line[restart : line.rfind("}") + 1])
    for candidate in dict.fromkeys(filter(None, candidates)):
        if isinstance(mapping := mappings.parse(candidate), dict):
            return mapping
    return None


def _unwrap(mapping: dict[str, Any]) -> dict[str, Any]:
    """verl's file logger and many callbacks nest the metrics beside the step."""
    for key in _WRAPPERS:
        if isinstance(inner := mapping.get(key), dict):
            return mappings.plain({name: value for name, value in mapping.items() if name != key} | inner)
    return mappings.plain(mapping)

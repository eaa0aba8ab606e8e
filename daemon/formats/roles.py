"""Role logs: JSON lines with a `message`, mixed in among a Trainer's dicts."""

from typing import Any

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.text import clean_text
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Ended, Item, Started
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.events import Comparison, Identity, Recognised, RewardBatch

PHASES = ("sft", "grpo")
_SPEAKERS = ("user", "assistant", "system", "tool")  # a printed chat turn has a role too


def read(mapping: dict[str, Any], rank: int | None) -> Said:
    said: Item
    match mapping.get("message"):
        case "reward_batch":
            fields = mappings.plain(mapping)
            counts = (_count(fields.get(key)) for key in ("count", "invalid_payloads", "invalid_actions"))
            count, payloads, actions = counts
            said = RewardBatch(count, as_number(fields.get("mean_reward")), payloads, actions, fields)
        case "eval_result":
            said = Comparison(mappings.plain({key: value for key, value in mapping.items() if key != "episodes"}))
        case "training_start":
            said = Started(rank)
        case "training_done" | "job_done":
            said = Ended()
        case _:
            return None
    return [Recognised("role log"), said]


def identity_of(mapping: dict[str, Any]) -> list[Identity]:
    role = _word(mapping.get("role"))
    phase = _word(mapping.get("phase") or mapping.get("training_phase") or mapping.get("stage"))
    identity = Identity(None if role in _SPEAKERS else role, phase if phase in PHASES else None)
    return [identity] if identity.role or identity.phase else []


def _word(value: Any) -> str | None:
    return clean_text(value[: limits.LABEL_CHARS]).lower() or None if isinstance(value, str) else None


def _count(value: Any) -> float:
    number = as_number(value)
    return number if number is not None and 0 <= number < 1e9 else 0.0

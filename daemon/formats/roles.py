"""Role logs: JSON lines with a `message`, mixed in among a Trainer's dicts."""

from typing import Any

from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.transcript import Transcript
from rollwatch.processors import limits
from rollwatch.processors.assembly.keys import as_number
from rollwatch.processors.events import Comparison, Identity, RewardBatch

PHASES = ("sft", "grpo")
_SPEAKERS = ("user", "assistant", "system", "tool")  # a printed chat turn has a role too


def decode(mapping: dict[str, Any], transcript: Transcript) -> bool:
    """Whether this was a role log's line."""
    _note_identity(mapping, transcript)
    match mapping.get("message"):
        case "reward_batch":
            fields = mappings.plain(mapping)
            count, payloads, actions = (
                _count(fields.get(key)) for key in ("count", "invalid_payloads", "invalid_actions")
            )
            transcript.events.append(
                RewardBatch(count, as_number(fields.get("mean_reward")), payloads, actions, fields)
            )
        case "eval_result":
            fields = mappings.plain({key: value for key, value in mapping.items() if key != "episodes"})
            transcript.events.append(Comparison(fields))
        case "training_start":
            transcript.start()
        case "training_done" | "job_done":
            transcript.finish()
        case _:
            return False
    transcript.note_format("role log")
    return True


def _note_identity(mapping: dict[str, Any], transcript: Transcript) -> None:
    role = _word(mapping.get("role"))
    phase = _word(mapping.get("phase") or mapping.get("training_phase") or mapping.get("stage"))
    identity = Identity(None if role in _SPEAKERS else role, phase if phase in PHASES else None)
    if identity.role or identity.phase:
        transcript.events.append(identity)


def _word(value: Any) -> str | None:
    return mappings.clean_text(value[: limits.LABEL_CHARS]).lower() or None if isinstance(value, str) else None


def _count(value: Any) -> float:
    number = as_number(value)
    return number if number is not None and 0 <= number < 1e9 else 0.0

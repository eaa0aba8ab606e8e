"""The training dashboard JSON: `training_series`, `training_summary` and `comparisons`, among keys of others."""

import json
import math
import re
from pathlib import PurePath
from typing import Any

from msgspec import Struct

from rollwatch.processors.ledger import Ledger
from rollwatch.processors.state import RunState

FORMAT_VERSION = 1
NAMED_ROLES = ("center", "warehouse")
PHASES = ("sft", "grpo")

Document = dict[str, Any]


class SeriesIdentity(Struct, frozen=True):
    key: str
    role: str
    phase: str | None

    @classmethod
    def of(cls, role: str, phase: str | None) -> "SeriesIdentity":
        return cls(f"{role}_{phase}" if phase else role, role, phase)


def identify(
    state: RunState, name: str, source: str, role: str | None = None, phase: str | None = None
) -> SeriesIdentity:
    """What the caller says comes first, then the log's own lines, then its file name."""
    stem = PurePath(source).stem
    role = role or next((one for one in state.roles if one in NAMED_ROLES), None) or _word_in(stem, NAMED_ROLES)
    if role is None:
        # Dashboards already rely on `center_sft` having no phase when its role is known. Here it is not.
        stem = stem.replace("_", " ")
        role = _word_in(stem, NAMED_ROLES) or next(iter(state.roles), None)
    phase = phase or state.phase or _word_in(stem, PHASES)
    return SeriesIdentity.of(role, phase) if role else SeriesIdentity(name, name, phase)


def _word_in(text: str, words: tuple[str, ...]) -> str | None:
    match = re.search(rf"\b({'|'.join(words)})\b", text, re.IGNORECASE)
    return match[1].lower() if match else None


def parse_document(data: bytes) -> Document:
    """An existing file's content. Raises ValueError if writing over it could lose something."""
    try:
        document = json.loads(data) if data.strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe") else {}
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise ValueError("it does not hold a JSON object")
    for key in ("training_series", "training_summary", "rollwatch"):
        if not isinstance(document.get(key, {}), dict):
            raise ValueError(f"its `{key}` is not an object")
    if document.get("rollwatch", {}).get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError("a newer rollwatch wrote it")
    return blank_document() | document


def blank_document() -> Document:
    return {"training_series": {}, "training_summary": {}}


def has_series(state: RunState) -> bool:
    return bool(state.life.records or state.rewards.batches)


def series_entry(ledger: Ledger, source: str, identity: SeriesIdentity, most_rows: float = math.inf) -> Document:
    return {
        "source_log": source,
        "role": identity.role,
        "phase": identity.phase,
        "steps": [row | {"step": number} for number, row in ledger.steps.numbered(most_rows)],
        "reward_batches": [row for _, row in ledger.reward_batches.numbered(most_rows)],
    }


def summary_entry(state: RunState, ledger: Ledger) -> Document:
    """Exact over the whole run, however thinned its series is."""
    means = {name: mean.value() for name, mean in ledger.means.items()}
    summary: Document = {
        "steps": state.life.records,
        "reward_batches": state.rewards.batches,
        "invalid_payloads": state.rewards.invalid_payloads,
        "invalid_actions": state.rewards.invalid_actions,
    }
    if ledger.best_reward is not None:
        summary["first_reward"], summary["last_reward"] = ledger.first.get("reward"), ledger.last.get("reward")
        summary["best_reward"], summary["mean_reward"] = ledger.best_reward, means["reward"]
    if state.life.records:
        summary["first_loss"], summary["last_loss"] = ledger.first.get("loss"), ledger.last.get("loss")
        summary["mean_loss"] = means["loss"]
    optional = {"mean_clipped_ratio": means["truncated"], "mean_completion_length": means["length"]}
    return summary | {key: value for key, value in optional.items() if value is not None}


def put_series(document: Document, key: str, series: Any, summary: Document) -> None:
    document["training_series"][key], document["training_summary"][key] = series, summary

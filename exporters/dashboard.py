"""The training dashboard JSON: `training_series`, `training_summary` and `comparisons`, among keys of others."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from msgspec import Struct

from rollwatch.processors.events import PHASES
from rollwatch.processors.history.entries import Entry, History, Table, spread
from rollwatch.processors.key_mapping.layout import as_number
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.signal_set import EXACTLY_SUMMARISED

FORMAT_VERSION = 1
NAMED_ROLES = ("center", "warehouse")
_TABLES: tuple[Table, Table] = ("records", "reward_batches")
_ALIASES = {"reward": "reward", "completion_length": "length", "clipped_ratio": "truncated"}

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
    return bool(state.life.records or state.totals.get("reward_batches"))


def read_rows(history: History, counts: Mapping[Table, int], most_rows: float) -> dict[str, list[Document]]:
    """Return evenly thinned rows, with the first and the last. A live history may have grown past `counts`."""
    records, batches = (history.rows(table, spread(counts.get(table, 0), most_rows)) for table in _TABLES)
    return {"steps": list(map(_step_row, records)), "reward_batches": [row.fields for row in batches]}


def _step_row(record: Entry) -> Document:
    aliases = {alias: as_number(record.signals.get(signal)) for alias, signal in _ALIASES.items()}
    return aliases | record.fields | {"step": record.number}


def series_entry(rows: dict[str, Any], source: str, identity: SeriesIdentity) -> Document:
    return {"source_log": source, "role": identity.role, "phase": identity.phase, **rows}


def summary_entry(state: RunState) -> Document:
    """Sum up the whole run exactly, however thinned its series is. `with_ends` completes it."""
    summaries = {name: series.summary() for name, series in state.signals.series.items() if name in EXACTLY_SUMMARISED}
    means = {name: whole.exact_mean() for name, whole in summaries.items() if whole.count}
    counts = ("reward_batches", "invalid_payloads", "invalid_actions")
    summary: Document = {"steps": state.life.records} | {name: state.totals.get(name, 0) for name in counts}
    if "reward" in means:
        summary["first_reward"] = summary["last_reward"] = None
        summary["best_reward"], summary["mean_reward"] = summaries["reward"].high, means["reward"]
    if state.life.records:
        summary["first_loss"] = summary["last_loss"] = None
        summary["mean_loss"] = means.get("loss")
    optional = {"mean_clipped_ratio": means.get("truncated"), "mean_completion_length": means.get("length")}
    return summary | {key: value for key, value in optional.items() if value is not None}


def with_ends(summary: Document, history: History) -> Document:
    """The summary, with the values of the first record and of the last."""
    rows = [row.signals for row in history.rows("records", spread(summary["steps"], 1))] or [{}]
    ends = {"first": rows[0], "last": rows[-1]}
    values = {f"{end}_{name}": as_number(row.get(name)) for end, row in ends.items() for name in ("reward", "loss")}
    return summary | {key: value for key, value in values.items() if key in summary}


def put_series(document: Document, key: str, series: Any, summary: Document) -> None:
    document["training_series"][key], document["training_summary"][key] = series, summary

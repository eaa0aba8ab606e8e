"""Dicts on a line of their own: Hugging Face Trainer, TRL, Unsloth, ms-swift, JSON-lines files and role logs."""

import re
from typing import Any

from rollwatch.daemon.formats import roles
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.transcript import UNPARSABLE, Position, Transcript, as_step

_MEANT_FOR_US = re.compile(r"""['"](?:loss|reward|message|train_runtime|eval_loss|step)['"]\s*:""")
_STEP_OF_TOTAL = re.compile(r"(\d{1,12})/(\d{1,12})")
_STEP_KEYS = ("step", "global_step", "train/global_step", "training/global_step", "current_steps")
_WRAPPERS = ("data", "logs", "metrics")
_ROLLOUT_KEYS = frozenset({"prompt", "completion", "response", "input", "output", "messages"})


def decode(line: str, rank: int | None, transcript: Transcript, step_key: str | None) -> dict[str, Any] | None:
    """Read a line that starts with a brace. A whole trainer state is handed back, for its own decoder."""
    fields = mappings.parse_numbers(line)
    if fields is not None:
        add_numbers(fields, len(line), rank, transcript, step_key)
        return None
    mapping = _find_dict(line)
    if mapping is None:
        if _MEANT_FOR_US.search(line, 0, 4096):
            transcript.events.append(UNPARSABLE)
    elif "log_history" in mapping:
        return mapping
    elif not roles.decode(mapping, transcript):
        is_json = line[1:].lstrip().startswith('"')
        add_fields(_unwrap(mapping), "jsonl" if is_json else "trainer", transcript, rank, len(line), step_key)
    return None


def add_numbers(
    fields: dict[str, Any], line_bytes: int, rank: int | None, transcript: Transcript, step_key: str | None
) -> None:
    add_fields(fields, "trainer", transcript, rank, line_bytes, step_key, all_numbers=True)


def add_fields(
    fields: dict[str, Any],
    format_name: str,
    transcript: Transcript,
    rank: int | None = None,
    line_bytes: int = 0,
    step_key: str | None = None,
    *,
    all_numbers: bool = False,
) -> None:
    position = transcript.position
    if "train_runtime" in fields and (len(fields) > 1 or not position.last_dict.get("learning_rate")):
        transcript.note_format(format_name)
        transcript.finish()
        return
    step = None
    if step_key in fields or not fields.keys().isdisjoint(_STEP_KEYS):
        step = as_step(next(fields[key] for key in (step_key, *_STEP_KEYS) if key in fields))
    elif not all_numbers and (swift := _STEP_OF_TOTAL.fullmatch(str(fields.get("global_step/max_steps")))):
        step, format_name = int(swift[1]), "ms-swift"
        transcript.plan(int(swift[2]))
    if "epoch" not in fields and not _could_be_the_trainers(fields, step, transcript):
        return
    if step is None and "loss" in fields and _is_not_the_next_record(fields, position):
        return
    if rank is not None and step is None:
        if position.rank is None or position.finished:
            position.rank = rank
        elif rank != position.rank:
            return
    transcript.add_row(format_name, fields, step, line_bytes, all_numbers=all_numbers)


def _is_not_the_next_record(fields: dict[str, Any], position: Position) -> bool:
    """A second printing of the last record, or a dict that lacks what all of this trainer's records have."""
    last, rate = position.last_dict, fields.get("learning_rate")
    if not position.finished:
        if rate is None and "learning_rate" in last and len(fields) < len(last) / 2:
            return True
        # Two steps of a dead run can look the same, but not while a counter or a schedule is moving.
        if rate == last.get("learning_rate") and fields == last and ("num_tokens" in fields or position.is_scheduled):
            return True
    position.is_scheduled, position.last_dict = bool(last and rate and rate != last.get("learning_rate")), fields
    return False


def _could_be_the_trainers(fields: dict[str, Any], step: int | None, transcript: Transcript) -> bool:
    """Reward functions and models print dicts too. A Trainer's own has an epoch, and this one has none."""
    position = transcript.position
    if not _ROLLOUT_KEYS.isdisjoint(fields):
        return False
    layout = transcript.translator.layout(fields)
    if not layout.is_training:
        return True
    if position.epoch is not None or (step is None and position.own_step is not None):
        return False
    return step is not None or [name for name, _ in layout.training] != ["reward"]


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

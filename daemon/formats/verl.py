"""verl's console logger, which Agent Lightning shares: `step:N - key:value - key:value`."""

import re
from typing import Any

from rollwatch.daemon.formats.text.mappings import MAX_KEYS
from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript

_STEP = re.compile(r"step:(\d{1,12}) - ")
# The last value can have another stream's text glued to it.
_PAIR = re.compile(
    r"(.{1,300}?):(?:(?:[\w.]+\()?(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b))|(True|False|None)\b)", re.ASCII
)
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")
_WORDS = {"True": 1.0, "False": 0.0, "None": None}


def decode(line: str, transcript: Transcript) -> None:
    head = _STEP.match(line)
    position = transcript.position
    if head is None or (position.epoch is not None and not position.finished):
        return  # in the middle of a Trainer's run, only the model would print such a line
    fields: dict[str, Any] = {}
    for pair in _REPEATED.sub("", line[head.end() :]).split(" - ", MAX_KEYS)[:MAX_KEYS]:
        if match := _PAIR.match(pair):
            fields[match[1]] = float(match[2]) if match[2] else _WORDS[match[3]]
    if not fields:
        transcript.events.append(UNPARSABLE)
        return
    _drop_cut_value(fields, transcript)
    step, steps = int(head[1]), transcript.steps
    transcript.add_row("verl", fields, step, len(line))
    # verl logs a step after validating and saving it, and prints nothing more if there is no validation.
    if (
        step == (steps.planned_steps or (steps.total if steps.titled else None))
        and transcript.position.own_step is not None
    ):
        transcript.finish()


def _drop_cut_value(fields: dict[str, Any], transcript: Transcript) -> None:
    """A line cut inside `length:1480` would say 1. Whole lines end on the same few keys, and a cut one does not."""
    last_key, endings = next(reversed(fields)), transcript.position.line_endings
    training = transcript.translator.layout(fields).training
    if training and last_key not in endings:
        if endings and any(key == last_key for _, key in training):
            del fields[last_key]
        endings[:] = [*endings[-7:], last_key]

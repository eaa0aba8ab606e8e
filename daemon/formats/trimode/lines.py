"""What one `[OPSD-*]` line says by itself. Nothing here keeps state, so the sieve can use it."""

import re
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rollwatch.daemon.formats.base import UNPARSABLE
from rollwatch.daemon.formats.trimode.fields import Fields, unquote
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Started
from rollwatch.processors.events import Sample, Skipped
from rollwatch.processors.trimode.events import (
    Count,
    GenerationStats,
    Losses,
    Probe,
    RankRouting,
    RewardStats,
    Routing,
    SampleReward,
)

MARK = b"[OPSD-"
UNKNOWN_STEP = -1  # the trainer printed a question mark


class Unread(Struct, frozen=True, gc=False):
    """A probe's first sample. Whether it is worth reading depends on the probe before it."""

    line: bytes


_OfOneStep = Probe | Routing | RewardStats | SampleReward | GenerationStats | Losses | Sample
Diagnostic = _OfOneStep | RankRouting | Started | Skipped | Unread

_HEADER = re.compile(
    r"\[OPSD-\w++\]\[[^\]]*+\]\[rank=(\d{1,9})/\d+\]\[(?:global_)?step=(?:(\d{1,12})\])?(\S*+) ([a-zA-Z_ /]*+)"
)
_RANK_COUNTS = re.compile(
    rb"\[OPSD-DEBUG.{28}[^ ]*+ mode routing summary (?:\|[^|]*+)*?\| completion_mode_counts=(\{[^}|]*+\})", re.DOTALL
)
_decode_counts = msgspec.json.Decoder(dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS)], Count]).decode

_probe_fields = Fields(*Probe.__struct_fields__[2:])
_generation_fields = Fields(*GenerationStats.__struct_fields__[1:])
_routing_fields = Fields("completion_mode_counts", "opsd_mask_ratio", "has_correct")
_reward_fields = Fields(r"\w{1,60}_zero_rate", r"\w{1,60}_sum", "weighted_mean")
_sample_reward_fields = Fields("format", "acc", "context")
_sample_fields = Fields("effective_tokens", "text", "decode_skip_special")
_loss_fields = Fields("grpo_loss_scalar", "opsd_loss_scalar", "opsd_loss")


def parse(line: bytes) -> Diagnostic | None:
    kind = line[6:12]
    if kind == b"DEBUG]":
        match = _RANK_COUNTS.match(line)
        return _rank_routing(match[1]) if match else None
    header_end = line.find(b"] ")
    opening = line[header_end + 2 : header_end + 11]
    if kind == b"PROBE]":
        return read(line) if opening == b"raw gener" else Unread(line) if opening == b"sample[0]" else None
    if kind == b"DETAIL" and opening != b"=========":
        return Started() if header_end == 12 and opening == b"periodic " else read(line)
    return None


def read(raw: bytes) -> _OfOneStep | Skipped | None:
    line = raw.rstrip(b"\n").decode("utf-8", "replace")
    if (header := _HEADER.match(line)) is None:
        return None
    rank, digits, label, message = header.groups()
    step = int(digits or UNKNOWN_STEP)
    try:
        if message == "raw generate summary ":
            fields = _probe_fields(line, header.end())
            fields["step"], fields["training"] = step, "/eval" not in label
            return msgspec.convert(fields, Probe, strict=False)
        return _detail(line, header.end(), message, step) if rank == "0" else None
    except (ValueError, KeyError, TypeError):
        return UNPARSABLE


def _detail(line: str, start: int, message: str, step: int) -> _OfOneStep | None:
    match message:
        case "sample":
            fields = _sample_fields(line, start)
            text, tokens = fields.get("text") or fields["decode_skip_special"], fields.get("effective_tokens", "")
            return Sample(step, unquote(text), int(tokens) if tokens.isdecimal() and len(tokens) < 10 else None)
        case "per_sample":
            return SampleReward(step, _numbers(_sample_reward_fields(line, start)))
        case "mode routing summary ":
            fields = _routing_fields(line, start)
            mask_ratio = float(fields["opsd_mask_ratio"]) if "opsd_mask_ratio" in fields else None
            has_correct = fields["has_correct"][: limits.LABEL_CHARS] if "has_correct" in fields else None
            return Routing(step, _mode_counts(fields["completion_mode_counts"]), mask_ratio, has_correct)
        case "aggregate reward stats ":
            stats = _numbers(_reward_fields(line, start))
            stats.pop("advantage_zero_rate", None)  # of advantages, which are no reward component
            return RewardStats(step, _by_stem(stats, "_zero_rate"), _by_stem(stats, "_sum"), stats.get("weighted_mean"))
        case "completion mask summary ":
            return msgspec.convert(_generation_fields(line, start) | {"step": step}, GenerationStats, strict=False)
        case "GRPO / OPSD loss breakdown ":
            losses = _numbers(_loss_fields(line, start))
            return Losses(step, losses.get("grpo_loss_scalar"), losses.get("opsd_loss_scalar", losses.get("opsd_loss")))
    return None


@lru_cache(maxsize=1024)
def _rank_routing(counts: bytes) -> RankRouting | None:
    try:
        return RankRouting(_mode_counts(counts.decode()))
    except ValueError:
        return None


def _mode_counts(text: str) -> dict[str, int]:
    counts = _decode_counts(text.replace("'", '"'))
    if len(counts) > limits.LABELS:
        raise ValueError("too many modes")
    return counts


def _numbers(fields: dict[str, str]) -> dict[str, float]:
    return {key: float(value) for key, value in fields.items()}


def _by_stem(numbers: dict[str, float], suffix: str) -> dict[str, float]:
    stems = [(key.removesuffix(suffix), value) for key, value in numbers.items() if key.endswith(suffix)]
    return dict(stems[: limits.LABELS])

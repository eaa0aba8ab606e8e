"""TriMode's `[OPSD-*]` diagnostics. Fields come in any order, and quoted ones hold model output."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript
from rollwatch.processors import limits
from rollwatch.processors.events import (
    GenerationStats,
    Losses,
    Probe,
    RankRouting,
    RewardStats,
    Routing,
    Sample,
    SampleReward,
)

MARK = "[OPSD-"
# Lines that `decode` would ignore, and most of a debug log. They are dropped before they are even decoded.
NOISE = re.compile(
    rb"\[OPSD-(?:DEBUG\]\[.{19}\]\[[^ ]*+ (?!mode routing)|HEALTH|GENDBG"
    rb"|PROBE\]\[.{19}\]\[[^ ]*+ (?!raw generate|sample\[0\]))"
)
_HEADER = re.compile(
    r"\[OPSD-(?:DETAIL|PROBE|DEBUG)\]\[[^\]]*\]\[rank=(\d{1,9})/\d+\]"
    r"\[(?:global_)?step=(?:(\d{1,12})\])?(\S*) ([a-zA-Z_ /]*)"
)
_QUOTED = r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+\""""
_CUT_QUOTED = r"""['"][^'"|]*?\.\.\.(?=[,\]])"""  # a long item of a list is cut, and loses its closing quote
_RANK_COUNTS = re.compile(r"\| completion_mode_counts=(\{[^}]*\})")
_SYNC_POINT = re.compile(
    rb"\[rank=(\d{1,6})/(\d{1,6})\]\[step=([^\]]*)\]\S* \[SYNC_POINT\] (?:before )?([^|\n]{0,200})"
)
_TIME = re.compile(rb"\[OPSD-\w+\]\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\]")
_MOST_RANKS = 4096

_Count = Annotated[int, Meta(ge=0, le=10**9)]
_decode_counts = msgspec.json.Decoder(dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS)], _Count]).decode


class _Fields:
    """Picks the wanted `key=value` fields out of a line, stepping over whatever is in quotes."""

    def __init__(self, *keys: str) -> None:
        wanted = rf"\| ({'|'.join(keys)})=({_QUOTED}|\{{[^}}|]*\}}|\[[^\]|]*\]|[^ ]*)"
        self._find = re.compile(f"{wanted}|{_CUT_QUOTED}|{_QUOTED}").findall

    def __call__(self, line: str, start: int) -> dict[str, Any]:
        return {key: value for key, value in self._find(line, start) if key and value != "None"}


_probe_fields = _Fields(*Probe.__struct_fields__[2:])
_generation_fields = _Fields(*GenerationStats.__struct_fields__[1:])
_routing_fields = _Fields("completion_mode_counts", "opsd_mask_ratio", "has_correct")
_reward_fields = _Fields(r"\w{1,60}_zero_rate", r"\w{1,60}_sum", "weighted_mean")
_sample_reward_fields = _Fields("format", "acc", "context")
_sample_fields = _Fields("effective_tokens", "text", "decode_skip_special")
_loss_fields = _Fields("grpo_loss_scalar", "opsd_loss_scalar", "opsd_loss")


class TriMode(Struct):
    step: int = 0
    first_time: str | None = None
    last_time: str | None = None
    sync_points: dict[int, tuple[str, str]] = {}  # each rank's last, with the latest first
    ranks: int = 0

    def decode(self, line: str, transcript: Transcript) -> None:
        header = _HEADER.match(line)
        if header is None:
            if line.startswith("[OPSD-DETAIL] periodic"):
                transcript.note_format("trimode")
                transcript.start()
            return
        rank, step, labels, message = header.groups()
        if line.startswith("DEBUG", 6):
            if message != "mode routing summary ":
                return
        elif step is not None:
            self.step = int(step)
        try:
            event = self._event(line, header.end(), message, labels, rank == "0", transcript)
        except (ValueError, KeyError, TypeError):
            event = UNPARSABLE
        if event is not None:
            transcript.events.append(event)

    def _event(self, line: str, start: int, message: str, labels: str, first_rank: bool, transcript: Transcript) -> Any:
        step = self.step
        match line[6:11], message:
            case "DEBUG", _:
                counts = _RANK_COUNTS.search(line, start)
                return _rank_routing(counts[1]) if counts else None
            case "PROBE", "raw generate summary ":
                training = "/eval" not in labels
                transcript.note_format("trimode")
                if training:
                    transcript.steps.hint = step + 1
                return _checked(_probe_fields(line, start) | {"step": step, "training": training}, Probe)
            case ("PROBE" | "DETAI") as kind, "sample" if first_rank and (
                kind == "DETAI" or line.startswith("[0]", start)
            ):
                fields = _sample_fields(line, start)
                text = _unquote(fields.get("text") or fields["decode_skip_special"])
                tokens = fields.get("effective_tokens", "")
                return Sample(step, text, int(tokens) if tokens.isdecimal() and len(tokens) < 10 else None)
            case "DETAI", _ if first_rank:
                return self._detail(line, start, message, transcript)
        return None

    def _detail(self, line: str, start: int, message: str, transcript: Transcript) -> Any:
        step = self.step
        match message:
            case "mode routing summary ":
                fields = _routing_fields(line, start)
                transcript.note_format("trimode")
                mask_ratio = float(fields["opsd_mask_ratio"]) if "opsd_mask_ratio" in fields else None
                has_correct = fields["has_correct"][: limits.LABEL_CHARS] if "has_correct" in fields else None
                return Routing(step, _counts(fields["completion_mode_counts"]), mask_ratio, has_correct)
            case "aggregate reward stats ":
                numbers = {key: float(value) for key, value in _reward_fields(line, start).items()}
                numbers.pop("advantage_zero_rate", None)  # of advantages, which are no reward component
                return RewardStats(
                    step, _by_stem(numbers, "_zero_rate"), _by_stem(numbers, "_sum"), numbers.get("weighted_mean")
                )
            case "per_sample":
                return SampleReward(
                    step, {key: float(value) for key, value in _sample_reward_fields(line, start).items()}
                )
            case "completion mask summary ":
                return _checked(_generation_fields(line, start) | {"step": step}, GenerationStats)
            case "GRPO / OPSD loss breakdown ":
                losses = {key: float(value) for key, value in _loss_fields(line, start).items()}
                return Losses(
                    step, losses.get("grpo_loss_scalar"), losses.get("opsd_loss_scalar", losses.get("opsd_loss"))
                )
        return None

    def note_ends(self, block: bytes) -> None:
        """Take from a block what only its first and last lines can change: the time range and the sync points."""
        if self.first_time is None and (first := _TIME.search(block)):
            self.first_time = first[1].decode()
        if last := next(_from_the_end(block, b"[OPSD-", _TIME), None):
            self.last_time = last[1].decode()
        latest: dict[int, tuple[str, str]] = {}
        for point in _from_the_end(block, b"[SYNC_POINT]", _SYNC_POINT):
            if not latest:
                self.ranks = min(int(point[2]), _MOST_RANKS)
            if (rank := int(point[1])) not in latest and rank < _MOST_RANKS:
                latest[rank] = point[3][:200].decode(errors="replace"), point[4].decode(errors="replace").strip()
            if len(latest) >= self.ranks:
                break
        self.sync_points = latest | {rank: point for rank, point in self.sync_points.items() if rank not in latest}

    def laggards(self) -> tuple[tuple[int, ...], str | None]:
        """The ranks that have not reached the latest collective, and its name. No rank can be past it."""
        frontier = next(iter(self.sync_points.values()), None)
        behind = tuple(
            sorted(rank for rank, point in self.sync_points.items() if point != frontier and rank < self.ranks)
        )
        return (behind, frontier[1]) if frontier and behind else ((), None)


def _from_the_end(block: bytes, needle: bytes, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    end = len(block)
    while (found := block.rfind(needle, 0, end)) >= 0:
        end = block.rfind(b"\n", 0, found) + 1
        if match := pattern.search(block, end, block.find(b"\n", found)):
            yield match


def _checked(fields: dict[str, Any], kind: type[Any]) -> Any:
    event = msgspec.convert(fields, kind, strict=False)
    if any(len(value) > 9 for key, value in fields.items() if key.endswith(("_count", "_size"))):
        raise ValueError("no batch is this large")
    return event


def _counts(text: str) -> dict[str, int]:
    counts = _decode_counts(text.replace("'", '"'))
    if len(counts) > limits.LABELS:
        raise ValueError("too many modes")
    return counts


@lru_cache(maxsize=4096)
def _rank_routing(text: str) -> RankRouting:
    return RankRouting(_counts(text))


def _by_stem(numbers: dict[str, float], suffix: str) -> dict[str, float]:
    stems = [(key.removesuffix(suffix), value) for key, value in numbers.items() if key.endswith(suffix)]
    return dict(stems[: limits.LABELS])


def _unquote(quoted: str) -> str:
    # The trainer escapes newlines itself before it takes the repr.
    text = quoted[1:-1].replace("\\\\n", "\n")
    if "\\" in text and isinstance(unescaped := mappings.parse(quoted), str):
        return mappings.clean_text(unescaped).replace("\\n", "\n")
    return text

"""What one `[OPSD-*]` line says by itself. Nothing here keeps state, so the prefilter can use it."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rollwatch.daemon.formats.base import UNPARSABLE
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Item, NextStep, Started
from rollwatch.processors.events import Recognised, Sample, Skipped
from rollwatch.processors.trimode.events import (
    Count,
    GenerationStats,
    Losses,
    Probe,
    RankRouting,
    RewardStats,
    Routing,
    SampleReward,
    SyncPoints,
)

# An escaped quote opens nothing. Otherwise a text that is never closed would be scanned again from each of them.
_QUOTED = r"""'(?<!\\')[^'\\]*+(?:\\.[^'\\]*+)*+'|"(?<!\\")[^"\\]*+(?:\\.[^"\\]*+)*+\""""
# A long item of a list is cut, and loses its closing quote. A literal first character lets `re` skip ahead in C.
_CUT_QUOTED = "|".join(quote + r"""[^'"|]*?\.\.\.(?=[,\]])""" for quote in "'\"")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|[\\'\"nrt])")


class FieldPicker:
    """Picks out the wanted fields, stepping over whatever is in quotes."""

    def __init__(self, *keys: str) -> None:
        wanted = rf"\| ({'|'.join(keys)})=(\d[^ ]*+|(?!None\b)(?:{_QUOTED}|\{{[^}}|]*\}}|\[[^\]|]*\]|[^ ]*))"
        self._outside_quotes = lazy.pattern(f"{wanted}|{_CUT_QUOTED}|{_QUOTED}")
        self._anywhere = lazy.pattern(wanted)

    def __call__(self, line: str, start: int) -> dict[str, Any]:
        # If no bar lies between two quotes of a kind, there is nothing to step over, and that is far quicker.
        if "\\" in line or ("'" in line and _bar_within(line, "'")) or ('"' in line and _bar_within(line, '"')):
            return {key: value for key, value in self._outside_quotes.findall(line, start) if key}
        return dict(self._anywhere.findall(line, start))


def _bar_within(line: str, quote: str) -> bool:
    end = -1
    while (start := line.find(quote, end + 1)) >= 0:
        if (end := line.find(quote, start + 1)) < 0:
            return line.find("|", start) >= 0
        if line.find("|", start, end) >= 0:
            return True
    return False


def unquote(quoted: str) -> str:
    # The trainer escapes newlines itself before it takes the repr.
    text = quoted[1:-1].replace("\\\\n", "\n")
    return (
        clean_text(_ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text))
        if "\\" in text
        else text
    )


MARK = b"[OPSD-"
UNKNOWN_STEP = -1  # the trainer printed a question mark


@final
class UnreadSample(Struct, frozen=True, gc=False):
    """A probe's first sample. Whether it is worth reading depends on the probe before it."""

    line: bytes


_OfOneStep = Probe | Routing | RewardStats | SampleReward | GenerationStats | Losses | Sample
Diagnostic = _OfOneStep | RankRouting | Started | Skipped | UnreadSample

# These are tried on every line, and `re` takes `(?:x|)` much faster than `(?:x)?`.
_HEADER = re.compile(
    r"\[OPSD-[^\]]++\]\[[^\]]*+\]\[rank=(\d{1,9}+)/\d++\]"
    r"\[(?:global_|)step=(?:(\d{1,12}+)\]|)([^ ]*+) ([a-zA-Z_ /]*+)",
    re.ASCII,
)
match_wanted = re.compile(
    rb"""\[OPSD-(?:
        PROBE\][^\ ]*+(?>\ \d[^\ ]*+|)\ (?:(?P<sample>sample\[0\])|raw\ gener)
      | DEBUG\].{27}[^\ ]*+\ mode\ routing\ summary\ [^{]*+(?<=\|\ completion_mode_counts=)(?P<counts>\{[^}]*+\})
      | DETAIL\](?:\ (?P<start>periodic\ )|[^\ ]*+(?>\ \d[^\ ]*+|)\ (?!=========))
    )""",
    re.DOTALL | re.VERBOSE,
).match
_decode_counts = msgspec.json.Decoder(dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS)], Count]).decode

_probe_fields = FieldPicker(*Probe.__struct_fields__[2:])
_generation_fields = FieldPicker(*GenerationStats.__struct_fields__[1:])
_routing_fields = FieldPicker("completion_mode_counts", "opsd_mask_ratio", "has_correct")
_reward_fields = FieldPicker(r"\w{1,70}+(?:(?<=\w_zero_rate)|(?<=\w_sum))", "weighted_mean")
_sample_reward_fields = FieldPicker("format", "acc", "context")
_sample_fields = FieldPicker("effective_tokens", "text", "decode_skip_special")
_loss_fields = FieldPicker("grpo_loss_scalar", "opsd_loss_scalar", "opsd_loss")


def has_mark(block: bytes) -> bool:
    """Whether `MARK` is in a block. One byte is found at once, and rows of numbers have few capitals."""
    return b"P" in block and block.rfind(MARK) >= 0  # four times as quick as `in`


def parse(line: bytes) -> Diagnostic | None:
    """Read a line that begins with `MARK`. Most say nothing that we want, and are ruled out at the least cost."""
    return parse_wanted(wanted) if (wanted := match_wanted(line)) else None


def parse_wanted(wanted: re.Match[bytes]) -> Diagnostic | None:
    match wanted.lastgroup:
        case "counts":
            return _rank_routing(wanted["counts"])
        case "sample":
            return UnreadSample(wanted.string)
        case "start":
            return Started()
    return _read_line(wanted.string)


def _read_line(raw: bytes) -> _OfOneStep | Skipped | None:
    line = raw.rstrip(b"\n").decode("utf-8", "replace")
    if (header := _HEADER.match(line)) is None:
        return None
    rank, digits, label, message = header.groups()
    step = int(digits or UNKNOWN_STEP)
    try:
        if message == "raw generate summary ":
            fields = _probe_fields(line.rsplit(" | generation_config={", 1)[0], header.end())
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
            return SampleReward(step, _numbers(_sample_reward_fields(line.partition(" | gold_answer=")[0], start)))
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


_SYNC_POINT = re.compile(
    rb"\[rank=(\d{1,6})/(\d{1,6})\]\[step=([^\]]*)\]\S{0,200}+ \[SYNC_POINT\] (?:before )?([^|\n]*)"
)
_TIME = re.compile(rb"\[OPSD-\w+\]\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\]")


class Edges(Struct, frozen=True):
    times: tuple[str, str] | None
    sync_points: SyncPoints


def edges_of(block: bytes) -> Edges:
    first, last = _TIME.search(block), next(_from_the_end(block, MARK, _TIME), None)
    points: dict[int, tuple[str, str]] = {}
    ranks = 0
    for point in _from_the_end(block, b"[SYNC_POINT]", _SYNC_POINT):
        ranks = ranks or min(int(point[2]), limits.RANKS)
        if (rank := int(point[1])) not in points and rank < limits.RANKS:
            points[rank] = _label(point[3]), _label(point[4])
        if len(points) >= ranks:
            break
    return Edges((first[1].decode(), last[1].decode()) if first and last else None, SyncPoints(points, ranks))


def _label(text: bytes) -> str:
    return text[:200].decode(errors="replace").strip()


def _from_the_end(block: bytes, needle: bytes, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    end = len(block)
    while (found := block.rfind(needle, 0, end)) >= 0:
        end = block.rfind(b"\n", 0, found) + 1
        if match := pattern.search(block, end, block.find(b"\n", found)):
            yield match


class TriMode(Struct, gc=False):
    is_recognised: bool = False
    step: int = 0
    wants_sample: bool = True

    def read(self, line: str) -> Sequence[Item]:
        return self.place(parse(line.encode()))

    def place(self, said: Diagnostic | None) -> Sequence[Item]:
        """Take what `parse` made of a line."""
        if type(said) is UnreadSample:
            said = _read_line(said.line) if self.wants_sample else None
        if said is None or type(said) is RankRouting or type(said) is Skipped:
            return () if said is None else (said,)
        items: list[Item] = [] if self.is_recognised else [Recognised("trimode")]
        self.is_recognised = True
        if type(said) is Started:
            return [*items, said]
        if said.step == UNKNOWN_STEP:
            said = replace(said, step=self.step)
        self.step = said.step
        if type(said) is Probe:
            if said.training:
                items.append(NextStep(self.step + 1))
            # A completion from every step would double the cost of a probe, so a healthy run gives one now and then.
            self.wants_sample = said.is_odd or (said.eos_terminated_rate or 0) < 0.7 or self.step % 10 == 5
        items.append(said)
        return items

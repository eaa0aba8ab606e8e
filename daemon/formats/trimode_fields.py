"""The `| key=value` fields of a TriMode line. They come in any order, and quoted ones hold model output."""

import re
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollwatch.daemon.formats.mappings import clean_text
from rollwatch.processors import limits
from rollwatch.processors.events import Count, Probe, RankRouting

_QUOTED = r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+\""""
_CUT_QUOTED = r"""['"][^'"|]*?\.\.\.(?=[,\]])"""  # a long item of a list is cut, and loses its closing quote
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|[\\'\"nrt])")
HEADER = re.compile(
    r"\[OPSD-(DETAIL|PROBE)\]\[[^\]]*+\]\[rank=(\d{1,9})/\d+\]"
    r"\[(?:global_)?step=(?:(\d{1,12})\])?(\S*+) ([a-zA-Z_ /]*+)"
)
UNKNOWN_STEP = -1
_RANK_COUNTS = re.compile(
    rb"\[OPSD-DEBUG.{28}[^ ]*+ mode routing summary (?:\|[^|]*+)*?\| completion_mode_counts=(\{[^}]*\})", re.DOTALL
)

_decode_counts = msgspec.json.Decoder(dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS)], Count]).decode


class Fields:
    """Picks out the wanted fields, stepping over whatever is in quotes."""

    def __init__(self, *keys: str) -> None:
        wanted = rf"\| ({'|'.join(keys)})=(?!None\b)((?:{_QUOTED}|\{{[^}}|]*\}}|\[[^\]|]*\]|[^ ]*))"
        self._find_outside_quotes = re.compile(f"{wanted}|{_CUT_QUOTED}|{_QUOTED}").findall
        self._find = re.compile(wanted).findall

    def __call__(self, line: str, start: int) -> dict[str, Any]:
        # If no bar lies between two quotes of a kind, there is nothing to step over, and that is far quicker.
        if "\\" in line or _bar_within(line, "'") or _bar_within(line, '"'):
            return {key: value for key, value in self._find_outside_quotes(line, start) if key}
        return dict(self._find(line, start))


def _bar_within(line: str, quote: str) -> bool:
    opening, closing = line.find(quote), line.rfind(quote)
    return line.find("|", opening, closing) > 0 <= opening and "|" in "".join(line.split(quote)[1::2])


_probe_fields = Fields(*Probe.__struct_fields__[2:])


def probe(line: str) -> Probe | None:
    """The summary of a generated batch, if that is what the line is. Raises ValueError if it is malformed."""
    header = HEADER.match(line)
    if header is None or header[5] != "raw generate summary ":
        return None
    fields = _probe_fields(line, header.end())
    fields["step"], fields["training"] = header[3] or UNKNOWN_STEP, "/eval" not in header[4]
    return msgspec.convert(fields, Probe, strict=False)


def mode_counts(text: str) -> dict[str, int]:
    counts = _decode_counts(text.replace("'", '"'))
    if len(counts) > limits.LABELS:
        raise ValueError("too many modes")
    return counts


def rank_routing(line: bytes) -> RankRouting | None:
    """What a debug line says of its rank's routing, if anything."""
    match = _RANK_COUNTS.match(line)
    return _rank_routing(match[1]) if match else None


@lru_cache(maxsize=1024)
def _rank_routing(counts: bytes) -> RankRouting | None:
    try:
        return RankRouting(mode_counts(counts.decode()))
    except ValueError:
        return None


def unquote(quoted: str) -> str:
    # The trainer escapes newlines itself before it takes the repr.
    text = quoted[1:-1].replace("\\\\n", "\n")
    return (
        clean_text(_ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text))
        if "\\" in text
        else text
    )

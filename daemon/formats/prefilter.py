"""Cuts a block into lines, drops those that nobody wants, and reads the commonest of the rest.

It is only a short cut: the parser makes the same items of `unfiltered(block)`, and a test holds it to that.
It keeps no state.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from io import BytesIO
from typing import Any, final

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.console import bars
from rollwatch.daemon.formats.stretches import Stretch, find_stretches
from rollwatch.daemon.formats.trimode import (
    MARK,
    Diagnostic,
    Edges,
    edges_of,
    has_mark,
    match_wanted,
    parse,
    parse_wanted,
)
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.framing import Block
from rollwatch.processors.assembly.items import Bar

_COLOURS = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_CLUSTER_BYTES = 4096
_BRACE = ord("{")
_LONGEST_BAR = 1024
TAIL_BYTES = 8192


@final
class Numbers(Struct, frozen=True, gc=False):
    """A line that is a dict of numbers, and nothing else."""

    text: str
    fields: dict[str, Any]


Line = bytes | Bar | Numbers | Stretch | Diagnostic | Frames  # bytes are still to be read, and end with their newline


class Filtered(Struct, frozen=True):
    lines: Iterable[Line]
    size_bytes: int
    edges: Edges | None = None
    tail: bytes = b""  # the end of the block, without colours, to show after a crash


def prefilter(block: Block) -> Filtered:
    if isinstance(block, Frames):
        return Filtered([block], sum(map(len, block.payloads)))
    size_bytes, block = len(block), _without_colours(block)
    if not has_mark(block):
        return Filtered(_with_stretches(block), size_bytes, tail=block[-TAIL_BYTES:])
    lines: list[Line | None] = []
    for line in BytesIO(block):
        # Two comparisons test a prefix in half the time of `startswith`. The one debug line that we want holds a dict.
        if line > b"[OPSD-DEBUG]" and line < b"[OPSD-DEBUG^" and _BRACE not in line:
            continue
        if line >= b"[OPSD-" and line < b"[OPSD.":
            if wanted := match_wanted(line):
                lines.append(parse_wanted(wanted))
        elif line.rfind(MARK) > 0:
            lines += _read_glued(line)
        elif line != b"\n":
            lines.append(_read(line))
    return Filtered(filter(None, lines), size_bytes, edges_of(block), block[-TAIL_BYTES:])


def unfiltered(block: Block, *, may_hold_trimode: bool = True) -> Filtered:
    """Every line, left for the parser."""
    if isinstance(block, Frames):
        return prefilter(block)
    text = _without_colours(block)
    edges = edges_of(text) if may_hold_trimode and has_mark(text) else None
    return Filtered(list(BytesIO(text)), len(block), edges, text[-TAIL_BYTES:])


def one_by_one(lines: bytes) -> list[Line]:
    return [_read(line) for line in BytesIO(lines)]


def _without_colours(block: bytes) -> bytes:
    """Take the colour codes out. They come in clusters, and `find` reaches the next far sooner than a pattern does."""
    pieces, taken, view = list[bytes | memoryview](), 0, memoryview(block)
    while (start := block.find(b"\x1b", taken)) >= 0:
        end = block.find(b"\n", start + _CLUSTER_BYTES) + 1 or len(block)
        pieces += view[taken:start], _COLOURS.sub(b"", block[start:end])
        taken = end
    return b"".join([*pieces, view[taken:]]) if pieces else block


def _with_stretches(block: bytes) -> list[Line]:
    lines, taken = list[Line](), 0
    for stretch in find_stretches(block):
        lines += (*one_by_one(block[taken : stretch.start]), stretch)
        taken = stretch.end
    return lines + one_by_one(block[taken:])


def numbers_in(text: str) -> Numbers | None:
    fields = mappings.parse_numbers(text)
    return Numbers(text, fields) if fields and "log_history" not in fields else None


def _read_glued(line: bytes) -> tuple[Line | None, ...]:
    """Read a line in which TriMode's mark follows something else, which is most often a bar."""
    before, mark, after = line.partition(MARK)
    bar = _read(before + b"\n") if line[3:5] == b"%|" else None
    return (bar, parse(mark + after)) if type(bar) is Bar else (line,)


def _read(line: bytes) -> Line:
    if line[0] == _BRACE:
        return numbers_in(line[:-1].decode("utf-8", "replace")) or line
    if line[3:5] == b"%|" and len(line) < _LONGEST_BAR:
        return _lone_bar(line) or line
    return line


@lru_cache(maxsize=1)  # every other bar is a redraw of the one before
def _lone_bar(line: bytes) -> Bar | None:
    text = line.decode("utf-8", "replace").rstrip(" \n")
    bar = bars.parse(text)
    return bar if bar and bar.text == text else None

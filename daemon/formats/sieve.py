"""Drops from a block the lines that no decoder wants, which are nine tenths of a TriMode debug log.

It keeps no state, so it can run in another process. Of the dropped lines only the first and the last matter:
they give the time range, and each rank's last sync point.
"""

import re
from collections.abc import Iterator
from io import BytesIO
from itertools import filterfalse

from msgspec import Struct

from rollwatch.daemon.formats.trimode_fields import probe, rank_routing
from rollwatch.processors.events import Probe, RankRouting

MAX_RANKS = 4096
_COLOURS = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_NOISE = re.compile(
    rb"\n|\[OPSD-(?:DEBUG.{28}[^ ]*+ (?!mode routing)|HEALTH|GENDBG|DETAIL.{28}[^ ]*+ =="
    rb"|PROBE.{28}[^ ]*+ (?!raw generate|sample\[0\]))",
    re.DOTALL,
)
_SYNC_POINT = re.compile(rb"\[rank=(\d{1,6})/(\d{1,6})\]\[step=([^\]]*)\]\S* \[SYNC_POINT\] (?:before )?([^|\n]*)")
_TIME = re.compile(rb"\[OPSD-\w+\]\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\]")


class Ends(Struct):
    first_time: str | None = None
    last_time: str | None = None
    sync_points: dict[int, tuple[str, str]] = {}  # each rank's last, with the latest first
    ranks: int = 0

    def extend(self, later: "Ends") -> None:
        self.first_time, self.last_time = self.first_time or later.first_time, later.last_time or self.last_time
        earlier = {rank: point for rank, point in self.sync_points.items() if rank not in later.sync_points}
        self.sync_points, self.ranks = later.sync_points | earlier, later.ranks or self.ranks

    def laggards(self) -> tuple[tuple[int, ...], str | None]:
        """The ranks that have not reached the latest collective, and its name. No rank can be past it."""
        frontier = next(iter(self.sync_points.values()), None)
        behind = sorted(rank for rank, point in self.sync_points.items() if point != frontier and rank < self.ranks)
        return (tuple(behind), frontier[1]) if frontier and behind else ((), None)


class Sifted(Struct, frozen=True):
    lines: list[bytes | RankRouting | Probe]  # each with its newline; the commonest ones come already decoded
    size_bytes: int
    ends: Ends | None = None


def sift(block: bytes) -> Sifted:
    size_bytes = len(block)
    if b"\x1b" in block:
        block = _COLOURS.sub(b"", block)
    if b"[OPSD-" not in block:
        return Sifted(list(filterfalse(b"\n".__eq__, BytesIO(block))), size_bytes)
    return Sifted(list(map(_decoded, filterfalse(_NOISE.match, BytesIO(block)))), size_bytes, _ends(block))


def _decoded(line: bytes) -> bytes | RankRouting | Probe:
    kind = line[:12]
    if kind == b"[OPSD-DEBUG]":
        return rank_routing(line) or line
    if kind == b"[OPSD-PROBE]" and b"] raw generate" in line[:200]:
        try:
            return probe(line[:-1].decode("utf-8", "replace")) or line
        except ValueError:
            return line  # the decoder counts it
    return line


def _ends(block: bytes) -> Ends:
    first, last = _TIME.search(block), next(_from_the_end(block, b"[OPSD-", _TIME), None)
    ends = Ends(first[1].decode() if first else None, last[1].decode() if last else None)
    for point in _from_the_end(block, b"[SYNC_POINT]", _SYNC_POINT):
        ends.ranks = ends.ranks or min(int(point[2]), MAX_RANKS)
        if (rank := int(point[1])) not in ends.sync_points and rank < MAX_RANKS:
            ends.sync_points[rank] = _label(point[3]), _label(point[4])
        if len(ends.sync_points) >= ends.ranks:
            break
    return ends


def _label(text: bytes) -> str:
    return text[:200].decode(errors="replace").strip()


def _from_the_end(block: bytes, needle: bytes, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    end = len(block)
    while (found := block.rfind(needle, 0, end)) >= 0:
        end = block.rfind(b"\n", 0, found) + 1
        if match := pattern.search(block, end, block.find(b"\n", found)):
            yield match

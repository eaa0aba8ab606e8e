"""What the first and last of a block's TriMode lines tell: the time range, and each rank's last sync point."""

import re
from collections.abc import Iterator

from msgspec import Struct

from rollwatch.daemon.formats.trimode.lines import MARK

MAX_RANKS = 4096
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


def ends_of(block: bytes) -> Ends:
    first, last = _TIME.search(block), next(_from_the_end(block, MARK, _TIME), None)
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

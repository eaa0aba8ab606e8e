"""What the first and last of a block's TriMode lines tell: the time range, and each rank's last sync point."""

import re
from collections.abc import Iterator

from msgspec import Struct

from rollwatch.daemon.formats.trimode.lines import MARK
from rollwatch.processors import limits
from rollwatch.processors.trimode.events import SyncPoints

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

"""What every source gives."""

from msgspec import Struct


class Reading(Struct, frozen=True):
    block: bytes = b""  # whole lines
    size_bytes: int = 0
    begins_file: bool = False
    behind_bytes: int = 0
    written_at: float | None = None  # None if there was nothing to open
    cursor: bytes = b""  # where to resume once the block has been handled
    lines_cut: int = 0  # unfinished lines whose file was truncated or rotated away
    unfinished: bytes = b""  # a last line with no newline, once it has stood still; it will come again in a block
    error: str | None = None
    ended: bool = False

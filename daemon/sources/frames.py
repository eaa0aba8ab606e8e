"""Records that are not lines, such as a binary file's. They travel in a block, as lines do."""

from msgspec import Struct, msgpack

MAX_RECORD_BYTES = 8 * 2**20  # only pictures and sound come near it, and a torn record waits in memory
_MARK = b"\0\0"  # no block of lines begins so


class Frames(Struct, frozen=True, array_like=True):
    """Whole records whose checksums held."""

    kind: str  # names the format that reads them
    payloads: list[bytes]
    damaged: int = 0  # records that were passed over


def refusal(reason: str) -> Frames:
    """Says why a file has no records for us, and what to do about it."""
    return Frames("refusal", [reason.encode()])


_decode = msgpack.Decoder(Frames).decode


def as_block(frames: Frames | None) -> bytes:
    return _MARK + msgpack.encode(frames) if frames and (frames.payloads or frames.damaged) else b""


def frames_in(block: bytes) -> Frames | None:
    return _decode(memoryview(block)[len(_MARK) :]) if block.startswith(_MARK) else None

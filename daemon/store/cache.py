"""Working state, saved only to spare a replay. Any change to the code makes it void, so it needs no migration."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import DecodeError, msgpack

from rollwatch import daemon, processors

Value = TypeVar("Value")
CacheKind = Literal["parser", "facts", "pipeline", "summary"]

KINDS_OF: dict[str, tuple[CacheKind, ...]] = {"stream": ("parser", "facts"), "run": ("pipeline", "summary")}


def pack(value: Any) -> bytes:
    return code_digest() + msgpack.encode(value)


def unpack(body: bytes | None, shape: type[Value]) -> Value | None:
    """Return None for a cache that is missing, damaged, or from other code."""
    if body is None or not body.startswith(code_digest()):
        return None
    try:
        return msgpack.decode(memoryview(body)[len(code_digest()) :], type=shape)
    except DecodeError:
        return None


@cache
def code_digest() -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for package in daemon, processors:
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()

"""What a command asks of a running daemon. A request is a file in the state folder, so only its owner can make one."""

import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from rollwatch.daemon.atomic import write_atomically

LONGEST_MUTE_DAYS = 366


class AckRequest(Struct, frozen=True):
    run: str
    note: str | None = None
    false_alarm: bool = False


class Acknowledged(Struct, frozen=True):
    acknowledged: int
    override: str | None


class MuteRequest(Struct, frozen=True):
    runs: Annotated[str, Meta(min_length=1, max_length=1000)]
    seconds: Annotated[float, Meta(ge=0, le=LONGEST_MUTE_DAYS * 86400)]
    rule: str | None = None


class Muted(Struct, frozen=True):
    runs: list[str]  # those that match now
    until: float


class Request(Struct, frozen=True, omit_defaults=True):
    """It asks for a job, an acknowledgement or a mute."""

    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    job: str | None = None
    run: str | None = None
    ack: AckRequest | None = None
    mute: MuteRequest | None = None


class Answer(Struct, frozen=True):
    refusal: str | None = None
    result: Raw = Raw(b"null")


def submit(state_dir: Path, request: Request) -> Path:
    """The file stays until the daemon has answered."""
    path = state_dir / f"request-{time.time_ns()}.json"
    write_atomically(path, msgspec.json.encode(request), 0o644)  # root may be asking a daemon that runs as someone else
    return path


def pending(state_dir: Path) -> Iterator[tuple[Request, Path]]:
    for path in sorted(state_dir.glob("request-*.json")):
        try:
            yield msgspec.json.decode(path.read_bytes(), type=Request), path
        except (msgspec.DecodeError, PermissionError):
            path.unlink()


def answer(path: Path, given: Answer) -> None:
    try:
        if given != Answer():
            path.with_suffix(".answer").write_bytes(msgspec.json.encode(given))
    finally:
        path.unlink(missing_ok=True)


def take_answer(path: Path) -> Answer:
    if not (note := path.with_suffix(".answer")).exists():
        return Answer()
    given = msgspec.json.decode(note.read_bytes(), type=Answer)
    note.unlink()
    return given

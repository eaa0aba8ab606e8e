"""What a command or the page asks of a running daemon, and what it answers."""

from typing import Annotated

from msgspec import Meta, Struct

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


class TriggerRequest(Struct, frozen=True):
    job: str
    run: str | None = None


class Triggered(Struct, frozen=True):
    id: str


class Control(Struct, frozen=True):
    """How a command reaches the daemon of a state folder. Unlike the secret, the key is never put in a link."""

    address: str
    key: str


Request = AckRequest | MuteRequest | TriggerRequest
CONTROL_FILE = "control.json"

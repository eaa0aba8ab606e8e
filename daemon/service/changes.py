"""The changes that a command or the page may ask of a running daemon, and what it answers."""

from typing import Annotated

from msgspec import Meta, Struct

from rollwatch.daemon.jobs.requests import TriggerRequest

LONGEST_MUTE_DAYS = 366


class AckRequest(Struct, frozen=True):
    """What is None stays as it was."""

    run: str
    note: str | None = None  # an empty one removes the note
    false_alarm: bool | None = None
    incident: int | None = None
    revision: int | None = None  # that the asker has seen
    undo: bool = False


class JobAckRequest(Struct, frozen=True):
    job: str  # its id
    undo: bool = False


class Acknowledged(Struct, frozen=True):
    acknowledged: int
    override: str | None = None
    incidents: list[int] = []  # that the request was about


class MuteRequest(Struct, frozen=True):
    runs: Annotated[str, Meta(min_length=1, max_length=1000)]
    seconds: Annotated[float, Meta(ge=0, le=LONGEST_MUTE_DAYS * 86400)]
    rule: str | None = None


class Muted(Struct, frozen=True):
    runs: list[str]  # those that match now
    until: float
    lifted: int = 0  # mutes, wholly or for these runs
    still_muted: list[str] = []  # those runs for which a mute of every rule outlasts the lifting of one rule's


class ReloadRequest(Struct, frozen=True):
    """A request to reload. It holds nothing, since the daemon reads its own config file."""


Request = AckRequest | JobAckRequest | MuteRequest | ReloadRequest | TriggerRequest

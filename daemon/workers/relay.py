"""What the daemon and its Apprise worker say to each other."""

from msgspec import Struct


class Request(Struct, frozen=True):
    url: str
    title: str = ""
    text: str | None = None  # None only checks the URL
    kind: str = "info"


class Outcome(Struct, frozen=True):
    error: str | None = None  # holds no part of the URL
    code: int | None = None  # the HTTP status or the service's own, where Apprise gives one
    is_final: bool = False

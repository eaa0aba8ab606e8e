"""How a command finds a running daemon, and asks it to start a job."""

from msgspec import Struct


class TriggerRequest(Struct, frozen=True):
    job: str
    run: str | None = None


class Triggered(Struct, frozen=True):
    id: str


class Control(Struct, frozen=True):
    """How a command reaches the daemon of a state folder. Unlike the secret, the key is never put in a link."""

    address: str
    key: str


CONTROL_FILE = "control.json"

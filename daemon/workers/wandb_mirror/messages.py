"""What the worker is asked and what it answers, each as a line of JSON."""

from msgspec import Struct

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.sources.wandb_address import WandbAddress


class Request(Struct, frozen=True):
    """Bring the mirrors of one source up to date. By default, those of all its runs."""

    address: WandbAddress
    settings: WandbSettings
    alive_since: float | None = None  # leave out runs whose last heartbeat is older
    awaited: list[str] = []  # ids of runs to look at whatever their heartbeat, since a crash does not move it
    most_new: int | None = None  # how many mirrors may be begun
    troubled: list[str] = []  # ids of runs that go last, so that they hold up no other


class Fetching(Struct, frozen=True, tag=True):
    id: str


class Mirrored(Struct, frozen=True, tag=True):
    """This run's mirror is up to date."""

    id: str
    name: str
    path: bytes
    size_bytes: int
    created_at: float
    heartbeat: float


class Done(Struct, frozen=True, tag=True):
    left_out: int = 0  # runs beyond `most_new`


class Failed(Struct, frozen=True, tag=True):
    reason: str


Answer = Fetching | Mirrored | Done | Failed

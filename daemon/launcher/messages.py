"""What the launcher and its watcher say to each other, a line at a time: a plan, then questions and answers."""

from typing import Literal

from msgspec import Struct

from rollwatch.daemon.jobs.leases import Duty

# `read` reads all that the job has written. `conclude` also looks for the checkpoint, and keeps it after a failure.
# `close` sends the notifications that still wait.
Question = Literal["status", "read", "conclude", "close"]


class WatchPlan(Struct, frozen=True):
    """What the watcher is to do. It is sent with `ascii` escapes, since a path need not be UTF-8."""

    launcher: int  # a pid
    others: list[int]  # of its children that are no part of the job
    command: list[str]
    log: str
    began_at: float  # by the clock of the log's file system
    echo: str | None  # the file that is the launcher's own output
    state_dir: str
    duties: list[Duty]
    keep: str | None
    output_dir: str | None
    watch: list[str]
    config: str | None
    webhooks: list[str]
    listen: str | None


class Status(Struct, frozen=True):
    """The latest launch, as the watcher sees it."""

    url: str = ""
    key: str = ""  # with which the page may acknowledge and mute
    action: Literal["look", "restart", "stop"] = "look"
    step: int = 0
    patience_seconds: float = 0.0  # before a job that has halted, but lives on, is taken to hang
    has_saved: bool = False
    checkpoint: str | None = None
    checkpoint_step: int = 0
    is_kept: bool = False
    is_keeping: bool = False
    is_well: bool = True
    summary: list[str] = []

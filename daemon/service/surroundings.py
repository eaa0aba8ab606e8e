"""What every watched run shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.store.store import Store
from rollwatch.processors.snapshot import Mute

if TYPE_CHECKING:
    from rollwatch.daemon.service.watched import WatchedRun


@dataclass
class Surroundings:
    config: Config
    store: Store
    faults: Faults
    on_change: Callable[["WatchedRun"], None]
    mutes_of: Callable[[str, float], list[Mute]] = lambda *_: []
    is_attentive: Callable[[], bool] = lambda: True  # the daemon has not just been paused
    conditions: str = ""  # a digest of all that a snapshot depends on, besides its run

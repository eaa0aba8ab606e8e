"""Everything known about one run, as plain data. It holds observations and verdicts, and never a threshold."""

from typing import Any

from msgspec import Struct, field

from rollwatch.processors.events import Tick
from rollwatch.processors.incidents.alerts import AlertBook
from rollwatch.processors.ledger import Ledger
from rollwatch.processors.life import Life
from rollwatch.processors.trimode.routing import RoutingProcessor
from rollwatch.processors.windows.generation import GenerationProcessor
from rollwatch.processors.windows.optimisation import OptimisationProcessor
from rollwatch.processors.windows.rewards import RewardProcessor
from rollwatch.processors.windows.signals import SignalSet


class RunState(Struct):
    life: Life = field(default_factory=Life)
    signals: SignalSet = field(default_factory=SignalSet)
    routing: RoutingProcessor = field(default_factory=RoutingProcessor)
    rewards: RewardProcessor = field(default_factory=RewardProcessor)
    generation: GenerationProcessor = field(default_factory=GenerationProcessor)
    optimisation: OptimisationProcessor = field(default_factory=OptimisationProcessor)
    book: AlertBook = field(default_factory=AlertBook)
    ledger: Ledger | None = None  # only a dashboard needs one
    roles: list[str] = []
    phase: str | None = None
    comparisons: list[dict[str, Any]] = []
    failed_jobs: dict[str, str] = {}
    skipped: dict[str, int] = {}
    tick: Tick | None = None
    input_ended: bool = False

    def observations(self) -> int:
        """How much the log has said about training: records or, until there are any, probes and reward batches."""
        return self.life.records or self.generation.probes.count + self.rewards.batches

"""One run with its whole past, for whatever looks further back than a snapshot does."""

from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from rollwatch.processors.events import Fields
from rollwatch.processors.history.curves import Curve, curves
from rollwatch.processors.history.entries import History
from rollwatch.processors.history.lineage import Attempt, Line, attempts_of, kept_line
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.state import RunState


class Particulars(Struct, frozen=True):
    """What a snapshot leaves out. It is a copy, so another thread may read it while the run goes on."""

    keys: list[str]
    signals: list[str]
    settings: dict[str, str]
    comparisons: list[Fields]
    bar_step_seconds: float | None

    @classmethod
    def of(cls, state: RunState) -> "Particulars":
        return cls(*state.names(), dict(state.settings), list(state.comparisons), state.life.bar_step_seconds)


@dataclass(frozen=True)
class Dossier:
    run: RunSnapshot
    particulars: Particulars
    history: History

    @cached_property
    def attempts(self) -> list[Attempt]:
        return attempts_of(self.history)

    def curves(self, name: str, most: int | None = None) -> list[Curve]:
        return curves(self.history, name, is_signal=name in self.particulars.signals, most=most)

    def line(self, signal: str) -> Line:
        """Without the steps that a restart discarded."""
        return kept_line(self.curves(signal) if signal in self.particulars.signals else [], self.attempts)

"""The optimiser's side of a run: losses, gradient norm, entropy and KL."""

from msgspec import Struct, field

from rollwatch.processors.events import Losses
from rollwatch.processors.thinning import Table
from rollwatch.processors.windows.signals import SignalSet


class OptimisationWindow(Struct, frozen=True):
    loss: float | None
    grpo_loss: float | None
    opsd_loss: float | None
    grad_norm: float | None
    entropy: float | None
    kl: float | None


class OptimisationProcessor(Struct):
    table: Table[Losses] = field(default_factory=Table)

    def add_losses(self, losses: Losses, signals: SignalSet) -> None:
        signals.observe({"grpo_loss": losses.grpo, "opsd_loss": losses.opsd}, losses.step)
        if self.table.last is not None and self.table.last.step == losses.step:
            self.table.replace_last(losses)  # the last micro-batch stands for its step
        else:
            self.table.add(losses)

    def window(self, signals: SignalSet, last: int) -> OptimisationWindow:
        return OptimisationWindow(*(signals.mean(name, last) for name in OptimisationWindow.__struct_fields__))

"""The optimiser's side of a run: losses, gradient norm, entropy and KL."""

from msgspec import Struct

from rollwatch.processors.windows.signals import SignalSet


class OptimisationWindow(Struct, frozen=True):
    loss: float | None
    grpo_loss: float | None
    opsd_loss: float | None
    grad_norm: float | None
    entropy: float | None
    kl: float | None


def optimisation_window(signals: SignalSet, last: int) -> OptimisationWindow:
    return OptimisationWindow(*(signals.mean(name, last) for name in OptimisationWindow.__struct_fields__))

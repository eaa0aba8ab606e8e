"""What a check found, and what that adds up to."""

from typing import Literal, Self

from msgspec import Struct

from rollwatch.daemon.workers.wandb_check.history import History

Level = Literal["error", "warning", "notice"]  # GitHub's names
Outcome = Literal["passed", "failed", "could_not_check"]


class Remark(Struct, frozen=True):
    level: Level
    check: str  # a stable name, for scripts
    message: str  # one sentence, which may quote text from the run
    step: int | None = None


class CheckResult(Struct, frozen=True):
    outcome: Outcome
    summary: str
    findings: tuple[Remark, ...]
    history: History | None = None

    @classmethod
    def could_not_check(cls, reason: str, history: History | None = None) -> Self:
        summary = f"Could not check: {reason.rstrip('.')}."
        return cls("could_not_check", summary, (Remark("error", "could_not_check", summary),), history)

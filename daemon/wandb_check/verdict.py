"""What a check found, and what that adds up to."""

from typing import Literal, Self

from msgspec import Struct

from rollwatch.daemon.wandb_check.history import History

Level = Literal["error", "warning", "notice"]  # GitHub's names
Outcome = Literal["passed", "failed", "could_not_check"]


class Finding(Struct, frozen=True):
    level: Level
    check: str  # a stable name, for scripts
    message: str  # one sentence, which may quote text from the run
    step: int | None = None


class Verdict(Struct, frozen=True):
    outcome: Outcome
    summary: str
    findings: tuple[Finding, ...]
    history: History | None = None

    @classmethod
    def could_not_check(cls, reason: str, history: History | None = None) -> Self:
        summary = f"Could not check: {reason.rstrip('.')}."
        return cls("could_not_check", summary, (Finding("error", "could_not_check", summary),), history)

"""Decides whether a job that has failed is launched again, and with which arguments."""

from dataclasses import dataclass

from rollwatch.daemon.launcher.messages import Status

CHECKPOINT = "{checkpoint}"


@dataclass
class Retries:
    left: int
    resume: list[str]  # words that are added to a relaunch
    furthest_step: int = 0  # of the launches before the latest
    checkpoint_step: int = 0  # from which the latest began

    def objection(self, status: Status) -> str | None:
        """Return why the latest launch is not to be followed by another."""
        if status.action != "restart":
            return "a relaunch would not cure this"
        if not self.left:
            return "no retry is left"
        if status.step <= self.furthest_step and status.checkpoint_step <= self.checkpoint_step:
            return "the job got no further than before" if self.furthest_step else "the job had not begun to train"
        if status.has_saved and status.checkpoint is None and self._needs_a_checkpoint():
            return "we can find no good checkpoint, and a start from scratch could overwrite one"
        return None

    def use_one(self, status: Status) -> None:
        self.left -= 1
        self.furthest_step, self.checkpoint_step = max(self.furthest_step, status.step), status.checkpoint_step

    def arguments(self, status: Status) -> list[str]:
        """Return what to add to the command for a relaunch. A job that has saved nothing begins from its start."""
        if status.checkpoint is None and self._needs_a_checkpoint():
            return []
        return [word.replace(CHECKPOINT, status.checkpoint or "") for word in self.resume]

    def _needs_a_checkpoint(self) -> bool:
        return any(CHECKPOINT in word for word in self.resume)

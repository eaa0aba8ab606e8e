"""A run's life: its attempts, its pace, its checkpoints, and how it ends.

A traceback alone proves nothing: rollout workers, sandboxes and the model itself print them in runs that carry on.
So an error is only a suspect until training outlives it, or until a launcher, a restart, silence or the end of
the log confirms it.
"""

from typing import Literal

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.events import Arrival, Checkpoint, Error, Progress, Record, Unreadable

State = Literal["waiting", "running", "finished", "crashed", "stopped", "abandoned"]

STDOUT_BUFFER_BYTES = 8192  # redirected stdout arrives in blocks, so this much can follow a fatal error
_EXIT_SECONDS = 3.0  # a dying process has written its last by then
_NOISY_EXIT_SECONDS = 30.0  # though engines that it started may chatter on
_GAPS_KEPT = 16
_REACH = ("caught", "unknown", "process", "main")  # the main script's own traceback says the most


class Suspect(Struct):
    error: Error
    time: float
    bytes_after: int = 0


class Life(Struct):
    state: State = "waiting"
    attempt: int = 1
    records: int = 0
    attempt_records: int = 0
    validations: int = 0
    finishes: int = 0
    crashes: int = 0
    step: int | None = None
    step_estimated: bool = False
    bar_step: int | None = None
    total_steps: int | None = None
    bar_step_seconds: float | None = None
    record_bytes: int = 0
    checkpoints: list[Checkpoint] = []
    why_unreadable: str | None = None

    suspect: Suspect | None = None
    errors_outlived: int = 0
    fatal: Error | None = None
    crashed_at: float | None = None

    now: float = 0.0
    live: bool = False
    bytes_read: int = 0
    first_arrival: float | None = None
    last_arrival: float | None = None
    last_progress: float | None = None
    last_record_at: float | None = None
    record_gaps: list[float] = []  # seconds between arrivals that held a record
    longest_pause: float = 0.0

    def arrive(self, arrival: Arrival) -> None:
        self.now = self.last_arrival = max(arrival.time, self.last_arrival or 0.0)
        self.live = arrival.live
        self.bytes_read += arrival.size_bytes
        if self.first_arrival is None:
            self.first_arrival = arrival.time

    def make_progress(self) -> None:
        if self.last_progress != self.now:
            # A pause that ended tells how long evaluations and saves take in this run.
            if self.live and self.last_progress is not None and self.state == "running":
                self.longest_pause = max(self.longest_pause, self.now - self.last_progress)
            self.last_progress = self.now

    def add_record(self, record: Record) -> None:
        self.records += 1
        self.attempt_records += 1
        self.step, self.step_estimated, self.record_bytes = record.step, record.estimated, record.size_bytes
        if self.last_record_at != self.now:
            if self.live and self.last_record_at is not None:
                self.record_gaps = [*self.record_gaps[1 - _GAPS_KEPT :], self.now - self.last_record_at]
            self.last_record_at = self.now
            self.make_progress()
        if self.suspect is not None and not record.predates_error:
            self._weigh_against_suspect(self.suspect, record)
        if self.state != "running" and self.suspect is None:
            self.state, self.fatal = "running", None

    def add_progress(self, progress: Progress) -> None:
        self.total_steps = progress.total_steps or self.total_steps
        if progress.step is None:
            return
        if self.suspect is not None and self.bar_step is not None and progress.step > self.bar_step + 1:
            self._acquit()  # one step more proves nothing: a closing bar shows a step that it had held back
        if self.suspect is None:
            self.bar_step = progress.step
        self.bar_step_seconds = progress.step_seconds or self.bar_step_seconds
        self.make_progress()

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A save at or before an earlier one's step has replaced it."""
        self.make_progress()
        if checkpoint.path is None and any(known.step == checkpoint.step for known in self.checkpoints):
            return
        earlier = [known for known in self.checkpoints if known.step < checkpoint.step]
        self.checkpoints = [*earlier[1 - limits.CHECKPOINTS :], checkpoint]

    def add_error(self, error: Error) -> None:
        if self.fatal is not None or self.state == "stopped":
            return  # what follows a fatal error is the noise of shutting down
        if self.suspect is None or _tells_more(error, self.suspect.error):
            self.suspect = Suspect(error, self.now)
        if error.reach == "process":
            self._convict(self.suspect.error)

    def note_unreadable(self, unreadable: Unreadable) -> None:
        self.why_unreadable = unreadable.reason[: limits.TEXT_CHARS]

    def finish(self) -> None:
        if self.state == "finished":
            return
        # Buffered stdout can put the closing summary after the traceback of a script that failed later on.
        failed_later = self.suspect is not None and self.suspect.error.reach == "main" and self.bar_is_full()
        if not failed_later:
            self.suspect = self.fatal = None
        self.state = "finished"
        self.finishes += 1

    def pass_time(self, now: float) -> None:
        self.now = now
        if self.suspect is None or self.fatal is not None or self.last_arrival is None:
            return
        waited, silent = now - self.suspect.time, now - self.last_arrival
        if self.suspect.error.reach == "main" and not self.errors_outlived:
            overdue = silent >= _EXIT_SECONDS or waited >= _NOISY_EXIT_SECONDS
        else:
            overdue = silent >= max(120.0, 3 * (self.usual_gap() or 0.0), 2 * self.longest_pause)
        if overdue:
            self.settle_suspect()

    def settle_suspect(self) -> None:
        """Nothing more will come from this attempt, so an error that could have been fatal was."""
        if self.suspect is None or self.fatal is not None:
            return
        error = self.suspect.error
        grave = error.kind != "exception"
        if error.reach == "main" or (grave if self.errors_outlived or error.reach == "caught" else True):
            self._convict(error)

    def begin_attempt(self) -> None:
        self.attempt += 1
        self.attempt_records = self.errors_outlived = 0
        self.state = "waiting"
        self.suspect = self.fatal = self.bar_step = self.last_record_at = None
        self.record_gaps, self.longest_pause = [], 0.0

    def bar_is_full(self) -> bool:
        return self.bar_step is not None and self.bar_step == self.total_steps

    def usual_gap(self) -> float | None:
        return sorted(self.record_gaps)[len(self.record_gaps) // 2] if self.record_gaps else None

    def checkpoint_before(self, step: int | None) -> Checkpoint | None:
        return next((one for one in reversed(self.checkpoints) if step is None or one.step < step), None)

    def _weigh_against_suspect(self, suspect: Suspect, record: Record) -> None:
        suspect.bytes_after += record.size_bytes
        error = suspect.error
        if self.bar_step is not None:
            # The bar is not buffered, so it shows which steps were taken before the error.
            came_before = error.reach != "caught" and record.step <= self.bar_step + record.estimated
        else:
            came_before = error.reach in ("main", "process") and record.estimated
        is_late = self.live and self.now - suspect.time > _NOISY_EXIT_SECONDS
        if not came_before or is_late or suspect.bytes_after > STDOUT_BUFFER_BYTES:
            self._acquit()

    def _acquit(self) -> None:
        self.errors_outlived += 1
        self.suspect = self.fatal = None
        if self.state == "crashed":
            self.crashed_at = None  # it had not crashed after all
        if self.state in ("crashed", "stopped"):
            self.state = "running"

    def _convict(self, error: Error) -> None:
        if error.kind == "interrupt":
            self.state = self.state if self.state == "finished" else "stopped"
        elif self.state != "finished":
            self.state, self.fatal, self.crashed_at = "crashed", error, self.now
            self.crashes += 1
        elif error.reach in ("main", "process"):
            self.fatal = error


def _tells_more(new: Error, old: Error) -> bool:
    """Of errors with no progress between them the first is the cause, unless a later one is plainly graver."""
    if old.text.startswith("ray.exceptions.RayTaskError") and new.reach == old.reach:
        return True  # the wrapper names only the type, and the error itself follows
    if old.kind != "exception" and old.reach != "caught":
        return new.reach == "main" and old.reach == "unknown" and new.kind == old.kind
    if old.reach == "unknown" and new.reach == "process":
        return False
    return _REACH.index(new.reach) > _REACH.index(old.reach) or (new.reach == old.reach and new.kind != old.kind)

"""A run's life: its attempts, its pace, when a save is whole, and how it ends.

A traceback alone proves nothing: rollout workers, sandboxes and the model itself print them in runs that carry on.
So an error is only a suspect until training outlives it, or until a launcher, a restart, silence or the end of
the log confirms it. Nor does a checkpoint's line prove anything, since it is printed before the save.
"""

from typing import Literal

from msgspec import Struct, field

from rollwatch.processors import blame, limits
from rollwatch.processors.events import (
    Arrival,
    Checkpoint,
    Error,
    ErrorKind,
    LastLines,
    Progress,
    Record,
    StopRequested,
    Unreadable,
)
from rollwatch.processors.masking import excerpt
from rollwatch.processors.saves import Saves

State = Literal["waiting", "running", "finished", "crashed", "stopped", "abandoned"]

STDOUT_BUFFER_BYTES = 8192  # redirected stdout arrives in blocks, so this much can follow a fatal error
_EXIT_SECONDS = 3.0  # a dying process has written its last by then
_NOISY_EXIT_SECONDS = 30.0  # though engines that it started may chatter on
_VERDICT_SILENCE_SECONDS = 120.0  # after an error that the run might survive
_STOP_SECONDS = 30.0  # a run that trains for longer after we asked it to stop has not stopped
_STOP_REPORT_SECONDS = 120.0  # a scheduler waits before it kills
_STOPPED_SILENCE_SECONDS = 10.0
_BARS_OF_A_LAUNCH = 5
_GAPS_KEPT = 16
_ROUTINE_ERRORS_KEPT = 8


class Suspect(Struct):
    error: Error
    time: float
    bytes_after: int = 0
    bars_after: int = 0  # drawings of other bars than training's, as when a model is loaded


class Crash(Struct, frozen=True):
    """What a dead run has left, as the outside sees it."""

    cause: ErrorKind
    error: str
    rank: int | None
    where: str | None
    traceback: str
    last_lines: list[str]


class Life(Struct, gc=False):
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
    first_step: int | None = None
    cadence: int = 1  # steps between the latest two records
    saves: Saves = field(default_factory=Saves)
    why_unreadable: str | None = None

    suspect: Suspect | None = None
    errors_outlived: int = 0
    outlived_error_at: float | None = None  # when the latest of those came
    routine_errors: list[str] = []  # the classes of the latest of those
    fatal: Error | None = None
    last_lines: list[str] = []
    crashed_at: float | None = None
    stop: StopRequested | None = None
    stopped_by: str | None = None  # the job of ours, if one did it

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
        if not self.attempt_records:
            self._begin_training(record.step)
        elif self.step is not None and record.step > self.step:
            self.cadence = record.step - self.step
        self.records += 1
        self.attempt_records += 1
        self.step, self.step_estimated, self.record_bytes = record.step, record.estimated, record.size_bytes
        self.why_unreadable = None
        if self.total_steps is not None and self._is_past(self.total_steps):
            self.total_steps = self.bar_step = None
        if self.stop is not None and self.now - self._last_asked_at(self.stop) > _STOP_SECONDS:
            self.stop = None
        if self.last_record_at != self.now:
            if self.live and self.last_record_at is not None:
                self.record_gaps = [*self.record_gaps[1 - _GAPS_KEPT :], self.now - self.last_record_at]
            self.last_record_at = self.now
            self.make_progress()
        if self.suspect is not None and not record.predates_error:
            self._weigh_against_suspect(self.suspect, record)
        if self.state != "running" and self.suspect is None:
            self.state, self.fatal, self.stopped_by = "running", None, None
        if (saving := self.saves.under_way) is not None and self._was_logged_after_saving(record, saving.step):
            self.saves.end()

    def awaits_a_record(self) -> bool:
        """Whether the next record may settle something: an error, a save, a stop, or that the run is training."""
        return bool(self.suspect or self.saves.under_way or self.stop) or self.state != "running"

    def add_calm_records(self, steps: list[int]) -> None:
        """Count records that settle nothing. Another must follow them."""
        self.records, self.attempt_records = self.records + len(steps), self.attempt_records + len(steps)
        self.step = steps[-1] if steps else self.step

    def add_progress(self, progress: Progress) -> None:
        if progress.total_steps is not None and self._is_past(progress.total_steps):
            self.make_progress()
            return
        self.total_steps = progress.total_steps or self.total_steps
        if progress.step is None:
            return
        if self.suspect is not None and self.bar_step is not None and progress.step > self.bar_step + 1:
            self._acquit()  # one step more proves nothing: a closing bar shows a step that it had held back
        if self.suspect is None:
            self.bar_step = progress.step
            if (saving := self.saves.under_way) is not None and progress.step > saving.step:
                self.saves.end()
        self.bar_step_seconds = progress.step_seconds or self.bar_step_seconds
        self.make_progress()

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.make_progress()
        self.saves.begin(checkpoint, self.now)

    def note_other_bar(self) -> None:
        self.make_progress()
        if self.suspect is not None:
            self.suspect.bars_after += 1

    def add_error(self, error: Error) -> None:
        if self._is_of_a_later_launch(error):
            self.suspect, self.fatal = Suspect(error, self.now), self.fatal and error
            return
        if self.fatal is not None:
            if blame.explains(error, self.fatal):
                self.fatal = blame.blamed(self.fatal, error)
            return
        if self.state == "stopped" and not blame.is_schedulers_doing(error):
            return
        standing = None if self.suspect is None or self._is_routine(self.suspect.error) else self.suspect.error
        cause = error if standing is None else blame.blamed(standing, error)
        if cause != standing:
            self.suspect = Suspect(cause, self.now)
        if error.reach == "process":
            self._convict(cause)

    def note_stop_request(self, request: StopRequested) -> None:
        if request.has_failed:
            self.stop = None
        elif request.ended_at is not None:
            self.stop = request if self.stop and self.stop.job == request.job else self.stop
        elif request.is_certain or self.stop is None or not self.stop.is_certain:
            self.stop = request

    def note_last_lines(self, last: LastLines) -> None:
        if self.suspect is not None:
            self.last_lines = last.lines

    def note_unreadable(self, unreadable: Unreadable) -> None:
        self.why_unreadable = excerpt(unreadable.reason, limits.TEXT_CHARS)

    def finish(self) -> None:
        if self.state == "finished":
            return
        # Buffered stdout can put the closing summary after the traceback of a script that failed later on.
        failed_later = self.suspect is not None and self.suspect.error.reach == "main" and self.bar_is_full()
        if not failed_later:
            self._forget_errors()
        self.saves.end()
        if self.stop is not None and self.stop.is_certain:  # a trainer that is told to stop may wind up as usual
            self.state, self.stopped_by = "stopped", self.stop.job
            return
        self.state = "finished"
        self.finishes += 1

    def pass_time(self, now: float) -> None:
        self.now = now
        if self.state in ("waiting", "running") and self.stop is not None and self._has_stopped_in_silence(self.stop):
            self.state, self.stopped_by = "stopped", self.stop.job
        if self.state == "stopped":
            return
        if self.suspect is None or self.fatal is not None or self.last_arrival is None:
            return
        waited, silent = now - self.suspect.time, now - self.last_arrival
        if self.suspect.error.reach == "main" and not self.errors_outlived:
            overdue = silent >= _EXIT_SECONDS or waited >= _NOISY_EXIT_SECONDS
        else:
            overdue = silent >= self._long_silence_seconds(_VERDICT_SILENCE_SECONDS)
        if overdue:
            self.settle_suspect()

    def settle_suspect(self) -> None:
        """Decide whether an error that could have been fatal was, now that nothing more will come from this attempt."""
        if self.suspect is None or self.fatal is not None or self.state == "stopped":
            return
        error = self.suspect.error
        is_likely_handled = bool(self.errors_outlived) or blame.was_caught(error)
        if error.reach == "main" or blame.is_grave(error) or not is_likely_handled:
            self._convict(error)

    def begin_attempt(self) -> None:
        self.attempt += 1
        self.attempt_records = self.errors_outlived = 0
        self.state = "waiting"
        self._forget_errors()
        # In a backlog all lines seem to arrive at once, so only a record from an earlier read dates the restart.
        is_dated = self.last_record_at is not None and self.last_record_at < self.now
        self.saves.restart(self.now, self.now if self.live else self.last_record_at if is_dated else None)
        self.stop = self.stopped_by = self.bar_step = self.last_record_at = None
        self.routine_errors, self.record_gaps, self.longest_pause = [], [], 0.0

    def bar_is_full(self) -> bool:
        return self.bar_step is not None and self.bar_step == self.total_steps

    def usual_gap(self) -> float | None:
        return sorted(self.record_gaps)[len(self.record_gaps) // 2] if self.record_gaps else None

    def fell_silent_on_request(self) -> bool:
        """Whether a stop explains the silence. A job that a stall started does not explain that stall."""
        return self.stop is not None and self.stop.time - (self.last_progress or 0.0) <= _STOP_SECONDS

    def fell_silent_after_an_error(self, now: float) -> bool:
        """Whether the lines that seemed to outlive an error came just after it, and were the last for a long time."""
        if self.outlived_error_at is None or self.last_arrival is None:
            return False
        were_last_words = self.last_arrival - self.outlived_error_at <= _NOISY_EXIT_SECONDS
        return were_last_words and now - self.last_arrival >= self._long_silence_seconds(_VERDICT_SILENCE_SECONDS)

    def doubt(self) -> str | None:
        """Why a run that is not known to be dead cannot be called well."""
        if self.suspect is None or self._is_routine(error := self.suspect.error):
            return None
        awaits_its_verdict = self.state == "finished" and error.reach == "main" and self.fatal is None
        if self.state not in ("waiting", "running") and not awaits_its_verdict:
            return None
        what = "A thread or child process died" if error.reach == "thread" else "The log shows an error"
        return f"{what}, and no training has been logged since: {error.text.rstrip('. ')}."

    def crash(self) -> Crash | None:
        if (error := self.fatal) is None:
            return None
        return Crash(error.kind, error.text, error.rank, error.where, error.traceback, self.last_lines)

    def _is_of_a_later_launch(self, error: Error) -> bool:
        """Whether a new launch raised it. One that dies before it trains leaves no banner, but it does load a model."""
        was_dead = self.suspect is not None and self.suspect.error.reach in ("main", "process")
        has_loaded = self.suspect is not None and self.suspect.bars_after >= _BARS_OF_A_LAUNCH
        return (
            was_dead and has_loaded and error.reach == "main" and not self.attempt_records and self.state != "stopped"
        )

    def _is_past(self, total_steps: int) -> bool:
        """Whether the run is past this total, which is then of a bar that is drawn within each step."""
        return bool(self.attempt_records) and not self.step_estimated and (self.step or 0) > total_steps + 1

    def _begin_training(self, step: int) -> None:
        self.first_step = step if self.first_step is None else min(step, self.first_step)
        if not self.saves.is_line_known:
            self.saves.pick_up_after(step - self.cadence)

    def _last_asked_at(self, stop: StopRequested) -> float:
        """Return when a stop last asked. It goes on asking for as long as it runs."""
        return (stop.ended_at or self.now) if stop.is_certain else stop.time

    def _has_stopped_in_silence(self, stop: StopRequested) -> bool:
        silent = self.now - max(self.last_arrival or 0.0, stop.time)
        if stop.is_certain:
            return stop.ended_at is not None and silent >= _STOPPED_SILENCE_SECONDS
        return self.suspect is None and self.fell_silent_on_request() and silent >= self._long_silence_seconds(600.0)

    def _long_silence_seconds(self, least: float) -> float:
        return max(least, 3 * (self.usual_gap() or 0.0), 2 * self.longest_pause)

    def _was_asked_for(self, error: Error) -> bool:
        """Whether a stop caused the error. After a certain stop any will do, as ranks die of all sorts of things."""
        if self.stop is None or self.suspect is None:
            return False
        follows_request = self.stop.time <= self.suspect.time <= self._last_asked_at(self.stop) + _STOP_REPORT_SECONDS
        return follows_request and (self.stop.is_certain or error.kind in ("killed", "terminated"))

    def _was_logged_after_saving(self, record: Record, saved_step: int) -> bool:
        """Whether a record followed a save. verl's does, and a Trainer's precedes it but may be held back."""
        if self.suspect is not None or record.predates_error:
            return False
        return self.bar_step is None if record.estimated else record.step >= saved_step

    def _is_routine(self, error: Error) -> bool:
        """Whether training has already outlived a caught error of this class."""
        return error.reach == "caught" and not blame.is_grave(error) and _class_of(error) in self.routine_errors

    def _forget_errors(self) -> None:
        self.suspect, self.fatal, self.last_lines = None, None, []

    def _weigh_against_suspect(self, suspect: Suspect, record: Record) -> None:
        suspect.bytes_after += record.size_bytes
        error = suspect.error
        if self.bar_step is not None:
            # The bar is not buffered, so it shows which steps were taken before the error.
            came_before = not blame.was_caught(error) and record.step <= self.bar_step + record.estimated
        else:
            came_before = error.reach in ("main", "process") and record.estimated
        is_late = self.live and self.now - suspect.time > _NOISY_EXIT_SECONDS
        if not came_before or is_late or suspect.bytes_after > STDOUT_BUFFER_BYTES:
            self._acquit()

    def _acquit(self) -> None:
        self.errors_outlived += 1
        self.outlived_error_at = self.suspect.time if self.suspect else None
        if self.suspect is not None and (name := _class_of(self.suspect.error)) not in self.routine_errors:
            self.routine_errors = [*self.routine_errors[1 - _ROUTINE_ERRORS_KEPT :], name]
        self._forget_errors()
        if self.state == "crashed":
            self.crashed_at = None  # it had not crashed after all
        if self.state in ("crashed", "stopped"):
            self.state, self.stopped_by = "running", None

    def _convict(self, error: Error) -> None:
        if error.kind == "interrupt" or self._was_asked_for(error):
            if self.state != "finished":
                self.state = "stopped"
                self.stopped_by = self.stop.job if self.stop and self._was_asked_for(error) else None
        elif self.state != "finished":
            self.state, self.fatal, self.crashed_at = "crashed", error, self.now
            self.crashes += 1
        elif error.reach in ("main", "process") and error.kind != "terminated":  # which is a launcher's clean-up
            self.fatal = error


def _class_of(error: Error) -> str:
    return error.text.partition(":")[0][: limits.LABEL_CHARS]

"""Rules about whether the run is alive, and whether we can see it."""

from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.lifecycle import STDOUT_BUFFER_BYTES
from rollwatch.processors.rules.base import Positive, Rule
from rollwatch.processors.rules.causes import CAUSES, PASSING
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.streaks import KNOWN_PAST
from rollwatch.processors.wording import duration, listed

_START_UP_PATIENCE = 3  # compiling and warming up come before the first record
_SLOW_START_PATIENCE = 6
_SHORTEST_RECORD_BYTES = 100
_SELDOM_SHOW_AN_END = frozenset({"tensorboard", "trackio", "table", "rollouts"})
_MAY_HAVE_FINISHED = (
    "This kind of file seldom shows an end, so the job may have finished. Check that it is alive, and watch its "
    "console too."
)
KNOWN_FORMATS = (
    "the logs of TRL, verl and most other trainers, loops that print `step 7 | reward: 0.41`, JSON, CSV, notebooks, "
    "TensorBoard and W&B files"
)


class Crash(Rule, frozen=True):
    name = "crash"
    precedence = 20
    fires_when = "A fatal error that training does not outlive."
    needs = ()
    advice = "Read the traceback in the log."
    topics = ("life",)
    grouping = "halt"
    clear_records = 0
    outlasts_run = True

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        error = run.life.fatal
        if error is None:
            return None
        cause = CAUSES[error.kind]
        place = ("" if error.rank is None else f" on rank {error.rank}") + (f" at {error.where}" if error.where else "")
        what = f"{cause.fate}{place}: {error.text}"
        if run.life.state == "finished":
            advice = "Check that the model and the results were saved."
            return Finding("warning", f"Training finished, but the script then {what}", None, advice=advice)
        advice = cause.advice
        if saving := run.life.saves.under_way:
            advice += (
                f" The save at step {saving.step} is not known to have ended, so check it before you resume from it."
            )
        return Finding("critical", f"The run {what}", None, advice=advice, is_cured_by_restart=error.kind in PASSING)


class Stall(Rule, frozen=True):
    name = "stall"
    precedence = 310
    fires_when = "No progress for much longer than the run's own pace and its longest pause."
    needs = ()
    advice = "Check that the job is alive. If it is, `py-spy dump` on each rank shows where it waits."
    topics = ("life",)
    grouping = "halt"
    clear_records = 0

    seconds: Positive = 600.0
    gaps: Positive = 5.0

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        life, tick = run.life, run.tick
        begun = life.state == "running" or (life.state == "waiting" and life.bar_step is not None)
        if tick is None or tick.read_error or life.last_progress is None or not begun or run.input_ended:
            # Only progress ends a stall. Losing sight of the log, or reading an error in it, does not.
            if firing and begun and (life.last_progress or 0.0) < (firing.fired_at or 0.0):
                return Finding(firing.severity, firing.text, None, is_cured_by_restart=True)
            return None
        if life.fell_silent_on_request() and life.suspect is None:
            return None
        silent = tick.time - life.last_progress
        if silent <= self.seconds or (life.bar_is_full() and (life.step or 0) <= (life.total_steps or 0)):
            return None
        gap = self._expected_gap(run)
        patience = max(
            self.seconds,
            self.gaps * (gap or 0.0),
            2 * life.longest_pause,
            0 if life.attempt_records else _START_UP_PATIENCE * self.seconds,
        )
        if silent <= patience:
            return None
        text = f"No progress for over {duration(silent)}" + (
            f", where {duration(gap)} is usual" if gap and gap >= 1 else ""
        )
        if laggards := run.trimode.laggards():
            ranks, collective = [str(rank) for rank in laggards[0]], laggards[1]
            behind = f"Rank {ranks[0]} is" if len(ranks) == 1 else f"Ranks {listed(ranks)} are"
            text += f". {behind} behind: the others wait at {collective}"
        elif life.suspect:
            text += f". The last error was {life.suspect.error.text}"
        advice = _MAY_HAVE_FINISHED if run.formats and _SELDOM_SHOW_AN_END.issuperset(run.formats) else None
        due_at = life.last_progress + patience
        return Finding("critical", text, None, advice=advice, is_cured_by_restart=True, due_at=due_at)

    @staticmethod
    def _expected_gap(run: RunState) -> float | None:
        life = run.life
        step_seconds = life.bar_step_seconds or run.signals.mean("step_seconds", KNOWN_PAST)
        if life.bar_step is not None and step_seconds:
            return step_seconds
        if len(life.record_gaps) > 1 or not step_seconds:
            return life.usual_gap()
        # We have not yet seen how records arrive. With no bar, they may wait for a full stdout buffer.
        return step_seconds * max(1.0, STDOUT_BUFFER_BYTES / max(life.record_bytes, _SHORTEST_RECORD_BYTES) / 2)


class Unreadable(Rule, frozen=True):
    name = "unreadable"
    precedence = 320
    fires_when = "The log cannot be read, or it grows but yields no records."
    needs = ()
    advice = (
        f"rollwatch reads {KNOWN_FORMATS}. "
        "`rollwatch inspect LOG` shows what it made of this one, and prints a [[format]] to correct that."
    )
    topics = ("life",)
    grouping = "standalone"
    clear_records = 0

    seconds: Positive = 1200.0
    megabytes: Positive = 4.0

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        life = run.life
        if run.tick and run.tick.read_error:
            advice = "Check the log's permissions, and its mount or service. Reading resumes by itself."
            return Finding("warning", f"The log cannot be read: {run.tick.read_error}", None, advice=advice)
        # Amid records it may be one torn row, so it must still stand once everything has been read.
        if life.why_unreadable and (not run.observations() or run.tick or run.input_ended or firing):
            cause, _, remedy = life.why_unreadable.partition(". ")
            return Finding("warning", cause, None, advice=remedy or "Mend the file, or name another.")
        if run.observations() or run.comparisons or life.state != "waiting" or life.suspect:
            return None
        growing_seconds = (life.last_arrival or 0.0) - (life.first_arrival or 0.0)
        # A bar or a validation shows that training is merely slow to reach its first logged step.
        patience = _SLOW_START_PATIENCE if life.bar_step is not None or life.validations else 1
        overdue = growing_seconds > patience * self.seconds or life.bytes_read > patience * self.megabytes * 1e6
        if not (overdue or run.input_ended):
            return None
        size = f"{life.bytes_read:,} bytes of log" if life.bytes_read else "this empty log"
        return Finding("warning", f"No training records were recognised in {size}", None)


class JobFailed(Rule, frozen=True):
    name = "job_failed"
    precedence = 330
    fires_when = "A job or a check that this run triggered has failed."
    needs = ()
    advice = "Its output is in /api/jobs. Once it is mended, `rollwatch trigger` runs it again."
    topics = ("life",)
    grouping = "standalone"
    clear_records = 0
    outlasts_run = True

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if not run.failed_jobs:
            return None
        return Finding("warning", "; ".join(f"Job {job} failed: {why}" for job, why in run.failed_jobs.items()), None)


RULES = (Crash, Stall, Unreadable, JobFailed)

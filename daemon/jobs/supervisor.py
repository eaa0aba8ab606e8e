"""The durable queue of jobs. A job that a restart interrupts is run again, so each runs at least once."""

import asyncio
import secrets
import shlex
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon import own_secrets
from rollwatch.daemon.config.jobs import JobSpec, MissingValueError, Trigger
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.jobs import worker
from rollwatch.daemon.jobs.requests import TriggerRequest
from rollwatch.daemon.logs import Faults, log
from rollwatch.daemon.store.schema import JobTarget, StoredJob
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.views import JobOutcome, JobView, as_seen

MAX_QUEUED = 1000
MAX_FINISHED = 200
MAX_STORED_OUTPUT_CHARS = 8000
_SUMMARY_CHARS = 300
_LONGEST_BACKOFF_SECONDS = 3600
_SECOND_LOOK_SECONDS = 0.5


class Subject(Struct, frozen=True):
    """The run that a job speaks of."""

    values: dict[str, str] = {}
    target: JobTarget | None = None


class NotRunError(Exception):
    """A job must not run now. It waits if its outcome is None, and otherwise it is over."""

    def __init__(self, outcome: JobOutcome | None, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Runs(Protocol):
    """What the queue asks of the watched runs, and tells them."""

    def check_stop(self, job: StoredJob, spec: JobSpec) -> None:
        """Raise `NotRunError` unless this stop is due at this moment."""

    async def prepare(self, job: StoredJob, spec: JobSpec) -> list[str]:
        """Fill in the job's values, and return its arguments. It is started at once afterwards."""

    async def clean_up(self, job: StoredJob, spec: JobSpec, ending: worker.Ending) -> None:
        """Take the outcome of one try."""

    def note_change(self, job: StoredJob, spec: JobSpec | None) -> None:
        """Note that the job has started or ended."""


class _Summarised(Struct):
    summary: str


class Supervisor:
    def __init__(
        self,
        store: Store,
        spawn: Callable[[Coroutine[None, None, None]], None],
        state_dir: Path,
        faults: Faults,
        runs: Runs,
    ) -> None:
        self.specs: dict[str, JobSpec] = {}
        self.outcomes = store.setting("job_outcomes", dict[str, dict[str, int]]())
        self._store, self._spawn, self._faults, self._runs = store, spawn, faults, runs
        self._workers = worker.Workers(state_dir)
        self._config = Config()
        self._jobs = dict(sorted(store.load("job", StoredJob).items(), key=lambda item: item[1].view.queued_at))
        self._last_intervals = store.setting("last_intervals", dict[str, float]())
        for job in self._with_status("running"):
            job.view.status = "queued"

    def configure(self, config: Config) -> None:
        self._config, self.specs = config, {spec.name: spec for spec in config.jobs}
        self.outcomes = {name: self.outcomes.get(name, {}) for name in self.specs}

    def views(self) -> list[JobView]:
        return [job.view for job in reversed(self._jobs.values())]

    def enqueue(self, spec: JobSpec, trigger: Trigger, subject: Subject, job_id: str | None = None) -> None:
        job_id, run = job_id or secrets.token_hex(6), subject.values.get("run")
        view = JobView(id=job_id, name=spec.name, kind=spec.kind, run=run, trigger=trigger, queued_at=time.time())
        job = self._jobs[job_id] = StoredJob(view, subject.values, target=subject.target)
        self._store.put("job", job_id, job)
        if len(self._with_status("queued")) > MAX_QUEUED and not _is_urgent(spec):
            self._finish(job, "failed", f"not run, because {MAX_QUEUED:,} jobs are already waiting")
        else:
            asyncio.get_running_loop().call_soon(self._start_due, time.time())

    def enqueue_request(self, request: TriggerRequest, subject: Subject) -> str:
        """Queue a job by hand, and return its id. A typing mistake is refused, and is no failure of the job."""
        if (spec := self.specs.get(request.job)) is None:
            raise UserError(f"the daemon has no job named {request.job}; it has {', '.join(self.specs) or 'none'}")
        if request.run is not None and not subject.values:
            raise UserError(f"the daemon has no run named {request.run}; `rollwatch status` lists them")
        if request.run is None and (spec.placeholders or spec.stop):
            raise UserError(f"{spec.name} speaks of a run; give --run")
        self.enqueue(spec, "manual", subject, job_id := secrets.token_hex(6))
        return job_id

    def shift_clock(self, seconds: float) -> None:
        self._last_intervals = {name: last + seconds for name, last in self._last_intervals.items()}
        for job in self._with_status("queued"):
            job.not_before += seconds * bool(job.not_before)

    def tick(self, now: float, running_runs: Callable[[], list[Subject]]) -> None:
        for spec in self.specs.values():
            if spec.every_seconds is None:
                continue
            last = self._last_intervals.get(spec.name)
            if last is None or abs(now - last) >= spec.every_seconds:
                self._last_intervals[spec.name] = now
                self._store.put("setting", "last_intervals", self._last_intervals)
                if last is not None:
                    self._enqueue_interval(spec, running_runs())
        self._start_due(now)

    def _enqueue_interval(self, spec: JobSpec, runs: list[Subject]) -> None:
        """Queue a job for each running run if it speaks of one, and otherwise once. A slow job does not pile up."""
        unfinished = {job.view.run for job in self._with_status("queued", "running") if job.view.name == spec.name}
        per_run = [one for one in runs if spec.is_for(one.values["run"])]
        for subject in per_run if spec.placeholders or spec.runs != "*" else [Subject()]:
            if subject.values.get("run") not in unfinished:
                self.enqueue(spec, "interval", subject)

    def _with_status(self, *statuses: str) -> list[StoredJob]:
        return [job for job in self._jobs.values() if job.view.status in statuses]

    def _start_due(self, now: float) -> None:
        running = self._with_status("running")
        for job in self._with_status("queued"):
            view, spec = job.view, self.specs.get(job.view.name)
            if len(running) >= self._config.limits.concurrent_jobs and not (spec and _is_urgent(spec)):
                continue
            # Two builds of one bundle would write to the same folder.
            clashes = any(
                one.view.name == view.name and (view.kind == "bundle" or one.view.run == view.run) for one in running
            )
            if job.not_before <= now and not clashes and self._is_due(job, spec):
                view.status, view.started_at, view.attempts = "running", now, view.attempts + 1
                self._store.put("job", view.id, job)
                running.append(job)
                self._spawn(self._run(job))

    def _is_due(self, job: StoredJob, spec: JobSpec | None) -> bool:
        try:
            if spec is not None and spec.is_a_stop:
                self._runs.check_stop(job, spec)
        except NotRunError as reason:
            self._hold_back(job, reason)
            return False
        return True

    def _hold_back(self, job: StoredJob, reason: NotRunError) -> None:
        if reason.outcome is not None:
            self._finish(job, reason.outcome, f"not run: {reason}")
        elif (job.view.status, job.view.summary) != ("queued", summary := f"waiting: {reason}"):
            job.view.status, job.view.summary = "queued", summary
            self._store.put("job", job.view.id, job)

    async def _run(self, job: StoredJob) -> None:
        await self._store.commit()
        try:
            await self._attempt(job)
        except NotRunError as reason:
            job.view.attempts -= 1
            job.not_before = time.time() + _SECOND_LOOK_SECONDS
            self._hold_back(job, reason)
        except (MissingValueError, OSError) as error:
            self._finish(job, "failed", f"not run: {error}")
        except Exception as error:
            self._faults.record("job", error, job.view.run)
            self._finish(job, "failed", f"internal error: {error!r}")
        await self._store.commit()
        self._start_due(time.time())

    async def _attempt(self, job: StoredJob) -> None:
        if (spec := self.specs.get(job.view.name)) is None:
            return self._finish(job, "could_not_check", "not run: it is no longer in the config")
        await self._workers.wait_for_leftovers()
        env = await asyncio.to_thread(self._workers.environment, self._config.secret_variables(), spec.command or ())
        arguments = await self._runs.prepare(job, spec)
        env |= {f"ROLLWATCH_{name.upper()}": value for name, value in job.values.items()}
        if spec.dry_run and not spec.stop:  # our own stop can say what it would signal
            return self._finish(job, "dry_run", f"would run: {own_secrets.mask(shlex.join(arguments))}")
        log.info("job_started", job=spec.name, run=job.view.run, trigger=job.view.trigger, attempt=job.view.attempts)
        self._runs.note_change(job, spec)
        ending = await self._workers.run(arguments, env, spec.timeout_seconds)
        await self._runs.clean_up(job, spec, ending)
        ending = replace(ending, stdout=own_secrets.mask(ending.stdout), stderr=own_secrets.mask(ending.stderr))
        job.view.exit_status, job.view.output = (
            ending.status,
            (ending.stdout + ending.stderr)[-MAX_STORED_OUTPUT_CHARS:],
        )
        outcome, summary = (_outcome(spec, ending), _summary(spec, ending))
        job.failures += outcome != "ok"
        is_final = outcome in ("ok", "dry_run", "skipped") or (spec.wandb_check is not None and outcome == "failed")
        if is_final or job.failures >= spec.most_attempts:
            return self._finish(job, outcome, summary)
        job.view.status, job.view.summary = "queued", summary
        job.not_before = time.time() + min(spec.retry_seconds * 2 ** (job.failures - 1), _LONGEST_BACKOFF_SECONDS)
        self._store.put("job", job.view.id, job)
        log.warning("job_will_retry", job=spec.name, run=job.view.run, summary=summary)
        return None

    def _finish(self, job: StoredJob, outcome: JobOutcome, summary: str) -> None:
        view = job.view
        view.status, view.summary, view.finished_at = outcome, summary, time.time()
        self._store.put("job", view.id, job)
        if (counts := self.outcomes.get(view.name)) is not None:
            counts[outcome] = counts.get(outcome, 0) + 1
            self._store.put("setting", "job_outcomes", self.outcomes)
        self._forget_old_results()
        say = log.info if outcome in ("ok", "dry_run", "skipped") else log.warning
        say("job_ended", job=view.name, run=view.run, outcome=outcome, summary=summary)
        self._runs.note_change(job, self.specs.get(view.name))

    def _forget_old_results(self) -> None:
        """Drop the oldest results of the job with the most, so that a frequent job does not push out a rare one."""
        finished = [job.view for job in self._jobs.values() if job.view.finished_at]
        while len(finished) > MAX_FINISHED:
            ((commonest, _),) = Counter(view.name for view in finished).most_common(1)
            old = min((view for view in finished if view.name == commonest), key=lambda view: view.finished_at or 0)
            finished.remove(old)
            del self._jobs[old.id]
            self._store.put("job", old.id, None)


def _is_urgent(spec: JobSpec) -> bool:
    """Whether a job may not wait for others: a failed run burns GPUs, and its checkpoint is deleted."""
    return spec.is_a_stop or spec.keep_checkpoint is not None


def _outcome(spec: JobSpec, ending: worker.Ending) -> JobOutcome:
    if ending.status == Exit.DONE:
        return "dry_run" if spec.dry_run else "ok"
    if spec.stop and ending.status == Exit.COULD_NOT_CHECK:
        return "skipped"
    # A check that hung or was killed has not found the run wanting.
    no_verdict = spec.wandb_check is not None and ending.status not in (Exit.CHECK_FAILED, Exit.BAD_INPUT)
    return "could_not_check" if no_verdict or (spec.command and ending.status == Exit.COULD_NOT_CHECK) else "failed"


def _summary(spec: JobSpec, ending: worker.Ending) -> str:
    if ending.status is None:
        return f"killed at its deadline of {spec.timeout_seconds:g} s"
    if spec.bundle or spec.wandb_check:
        try:
            return msgspec.json.decode(ending.stdout, type=_Summarised).summary[:_SUMMARY_CHARS]
        except msgspec.DecodeError:
            pass
    streams = (ending.stderr, ending.stdout) if ending.status else (ending.stdout,)
    seen = (own_secrets.mask(as_seen(text)).strip() for text in streams)  # a colour code may have hidden a secret
    last_line = next((text.splitlines()[-1] for text in seen if text), "")
    if last_line and (spec.stop or spec.keep_checkpoint):
        return last_line[:_SUMMARY_CHARS]
    return f"exit status {ending.status}" + (last_line and f": {last_line[:_SUMMARY_CHARS]}")

"""Stands between the job queue and the runs: what a job is given, whether a stop is due, and what a run is told."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.jobs import leases, stop_guards
from rollwatch.daemon.jobs.supervisor import NotRunError, Subject
from rollwatch.daemon.jobs.worker import Ending
from rollwatch.daemon.service.checkpoints import CheckpointWatch
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.store.schema import JobTarget, StoredJob
from rollwatch.daemon.workers.keep_checkpoint import KEPT, draft_of
from rollwatch.exporters.views import is_muted
from rollwatch.processors.events import Checkpoint, CheckpointKept, JobResult, StopRequested
from rollwatch.processors.incidents.alerts import Alert
from rollwatch.processors.incidents.resume import resume_point

_FRESH_SECONDS = 10.0  # between a sign of training and the stop. Nobody relaunches a job faster.
_LOOK_SECONDS = 2.0  # for a job that may read `$ROLLWATCH_CHECKPOINT`, but does not name it
_LATEST_FILES = 64  # of a series, that may still be open
_ENDED_BY: dict[str, str] = {"run_finished": "finished", "run_crashed": "crashed"}


def subject_of(run: WatchedRun, alert: Alert | None = None) -> Subject:
    values = {
        "run": run.name,
        "source": run.source,
        "verdict": run.snapshot().verdict,
        "step": alert.step if alert else run.life.step,
        "rule": alert and alert.rule,
        "severity": alert and alert.severity,
        "action": alert and alert.action,
        "cause": alert and (run.life.fatal.kind if alert.rule == "crash" and run.life.fatal else alert.rule),
    }
    target = JobTarget(run.key, alert.attempt if alert else run.life.attempt, alert.incident if alert else None)
    return Subject({name: str(value) for name, value in values.items() if value is not None}, target)


def claim_of(spec: JobSpec, attempt: int | None) -> str:
    """Name what a failure may start only once. A stop's name has the attempt, since a relaunch may fail again."""
    return f"{spec.name} {attempt}" if spec.is_a_stop else spec.name


class JobRuns:
    def __init__(
        self,
        registry: Registry,
        checkpoints: CheckpointWatch,
        on_change: Callable[[], None],
        on_result_of_no_run: Callable[[JobResult], None],
    ) -> None:
        self._on_result_of_no_run = on_result_of_no_run
        self._registry, self._checkpoints, self._on_change = registry, checkpoints, on_change

    def check_stop(self, job: StoredJob, spec: JobSpec) -> None:
        if job.view.run is None:
            return
        run, target, trigger = self._run_of(job), job.target, job.view.trigger
        if run is not None and not (run.is_caught_up and run.is_grouped and not run.stored.inherited):
            raise NotRunError(None, "the run's log has not been read to its end")
        if run is None or target is None or run.life.attempt != target.attempt or job.values["source"] != run.source:
            raise NotRunError("skipped", "the attempt that it was meant for is over")
        if run.read_error:
            raise NotRunError(None, "the run's log has not been read to its end")
        if trigger == "manual":
            return
        cleans_up_a_crash = run.life.state == "crashed" and ("crash" in spec.rules or spec.action == "restart")
        expected = (_ENDED_BY[trigger],) if trigger in _ENDED_BY else ("running", "waiting")
        if run.life.state not in expected and not cleans_up_a_crash:
            raise NotRunError("skipped", f"the run is {run.life.state}")
        self._check_incident(run, target, spec, trigger)
        witnessed_at = run.witnessed_at
        if _has_halted(run):
            if witnessed_at is None:
                raise NotRunError("skipped", "we did not see this attempt train, so what runs now may be a relaunch")
        elif witnessed_at is None or time.time() - witnessed_at > _FRESH_SECONDS or run.life.doubt():
            raise NotRunError(None, "for a sign that this attempt is still training")

    async def prepare(self, job: StoredJob, spec: JobSpec) -> list[str]:
        if (run := self._run_of(job)) is None or job.target is None:
            if spec.is_a_stop:
                self.check_stop(job, spec)
            job.values.pop("checkpoint", None)
            return spec.arguments(job.values)
        await self._check_lease(job, spec, run, job.target)
        checkpoint = await self._checkpoint_for(job, spec, run)
        job.values.pop("checkpoint", None)
        job.values |= {"checkpoint": checkpoint.path} if checkpoint and checkpoint.path else {}
        if spec.keep_checkpoint:
            return await self._prepare_keep(job, spec, run, checkpoint)
        arguments = spec.arguments(job.values)
        return await self._prepare_stop(job, spec, run, arguments) if spec.is_a_stop else arguments

    async def clean_up(self, job: StoredJob, spec: JobSpec, ending: Ending) -> None:
        if spec.keep_checkpoint is None:
            return
        await self._remove_draft(job, spec)
        if ending.status == 0 and (run := self._run_of(job)):
            run.note(CheckpointKept(job.values["checkpoint"], ending.stdout.removeprefix(KEPT).rstrip("\n")))

    def note_change(self, job: StoredJob, spec: JobSpec | None) -> None:
        self._on_change()
        view, target, now, has_failed = job.view, job.target, time.time(), job.view.status == "failed"
        if spec and target and (run := self._run_of(job)):
            is_a_response = view.trigger in ("alert", "manual") and view.started_at is not None
            if is_a_response and spec.may_stop_run and not spec.dry_run and run.life.attempt == target.attempt:
                has_not_stopped = view.status not in ("running", "ok")
                began_at, is_certain = view.started_at or now, spec.evidently_stops_run
                name = spec.name if spec.is_a_stop else None
                run.note(StopRequested(began_at, name, is_certain, view.finished_at, has_not_stopped), now)
            if view.status == "skipped" and target.incident is not None and spec.is_a_stop:
                run.release_job(target.incident, claim_of(spec, target.attempt))
        if has_failed or view.status == "ok":
            result = JobResult(view.name, has_failed, view.summary)
            if run := self._run_of(job) or self._registry.named(view.run):
                run.note(result, now)
            else:
                self._on_result_of_no_run(result)

    def _run_of(self, job: StoredJob) -> WatchedRun | None:
        return None if job.target is None else self._registry.runs.get(job.target.run)

    async def _check_lease(self, job: StoredJob, spec: JobSpec, run: WatchedRun, target: JobTarget) -> None:
        """Leave to `rollwatch exec` what its owner has asked of it."""
        context, logs = self._registry.context, [one.id.path for one in run.streams if one.id.is_on_disk]
        if context.launch or job.view.trigger == "manual":
            return

        async def is_leased(duty: leases.Duty) -> bool:
            return await context.in_thread(partial(leases.is_leased, logs, duty))

        if spec.command and job.values.get("action") == "restart" and await is_leased("restart"):
            if run.life.attempt != target.attempt:
                raise NotRunError("skipped", "`rollwatch exec` has relaunched the run")
            raise NotRunError(None, "to see whether `rollwatch exec` relaunches the run")
        if spec.is_a_stop and (await is_leased("stop") or (_has_halted(run) and await is_leased("restart"))):
            raise NotRunError("skipped", "`rollwatch exec` stops this run")
        if spec.keep_checkpoint and await is_leased("keep"):
            raise NotRunError("skipped", "`rollwatch exec` keeps this run's checkpoint")

    def _check_incident(self, run: WatchedRun, target: JobTarget, spec: JobSpec, trigger: str) -> None:
        if target.incident is None:
            return
        snapshot = run.snapshot()
        incident = next((one for one in snapshot.incidents if one.number == target.incident), None)
        firing = (alert for alert in run.alert_log.firing().values() if alert.incident == target.incident)
        is_wanted = trigger != "alert" or any(map(spec.wants_alert, firing))
        if incident is None or not is_wanted:
            raise NotRunError("skipped", "the fault has passed")
        if incident.is_false_alarm:
            raise NotRunError("skipped", "the incident was marked a false alarm")
        if run.is_joined_by_values and run.life.state == "running" and not _has_shown(run, incident.record):
            raise NotRunError(None, f"for {run.source} to show the same values as the log that shows the fault")
        if is_muted(incident, snapshot.mutes):
            raise NotRunError(None if run.life.state == "running" else "skipped", "the run is muted")

    async def _checkpoint_for(self, job: StoredJob, spec: JobSpec, run: WatchedRun) -> Checkpoint | None:
        if spec.names_checkpoint:
            await self._checkpoints.look_at(run, spec.timeout_seconds)
        elif spec.command and job.view.trigger not in ("interval", "validation"):
            await self._checkpoints.look_at(run, _LOOK_SECONDS)
        return resume_point(run.state, job.target.attempt) if job.target and self._checkpoints.is_watched(run) else None

    async def _prepare_keep(
        self, job: StoredJob, spec: JobSpec, run: WatchedRun, checkpoint: Checkpoint | None
    ) -> list[str]:
        saves = run.life.saves
        if not (saves.whole or saves.under_way or spec.output_dir):
            raise NotRunError("skipped", "the run shows no sign of having saved")
        if checkpoint and checkpoint.kept:
            raise NotRunError("ok", f"it is kept already, at {checkpoint.kept}")
        arguments = spec.arguments(job.values)
        seen = [save.weights for save in saves.whole if save.weights and save.checkpoint() == checkpoint]
        if not seen:
            raise NotRunError("failed", f"{job.values['checkpoint']} cannot be seen from here; `output_dir` may help")
        await self._remove_draft(job, spec)
        return [*arguments, job.view.id, str(seen[-1].files), str(seen[-1].modified_ns)]

    async def _remove_draft(self, job: StoredJob, spec: JobSpec) -> None:
        """Delete a job's half-made copy, which a worker that was killed could not."""
        draft = draft_of(Path(spec.arguments(job.values | {"checkpoint": "/"})[-1]), job.view.id)
        await self._registry.context.in_thread(partial(shutil.rmtree, draft, True))

    async def _prepare_stop(self, job: StoredJob, spec: JobSpec, run: WatchedRun, arguments: list[str]) -> list[str]:
        self.check_stop(job, spec)
        is_manual = job.view.trigger == "manual"
        attempt = stop_guards.Attempt(
            source=run.source,
            logs=[one.path for one in _latest_streams(run)],
            alive_at=job.view.queued_at if is_manual else run.witnessed_at or 0.0,
            has_halted=_has_halted(run) and not is_manual,
            other_logs=[
                one.path for other in self._registry.runs.values() if other is not run for one in _latest_streams(other)
            ],
        )
        await self._registry.context.in_thread(partial(stop_guards.check, attempt, arguments))
        beside = (other for other in self._registry.runs.values() if other is not run and _trains_beside(other, run))
        own, others = _latest_streams(run), [stream for other in beside for stream in _latest_streams(other)]
        logs, other_logs = await self._registry.context.in_thread(lambda: (_latest_files(own), _latest_files(others)))
        self.check_stop(job, spec)
        if not spec.stop:
            return arguments
        return [*arguments, f"--alive-at={attempt.alive_at}", *(f"--other={one}" for one in other_logs), "--", *logs]


def _trains_beside(other: WatchedRun, run: WatchedRun) -> bool:
    """Whether the other run is training too. An earlier trial has logged nothing since this one began."""
    return other.life.state == "running" and (other.life.last_record_at or 0.0) >= (run.life.first_arrival or 0.0)


def _has_halted(run: WatchedRun) -> bool:
    """Whether no further step can be expected as a sign of life."""
    return run.life.state in ("finished", "crashed") or "stall" in run.alert_log.firing()


def _has_shown(run: WatchedRun, record: int) -> bool:
    """Whether the log that a stop goes by has itself come as far as this record. Until then it may be another run's."""
    return run.speaker.log.facts.attempts[-1].records >= record - (run.life.records - run.life.attempt_records)


def _latest_streams(run: WatchedRun) -> list[StreamId]:
    """Return the streams on disk of the run's latest launch of each kind."""
    placed = sorted(zip(run.stored.members, run.streams, strict=True), key=lambda pair: pair[0].segment)
    latest = {stream.id.kind: member.segment for member, stream in placed}
    return [one.id for member, one in placed if one.id.is_on_disk and member.segment == latest[one.id.kind]]


def _latest_files(streams: list[StreamId]) -> list[str]:
    return [path for stream in streams for path in stream.files()[-_LATEST_FILES:]]

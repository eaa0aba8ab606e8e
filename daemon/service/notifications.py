"""Passes a run's news on, its end included: to our log, to the webhooks, and to the jobs that it triggers."""

import secrets
import socket
import time
from collections.abc import Callable, Coroutine

from msgspec.structs import replace

from rollwatch.daemon.jobs.supervisor import Supervisor
from rollwatch.daemon.logs import log
from rollwatch.daemon.runs.ledger import News, Orphan
from rollwatch.daemon.service.checkpoints import CheckpointWatch
from rollwatch.daemon.service.job_runs import claim_of, subject_of
from rollwatch.daemon.service.outbox import Outbox
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.chat import Notification, closing_notification, notification_of
from rollwatch.exporters.views import link_to
from rollwatch.processors import limits
from rollwatch.processors.events import Checkpoint, JobResult
from rollwatch.processors.incidents.alerts import Severity
from rollwatch.processors.incidents.resume import last_good_step, resume_point
from rollwatch.processors.masking import excerpt
from rollwatch.processors.rules.liveness import JobFailed

_SEVERITIES: dict[str, Severity] = {"critical": "critical", "warning": "warning"}


def finish_notification(run: WatchedRun, host: str) -> Notification:
    snapshot, (checkpoint, why) = run.snapshot(), _best_checkpoint(run)
    place = (checkpoint.path or f"step {checkpoint.step}") if checkpoint else None
    sentences = snapshot.verdict, snapshot.learning.text, place and f"{why}: {place}."
    note_id = f"{run.stored.id}-finished-{run.life.finishes}"
    return Notification(
        id=note_id,
        incident=note_id,
        status="finished",
        run=run.name,
        rule="finished",
        severity=_SEVERITIES.get(snapshot.health, "info"),
        message=" ".join(filter(None, sentences)),
        host=host,
        source=run.source,
        step=snapshot.step,
        checkpoint=checkpoint.path if checkpoint else None,
    )


def _is_well(run: WatchedRun) -> bool:
    return all(one.ending for one in run.alert_log.incidents) and last_good_step(run.state, run.life.attempt) is None


def _best_checkpoint(run: WatchedRun) -> tuple[Checkpoint | None, str]:
    life, signals = run.life, run.state.signals
    saved = {checkpoint.step: checkpoint for checkpoint in life.saves.available()}
    for name, sign in ("validation", 1), ("validation_loss", -1):
        series = signals.get(name)
        scores = {step: sign * value for step, value in zip(series.steps, series.values, strict=True)} if series else {}
        if scored := scores.keys() & saved.keys():
            return saved[max(scored, key=lambda step: (scores[step], step))], "Best checkpoint by validation"
    has_fault = last_good_step(run.state, life.attempt) is not None
    return resume_point(run.state), "Last checkpoint before the fault" if has_fault else "Last checkpoint"


_LOOK_SECONDS = 2.0  # a slow disk must not hold up an alert


class Announcer:
    def __init__(
        self,
        registry: Registry,
        outbox: Outbox,
        supervisor: Supervisor,
        checkpoints: CheckpointWatch,
        spawn: Callable[[Coroutine[None, None, None]], None],
        on_change: Callable[[WatchedRun], None],
    ) -> None:
        self._outbox, self._supervisor, self._checkpoints, self._spawn = outbox, supervisor, checkpoints, spawn
        self._registry, self._on_change, self._host = registry, on_change, socket.gethostname()
        self._looking: set[str] = set()
        self.public_url: str | None = None

    def announce(self, run: WatchedRun, now: float) -> None:
        """Send a run's news. Any that could name a checkpoint waits for a look at the disk."""
        if run.key in self._looking:
            return
        if run.may_name_a_checkpoint and self._checkpoints.has_a_place_to_look(run):
            self._looking.add(run.key)
            self._spawn(self._announce_after_a_look(run))
        else:
            self._announce(run, now)

    async def _announce_after_a_look(self, run: WatchedRun) -> None:
        try:
            await self._checkpoints.look_at(run, _LOOK_SECONDS)
        finally:
            self._looking.discard(run.key)
        if self._checkpoints.is_watched(run):
            self._announce(run, time.time())
            self._on_change(run)

    def _announce(self, run: WatchedRun, now: float) -> None:
        if (news := run.take_news(now)) is None:
            return
        link = link_to(self.public_url, run.name)
        is_well = bool(news.incidents) and _is_well(run)
        for incident, status in news.incidents:
            note = notification_of(
                incident,
                status,
                run.notice(incident.number).id,
                run.name,
                run.source,
                self._host,
                run.life.stopped_by,
                is_well,
            )
            say = log.info if status == "resolved" else log.error if note.severity == "critical" else log.warning
            say(f"incident_{status}", run=run.name, rule=note.rule, severity=note.severity, message=note.message)
            self._outbox.post(replace(note, link=link), now)
        for orphan in news.orphans:
            self._close(orphan, now)
        if "run_finished" in news.milestones and all(mute.rule for mute in run.snapshot().mutes):
            self._outbox.post(replace(finish_notification(run, self._host), link=link), now)
        self._trigger_jobs(run, news)

    def _close(self, orphan: Orphan, now: float) -> None:
        """Tell of the end of an incident that this run has lost, unless another run has it or may yet find it."""
        ledgers = (one for run in self._registry.runs.values() for one in (run.stored.ledger, *run.stored.inherited))
        if all(notice.id != orphan.notice.id for ledger in ledgers for notice in ledger.notices.values()):
            alert, ending = orphan.alert, orphan.ending
            log.info("incident_resolved", run=orphan.run, rule=alert.rule, severity=alert.severity, ending=ending)
            about = orphan.notice.id, orphan.run, alert.rule, alert.severity, alert.text
            self._outbox.post(closing_notification(*about, ending, self._host), now)

    def _trigger_jobs(self, run: WatchedRun, news: News) -> None:
        for spec in self._supervisor.specs.values():
            for trigger in news.milestones:
                if spec.wants(trigger, run.name):
                    crash = [alert for alert in news.alerts if alert.rule == "crash" and trigger == "run_crashed"]
                    self._supervisor.enqueue(spec, trigger, subject_of(run, *crash[-1:]))
            if spec.is_a_stop and run.life.state in ("finished", "stopped"):
                continue
            for alert in [*news.alerts, *news.calls_to_act] if spec.action else news.alerts:
                is_wanted = spec.wants("alert", run.name) and spec.wants_alert(alert)
                if is_wanted and alert.incident and run.claim_job(alert.incident, claim_of(spec, alert.attempt)):
                    self._supervisor.enqueue(spec, "alert", subject_of(run, alert))


class JobFailures:
    """Tells of the jobs that fail and belong to no run, and of their recovery."""

    def __init__(self, store: Store, outbox: Outbox) -> None:
        self._store, self._outbox = store, outbox
        self.incidents = store.setting("failed_jobs", dict[str, str]())  # by job

    def note(self, result: JobResult) -> None:
        if result.failed == (result.job in self.incidents):
            return
        incident = self.incidents.pop(result.job, None) or self.incidents.setdefault(result.job, secrets.token_hex(6))
        self._store.put("setting", "failed_jobs", self.incidents)
        fate = f"failed: {excerpt(result.summary, limits.TEXT_CHARS).rstrip('.')}. {JobFailed.advice}"
        note = Notification(
            id=f"{incident}-{JobFailed.name}-{1 if result.failed else 'resolved'}",
            incident=incident,
            status="firing" if result.failed else "resolved",
            run="jobs",
            rule=JobFailed.name,
            severity="warning",
            message=f"Job {result.job} {fate if result.failed else 'no longer fails.'}",
            host=socket.gethostname(),
            rules=[JobFailed.name],
            ending=None if result.failed else "recovered",
            action="look" if result.failed else None,
        )
        self._outbox.post(note, time.time())

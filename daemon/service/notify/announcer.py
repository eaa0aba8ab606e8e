"""Passes a run's news on: to our log, to the webhooks, and to the jobs that it triggers."""

import socket

from rollwatch.daemon.jobs.supervisor import Supervisor
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.notify.news import News
from rollwatch.daemon.service.notify.outbox import Outbox
from rollwatch.daemon.service.watched import WatchedRun
from rollwatch.exporters.chat import notification_of
from rollwatch.processors.incidents.alerts import Alert


class Announcer:
    def __init__(self, outbox: Outbox, supervisor: Supervisor) -> None:
        self._outbox, self._supervisor = outbox, supervisor
        self._host = socket.gethostname()

    def announce(self, run: WatchedRun, now: float) -> None:
        if (news := run.take_news(now)) is None:
            return
        for incident, status in news.incidents:
            note = notification_of(incident, status, run.header.id, run.name, run.source, self._host)
            say = log.info if status == "resolved" else log.error if note.severity == "critical" else log.warning
            say(f"incident_{status}", run=run.name, rule=note.rule, severity=note.severity, message=note.message)
            self._outbox.post(note, now)
        self._trigger_jobs(run, news)

    def _trigger_jobs(self, run: WatchedRun, news: News) -> None:
        for spec in self._supervisor.specs.values():
            for trigger in news.milestones:
                if spec.wants(trigger, run.name):
                    crash = [alert for alert in news.alerts if alert.rule == "crash" and trigger == "run_crashed"]
                    self._supervisor.enqueue(spec, trigger, job_values(run, *crash[-1:]))
            for alert in news.alerts:
                is_wanted = spec.wants("alert", run.name) and spec.wants_alert(alert.rule, alert.severity)
                if is_wanted and alert.incident and run.claim_job(alert.incident, spec.name):
                    self._supervisor.enqueue(spec, "alert", job_values(run, alert))


def job_values(run: WatchedRun, alert: Alert | None = None) -> dict[str, str]:
    """What a job's placeholders stand for. The checkpoint is the last one saved before any fault still standing."""
    life = run.state.life
    faults = [one for one in run.state.book.alerts if one.incident and one.attempt == life.attempt]
    onsets = [one.onset_step for one in faults if one.ending in (None, "run_ended") and one.onset_step is not None]
    checkpoint = life.checkpoint_before(min(onsets, default=None))
    values = {
        "run": run.name,
        "source": run.source,
        "step": alert.step if alert else life.step,
        "rule": alert and alert.rule,
        "severity": alert and alert.severity,
        "checkpoint": checkpoint and checkpoint.path,
    }
    return {name: str(value) for name, value in values.items() if value is not None}

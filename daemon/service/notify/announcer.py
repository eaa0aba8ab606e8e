"""Passes a run's news on: to our log, to the webhooks, and to the jobs that it triggers."""

import socket

from msgspec.structs import replace

from rollwatch.daemon.jobs.supervisor import Supervisor
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.job_values import subject_of
from rollwatch.daemon.service.notify.finishes import finish_notification
from rollwatch.daemon.service.notify.news import News
from rollwatch.daemon.service.notify.outbox import Outbox
from rollwatch.daemon.service.watched import WatchedRun
from rollwatch.exporters.attention import link_to
from rollwatch.exporters.chat import notification_of


class Announcer:
    def __init__(self, outbox: Outbox, supervisor: Supervisor) -> None:
        self._outbox, self._supervisor = outbox, supervisor
        self._host = socket.gethostname()
        self.public_url: str | None = None

    def announce(self, run: WatchedRun, now: float) -> None:
        if (news := run.take_news(now)) is None:
            return
        link = link_to(self.public_url, run.name)
        for incident, status in news.incidents:
            note = notification_of(incident, status, run.header.id, run.name, run.source, self._host)
            say = log.info if status == "resolved" else log.error if note.severity == "critical" else log.warning
            say(f"incident_{status}", run=run.name, rule=note.rule, severity=note.severity, message=note.message)
            self._outbox.post(replace(note, link=link), now)
        if "run_finished" in news.milestones and all(mute.rule for mute in run.snapshot().mutes):
            self._outbox.post(replace(finish_notification(run, self._host), link=link), now)
        self._trigger_jobs(run, news)

    def _trigger_jobs(self, run: WatchedRun, news: News) -> None:
        for spec in self._supervisor.specs.values():
            for trigger in news.milestones:
                if spec.wants(trigger, run.name):
                    crash = [alert for alert in news.alerts if alert.rule == "crash" and trigger == "run_crashed"]
                    self._supervisor.enqueue(spec, trigger, subject_of(run, *crash[-1:]))
            if spec.evidently_stops_run and run.life.state in ("finished", "stopped"):
                continue  # its process or job id may be somebody else's by now
            for alert in news.alerts:
                is_wanted = spec.wants("alert", run.name) and spec.wants_alert(alert.rule, alert.severity)
                if is_wanted and alert.incident and run.claim_job(alert.incident, spec.name):
                    self._supervisor.enqueue(spec, "alert", subject_of(run, alert))

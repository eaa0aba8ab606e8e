"""The daemon: wires the parts together, keeps time, commits, reloads and stops."""

import asyncio
import signal
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from rollwatch import __version__
from rollwatch.daemon import own_secrets
from rollwatch.daemon.config.credentials import own_secret, secrets_of
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs import requests
from rollwatch.daemon.jobs.supervisor import Subject, Supervisor
from rollwatch.daemon.logs import Faults, log
from rollwatch.daemon.service import queries
from rollwatch.daemon.service.access import Access
from rollwatch.daemon.service.attention import Mutes, acknowledge
from rollwatch.daemon.service.clock import Clock
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.service.grouping import Grouping
from rollwatch.daemon.service.http import make_app
from rollwatch.daemon.service.job_values import subject_of
from rollwatch.daemon.service.live_dashboard import LiveDashboard
from rollwatch.daemon.service.notify.announcer import Announcer
from rollwatch.daemon.service.notify.outbox import Outbox
from rollwatch.daemon.service.notify.webhooks import Receiver, receivers_of
from rollwatch.daemon.service.page_routes import Value
from rollwatch.daemon.service.sd_notify import Notifier
from rollwatch.daemon.service.searches import Searches
from rollwatch.daemon.service.wandb_sources import WandbSources
from rollwatch.daemon.service.watched import Surroundings, WatchedRun
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.prometheus.metrics import render_metrics
from rollwatch.exporters.views import DaemonView, JobView, worst_first
from rollwatch.processors.events import JobResult, StopRequested
from rollwatch.processors.snapshot import RunSnapshot

if TYPE_CHECKING:
    from rollwatch.processors.history.dossier import Dossier

_COMMIT_SECONDS = 0.05
_CATCH_UP_COMMIT_SECONDS = 1.0
_HOUSEKEEPING_SECONDS = 60.0
_FIRST_READ_SECONDS = 0.5  # so that a run with nothing new is not shown as behind


@dataclass(frozen=True)
class Settings:
    """A config with its secrets read, so that nothing in it can fail later."""

    config: Config
    access: Access
    receivers: list[Receiver]

    @classmethod
    def of(cls, config: Config) -> "Settings":
        return cls(config, Access.of(config.http), receivers_of(config))


class _StopError(Exception):
    """Ends the task group."""


async def serve(
    settings: Settings, reload: Callable[[], Settings], listener: socket.socket, store: Store, state_dir: Path
) -> None:
    service = None
    try:
        async with asyncio.TaskGroup() as tasks:
            service = Service(settings, store, state_dir, tasks)
            await service.run(listener, reload)
            raise _StopError
    except* _StopError:
        pass
    except* UserError as refusals:
        service = None  # the state file is damaged, and stays as it is
        raise refusals.exceptions[0] from None
    finally:
        if service is not None:
            await service.close()


class Service:
    def __init__(self, settings: Settings, store: Store, state_dir: Path, tasks: asyncio.TaskGroup) -> None:
        self._settings, self._store, self._state_dir, self._tasks = settings, store, state_dir, tasks
        self._faults, self._systemd = Faults(), Notifier()
        self._mutes, self._clock = Mutes(store), Clock()
        self._fleet = Fleet(Surroundings(settings.config, store, self._faults, self._run_changed, self._mutes.of))
        self._grouping = Grouping(self._fleet)
        self._searches = Searches(self._fleet, self._grouping, store, tasks)
        self._wandb = WandbSources(self._fleet, store, state_dir)
        self._outbox = Outbox(store, self._spawn)
        self._supervisor = Supervisor(store, self._spawn, state_dir, self._faults, self._job_changed, self._fleet.pool)
        self._announcer = Announcer(self._outbox, self._supervisor)
        self._dashboard = LiveDashboard(self._fleet, store)
        app = make_app(self, lambda: self._settings.access, own_secret(state_dir, may_make=True), self._faults)
        self._http = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self._has_live_changes = False
        self._has_changes = asyncio.Event()
        self._is_restored = self._is_stopping = False
        self._reload_failures = 0
        self._status = ""

    async def run(self, listener: socket.socket, reload: Callable[[], Settings]) -> None:
        """Until a signal says stop."""
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        await self._http.setup()
        await web.SockSite(self._http, listener).start()
        host, port = listener.getsockname()[:2]
        log.info("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}/", version=__version__)
        self._systemd.send("READY=1", "STATUS=Starting")
        if ping_seconds := self._systemd.ping_seconds:
            self._every(lambda: ping_seconds, self._ping)
        self._every(lambda: 0, self._sweep)  # a sweep makes its own pauses
        self._every(lambda: 1.0, self._tick)
        await self._configure(self._settings)
        await self._fleet.until_caught_up(_FIRST_READ_SECONDS)
        self._is_restored = True
        self._every(lambda: 1.0, self._grouping.settle)
        self._every(lambda: 0.5, self._wandb.poll)
        self._every(lambda: 1.0, self._write_dashboard)
        self._every(
            lambda: min(_HOUSEKEEPING_SECONDS, self._fleet.config.limits.retention_days * 86400), self._keep_house
        )
        self._every(lambda: 0, self._commit_changes)
        while await signals.get() == signal.SIGHUP:
            await self._reload(reload)
        self._is_stopping = True
        log.info("stopping")
        self._systemd.send("STOPPING=1")

    async def close(self) -> None:
        await self._http.cleanup()
        try:
            await asyncio.wait_for(self._write_dashboard(at_once=True), 2)
        except TimeoutError:
            log.warning("dashboard_not_written", error="the write has hung")
        self._searches.save()
        await self._wandb.close()
        await self._fleet.close()
        await self._store.commit()

    def why_not_ready(self) -> str | None:
        if self._store.failure:
            return f"cannot save state: {self._store.failure}"
        return None if self._is_restored else "restoring state"

    async def runs(self, name: str | None, *, detail: bool) -> list[RunSnapshot]:
        runs = [run for run in self._fleet.visible() if name in (None, run.name)]
        return worst_first(
            [await queries.with_detail(self._store, run) for run in runs] if detail else self._fleet.snapshots(runs)
        )

    async def series_json(self, name: str, query: queries.SeriesQuery) -> bytes | None:
        run = next((run for run in self._fleet.visible() if run.name == name), None)
        return None if run is None else await queries.series_json(self._store, run, query)

    async def study(self, name: str, read: Callable[["Dossier"], Value]) -> Value | None:
        from rollwatch.processors.history.dossier import Dossier, Particulars  # needs numpy

        if (run := next((run for run in self._fleet.visible() if run.name == name), None)) is None:
            return None
        (snapshot,), particulars = self._fleet.snapshots([run]), Particulars.of(run.state)
        return await self._store.read_history(run.key, lambda history: read(Dossier(snapshot, particulars, history)))

    def problems(self) -> list[str]:
        """What keeps us from seeing every run."""
        searches, refused = self._searches, len(self._grouping.refused)
        return [
            *(f"{clean_text(source)} cannot be searched: {why}." for source, why in searches.faults.items()),
            *(f"{clean_text(source)} has no logs yet." for source in sorted(searches.empty - searches.faults.keys())),
            *["A W&B source cannot be reached."] * bool(self._wandb.faults),
            *[f"{refused:,} more logs are not watched, because of limits.runs."] * bool(refused),
        ]

    async def grant(self, request: requests.Request) -> object:
        """Do what a command or the page has asked, or raise a UserError."""
        result: object = None
        if request.ack is not None:
            result = acknowledge(request.ack, self._fleet, time.time())
        elif request.mute is not None:
            result = self._mutes.set(request.mute, self._fleet, time.time())
        else:
            run = self._fleet.named(request.run)
            self._supervisor.enqueue_request(request, subject_of(run) if run else Subject())
        await self._store.commit()
        return result

    def job_views(self) -> list[JobView]:
        return self._supervisor.views()

    async def dashboard_json(self) -> bytes:
        return await self._dashboard.render(self.job_views())

    async def scrape(self) -> bytes:
        oldest = time.time() - self._fleet.config.limits.idle_hours * 3600
        runs = [run for run in self._fleet.visible() if run.header.active_at > oldest or run.state.book.firing()]
        names, letters = {None, *(run.name for run in runs)}, self._outbox.letters.values()
        daemon = DaemonView(
            version=__version__,
            ready=self.why_not_ready() is None,
            behind_bytes={run.name: run.behind_bytes for run in runs},
            runs_refused=len(self._grouping.refused),
            sources_unreadable=len(self._searches.faults) + self._wandb.faults,
            commit_failures=self._store.failures,
            reload_failures=self._reload_failures,
            internal_errors=dict(self._faults.counts),
            outbox_depth=len(letters),
            outbox_oldest=min((letter.queued_at for letter in letters), default=None),
            notifications=dict(self._outbox.outcomes),
            job_outcomes=self._supervisor.outcomes,
            jobs=[job for job in self.job_views() if job.run in names],
            public_url=self._fleet.config.http.public_url,
        )
        return render_metrics(self._fleet.snapshots(runs), daemon)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """What comes up while we stop is already in the store, and the next start takes it from there."""
        if self._is_stopping:
            work.close()
        else:
            self._tasks.create_task(self._contained(work))

    async def _contained(self, work: Coroutine[None, None, None]) -> None:
        try:
            await work
        except Exception as error:
            self._faults.record("service", error)

    def _every(self, seconds: Callable[[], float], work: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            while True:
                try:
                    await work()
                except Exception as error:
                    self._faults.record("service", error)
                await asyncio.sleep(seconds())

        self._tasks.create_task(repeat())

    async def _configure(self, settings: Settings) -> None:
        self._settings = settings
        self._announcer.public_url = settings.config.http.public_url
        own_secrets.keep(secrets_of(settings.config))
        self._outbox.configure(settings.receivers)
        self._supervisor.configure(settings.config)
        await self._fleet.configure(settings.config)
        self._wandb.configure(settings.config.sources)
        await self._searches.configure(tuple(filterfalse(is_wandb, settings.config.sources)))
        self._grouping.reconsider_named_runs()
        for run in self._fleet.visible():
            for name in run.state.failed_jobs.keys() - self._supervisor.specs.keys():
                run.note_job(JobResult(name, failed=False, summary=""), run.header.active_at)
        self._dashboard.is_stale = True
        await self._store.commit()

    async def _reload(self, reload: Callable[[], Settings]) -> None:
        self._systemd.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            settings, old = reload(), self._settings
            if (settings.config.http.listen, settings.config.state_dir) != (
                old.config.http.listen,
                old.config.state_dir,
            ):
                raise UserError("`http.listen` and `state_dir` change only with a restart")
        except (UserError, OSError) as error:
            self._reload_failures += 1
            log.error("reload_failed", error=str(error), note="the old config stays in force")
        else:
            await self._configure(settings)
            log.info("reloaded")
        self._systemd.send("READY=1")

    async def _ping(self) -> None:
        self._systemd.send("WATCHDOG=1")

    async def _sweep(self) -> None:
        await self._fleet.poller.sweep(lambda: self._fleet.config.poll_seconds)

    async def _tick(self) -> None:
        now, runs = time.time(), self._fleet.visible()
        if jump := self._clock.jump():
            log.warning("clock_jumped", seconds=round(jump))
            self._supervisor.shift_clock(jump)
            for run in runs:
                run.shift_clock(jump, now)
        self._fleet.tick(now)
        self._wandb.tick(now)
        if not self._is_restored:
            return
        for request, path in requests.pending(self._state_dir):
            try:
                answer = requests.Answer(result=msgspec.Raw(msgspec.json.encode(await self.grant(request))))
            except UserError as refusal:
                answer = requests.Answer(str(refusal))
            requests.answer(path, answer)
        self._supervisor.tick(now, lambda: [subject_of(run) for run in runs if run.state.life.state == "running"])
        incidents = Counter(one.severity for run in runs for one in run.state.book.incidents if not one.ending)
        status = f"Runs: {len(runs)}; open incidents: {incidents['critical']} critical, {incidents['warning']} warning"
        if (status := self.why_not_ready() or status) != self._status:
            self._status = status
            self._systemd.send(f"STATUS={status}")
        await self._store.restore_if_deleted()
        if self._store.failure:
            await self._store.commit()

    async def _keep_house(self) -> None:
        self._searches.save()
        await self._grouping.forget_refusals()
        await self._fleet.retire(time.time())
        await self._wandb.remove_old_mirrors(time.time())
        await self._store.commit()

    async def _write_dashboard(self, *, at_once: bool = False) -> None:
        if path := self._fleet.config.dashboard_json:
            await self._dashboard.write(Path(path), self.job_views(), at_once=at_once)

    def _run_changed(self, run: WatchedRun) -> None:
        self._announcer.announce(run, time.time())
        if run.is_dirty:
            self._has_live_changes |= run.is_caught_up
            self._dashboard.is_stale = True
            self._has_changes.set()

    def _job_changed(self, job: JobView) -> None:
        """A job has started or ended."""
        self._dashboard.is_stale = True
        spec, run = self._supervisor.specs.get(job.name), self._fleet.named(job.run)
        is_a_response = job.trigger in ("alert", "manual") and job.status in ("running", "failed")
        if spec and run and is_a_response and spec.may_stop_run:
            run.note_job(StopRequested(time.time(), spec.evidently_stops_run, job.status == "failed"), time.time())
        has_failed = job.status == "failed"
        if has_failed or job.status == "ok":
            run = self._fleet.named(job.run) or self._fleet.run_of_jobs(may_begin=has_failed)
            if run is not None:
                run.note_job(JobResult(job.name, has_failed, job.summary), time.time())

    async def _commit_changes(self) -> None:
        await self._has_changes.wait()
        self._has_changes.clear()
        is_live, self._has_live_changes = self._has_live_changes, False
        await self._store.commit()
        await asyncio.sleep(_COMMIT_SECONDS if is_live and not self._store.failure else _CATCH_UP_COMMIT_SECONDS)

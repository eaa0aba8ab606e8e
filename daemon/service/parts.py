"""The parts of a running daemon, and how a change in one reaches the others."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from rollwatch.daemon import own_secrets
from rollwatch.daemon.config.credentials import secrets_of
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.supervisor import Supervisor
from rollwatch.daemon.logs import Faults
from rollwatch.daemon.service.access import Access
from rollwatch.daemon.service.attention import KnownFailures
from rollwatch.daemon.service.checkpoints import CheckpointWatch
from rollwatch.daemon.service.clock import Clock
from rollwatch.daemon.service.context import Context
from rollwatch.daemon.service.job_runs import JobRuns
from rollwatch.daemon.service.live_dashboard import LiveDashboard
from rollwatch.daemon.service.mutes import Mutes
from rollwatch.daemon.service.notifications import Announcer, JobFailures
from rollwatch.daemon.service.outbox import Outbox
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.service.searches import Searches
from rollwatch.daemon.service.wandb_sources import WandbSources
from rollwatch.daemon.service.webhooks import Receiver, receivers_of
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.store import Store
from rollwatch.processors.events import JobResult

_COMMIT_SECONDS = 0.2  # the least between two; a notification or a job commits for itself
_CATCH_UP_COMMIT_SECONDS = 1.0


@dataclass(frozen=True)
class ResolvedConfig:
    """A config with its secrets read, so that nothing in it can fail later."""

    config: Config
    access: Access
    receivers: list[Receiver]

    @classmethod
    def of(cls, config: Config) -> "ResolvedConfig":
        return cls(config, Access.of(config.http), receivers_of(config))


async def _refuse_to_reload() -> None:
    raise UserError("this daemon belongs to another command, and keeps the config that it began with")


class Parts:
    def __init__(self, settings: ResolvedConfig, store: Store, state_dir: Path, tasks: asyncio.TaskGroup) -> None:
        self.settings, self.store, self.state_dir, self._tasks = settings, store, state_dir, tasks
        self.faults, self.mutes, self.clock = Faults(), Mutes(store), Clock()
        context = Context(
            settings.config, store, self.faults, self._run_changed, self.mutes.of, self.clock.is_attentive
        )
        self.registry = Registry(context, self.mutes.follow)
        self.checkpoints = CheckpointWatch(self.registry, store)
        self.searches = Searches(self.registry, store, tasks)
        self.wandb = WandbSources(self.registry, store, state_dir)
        self.outbox = Outbox(store, self._spawn)
        self.dashboard = LiveDashboard(self.registry, store)
        self.job_failures = JobFailures(store, self.outbox)
        self.known_failures = KnownFailures(store, self.job_failures.incidents)
        job_runs = JobRuns(self.registry, self.checkpoints, self._job_changed, self.job_failures.note)
        self.supervisor = Supervisor(store, self._spawn, state_dir, self.faults, job_runs)
        self.restored, self.is_stopping = asyncio.Event(), False
        self.reload: Callable[[], Awaitable[None]] = _refuse_to_reload
        self.reload_failures = 0
        self._announcer = Announcer(
            self.registry, self.outbox, self.supervisor, self.checkpoints, self._spawn, self._save_soon
        )
        self._has_live_changes = False
        self._has_changes = asyncio.Event()

    async def configure(self, settings: ResolvedConfig) -> None:
        self.settings = settings
        self._announcer.public_url = settings.config.http.public_url
        own_secrets.keep(secrets_of(settings.config))
        self.outbox.configure(settings.receivers)
        self.supervisor.configure(settings.config)
        await self.registry.configure(settings.config)
        self.wandb.configure(settings.config.sources)
        await self.searches.configure(tuple(filterfalse(is_wandb, settings.config.sources)))
        for name in self.job_failures.incidents.keys() - self.supervisor.specs.keys():
            self.job_failures.note(JobResult(name, failed=False, summary=""))
        for run in self.registry.visible():
            self._clear_removed_jobs(run)
        self.dashboard.is_stale = True
        await self.store.commit()

    async def commit_changes(self) -> None:
        await self._has_changes.wait()
        self._has_changes.clear()
        is_live, self._has_live_changes = self._has_live_changes, False
        await self.store.commit()
        await asyncio.sleep(_COMMIT_SECONDS if is_live and not self.store.failure else _CATCH_UP_COMMIT_SECONDS)

    async def close(self) -> None:
        self.searches.save()
        await self.wandb.close()
        await self.registry.close()
        await self.store.commit()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """What comes up while we stop is already in the store, and the next start takes it from there."""
        if self.is_stopping:
            work.close()
        else:
            task = self._tasks.create_task(self._contained(work))
            task.add_done_callback(lambda _: work.close())  # it may be cancelled before it has begun

    async def _contained(self, work: Coroutine[None, None, None]) -> None:
        try:
            await work
        except Exception as error:
            self.faults.record("service", error)

    def _run_changed(self, run: WatchedRun) -> None:
        self.registry.note_change(run)
        self._clear_removed_jobs(run)
        self._announcer.announce(run, time.time())
        self._save_soon(run)

    def _clear_removed_jobs(self, run: WatchedRun) -> None:
        if run.is_caught_up and (name := next(iter(run.failed_jobs.keys() - self.supervisor.specs.keys()), None)):
            run.note(JobResult(name, failed=False, summary=""))

    def _save_soon(self, run: WatchedRun) -> None:
        if self.store.has_changes:
            self._has_live_changes |= run.is_caught_up
            self.dashboard.is_stale = True
            self._has_changes.set()

    def _job_changed(self) -> None:
        self.dashboard.is_stale = True

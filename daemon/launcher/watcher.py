"""The watcher of `rollwatch exec`: a daemon for one job, which answers its launcher's questions and never signals."""

import asyncio
import json
import logging
import os
import shutil
import signal
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollwatch.daemon.config.credentials import own_secret
from rollwatch.daemon.config.jobs import JobSpec, KeepCheckpointJob
from rollwatch.daemon.config.settings import Config, RunEntry, Webhook, load_config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs import leases
from rollwatch.daemon.launcher.children import PASSED_ON
from rollwatch.daemon.launcher.files import JobFiles
from rollwatch.daemon.launcher.messages import Status, WatchPlan
from rollwatch.daemon.logs import configure_logs, log
from rollwatch.daemon.service.access import address_text
from rollwatch.daemon.service.app import serve
from rollwatch.daemon.service.job_runs import subject_of
from rollwatch.daemon.service.parts import Parts, ResolvedConfig
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.sources.discovery import absolute
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.brief import brief_of
from rollwatch.exporters.cards import is_standing
from rollwatch.exporters.views import is_muted
from rollwatch.processors.incidents.alerts import ACTION_RANK
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import RunSnapshot

_EVERY_FILE = "/**/*"
_KEEP = "keep"
_SEARCH_SECONDS = (1.0, 30.0)
_SEARCH_SHARE_OF_TIME = 0.01
_DISK_SECONDS = 10.0
_DELIVERY_SECONDS = 15.0
_EXIT_SECONDS = 30.0  # that a job may take to shut down after its error
_PATIENCE_IN_GAPS = 5
_UNPROVEN_SECONDS = 60.0


class Watcher:
    def __init__(self, plan: WatchPlan, url: str, parts: Parts) -> None:
        self._plan, self._url, self._parts, self._registry = plan, url, parts, parts.registry
        self._files, self._search_lock = JobFiles(plan, parts.settings.config), asyncio.Lock()
        self._registry.context.launch = self._files.launch
        self._waiting: set[StreamId] = set()  # for the console to show whether it has the same records
        # A file that is older than the job may hold an earlier run, whose faults are no reason to act on this one.
        self._old_file_at = time.time() if len(self._run.streams) > 1 or plan.watch else None
        self._tried_to_keep: set[str] = set()
        self._mentioned: set[str] = set()

    @property
    def _run(self) -> WatchedRun:
        return self._registry.by_stream[StreamId(self._plan.log)]

    async def serve(self) -> None:
        """Answer until the launcher has gone."""
        questions = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(questions), sys.stdin)
        chores = [asyncio.create_task(one) for one in (self._search_for_ever(), self._renew_leases())]
        async for question in questions:
            status = await self._answer(question.decode().strip())
            print(json.dumps(msgspec.to_builtins(status)), flush=True)
        for chore in chores:
            chore.cancel()
        life = self._run.life
        if not (life.stopped_by or life.attempt > 1 or self._tried_to_keep):  # else a daemon that lags would act too
            for path in self._leased():
                leases.give_up(path)

    async def _answer(self, question: str) -> Status:
        if question == "read":
            await asyncio.wait([asyncio.create_task(self._search(is_last=True))], timeout=_DISK_SECONDS)
        if question != "status":
            await self._registry.read_to_the_end(self._run)
        if question == "conclude":
            await self._parts.checkpoints.look_at(self._run, _DISK_SECONDS)
            self._keep_checkpoint()
        if question == "close":
            await self._deliver()
        return self._status(is_full=question == "conclude")

    def _status(self, *, is_full: bool) -> Status:
        run, life, key = self._run, self._run.life, self._parts.settings.access.token
        status = Status(self._url, key or own_secret(Path(self._plan.state_dir)))
        if not (is_full or run.alert_log.firing()):
            return status
        snapshot = run.snapshot()
        incidents = [one for one in snapshot.incidents if one.attempt == life.attempt and is_standing(snapshot, one)]
        is_sure = run.is_caught_up and (self._old_file_at is None or (run.witnessed_at or 0.0) > self._old_file_at)
        actions = [one.action for one in incidents if is_sure and _calls_for_action(snapshot, one)]
        silence = time.time() - (life.last_progress or time.time())
        gaps = _PATIENCE_IN_GAPS * (life.usual_gap() or 0.0), 2 * life.longest_pause
        status = replace(
            status,
            action=max(actions, key=ACTION_RANK.__getitem__, default="look"),
            step=max(life.step or 0 if life.attempt_records else 0, life.bar_step or 0),
            patience_seconds=max(_EXIT_SECONDS * (life.state == "crashed"), silence, *gaps),
        )
        if not is_full:
            return status
        brief, checkpoint = brief_of(snapshot), snapshot.resume_from
        paths = (checkpoint.kept, checkpoint.path) if checkpoint else ()
        # A path is text from the log, and becomes an argument only if it is a checkpoint that we have seen.
        seen = {place for save in life.saves.whole for place in (save.found_at, save.kept_at)}
        path = next((one for one in paths if one and one in seen), None)
        return replace(
            status,
            has_saved=bool(life.saves.whole or life.saves.under_way),
            checkpoint=path,
            checkpoint_step=checkpoint.step if checkpoint and path else 0,
            is_kept=bool(checkpoint and checkpoint.kept),
            is_keeping=any(job.finished_at is None for job in self._parts.supervisor.views()),
            is_well=life.state == "finished" and not incidents,
            summary=[f"{brief.health.upper()}. {brief.verdict}", *filter(None, [brief.advice])],
        )

    def _keep_checkpoint(self) -> None:
        """Keep a failed run's checkpoint. A copy has begun already, but a later fault may call for an earlier one."""
        snapshot, spec = self._run.snapshot(), self._parts.supervisor.specs.get(_KEEP)
        has_failed = any(is_standing(snapshot, one) for one in snapshot.incidents)
        if spec and has_failed and (one := snapshot.resume_from) and one.path and one.path not in self._tried_to_keep:
            self._tried_to_keep.add(one.path)
            self._parts.supervisor.enqueue(spec, "manual", subject_of(self._run))

    async def _deliver(self) -> None:
        deadline = time.monotonic() + _DELIVERY_SECONDS
        while (self._run.has_news or self._parts.outbox.letters) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if letters := self._parts.outbox.letters:
            log.warning("notifications_lost", message=f"Notifications that could not be delivered: {len(letters)}.")

    async def _search_for_ever(self) -> None:
        """Keep looking for the job's files. Most are opened as it starts, so the pauses are short at first."""
        (shortest, longest), first = _SEARCH_SECONDS, time.monotonic()
        while True:
            began = time.monotonic()
            await self._search(is_last=False)
            affordable = (time.monotonic() - began) / _SEARCH_SHARE_OF_TIME
            await asyncio.sleep(max(min(affordable, (began - first) / 10, longest), shortest))

    async def _search(self, *, is_last: bool) -> None:
        async with self._search_lock:
            try:
                await self._adopt_files(is_last=is_last)
            except Exception as error:
                self._parts.faults.record("source", error)

    async def _adopt_files(self, *, is_last: bool) -> None:
        if is_last:
            await self._registry.read_to_the_end(self._run)
        context, run = self._registry.context, self._run
        console = next(one for one in run.streams if one.id.path == self._plan.log)
        saves = [Path(save.found_at) for save in run.life.saves.whole if save.found_at and save.origin != "loaded"]
        find = partial(self._files.find, saves, console_trains=console.log.facts.shows_training)
        found = await context.in_thread(find)
        context.launch, waited, self._waiting = self._files.launch, self._waiting, set(found)
        for stream, is_fresh in found.items():
            if is_last or stream in waited or (is_fresh and stream.kind != "console"):
                self._files.take(stream)
                self._old_file_at = self._old_file_at if is_fresh else time.time()
                self._registry.adopt([Found(stream, stream.path, self._plan.log, time.time(), not is_fresh)])
        if not run.life.records and (is_last or time.time() - self._plan.began_at > _UNPROVEN_SECONDS):
            for path in self._files.unproven - self._mentioned:
                self._mentioned.add(path)
                log.warning(
                    "file_unproven", message=f"{clean_text(path)} may be this job's; if so, give it to --watch."
                )

    async def _renew_leases(self) -> None:
        while self._plan.duties:
            for path in self._leased():
                await self._registry.context.in_thread(partial(leases.renew, path, self._plan.duties))
            await asyncio.sleep(leases.RENEWAL_SECONDS)

    def _leased(self) -> list[Path]:
        return [Path(path) for path in (self._plan.log, self._plan.echo) if path]


def _calls_for_action(run: RunSnapshot, incident: IncidentView) -> bool:
    """Whether an incident is still to be acted on. Our own stop closes one, and mends nothing."""
    is_open = incident.status == "firing" or run.stopped_by is not None
    return is_open and run.state != "finished" and not incident.is_false_alarm and not is_muted(incident, run.mutes)


def _config(plan: WatchPlan) -> Config:
    """Load the config without its sources and jobs, which may be a team's and are not for us."""
    config = load_config(Path(plan.config) if plan.config else None)
    keep = [JobSpec(_KEEP, on="alert", keep_checkpoint=KeepCheckpointJob(plan.keep), retries=0)] if plan.keep else []
    return replace(
        config,
        sources=(plan.log, *map(absolute, plan.watch)),
        runs=(RunEntry(clean_text(Path(plan.log).stem)[:200], (_EVERY_FILE,)),),
        jobs=tuple(keep),
        dashboard_json=None,
        http=replace(config.http, listen=plan.listen or "127.0.0.1:0", public_url=None),
        webhooks=(*config.webhooks, *map(Webhook, plan.webhooks)),
    )


async def _watch(plan: WatchPlan, url: str, parts: Parts) -> None:
    await Watcher(plan, url, parts).serve()


def main() -> None:
    # We must outlive a signal to the whole job, to tell of its end. A handler, unlike a mask, is not inherited.
    for number in PASSED_ON:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with os.fdopen(os.dup(0), "rb", buffering=0) as unbuffered:
        plan = msgspec.convert(json.loads(unbuffered.readline()), WatchPlan)
    settings, state_dir = ResolvedConfig.of(_config(plan)), Path(plan.state_dir)
    configure_logs(logging.WARNING, is_for_the_owner=True)
    with settings.access.bind() as listener, closing(Store(Database(state_dir))) as store:
        url = f"http://{address_text(listener.getsockname())}/"
        asyncio.run(serve(settings, listener, store, state_dir, until=partial(_watch, plan, url)))
    shutil.rmtree(state_dir, ignore_errors=True)  # the launcher may have been killed


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)

"""Keeps what each run knows of its checkpoints true to the disk, and warns early of a job that would find none."""

import asyncio
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rollwatch.daemon.checkpoints import proof
from rollwatch.daemon.checkpoints.search import Search, look
from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.runs.ledger import is_alive
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.store.store import Store
from rollwatch.processors.events import JobResult
from rollwatch.processors.state import RunState

_URGENT_SECONDS = 3.0  # between looks, while a live run has an incident or a job lacks its checkpoints
_ROUTINE_SECONDS = 300.0
_SHARE_OF_TIME = 0.02  # for looks that nobody waits for
_LOOKS_AT_ONCE = 4
_PATIENCE_SECONDS = 10.0
_LATE_SHOWING_SECONDS = 5.0  # a checkpoint that another host has written may not show at once
_SAVE_INTERVALS = ("save_steps", "save_freq")
_NOT_FOUND = "it would find no checkpoint, though the run has saved one"


@dataclass
class _Looked:
    """The latest look at one run."""

    at: float = 0.0
    version: Hashable = None
    lacking_since: float | None = None
    save_due_at: float = math.inf  # the step by which its settings say that it will have saved
    task: asyncio.Task[None] | None = None


class CheckpointWatch:
    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry, self._store = registry, store
        self._looked: dict[str, _Looked] = {}
        self._places = asyncio.Semaphore(_LOOKS_AT_ONCE)

    def is_watched(self, run: WatchedRun) -> bool:
        return self._registry.runs.get(run.key) is run

    def has_a_place_to_look(self, run: WatchedRun) -> bool:
        return self.is_watched(run) and not self._search_for(run).is_empty

    async def look_at(self, run: WatchedRun, seconds: float) -> None:
        """Look at the disk afresh. Past the deadline the look goes on, and the caller goes by what is known."""
        looked, deadline = self._looked.setdefault(run.key, _Looked()), time.monotonic() + seconds
        if (earlier := looked.task) is not None:
            await asyncio.wait([earlier], timeout=seconds)
        if looked.task is None:
            looked.task = asyncio.create_task(self._look(run, looked))
        await asyncio.wait([looked.task], timeout=max(deadline - time.monotonic(), 0))

    async def look_at_those_due(self) -> None:
        """Call this now and then. It looks at the run that has waited longest, with live runs first."""
        now, runs = time.time(), self._registry.runs
        self._looked = {key: looked for key, looked in self._looked.items() if key in runs}
        due = [run for run in runs.values() if self._is_due(run, now)]
        due.sort(key=lambda run: (run.is_evicted, self._looked.get(run.key, _Looked()).at))
        for run in due:
            began = time.monotonic()
            if time.time() - now > _URGENT_SECONDS:
                return
            if self.is_watched(run):
                await self.look_at(run, _PATIENCE_SECONDS)
            await asyncio.sleep(min((time.monotonic() - began) / _SHARE_OF_TIME, _PATIENCE_SECONDS) * (len(due) > 1))

    def _is_due(self, run: WatchedRun, now: float) -> bool:
        life, looked = run.life, self._looked.get(run.key)
        if not (
            life.saves.whole or run.alert_log.incidents or (not run.is_evicted and life.records and self._jobs_of(run))
        ):
            return False
        if looked is None or looked.version != _version(run, looked):
            return run.is_caught_up and not run.stored.is_retired and not (looked and looked.task)
        is_recent = now - (life.last_arrival or 0.0) < self._registry.config.limits.idle_hours * 3600
        is_urgent = looked.lacking_since is not None or (is_recent and bool(run.alert_log.incidents))
        may_change = looked.lacking_since is not None or any(save.found_at for save in life.saves.whole)
        return (
            may_change and not looked.task and now - looked.at >= (_URGENT_SECONDS if is_urgent else _ROUTINE_SECONDS)
        )

    async def _look(self, run: WatchedRun, looked: _Looked) -> None:
        try:
            async with self._places:
                if self.is_watched(run):
                    await self._take_look(run, looked)
        except Exception as error:
            self._registry.context.faults.record("service", error, run.name)
        finally:
            looked.at, looked.task = time.time(), None

    async def _take_look(self, run: WatchedRun, looked: _Looked) -> None:
        looked.save_due_at = _first_save_step(run.state)
        looked.version, search, replays = _version(run, looked), self._search_for(run), run.replays
        if not search.is_empty:
            in_thread = self._registry.context.in_thread
            search = replace(search, rivals=self._rivals(run, search))
            found = await in_thread(partial(look, search))
            line = await self._store.read_history(run.key, proof.line_of) if found.needs_records else []
            seen = await in_thread(partial(proof.judge, search, found, line))
            if self.is_watched(run) and run.replays == replays and run.life.saves.would_learn_from(seen):
                run.note(seen)
        if self.is_watched(run):
            self._try_jobs(run, looked)

    def _jobs_of(self, run: WatchedRun) -> list[JobSpec]:
        jobs = self._registry.config.jobs
        return [job for job in jobs if (job.names_checkpoint or job.output_dir) and job.is_for(run.name)]

    def _search_for(self, run: WatchedRun) -> Search:
        search = Search.of(run.state, [one.id for one in run.streams], self._jobs_of(run), _values(run))
        return search.of_launch(launch) if (launch := self._registry.context.launch) else search

    def _rivals(self, run: WatchedRun, search: Search) -> dict[str, list[Path]]:
        """For each folder or logged path of this run, the logs of others that have it too and have trained since."""
        own = {*search.outputs, *(save.path for save in search.saves if save.path and save.weights is None)}
        began_at, rivals = run.life.saves.began_at or run.life.first_arrival or 0.0, dict[str, list[Path]]()
        for other in self._registry.runs.values() if own else ():
            if other is not run and other.life.records and (other.life.last_arrival or 0.0) >= began_at:
                folders = (folder for job in self._jobs_of(other) for folder in job.output_dirs(_values(other)))
                paths = (save.path for save in other.life.saves.whole if save.origin == "saved")
                for shared in own.intersection((*folders, *paths)):
                    rivals.setdefault(shared, []).append(Path(other.source))
        return rivals

    def _try_jobs(self, run: WatchedRun, looked: _Looked) -> None:
        """Tell the owner after the first save, and not after the fault, that a job would come up empty."""
        life, now = run.life, time.time()
        has_saved = any(save.origin == "saved" for save in life.saves.whole) or (life.step or 0) > looked.save_due_at
        jobs = [job for job in self._jobs_of(run) if job.names_checkpoint]
        lacking = [job for job in jobs if has_saved and not _can_find(job, run)]
        looked.lacking_since = (looked.lacking_since or now) if lacking and is_alive(life, now) else None
        for job in jobs:
            summary = run.failed_jobs.get(job.name)
            if job not in lacking and summary is not None and summary.startswith(_NOT_FOUND):
                run.note(JobResult(job.name, failed=False, summary=""), now)
            elif job in lacking and summary is None and now - (looked.lacking_since or now) >= _LATE_SHOWING_SECONDS:
                run.note(JobResult(job.name, True, f"{_NOT_FOUND}; give it an `output_dir` that we can read"), now)


def _can_find(job: JobSpec, run: WatchedRun) -> bool:
    """Whether a job could reach a checkpoint. A command may reach a path that we cannot, as through `srun`."""
    return any(save.found_at or (job.command and save.path and save.checkpoint()) for save in run.life.saves.whole)


def _values(run: WatchedRun) -> dict[str, str]:
    return {"run": run.name, "source": run.source}


def _version(run: WatchedRun, looked: _Looked) -> Hashable:
    life = run.life
    return (
        run.replays,
        life.saves.changes,
        life.state,
        run.alert_log.incidents_opened,
        (life.step or 0) > looked.save_due_at,
    )


def _first_save_step(state: RunState) -> float:
    """Return the first save's step by the trainer's settings. At its default log level it may show no other sign."""
    settings = {name.rpartition(".")[2]: value for name, value in state.settings.items()}
    saves_by_steps = "steps" in settings.get("save_strategy", "steps").lower()
    intervals = (int(value) for name in _SAVE_INTERVALS if (value := settings.get(name, "")).isdecimal())
    interval = next(filter(None, intervals), None) if saves_by_steps else None
    return math.inf if interval is None else (state.life.first_step or 0) + interval

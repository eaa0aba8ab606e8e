"""The W&B service as a source: a worker is asked to mirror its runs, and each mirror is followed as a run's only log.

Silence in a mirror means something only as of the last poll that reached its run. So these runs are told the time
from here, and neither an outage nor our own downtime can look like a stall.
"""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollwatch.daemon.logs import log
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.sources.past import current_files
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.sources.wandb_address import WandbAddress, is_wandb
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.workers.wandb_mirror.mirror import SUFFIX
from rollwatch.daemon.workers.wandb_mirror.worker import Done, Failed, Fetching, Mirrored, Request, Worker, name_of

_SETTING = "wandb_watched_since"
_NEW_RUNS_A_POLL = 10  # so that the first look at a large project does not keep its live runs waiting
_OVERLAP_SECONDS = 600.0  # W&B's clock is not ours, and a heartbeat can be slow to show
_FAILURES_OF_AN_OUTAGE = 2
_LONGEST_BACKOFF = 8  # in polls
_OUT_OF_TOUCH_SECONDS = 300.0
_NOT_ENDED = ("waiting", "running", "abandoned")


@dataclass(frozen=True)
class _Mirror:
    size_bytes: int = 0
    polled_at: float = 0.0  # when that was all that W&B had
    heartbeat: float = 0.0
    awaits_a_sync: bool = False


@dataclass
class _Source:
    pattern: str
    address: WandbAddress
    due_at: float = 0.0
    polled_at: float = 0.0  # when the last poll that reached all its runs began
    complete_at: float | None = None  # the same, for a poll that also left out no new run
    failures: int = 0  # in a row
    fault: str | None = None
    troubled: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)  # paths of the mirrors that the latest poll brought up to date
    is_over_limit: bool = False


class WandbSources:
    def __init__(self, registry: Registry, store: Store, state_dir: Path) -> None:
        self._registry, self._store = registry, store
        self._folder = state_dir.resolve() / "wandb"
        self._scratch = self._folder / ".client"
        self._worker = Worker(self._folder, self._scratch)
        self._sources: dict[str, _Source] = {}
        self._mirrors: dict[str, _Mirror] = {}  # by path
        # A run made before this is a backlog. One made while we were down is news.
        self._watched_since = store.setting(_SETTING, dict[str, float]())
        shutil.rmtree(self._scratch, ignore_errors=True)  # left by a daemon that was killed

    @property
    def faults(self) -> int:
        return sum(source.fault is not None for source in self._sources.values())

    def configure(self, sources: tuple[str, ...]) -> None:
        patterns, before = list(filter(is_wandb, sources)), self._watched_since
        self._sources = {one: self._sources.get(one) or _Source(one, WandbAddress.of(one)) for one in patterns}
        self._watched_since = {one: before.get(one, time.time()) for one in patterns}
        if self._watched_since != before:
            self._store.put("setting", _SETTING, self._watched_since)

    async def poll(self) -> None:
        """Poll the sources that are due."""
        for source in list(self._sources.values()):
            if source.due_at <= time.monotonic():
                await self._poll(source)
        if not self._sources and self._worker.is_running:
            await self._registry.context.in_thread(self._worker.close)

    def tick(self, now: float) -> None:
        for source in self._sources.values():
            for path, run in self._runs_of(source).items():
                mirror = self._mirrors.get(path) or _Mirror()
                if not run.is_caught_up or _bytes_read(run) < mirror.size_bytes:
                    continue
                known_until = max(mirror.polled_at, source.polled_at)
                run.is_delayed = now - known_until > _OUT_OF_TOUCH_SECONDS
                is_cut_off = source.failures >= _FAILURES_OF_AN_OUTAGE and path not in source.reached
                if is_cut_off and run.life.state in _NOT_ENDED:
                    run.is_delayed = True
                    run.tick(now, source.fault)
                elif known_until and not mirror.awaits_a_sync:
                    run.tick(known_until)

    async def remove_old_mirrors(self, now: float) -> None:
        """Delete unused mirrors once their runs' heartbeats are too old to be listed, so that none is fetched again."""
        if not all(source.polled_at or source.fault for source in self._sources.values()):
            return
        oldest = now - self._retention_seconds
        in_use = {one.path for one, run in self._registry.by_stream.items() if not run.stored.is_retired}
        in_use |= {path for path, mirror in self._mirrors.items() if mirror.heartbeat >= oldest}
        for path in await self._registry.context.in_thread(lambda: _remove_unused(self._folder, in_use, oldest)):
            self._mirrors.pop(path, None)

    async def close(self) -> None:
        if self._worker.is_running:
            await self._registry.context.in_thread(self._worker.close)

    @property
    def _retention_seconds(self) -> float:
        return self._registry.config.limits.retention_days * 86400

    def _runs_of(self, source: _Source) -> dict[str, WatchedRun]:
        pattern = os.fsencode(source.pattern)
        runs = self._registry.by_stream.items()
        return {
            one.path: run for one, run in runs if run.streams[0].stored.pattern == pattern and not run.stored.is_retired
        }

    def _room(self) -> int:
        return max(self._registry.config.limits.runs - len(self._registry.visible()), 0)

    def _request(self, source: _Source, now: float) -> Request:
        live = (run for run in self._runs_of(source).values() if run.life.state in _NOT_ENDED)
        return Request(
            source.address,
            self._registry.config.wandb,
            alive_since=max(now - self._retention_seconds, (source.complete_at or 0.0) - _OVERLAP_SECONDS),
            awaited=[run.source.rpartition("/")[2] for run in live],
            most_new=min(self._room(), _NEW_RUNS_A_POLL),
            troubled=source.troubled,
        )

    async def _poll(self, source: _Source) -> None:
        began, reached, fetching = time.time(), set[str](), None
        source.due_at = time.monotonic() + self._registry.config.wandb.poll_seconds
        answers = self._worker.ask(self._request(source, began))
        while (answer := await self._registry.context.in_thread(lambda: next(answers, None))) is not None:
            match answer:
                case Fetching():
                    fetching = answer.id
                case Mirrored():
                    reached.add(path := os.fsdecode(answer.path))
                    self._mirrors[path] = _Mirror(answer.size_bytes, began, answer.heartbeat, answer.awaits_a_sync)
                    self._adopt(source, path, answer)
                case Done():
                    self._succeed(source, began, answer.left_out)
                case Failed():
                    self._fail(source, answer.reason, fetching, backs_off=not reached)
        source.reached = reached

    def _succeed(self, source: _Source, began: float, left_out: int) -> None:
        if source.fault is not None:
            log.info("source_readable", source=source.pattern)
        if not (source.polled_at or self._runs_of(source)):
            log.info("waiting_for_source", source=source.pattern)
        source.polled_at, source.failures, source.fault, source.troubled = began, 0, None, []
        is_over_limit = bool(left_out) and not self._room()
        if is_over_limit and not source.is_over_limit:
            log.warning("runs_refused", count=left_out, remedy="raise limits.runs")
        source.is_over_limit = is_over_limit
        if not left_out:
            source.complete_at = began
        elif not is_over_limit:
            source.due_at = 0.0

    def _fail(self, source: _Source, reason: str, run_id: str | None, *, backs_off: bool) -> None:
        if source.fault is None:
            log.warning("source_unreadable", source=source.pattern, error=reason)
        source.failures, source.fault = source.failures + 1, reason
        if run_id is not None:
            source.troubled = [*(one for one in source.troubled if one != run_id), run_id]
        polls = min(2 ** min(source.failures - 1, 8), _LONGEST_BACKOFF) if backs_off else 1
        source.due_at = time.monotonic() + polls * self._registry.config.wandb.poll_seconds

    def _adopt(self, source: _Source, path: str, run: Mirrored) -> None:
        registry, stream = self._registry, StreamId(path)
        if stream in registry.by_stream or source.pattern not in self._sources:
            return
        registry.bring_back({stream: source.pattern})
        if stream not in registry.by_stream and self._room():
            news_since = max(self._watched_since.get(source.pattern, 0.0), time.time() - self._retention_seconds)
            found = Found(
                stream, source.address.source_of(run.id), source.pattern, time.time(), run.created_at < news_since
            )
            registry.begin_alone(name_of(run, registry.names()), found)


def _bytes_read(run: WatchedRun) -> int:
    return sum(mark.offset for mark in current_files(run.streams[0].id, run.streams[0].stored.cursor).values())


def _remove_unused(folder: Path, in_use: set[str], oldest: float) -> list[str]:
    removed = []
    for path in folder.glob(f"*/*{SUFFIX}"):
        with suppress(OSError):
            if str(path) not in in_use and path.stat().st_mtime < oldest:
                path.unlink()
                removed.append(str(path))
    return removed

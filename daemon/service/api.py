"""What the daemon says when it is asked about its runs, their history and its jobs."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct, json
from msgspec.structs import asdict, replace

from rollwatch import __version__
from rollwatch.daemon.jobs.requests import Triggered, TriggerRequest
from rollwatch.daemon.jobs.supervisor import Subject
from rollwatch.daemon.service import changes
from rollwatch.daemon.service.attention import acknowledge
from rollwatch.daemon.service.job_runs import subject_of
from rollwatch.daemon.service.parts import Parts
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import clean_text
from rollwatch.exporters.prometheus.metrics import Scrape
from rollwatch.exporters.table import strict
from rollwatch.exporters.views import DaemonView, JobView, Watching, to_json, urgency, worst_first
from rollwatch.processors.history.entries import History
from rollwatch.processors.snapshot import RunSnapshot

if TYPE_CHECKING:
    from rollwatch.processors.history.run_history import RunHistory

MAX_KEYS = 200
MIN_POINTS = 8  # both ends, the highest, the lowest, and each of four kinds of gap
_POINTS_AT_ONCE = 50_000
_PASSED_OVER_LISTED = 200
_RESTORING_SECONDS = 5.0
_STEPS = range(10**13)

Value = TypeVar("Value")


class SeriesQuery(Struct, frozen=True):
    keys: list[str]
    steps: range | None
    points: int | None
    is_as_logged: bool = False  # a key wins over a signal of the same name

    @classmethod
    def of(cls, keys: Sequence[str], given: Mapping[str, str]) -> "SeriesQuery":
        """Check a request's parameters. Raises ValueError, with a message for the caller."""
        if not 0 < len(keys) <= MAX_KEYS:
            raise ValueError(f"give from 1 to {MAX_KEYS} keys, as in &key=reward")
        first, last, points = (_whole_number(name, given.get(name)) for name in ("from", "to", "points"))
        if points is not None and points < MIN_POINTS:
            raise ValueError(f"`points` must be at least {MIN_POINTS}, or no extreme could be promised")
        steps = range(first or 0, _STEPS.stop if last is None else last + 1)
        return cls(list(dict.fromkeys(keys)), None if steps == _STEPS else steps, points, given.get("logged") == "1")


def _whole_number(name: str, text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) <= 12):
        raise ValueError(f"`{name}` must be a whole number of at most 12 digits")
    return None if text is None else int(text)


async def series_json(store: Store, run: WatchedRun, query: SeriesQuery) -> AsyncIterator[bytes]:
    """Yield the answer a few keys at a time, so that a request for many of them costs no more memory."""
    signals = set() if query.is_as_logged else set(run.state.signals.series)

    def read(keys: list[str], history: History) -> bytes:
        from rollwatch.processors.history.curves import curves  # numpy costs memory that many daemons never need

        def encoded(key: str) -> bytes:
            found = curves(history, key, is_signal=key in signals, steps=query.steps, most=query.points)
            return to_json({key: [asdict(one) | {"values": list(map(strict, one.values))} for one in found]}).strip()[
                1:-1
            ]

        return b",".join(map(encoded, keys))

    rows = min(query.points or math.inf, max(run.life.records, 1))
    at_once = max(int(_POINTS_AT_ONCE // rows), 1)
    for start in range(0, len(query.keys), at_once):
        piece = await store.read_history(run.key, partial(read, query.keys[start : start + at_once]))
        yield (b"," if start else b'{"series":{') + piece
    yield b"}}\n"


async def with_detail(store: Store, run: WatchedRun) -> RunSnapshot:
    snapshot, state = run.snapshot(), run.state
    totals, comparisons = dict(state.totals), state.comparisons

    def read(history: History) -> RunSnapshot:
        from rollwatch.processors.history.run_history import take_detail

        return replace(snapshot, detail=take_detail(history, snapshot.signals, totals, comparisons))

    return await store.read_history(run.key, read)


class Api:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    async def is_restored(self) -> bool:
        """Wait a while for the runs to be brought back, since a list without them would look like good news."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESTORING_SECONDS):
                await self._parts.restored.wait()
        return self._parts.restored.is_set()

    def why_not_ready(self) -> str | None:
        if self._parts.store.failure:
            return f"cannot save state: {self._parts.store.failure}"
        return None if self._parts.restored.is_set() else "restoring state"

    async def runs(self) -> list[RunSnapshot]:
        return worst_first([run async for run in self._snapshots(None, detail=False)])

    async def runs_json(self, name: str | None, *, detail: bool) -> list[bytes]:
        """Return the document in pieces, since a thousand snapshots, or copies of their JSON, take much memory."""
        encoded = [(urgency(run), json.encode(run)) async for run in self._snapshots(name, detail=detail)]
        runs = [piece for _, run in sorted(encoded, key=itemgetter(0)) for piece in (b",", run)][1:]
        watching, failing = self.watching(), self._parts.job_failures.incidents
        problems = [*watching.problems, *(f"The job {job} has failed; see /api/jobs." for job in failing)]
        return [b'{"runs":[', *runs, b"],", to_json(replace(watching, problems=problems)).removeprefix(b"{")]

    def series_json(self, name: str, query: SeriesQuery) -> AsyncIterator[bytes] | None:
        run = self._parts.registry.named(name)
        return None if run is None else series_json(self._parts.store, run, query)

    async def study(self, name: str, read: Callable[["RunHistory"], Value]) -> Value | None:
        """Call `read` on a run's history, off the event loop. Return None if no run has that name."""
        from rollwatch.processors.history.run_history import RunFacts, RunHistory  # needs numpy

        if (run := self._parts.registry.named(name)) is None:
            return None
        snapshot, facts = run.snapshot(), RunFacts.of(run.state)
        return await self._parts.store.read_history(run.key, lambda history: read(RunHistory(snapshot, facts, history)))

    def watching(self) -> Watching:
        passed_over, mutes = self._parts.searches.passed_over(), self._parts.mutes.views(time.time())
        listed = dict(islice(passed_over.items(), _PASSED_OVER_LISTED))
        return Watching(self._problems(), mutes, listed, len(passed_over))

    def _problems(self) -> list[str]:
        """What keeps us from seeing every run."""
        registry = self._parts.registry
        searches, refused = self._parts.searches, len(registry.refused)
        unshown = sorted(registry.runs[key].name for key in registry.unshown if key in registry.runs)
        return [
            *(f"{clean_text(source)} cannot be searched: {why}." for source, why in searches.faults.items()),
            *(f"{clean_text(source)} has no logs yet." for source in sorted(searches.empty - searches.faults.keys())),
            *(f"{clean_text(source)} is still being searched." for source in sorted(searches.unfinished)),
            *(f"{name} cannot be shown, because of a bug; see the daemon's log." for name in unshown),
            *["A W&B source cannot be reached."] * bool(self._parts.wandb.faults),
            *[f"{refused:,} more logs are not watched, because of limits.runs."] * bool(refused),
        ]

    def is_acknowledged(self, job: JobView) -> bool:
        return job in self._parts.known_failures

    async def grant(self, request: changes.Request) -> object:
        """Do what a command or the page has asked, or raise a UserError."""
        result: object
        match request:
            case changes.AckRequest():
                result = acknowledge(request, self._parts.registry, time.time())
            case changes.JobAckRequest():
                result = self._parts.known_failures.set(request, self.job_views())
            case changes.MuteRequest():
                result = self._parts.mutes.set(request, self._parts.registry, time.time())
            case changes.ReloadRequest():
                await self._parts.reload()
                result = None
            case TriggerRequest():
                subject = subject_of(run) if (run := self._parts.registry.named(request.run)) else Subject()
                result = Triggered(self._parts.supervisor.enqueue_request(request, subject))
        await self._parts.store.commit()
        return result

    def job_views(self) -> list[JobView]:
        return self._parts.supervisor.views()

    async def dashboard_json(self) -> bytes:
        return await self._parts.dashboard.render(self.job_views())

    async def scrape(self) -> list[bytes]:
        oldest = time.time() - self._parts.registry.config.limits.idle_hours * 3600
        runs = [run for run in self._parts.registry.visible() if run.active_at > oldest or run.alert_log.firing()]
        names, letters = {None, *(run.name for run in runs)}, self._parts.outbox.letters.values()
        daemon = DaemonView(
            version=__version__,
            ready=self.why_not_ready() is None,
            behind_bytes={run.name: run.behind_bytes for run in runs},
            runs_refused=len(self._parts.registry.refused),
            sources_unreadable=len(self._parts.searches.faults) + self._parts.wandb.faults,
            commit_failures=self._parts.store.failures,
            reload_failures=self._parts.reload_failures,
            internal_errors=dict(self._parts.faults.counts),
            outbox_depth=len(letters),
            outbox_oldest=min((letter.queued_at for letter in letters), default=None),
            notifications=dict(self._parts.outbox.outcomes),
            job_outcomes=self._parts.supervisor.outcomes,
            jobs=[job for job in self.job_views() if job.run in names],
            public_url=self._parts.registry.config.http.public_url,
        )
        scrape = Scrape()
        async for snapshot in self._parts.registry.snapshots(runs, is_brief=True):
            scrape.add(snapshot)
        return scrape.pieces(daemon)

    async def _snapshots(self, name: str | None, *, detail: bool) -> AsyncIterator[RunSnapshot]:
        runs = [run for run in self._parts.registry.visible() if name in (None, run.name)]
        if detail:
            for run in runs:
                yield await with_detail(self._parts.store, run)
        else:
            async for snapshot in self._parts.registry.snapshots(runs):
                yield snapshot

"""The daemon's dashboard JSON, served and written. Keys that others keep in the file stay as they are."""

import asyncio
import time
from datetime import datetime
from pathlib import Path

import aiofiles
import msgspec
from aiofiles.os import wrap

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.store.store import Store
from rollwatch.exporters import dashboard
from rollwatch.exporters.views import JobView, to_json
from rollwatch.processors.history.entries import History
from rollwatch.processors.run import latest_comparisons

MAX_ROWS = 20_000  # over all runs
_WRITE_SHARE_OF_CORE = 0.02


class LiveDashboard:
    def __init__(self, registry: Registry, store: Store) -> None:
        self.is_stale = True
        self._registry, self._store = registry, store
        self._foreign = dashboard.blank_document()
        self._next_write = 0.0
        self._fault: str | None = None

    async def render(self, jobs: list[JobView]) -> bytes:
        document = {key: dict(value) if isinstance(value, dict) else value for key, value in self._foreign.items()}
        runs = self._registry.visible()
        with_series, comparisons = [], []
        for run in runs:
            state = run.state
            with_series += [run] if dashboard.has_series(state) else []
            comparisons += state.comparisons
            await asyncio.sleep(0)
        taken = {run.name for run in with_series}
        most_rows = min(self._registry.config.limits.dashboard_rows, max(MAX_ROWS // max(len(with_series), 1), 2))
        for run in with_series:
            await self._add_run(document, run, taken, most_rows)
        if comparisons:
            document["comparisons"] = latest_comparisons(comparisons)
        document["updated_at"] = datetime.now().astimezone().isoformat(timespec="seconds")
        document["rollwatch"] = {
            "format_version": dashboard.FORMAT_VERSION,
            "runs": {
                run.name: {"state": run.state, "health": run.health, "verdict": run.verdict}
                async for run in self._registry.snapshots(runs, is_brief=True)
            },
            "jobs": [msgspec.structs.replace(job, output="") for job in jobs],
        }
        return to_json(document)

    async def write(self, path: Path, jobs: list[JobView], *, at_once: bool = False) -> None:
        if not self.is_stale or (time.monotonic() < self._next_write and not at_once):
            return
        self.is_stale, began = False, time.monotonic()
        try:
            self._foreign = await self._read(path)
            await wrap(write_atomically)(path, await self.render(jobs), executor=self._registry.context.poller.pool)
            self._fault = None
        except (OSError, ValueError, UserError) as error:
            fault = error.strerror if isinstance(error, OSError) else f"{error}, so it was left untouched"
            if fault != self._fault:
                log.error("dashboard_not_written", path=str(path), error=fault)
            self._fault, self.is_stale = fault, True
        self._next_write = began + min((time.monotonic() - began) / _WRITE_SHARE_OF_CORE, 60)

    async def _read(self, path: Path) -> dashboard.Document:
        try:
            async with aiofiles.open(path, "rb", executor=self._registry.context.poller.pool) as file:
                return dashboard.parse_document(await file.read())
        except FileNotFoundError:
            return dashboard.blank_document()

    async def _add_run(self, document: dashboard.Document, run: WatchedRun, taken: set[str], most_rows: int) -> None:
        """Add a run under its own name, and under its role and phase unless another log has those."""
        name, source, state = run.name, run.source, run.state
        identity, summary = dashboard.identify(state, name, source), dashboard.summary_entry(state)
        rows = dict(state.history.rows)

        def read(history: History) -> tuple[msgspec.Raw, dashboard.Document]:
            entry = dashboard.series_entry(dashboard.read_rows(history, rows, most_rows), source, identity)
            return msgspec.Raw(to_json(entry).strip()), dashboard.with_ends(summary, history)

        series, summary = await self._store.read_history(run.key, read)
        aliases = {identity.key} - taken
        holder = document["training_series"].get(identity.role)
        is_role_free = holder is None or (isinstance(holder, dict) and holder.get("source_log") == source)
        if is_role_free and identity.role not in taken:
            aliases.add(identity.role)
        taken |= aliases & {identity.key}
        for key in name, *sorted(aliases):
            dashboard.put_series(document, key, series, summary)

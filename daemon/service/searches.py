"""One task per source that looks for its logs, so that a mount that hangs holds up no other."""

import asyncio
import os
import time

from msgspec.structs import replace

from rollwatch.daemon.logs import log
from rollwatch.daemon.service.bystanders import Bystanders
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.service.grouping import Grouping
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.scanner import Scan, distinct, scan
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import clean_text

_SCAN_SECONDS = (0.5, 30.0)
_SCAN_SHARE_OF_CORE = 0.005
_FIRST_SCAN_PATIENCE_SECONDS = 2.0
_LATE_SHOWING_SECONDS = 120.0  # NFS can hide a new file for a minute, and its clock is not ours
_SETTING = "watched_until"


class Searches:
    def __init__(self, fleet: Fleet, grouping: Grouping, store: Store, tasks: asyncio.TaskGroup) -> None:
        self.faults: dict[str, str] = {}
        self.empty: set[str] = set()
        self._fleet, self._grouping, self._store, self._group = fleet, grouping, store, tasks
        self._bystanders: dict[str, Bystanders] = {}
        self._links: dict[str, dict[str, str]] = {}  # by source, where each link led at the last scan
        self._tasks: list[asyncio.Task[None]] = []
        # A log last written before this, and not found by then, is a backlog. One written while we were down is news.
        self._watched_until = store.setting(_SETTING, dict[bytes, float]())

    async def configure(self, sources: tuple[str, ...]) -> None:
        for task in self._tasks:
            task.cancel()
        now, patterns = time.time(), [pattern for pattern in sources if not stream_name(pattern)]
        self._watched_until = {key: self._watched_until.get(key, now) for key in map(os.fsencode, patterns)}
        self.faults, self.empty, self._bystanders = {}, set(), {pattern: Bystanders() for pattern in patterns}
        self.save()
        if first := [self._group.create_task(self._scan(pattern, is_first=True)) for pattern in patterns]:
            # Logs that are named together can each be told from the others.
            await asyncio.wait(first, timeout=_FIRST_SCAN_PATIENCE_SECONDS)
            await self._grouping.adopt(distinct(one for task in first if task.done() for one in task.result().found))
        self._tasks = [self._group.create_task(self._search(pattern)) for pattern in patterns]

    def save(self) -> None:
        self._store.put("setting", _SETTING, self._watched_until)

    async def _search(self, pattern: str) -> None:
        pause, longest = _SCAN_SECONDS
        key = os.fsencode(pattern)
        while True:
            await asyncio.sleep(pause)
            try:
                began, result = time.time(), await self._scan(pattern, is_first=False)
                await self._grouping.adopt(result.found)
            except Exception as error:
                self._fleet.faults.record("source", error)
                pause = longest
                continue
            if pattern not in self.faults:
                self._watched_until[key] = max(self._watched_until[key], began - _LATE_SHOWING_SECONDS)
            affordable = min(max(result.cpu_seconds / _SCAN_SHARE_OF_CORE, _SCAN_SECONDS[0]), longest)
            pause = longest if result.is_one_file else affordable
            if self._bystanders[pattern].has_more_to_look_at:
                pause = _SCAN_SECONDS[0]

    async def _scan(self, pattern: str, *, is_first: bool) -> Scan:
        fleet, since = self._fleet, self._watched_until[os.fsencode(pattern)]
        marks, bystanders = fleet.marks(), self._bystanders[pattern]

        def look() -> Scan:
            result = scan(pattern, fleet.by_path, since, marks)
            streams = bystanders.sort_out(result.found, fleet.config)
            return replace(result, found=[one for one in streams if one.path not in fleet.by_path])

        try:
            result = await asyncio.get_running_loop().run_in_executor(fleet.pool, look)
        except OSError as error:
            if self.faults.get(pattern) != str(error.strerror):
                log.warning("source_unreadable", source=clean_text(pattern), error=error.strerror)
            self.faults[pattern] = str(error.strerror)
            return Scan([])
        self.faults.pop(pattern, None)
        fleet.note_moves(result.moved)
        await fleet.note_renames(result.moved)
        (self.empty.add if result.is_empty else self.empty.discard)(pattern)
        if result.links != self._links.get(pattern, {}):
            self._links[pattern] = result.links
            fleet.note_links({clean_text(source): path for source, path in result.links.items()})
        if is_first and result.is_empty:
            log.info("waiting_for_source", source=clean_text(pattern))
        return result

"""One task per source that looks for its logs, so that a mount that hangs holds up no other."""

import asyncio
import os
import time

from rollwatch.daemon.logs import log
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.sources.scanner import Found, Scan, scan
from rollwatch.daemon.sources.streams import stream_name
from rollwatch.daemon.store.store import Store

_SCAN_SECONDS = 0.5
_SCAN_SHARE_OF_CORE = 0.005
_FIRST_SCAN_PATIENCE_SECONDS = 2.0
_SETTING = "watched_until"


class Scouts:
    def __init__(self, fleet: Fleet, store: Store, tasks: asyncio.TaskGroup) -> None:
        self._fleet, self._store, self._group = fleet, store, tasks
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._watched_until = store.setting(_SETTING, dict[bytes, float], {})

    async def configure(self, sources: tuple[str, ...]) -> None:
        for pattern in self._tasks.keys() - set(sources):
            self._tasks.pop(pattern).cancel()
        now = time.time()
        new = [pattern for pattern in sources if pattern not in self._tasks and not stream_name(pattern)]
        # A log written while we were down is news. One older than the source's first scan is history.
        since = {pattern: self._watched_until.get(os.fsencode(pattern), now) for pattern in new}
        first = {
            pattern: self._group.create_task(self._scan(pattern, since[pattern], is_first=True)) for pattern in new
        }
        if first:
            # Logs that are named together can each be told from the others.
            await asyncio.wait(first.values(), timeout=_FIRST_SCAN_PATIENCE_SECONDS)
            found: dict[str, Found] = {}
            for one in (one for task in first.values() if task.done() for one in task.result().found):
                found.setdefault(one.real_path, one)
            await self._fleet.adopt(list(found.values()))
        self._tasks |= {pattern: self._group.create_task(self._scout(pattern, since[pattern])) for pattern in new}
        self.save(now)

    def save(self, now: float) -> None:
        self._watched_until = dict.fromkeys(map(os.fsencode, self._tasks), now)
        self._store.put("setting", _SETTING, self._watched_until)

    async def _scout(self, pattern: str, since: float) -> None:
        pause = _SCAN_SECONDS
        while True:
            await asyncio.sleep(pause)
            result = await self._scan(pattern, since, is_first=False)
            if result.found:
                await self._fleet.adopt(result.found)
            pause = (
                60.0 if result.is_one_file else max(_SCAN_SECONDS, min(result.cpu_seconds / _SCAN_SHARE_OF_CORE, 30))
            )

    async def _scan(self, pattern: str, since: float, *, is_first: bool) -> Scan:
        fleet, shown = self._fleet, ascii(pattern)[1:-1]
        try:
            result = await asyncio.get_running_loop().run_in_executor(
                fleet.pool, scan, pattern, fleet.runs, since, fleet.marks()
            )
        except OSError as error:
            if is_first:
                log.warning("source_unreadable", source=shown, error=error.strerror)
            return Scan([])
        if is_first and result.is_empty:
            log.info("waiting_for_source", source=shown)
        return result

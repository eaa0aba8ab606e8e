"""One task per source that looks for its logs, so that a mount that hangs holds up no other."""

import asyncio
import os
import time

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.logs import log
from rollwatch.daemon.runs.finding import found_as, streams_of
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.sources.discovery import is_excluded
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.scanner import Found, Scan, distinct, scan
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import clean_text

_SCAN_SECONDS = (0.5, 30.0)
_SCAN_SHARE_OF_CORE = 0.003
_FIRST_SCAN_PATIENCE_SECONDS = 2.0
_LATE_SHOWING_SECONDS = 120.0  # NFS can hide a new file for a minute, and its clock is not ours
_SECONDS_A_SCAN = 1.0  # for looking into files; the newest come first, and the others wait for the next scan
_SETTING = "watched_until"


class Searches:
    def __init__(self, registry: Registry, store: Store, tasks: asyncio.TaskGroup) -> None:
        self.faults: dict[str, str] = {}
        self.empty: set[str] = set()
        self.unfinished: set[str] = set()  # the sources whose files have not all been looked at yet
        self._registry, self._store, self._group = registry, store, tasks
        self._sorters: dict[str, _Sorter] = {}
        self._links: dict[str, dict[str, str]] = {}  # by source, where each link led at the last scan
        self._tasks: list[asyncio.Task[None]] = []
        # A log last written before this, and not found by then, is a backlog. One written while we were down is news.
        self._watched_until = store.setting(_SETTING, dict[bytes, float]())

    async def configure(self, sources: tuple[str, ...]) -> None:
        for task in self._tasks:
            task.cancel()
        now, patterns = time.time(), [pattern for pattern in sources if not stream_name(pattern)]
        self._watched_until = {key: self._watched_until.get(key, now) for key in map(os.fsencode, patterns)}
        self.faults, self.empty, self._sorters = {}, set(), {pattern: _Sorter() for pattern in patterns}
        self.unfinished = set(patterns)
        self.save()
        if first := [self._group.create_task(self._scan(pattern, is_first=True)) for pattern in patterns]:
            # Logs that are named together can each be told from the others.
            await asyncio.wait(first, timeout=_FIRST_SCAN_PATIENCE_SECONDS)
            self._registry.adopt(distinct(one for task in first if task.done() for one in task.result().found))
            for pattern, scanning in zip(patterns, first, strict=True):
                if scanning.done():
                    self._note_progress(pattern)
        self._tasks = [self._group.create_task(self._search(pattern)) for pattern in patterns]

    def save(self) -> None:
        self._store.put("setting", _SETTING, self._watched_until)

    def passed_over(self) -> dict[str, str]:
        """Return the files that the sources lead to and that are not read, each with the reason."""
        registry = self._registry
        reasons = {one.path: "there is no room for it; raise limits.runs" for one in registry.refused}
        for sorter in self._sorters.values():
            reasons |= {one.source: why for one, why in sorter.passed_over if not self._is_read(one)}
        return {clean_text(path): why for path, why in sorted(reasons.items())}

    def _is_read(self, file: Found) -> bool:
        """Whether another source names the file, or a later file of its series has led to it."""
        return not self._registry.by_stream.keys().isdisjoint((file.stream, StreamId.series_of(file.path)))

    def _note_progress(self, pattern: str) -> None:
        if not self._sorters[pattern].has_more_to_look_at:
            self.unfinished.discard(pattern)

    async def _search(self, pattern: str) -> None:
        pause, longest = _SCAN_SECONDS
        key = os.fsencode(pattern)
        while True:
            await asyncio.sleep(pause)
            try:
                began, result = time.time(), await self._scan(pattern, is_first=False)
                self._registry.adopt(result.found)
                self._note_progress(pattern)
            except Exception as error:
                self._registry.context.faults.record("source", error)
                pause = longest
                continue
            if pattern not in self.faults:
                self._watched_until[key] = max(self._watched_until[key], began - _LATE_SHOWING_SECONDS)
            affordable = min(max(result.cpu_seconds / _SCAN_SHARE_OF_CORE, _SCAN_SECONDS[0]), longest)
            pause = longest if result.is_one_file else affordable
            if self._sorters[pattern].has_more_to_look_at:
                pause = _SCAN_SECONDS[0]

    async def _scan(self, pattern: str, *, is_first: bool) -> Scan:
        registry, since = self._registry, self._watched_until[os.fsencode(pattern)]
        began, marks, sorter = time.thread_time(), registry.marks(), self._sorters[pattern]
        marking_seconds = time.thread_time() - began

        def look() -> Scan:
            result = scan(pattern, registry.by_stream, since, marks)
            streams = sorter.sort_out(result.found, registry.config)
            new = [one for one in streams if one.stream not in registry.by_stream]
            return replace(result, found=new, cpu_seconds=result.cpu_seconds + marking_seconds)

        try:
            result = await registry.context.in_thread(look)
        except OSError as error:
            if self.faults.get(pattern) != str(error.strerror):
                log.warning("source_unreadable", source=clean_text(pattern), error=error.strerror)
            self.faults[pattern] = str(error.strerror)
            return Scan([])
        self.faults.pop(pattern, None)
        await registry.note_moves(result.moved)
        (self.empty.add if result.is_empty else self.empty.discard)(pattern)
        if result.links != self._links.get(pattern, {}):
            self._links[pattern] = result.links
            registry.note_links({clean_text(source): path for source, path in result.links.items()})
        if is_first and result.is_empty:
            log.info("waiting_for_source", source=clean_text(pattern))
        return result


class _Sorter:
    """Turns the files that scans of one source find into streams, and looks at each other file only once."""

    def __init__(self) -> None:
        self.has_more_to_look_at = False
        self.passed_over: list[tuple[Found, str]] = []
        # When each was modified, and the streams that it gave or why it gave none.
        self._looked_at: dict[str, tuple[float, list[StreamId] | str]] = {}

    def sort_out(self, found: list[Found], config: Config) -> list[Found]:
        """Return the streams among these files. It reads them, so it may block."""
        deadline, streams = time.thread_time() + _SECONDS_A_SCAN, dict[StreamId, Found]()
        before, self._looked_at, self.has_more_to_look_at = self._looked_at, {}, False
        passed_over = []
        for one in sorted(found, key=lambda one: -one.modified):
            if StreamId.series_of(one.path) in streams:
                continue
            if is_excluded(config.exclude, (one.source, one.path)):
                passed_over.append((one, "it is excluded"))
                continue
            modified, its_streams = before.get(one.path, (None, []))
            if modified != one.modified and time.thread_time() > deadline:
                self.has_more_to_look_at = True
                continue
            if modified != one.modified:
                its_streams = streams_of(one.path, config, is_named=one.source == one.pattern)
            self._looked_at[one.path] = one.modified, its_streams
            if isinstance(its_streams, str):
                passed_over.append((one, its_streams))
                continue
            streams |= {stream: found_as(stream, one) for stream in its_streams}
        self.passed_over = passed_over
        return list(streams.values())

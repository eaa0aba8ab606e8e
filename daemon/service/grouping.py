"""Gives each new log its run, and moves logs between runs as they show what they are.

A run takes further logs as it goes. One that turns out to be part of another is dissolved, and its logs are read
again there; so that is done only while they are all still on disk.
"""

import asyncio
import os
import time
from bisect import bisect_right
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import PurePath

from msgspec.structs import replace

from rollwatch.daemon.logs import log
from rollwatch.daemon.runs.groups import Group, Placed
from rollwatch.daemon.runs.joining import Joiner, entry_for
from rollwatch.daemon.runs.launches import launch_key, launches_of
from rollwatch.daemon.runs.naming import folders_below, name_groups
from rollwatch.daemon.runs.previews import COMPARED_RECORDS, OPENING_RECORDS
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.service.watched import WatchedRun, open_streams
from rollwatch.daemon.sources.past import marks_of
from rollwatch.daemon.sources.places import is_series, path_of
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.sources.wandb_address import is_wandb
from rollwatch.daemon.store.schema import StoredStream
from rollwatch.daemon.text import clean_text

_PATIENCE_SECONDS = 5.0  # after this, new logs are watched first and looked into later
_ROWS_THAT_SHOW_A_FORK = 2
_NEVER_IN_TURN = -1
_HOLD_SECONDS = 120.0  # an unsorted backlog may be the dead half of a live run, so its news waits this long
_SETTLED_AT_ONCE = 50  # a commit holds each one's whole document in memory
_STAGES = (0, OPENING_RECORDS, 8, COMPARED_RECORDS)  # a run is looked at again when it has this many records


class Grouping:
    def __init__(self, fleet: Fleet) -> None:
        self.refused: set[str] = set()
        self._fleet, self._joiner = fleet, Joiner()
        self._stages: dict[str, int] = {}  # how much of each unsettled run had been seen at the last look
        self._search: asyncio.Future[list[Group]] | None = None

    async def adopt(self, found: list[Found]) -> None:
        if not found:
            return
        async with self._fleet.changing:
            await self._fleet.unshelve({one.path: one.pattern for one in found})
            if not (new := self._admitted([one for one in found if one.path not in self._fleet.by_path])):
                return
            groups = None
            if self._search is None or self._search.done():
                with suppress(TimeoutError):
                    groups = await asyncio.wait_for(asyncio.shield(self._look_into(new, new)), _PATIENCE_SECONDS)
            hold_until = 0.0 if groups else time.time() + _HOLD_SECONDS
            groups = groups or self._joiner.join(self._sources(new), self._fleet.config, (), self._placed())
            await self._arrange([group for group in groups if not new.keys().isdisjoint(group.paths)], new)
            for path in new.keys() & self._fleet.by_path.keys():
                self._fleet.by_path[path].backlog_held_until = hold_until

    def reconsider_named_runs(self) -> None:
        """The config's `[[run]]` entries may have changed."""
        for path, source in self._sources({}).items() if self._fleet.config.runs else ():
            entry, run = entry_for(path, source, self._fleet.config), self._fleet.by_path[path]
            if entry is not None and entry.name != run.name:
                run.revise(is_settled=False)

    async def settle(self) -> None:
        """Look for resumes among the runs that have now shown how they begin, and for forks among the resumes."""
        fleet = self._fleet
        unsettled = (run for run in fleet.runs.values() if not (run.header.is_settled or run.header.is_retired))
        ready = [run for run in unsettled if self._shows_more(run)]
        if ready and (self._search is None or self._search.done()):
            paths = {path for run in ready for path in open_streams(run.header)}
            stages = {run.key: _stage(run) for run in ready}
            seen = set(fleet.by_path)
            groups = await self._look_into({}, paths)
            async with fleet.changing:
                current = (group for group in groups if self._is_current(group, seen))
                await self._arrange([group for group in current if not paths.isdisjoint(group.paths)], {})
                self._stages = {key: stage for key, stage in (self._stages | stages).items() if key in fleet.runs}
                for number, run in enumerate(ready, 1):
                    run.backlog_held_until = 0.0
                    if run.key in fleet.runs and (stages[run.key] == len(_STAGES) or self._is_named_by_config(run)):
                        run.settle()
                    if number % _SETTLED_AT_ONCE == 0:
                        await fleet.commit()
        async with fleet.changing:
            for run in [run for run in fleet.runs.values() if len(run.header.streams) > 1]:
                if not (run.is_resting or run.header.is_retired):
                    self._part_with_forked_launch(run)

    async def forget_refusals(self) -> None:
        ask = asyncio.get_running_loop().run_in_executor
        self.refused -= await ask(self._fleet.pool, _gone, list(self.refused))

    def _is_current(self, group: Group, seen: set[str]) -> bool:
        """False if, during the search that found it, one of its logs has gone or one of its runs has gained a log."""
        owners = {self._fleet.by_path.get(path) for path in group.paths}
        return all(run is not None and seen.issuperset(open_streams(run.header)) for run in owners)

    def _shows_more(self, run: WatchedRun) -> bool:
        return _stage(run) > self._stages.get(run.key, 0) or self._is_named_by_config(run)

    def _is_named_by_config(self, run: WatchedRun) -> bool:
        streams = open_streams(run.header).items()
        return any(entry_for(path, stream.source, self._fleet.config) for path, stream in streams)

    def _admitted(self, found: list[Found]) -> dict[str, Found]:
        """The newest launches that there is room for, and further logs of those that we watch."""
        room = self._fleet.config.limits.runs - len(self._fleet.visible())
        launches = set(map(launch_key, self._sources({})))
        admitted, may_make_room = dict[str, Found](), True
        for one in sorted(found, key=lambda one: -one.modified):
            key = launch_key(one.path)
            if key not in launches and room <= 0 and may_make_room:
                may_make_room = self._fleet.make_room(newer_than=one.modified)
                room += may_make_room
            if key in launches or room > 0:
                room -= key not in launches
                launches.add(key)
                admitted[one.path] = one
        if refused := {one.path for one in found} - admitted.keys() - self.refused:
            log.warning("runs_refused", count=len(refused), remedy="raise limits.runs")
        self.refused = (self.refused | refused) - admitted.keys()
        return admitted

    def _sources(self, new: Mapping[str, Found]) -> dict[str, str]:
        streams = (pair for run in self._fleet.visible() for pair in open_streams(run.header).items())
        watched = {
            path: stream.source for path, stream in streams if path.startswith("/") and not is_wandb(stream.source)
        }
        return watched | {path: one.source for path, one in sorted(new.items())}

    def _placed(self) -> list[Placed]:
        runs = (open_streams(run.header) for run in self._fleet.visible() if len(run.header.streams) > 1)
        return [{path: (stream.track, stream.turn) for path, stream in streams.items()} for streams in runs]

    def _look_into(self, new: Mapping[str, Found], paths: Collection[str]) -> "asyncio.Future[list[Group]]":
        arguments = self._sources(new), self._fleet.config, set(paths), self._placed()
        self._search = asyncio.get_running_loop().run_in_executor(self._fleet.pool, self._joiner.join, *arguments)
        return self._search

    async def _arrange(self, groups: list[Group], new: Mapping[str, Found]) -> None:
        fleet, beginning = self._fleet, list[tuple[Group, list[StoredStream], bool]]()
        for group in groups:
            owners = list(dict.fromkeys(fleet.by_path[path] for path in group.paths if path in fleet.by_path))
            able = (run for run in owners if _can_take(run, group))
            heir = max(able, key=lambda run: run.life.records, default=None)
            others = [run for run in owners if run is not heir]
            if not all(map(_can_be_read_again, others)):
                group, heir, others = group.only(new), None, []
            if not group.paths:
                continue
            streams = self._streams_of(group, new)
            is_backlog = all(new[path].is_backlog for path in group.paths if path in new)
            for run in others:
                await fleet.dissolve(run)
            if heir is None:
                beginning.append((group, streams, is_backlog or bool(others)))
            else:
                self._extend(heir, group, streams, others)
        names = self._names([one[:2] for one in beginning], fleet.names())
        for name, (group, streams, is_backlog) in zip(names, beginning, strict=True):
            written_at = max(new[path].modified if path in new else time.time() for path in group.paths)
            fleet.begin(name, streams, is_backlog=is_backlog, written_at=written_at)

    def _streams_of(self, group: Group, new: Mapping[str, Found]) -> list[StoredStream]:
        """All at their beginning."""
        streams = []
        for path, info in group.streams():
            if (one := new.get(path)) is not None:
                stream = StoredStream(
                    path=os.fsencode(path), source=clean_text(one.source), pattern=os.fsencode(one.pattern)
                )
            else:
                stream = open_streams(self._fleet.by_path[path].header)[path]
            streams.append(
                replace(stream, cursor=b"", launch=info.launch, track=info.kind, turn=info.segment, rank=info.rank)
            )
        return streams

    def _extend(self, run: WatchedRun, group: Group, streams: list[StoredStream], absorbed: list[WatchedRun]) -> None:
        wanted, own = {stream.path: stream for stream in streams}, run.header.streams
        was_alone = len(own) == 1
        # Turns count on from those that the run has, which may not begin at 0.
        offsets = {one.track: one.turn - wanted[one.path].turn for one in own if one.path in wanted}
        kept = [
            replace(one, launch=new.launch, rank=new.rank) if (new := wanted.pop(one.path, None)) else one
            for one in own
        ]
        if wanted:
            log.info("logs_joined", run=run.name, sources=[stream.source for stream in wanted.values()])
            self._fleet.set_streams(run, kept + _with_turns_counted_on(run, list(wanted.values()), offsets))
        for other in absorbed:
            run.absorb(other)
        if group.name or (was_alone and len(group.launches[0].ranks) > 1):
            run.revise(name=self._names([(group, streams)], self._fleet.names() - {run.name})[0])

    def _part_with_forked_launch(self, run: WatchedRun) -> None:
        """An earlier launch that trains on was not resumed, but forked or begun anew. It needs its own verdict."""
        streams, infos = run.header.streams, (stream.info for stream in run.pipeline.state.streams)
        forked = (
            one for one, info in zip(streams, infos, strict=True) if info.rows_superseded >= _ROWS_THAT_SHOW_A_FORK
        )
        turn = next((one.turn for one in forked if not one.is_closed and one.track == streams[0].track), None)
        if turn is None:
            return
        leaving = {path: one for path, one in open_streams(run.header).items() if one.turn <= turn}
        staying = {path: one for path, one in open_streams(run.header).items() if one.turn > turn}
        if entry_for(*next((path, one.source) for path, one in leaving.items()), self._fleet.config):
            return
        name = run.name
        self._fleet.set_streams(run, [replace(one, is_closed=True) if one.turn <= turn else one for one in streams])
        first = min(staying.values(), key=lambda one: one.turn).turn
        group = Group.of([[launches_of(path for path, one in staying.items() if one.turn == first)[:1]]])
        run.revise(name=self._names([(group, list(staying.values()))], self._fleet.names())[0])
        afresh = [replace(one, cursor=b"") for one in leaving.values()]
        self._fleet.begin(name, afresh, is_backlog=True, is_settled=True)

    @staticmethod
    def _names(groups: list[tuple[Group, list[StoredStream]]], taken: Collection[str]) -> list[str]:
        streams = {os.fsdecode(stream.path): stream for _, its_streams in groups for stream in its_streams}
        shown = {path: PurePath(stream.source) for path, stream in streams.items()}
        kept_folders = {
            path: folders_below(os.fsdecode(one.pattern), one.source) + is_series(path) for path, one in streams.items()
        }
        return name_groups([group for group, _ in groups], shown, kept_folders, taken)


def _stage(run: WatchedRun) -> int:
    life = run.life
    has_begun = life.records or (life.bar_step or 0) >= OPENING_RECORDS
    if has_begun and run.is_resting:
        return len(_STAGES)  # it has shown all that it will
    return bisect_right(_STAGES, life.records) if has_begun else 0


def _can_take(run: WatchedRun, group: Group) -> bool:
    """Whether the group is this run, with more logs beside or after its own."""
    own, first_turn = open_streams(run.header).keys(), next(iter(group.tracks.values()))[0]
    return own <= set(group.paths) and any(not own.isdisjoint(launch.ranks) for launch in first_turn)


def _with_turns_counted_on(run: WatchedRun, added: list[StoredStream], offsets: dict[str, int]) -> list[StoredStream]:
    """A copy that begins with the first attempt cannot be fitted in after a restart. It is kept, out of turn."""
    is_too_late = (
        run.life.attempt > 1 or run.header.lacks_history or run.pipeline.state.assembly.attempt.has_unseen_records
    )
    ignored = {one.track for one in run.header.streams if one.turn == _NEVER_IN_TURN}
    ignored |= {one.track for one in added if is_too_late and one.turn == 0 and one.track not in offsets}
    return [
        replace(one, turn=_NEVER_IN_TURN if one.track in ignored else one.turn + offsets.get(one.track, 0))
        for one in added
    ]


def _can_be_read_again(run: WatchedRun) -> bool:
    streams = open_streams(run.header)
    if any(map(is_series, streams)):
        return not run.header.is_retired
    in_current_files = sum(mark.offset for stream in streams.values() for mark in marks_of(stream.cursor)[-1:])
    return not run.header.is_retired and in_current_files >= run.life.bytes_read


def _gone(paths: list[str]) -> set[str]:
    return {path for path in paths if not os.path.lexists(path_of(path))}

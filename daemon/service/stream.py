"""A stream that the daemon follows. It turns each read into items, and stores them with the cursor that follows them.

It knows nothing of its run, so it goes on undisturbed when it is moved from one run to another.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats.console.custom import CustomFormat, meanings_of
from rollwatch.daemon.formats.files.catalogue import DATABASE_LAYOUTS
from rollwatch.daemon.runs.facts import FactFinder, FactsState, StreamFacts
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.launches import Log
from rollwatch.daemon.service.context import Context, Result, digest_of
from rollwatch.daemon.sources import past
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.database import DatabaseFollower
from rollwatch.daemon.sources.file import Follower
from rollwatch.daemon.sources.file_series import SeriesFollower
from rollwatch.daemon.sources.framing import Reading
from rollwatch.daemon.sources.pipes import JournalSource, StdinSource, stream_name
from rollwatch.daemon.sources.poller import FileSource, Followed
from rollwatch.daemon.sources.stream_id import STDIN, StreamId
from rollwatch.daemon.store import stream_log
from rollwatch.daemon.store.chunks import DAMAGE
from rollwatch.daemon.store.schema import StoredStream
from rollwatch.processors.assembly.batching import PIECE_VALUES, in_pieces, values_in
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.events import Arrival, Skipped

_PACKED_BYTES_AT_ONCE = 64 * 2**10  # of a log that is replayed; about as much work as a chunk of its file
_FIRST_CHUNK_BYTES, _SMALLEST_CHUNK_BYTES = 128 * 2**10, 32 * 2**10
_SECONDS_A_CHUNK = 0.05  # of parsing on the loop; the slowest formats take a hundred times as long as the quickest
_MOST_GATHERED_BYTES = 32 * 2**20


class CachedFacts(Struct):
    """The part of a `FactsState` that grouping needs."""

    facts: StreamFacts


class WatchedStream:
    def __init__(self, key: str, stored: StoredStream, facts: StreamFacts | None, context: Context) -> None:
        self.key, self.stored, self._context = key, stored, context
        self.id = StreamId(os.fsdecode(stored.path), stored.series, stored.part)
        # As they were when it was last read to its end. None until they have been worked out again.
        self.facts = facts if stored.reads else StreamFacts()
        self.is_behind = True
        self.behind_bytes = 0
        self.error: str | None = None
        self.has_been_opened = self.is_live = self.is_parsing = False
        self.is_pause_due = False  # its parser holds too much to give it up on the loop, so the next read will
        self._formats: list[CustomFormat] = []
        self._source: FileSource | StdinSource | JournalSource | None = None
        self._ingest: Ingest | None = None
        self._finder: FactFinder | None = None
        self._lock = asyncio.Lock()  # for whatever uses the source; two runs may ask for it around a regrouping
        self._fresh: list[list[Item]] = []  # the log's latest reads, until the run takes them
        self._affordable_bytes = _FIRST_CHUNK_BYTES
        self._is_dirty = False
        self._cached_parser = ""  # its digest

    @property
    def log(self) -> Log:
        return Log(self.id, self.stored.source, self.facts or StreamFacts())

    @property
    def follower(self) -> Followed | None:
        return self.source.follower if isinstance(self.source, FileSource) else None

    @property
    def source(self) -> FileSource | StdinSource | JournalSource:
        if self._source is None:
            path, cursor, poller = self.id.path, self.stored.cursor, self._context.poller
            if stream_name(path):
                self._source = StdinSource(poller.pool) if path == STDIN else JournalSource(path, cursor)
            elif self.id.run_id is not None:
                self._source = FileSource(DatabaseFollower(self.id, DATABASE_LAYOUTS, cursor), poller)
            else:
                follower = SeriesFollower(self.id, cursor) if self.id.series else Follower(path, cursor)
                self._source = FileSource(follower, poller)
        return self._source

    def use_formats(self, formats: list[CustomFormat]) -> None:
        """Parse with these from now on, and ask to be read again if the log was parsed with others."""
        self._formats, digest = formats, digest_of(formats) if formats else ""
        if digest != self.stored.formats:
            self._ingest = self._ingest and self._ingest_for(self._ingest.state)
            self._finder = self._finder and self._finder_for(self._finder.state)
            self.revise(formats=digest, wants_rereading=bool(self.stored.size_bytes))

    def revise(self, **changes: object) -> None:
        for name, value in changes.items():
            setattr(self.stored, name, value)
        self._is_dirty = True
        self._context.store.stage_later(self.key, self._stage)

    async def restore_facts(self) -> None:
        """Work the facts out again from the log, if their cache is void."""
        async with self._lock:
            if self.facts is None:
                finder, number = self._finder_for(FactsState()), 0
                while number < self.stored.reads:
                    items, number = await self.stored_items(number)
                    async with self._context.scheduler.turn():
                        finder.add(items, self.stored.written_at)
                self._finder, self.facts = finder, finder.state.facts
                self.revise()

    async def read(self, *, is_delayed: bool = False) -> None:
        """Read once, and add what that gives to the log. What is `delayed` may have happened long before."""
        async with self._lock:
            if self.stored.unparsed:
                await self._take_unparsed()
                return
            most_bytes = min(self._context.scheduler.chunk_bytes(), self._affordable_bytes)
            reading, reads_before = await self.source.read(most_bytes), self.stored.reads
            has_arrived, now = bool(reading.size_bytes or reading.block), time.time()
            is_pause_due, self.is_pause_due = self.is_pause_due, False
            self.is_live = not (self.is_behind or is_delayed)
            if has_arrived or reading.unfinished or reading.lines_cut or reading.ended:
                arrived_at = now if self.is_live else min(max(reading.written_at or now, self.stored.arrived_at), now)
                arrival = Arrival(arrived_at, reading.size_bytes, self.is_live) if has_arrived else None
                reading = await self._take(reading, arrival, may_read_on=True)
            elif is_pause_due and self._ingest is not None:
                ingest = self._lend_ingest()
                await self._add_from_a_thread(ingest, partial(ingest.pause, may_go_on=True))
                self.revise(is_paused=True)
            elif reading.cursor not in (b"", self.stored.cursor):
                self.revise(cursor=reading.cursor)
            self.has_been_opened |= reading.written_at is not None
            self.behind_bytes, self.error = reading.behind_bytes, reading.error
            self.is_behind = bool(reading.behind_bytes) or not self.has_fresh_items_from(reads_before)
            if self._finder is not None and not self.is_behind:
                self.facts = self._finder.state.facts

    def pause(self) -> None:
        """Note that the stream has stopped growing for now, so that its parser gives up what it held back."""
        if self.stored.is_paused or not self.stored.size_bytes or self._lock.locked():
            return
        self._ingest = self._ingest or self._cached_ingest()
        if self._ingest is not None and self._ingest.holds_much:
            self.is_pause_due = self.is_behind = True
        elif self._ingest is not None:
            self.revise(is_paused=True)
            self.append(self._ingest.pause(may_go_on=True))

    def append(self, items: list[Item]) -> None:
        """Add one read to the log."""
        if not items:
            return
        if self.facts is not None:
            self._finder = self._finder or self._cached_finder()
            self._find_facts(self._finder, items, self.stored.written_at)
            self.facts = self.facts if self.is_behind else self._finder.state.facts
        self._add_read(stream_log.pack(items))
        self._fresh.append(items)

    def has_fresh_items_from(self, number: int) -> bool:
        return self.stored.reads - len(self._fresh) <= number

    def take_fresh_items(self, number: int) -> list[Item]:
        """Return the items of the reads from this number on, which must still be in memory."""
        reads, self._fresh = self._fresh[len(self._fresh) - self.stored.reads + number :], []
        return reads[0] if len(reads) == 1 else [item for items in reads for item in items]

    async def stored_items(self, number: int) -> tuple[list[Item], int]:
        """Return the items of some reads from this number on, and the number of the next."""
        length, items = self.stored.reads, list[Item]()
        bodies = await self._context.store.reads(self.key, number, _PACKED_BYTES_AT_ONCE)
        values = 0
        for its_number, body in bodies.items():
            if values >= PIECE_VALUES:
                return items, its_number
            try:
                items += (read := stream_log.unpack(body))
                values += sum(map(values_in, read))
            except DAMAGE:
                items.append(Skipped("damaged"))
                self.revise(wants_rereading=True)
        return items, max(bodies, default=length - 1) + 1

    async def bytes_still_there(self) -> int | None:
        if self.id.run_id is not None and (follower := self.follower):
            return self.stored.size_bytes if await self._context.in_thread(follower.has_file) else None
        cursor = next((one.cursor for one in reversed(self.stored.unparsed) if one.cursor), self.stored.cursor)
        return await self._context.in_thread(partial(past.bytes_still_there, self.id, cursor))

    async def start_over(self) -> None:
        """Forget the log, and read the files again from their first byte."""
        async with self._lock:
            await self.close()
            self.drop_log()
            self._ingest = self._ingest_for(IngestState.of(self.id, self.stored.source))
            self.revise(cursor=b"", unparsed=[])

    def drop_log(self) -> None:
        self._context.store.remove_log(self.key)
        self._finder, self._fresh = self._finder_for(FactsState()), []
        self.revise(reads=0, size_bytes=0, wants_rereading=False)

    async def move(self, to: StreamId, source: str, pattern: str) -> None:
        """Follow the same files under another path."""
        async with self._lock:
            await self.close()
            self.id = to
            self.revise(path=os.fsencode(to.path), source=source, pattern=os.fsencode(pattern))

    def evict(self) -> None:
        """Give up the working state, which comes back from its cache if the stream says more."""
        if not self._lock.locked():
            self._stage()
            self._ingest = self._finder = None

    async def close(self) -> None:
        source, self._source, self.is_behind = self._source, None, True
        if source is not None:
            await source.close()

    async def _take(self, reading: Reading, arrival: Arrival | None, *, may_read_on: bool = False) -> Reading:
        """Parse a reading and log its items. Return it, with what was read on after it."""
        self._ingest = ingest = self._ingest or self._cached_ingest() or await self._restored_ingest()
        if ingest.may_take_long(reading):
            ingest = self._lend_ingest()
            items, reading = await self._gather(ingest, reading, arrival, may_read_on=may_read_on)
            await self._add_from_a_thread(ingest, lambda: items, reading.written_at)
            self._move_past(reading, arrival)
        else:
            async with self._context.scheduler.turn():
                began = time.thread_time()
                items = ingest.take(reading, arrival)
                self._move_past(reading, arrival)
                self.append(items)
                self._note_cost(reading.size_bytes, time.thread_time() - began)
        if ingest.has_misread:
            ingest.state.has_guessed = False
            self.revise(wants_rereading=True)
        return reading

    def _note_cost(self, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _SMALLEST_CHUNK_BYTES and seconds:
            self._affordable_bytes = max(int(size_bytes * _SECONDS_A_CHUNK / seconds), _SMALLEST_CHUNK_BYTES)

    def _move_past(self, reading: Reading, arrival: Arrival | None) -> None:
        stored = self.stored
        self.revise(
            cursor=reading.cursor or stored.cursor,
            size_bytes=stored.size_bytes + reading.size_bytes,
            written_at=reading.written_at or stored.written_at,
            arrived_at=max(stored.arrived_at, arrival.time if arrival else 0.0),
            is_paused=stored.is_paused and arrival is None,
        )

    def _lend_ingest(self) -> Ingest:
        """Give the parser up to a thread. Until it is back, a commit or a crash finds all as it is now."""
        assert self._ingest is not None
        self._stage()
        ingest, self._ingest = self._ingest, None
        return ingest

    async def _gather(
        self, ingest: Ingest, reading: Reading, arrival: Arrival | None, *, may_read_on: bool
    ) -> tuple[list[Item], Reading]:
        """Parse in a thread, and read on while the parser holds much, since each cache would have to mask it all."""
        items, total = list[Item](), reading
        while True:
            items += await self._in_a_thread(partial(ingest.take, reading, arrival))
            has_more = may_read_on and reading.behind_bytes and total.size_bytes < _MOST_GATHERED_BYTES
            if not (has_more and ingest.holds_much):
                return items, total
            reading = await self.source.read(self._context.scheduler.chunk_bytes())
            arrival = arrival and replace(arrival, size_bytes=reading.size_bytes)
            written_at = reading.written_at or total.written_at
            total = replace(reading, size_bytes=total.size_bytes + reading.size_bytes, written_at=written_at)

    async def _add_from_a_thread(
        self, ingest: Ingest, parse: Callable[[], list[Item]], written_at: float | None = None
    ) -> None:
        """Do what `append` does, and take the parser back. The run fetches many items from the log, piece by piece."""
        finder = None if self.facts is None else self._cached_finder()

        def work() -> tuple[list[list[Item]], list[bytes], str, object]:
            pieces = list(in_pieces(parse()))
            if finder is not None:
                for piece in pieces:
                    self._find_facts(finder, piece, written_at or self.stored.written_at)
            return pieces, list(map(stream_log.pack, pieces)), digest_of(ingest.state), ingest.state.masked()

        pieces, bodies, self._cached_parser, masked = await self._in_a_thread(work)
        self._context.store.put_cache("parser", self.key, masked)
        self._ingest, self._finder = ingest, finder
        if ingest.formats != self._formats:  # a reload came meanwhile
            self._ingest, self.stored.wants_rereading = self._ingest_for(ingest.state), True
        self._fresh = [] if pieces[1:] else self._fresh + pieces
        for body in bodies:
            self._add_read(body)

    async def _in_a_thread(self, work: Callable[[], Result]) -> Result:
        self.is_parsing = True
        try:
            async with self._context.scheduler.long_work:
                return await self._context.in_thread(work)
        finally:
            self.is_parsing = False

    def _add_read(self, body: bytes) -> None:
        stored = self.stored
        has_room = self._context.store.add_read(self.key, stored.reads, body)
        self.revise(reads=stored.reads + 1, wants_rereading=stored.wants_rereading or not has_room)

    def _find_facts(self, finder: FactFinder, items: list[Item], written_at: float) -> None:
        try:
            finder.add(items, written_at)
        except Exception as error:
            self._context.faults.record("processor", error, self.stored.source)

    async def _take_unparsed(self) -> None:
        old = self.stored.unparsed[0]
        block = Frames(*old.frames) if old.frames else old.lines
        reading = Reading(block, old.size_bytes, old.begins_file, cursor=old.cursor, lines_cut=old.lines_cut)
        await self._take(reading, None if old.time is None else Arrival(old.time, old.size_bytes, old.is_live))
        self.revise(unparsed=self.stored.unparsed[1:])
        await self.close()  # its cursor has moved

    def _cached_ingest(self) -> Ingest | None:
        state = self._context.store.cached("parser", self.key, IngestState) if self.stored.cursor else None
        return None if state is None else self._ingest_for(state)

    def _cached_finder(self) -> FactFinder:
        return self._finder_for(self._context.store.cached("facts", self.key, FactsState) or FactsState())

    async def _restored_ingest(self) -> Ingest:
        """Make a parser for a new stream, or for one whose cache is void."""
        stored, state = self.stored, IngestState.of(self.id, self.stored.source)
        if stored.cursor and (stored.size_bytes or stored.arrived_at):
            catching_up = Ingest(state, self._formats, lambda _: None)  # any bug was reported at the time
            with suppress(OSError):
                blocks = past.blocks_before(self.id, stored.cursor)
                await self._context.in_thread(partial(catching_up.skip, blocks, was_paused=stored.is_paused))
        return self._ingest_for(state)

    def _ingest_for(self, state: IngestState) -> Ingest:
        return Ingest(state, self._formats, partial(self._context.faults.record, "decoder", run=self.stored.source))

    def _finder_for(self, state: FactsState) -> FactFinder:
        return FactFinder(state, self.id, meanings_of(self._formats))

    def _stage(self) -> None:
        if not self._is_dirty:
            return
        store, self._is_dirty = self._context.store, False
        store.put("stream", self.key, self.stored)
        # Masking is slow, and most lines leave a parser as it was.
        if self._ingest is not None and (digest := digest_of(self._ingest.state)) != self._cached_parser:
            store.put_cache("parser", self.key, self._ingest.state.masked())
            self._cached_parser = digest
        if self._finder is not None:
            store.put_cache("facts", self.key, self._finder.state)
        if self.stored.is_paused:
            self._finder = None  # it is needed only when the stream says more

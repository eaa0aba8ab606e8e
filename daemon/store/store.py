"""Gathers changes on the event loop, and commits them together on a thread of its own."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, TypeVar

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import log
from rollwatch.daemon.store import cache
from rollwatch.daemon.store.cache import CacheKind
from rollwatch.daemon.store.chunks import DAMAGE, Chunk
from rollwatch.daemon.store.database import Changes, Database
from rollwatch.daemon.store.history import StoredHistory
from rollwatch.daemon.store.schema import SETTINGS, Kind
from rollwatch.processors.history.entries import History, Table

Value = TypeVar("Value")

MAX_UNSAVED_BYTES = 64 * 2**20  # of stream logs and histories, while commits fail
_UNSAVED_READS_AT_ONCE = 16
_PATIENCE_SECONDS = 1.0  # a disk that hangs slows a backlog, but does not stop it

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode  # unlike JSON and SQLite, msgpack keeps NaN


class Store:
    def __init__(self, database: Database) -> None:
        self.failure: str | None = None
        self.failures = 0
        self._database = database
        self._writer, self._reader = ThreadPoolExecutor(1, "store"), ThreadPoolExecutor(1, "history")
        self._committing = asyncio.Lock()
        self._staged, self._under_way = Changes(), Changes()
        self._writing: asyncio.Future[None] | None = None
        self._staged_bytes = 0
        self._stagers: dict[str, Callable[[], None]] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._stagers)

    def load(self, kind: Kind, shape: type[Value]) -> dict[str, Value]:
        """Return every document of a kind. It blocks, so it is for start-up."""
        return {key: decode(body, type=shape) for key, body in self._database.documents(kind)}

    def setting(self, name: str, default: Value) -> Value:
        body = self._database.document("setting", name)
        return default if body is None else decode(body, type=SETTINGS[name])

    def cached(self, kind: CacheKind, key: str, shape: type[Value]) -> Value | None:
        """Return a cache, unless it is void. It blocks, but only to read one row, and waits for no commit."""
        for changes in self._staged, self._under_way:
            if (kind, key) in changes.documents:
                return cache.unpack(changes.documents[kind, key], shape)
        return cache.unpack(self._database.document(kind, key), shape)

    def all_cached(self, kind: CacheKind, shape: type[Value]) -> dict[str, Value]:
        """Return every cache of a kind that is not void. It blocks, so it is for start-up."""
        values = ((key, cache.unpack(body, shape)) for key, body in self._database.documents(kind))
        return {key: value for key, value in values if value is not None}

    async def reads(self, stream: str, first: int, most_bytes: int) -> dict[int, bytes]:
        """Return some of a stream's packed reads from this number on, whether or not they have been committed."""
        async with self._committing:
            is_removed = stream in self._staged.logs_removed
            saved = (
                {} if is_removed else await _on(self._writer, lambda: self._database.reads(stream, first, most_bytes))
            )
        unsaved = (pair for pair in self._staged.reads.get(stream, {}).items() if pair[0] >= first)
        return saved or dict(islice(unsaved, _UNSAVED_READS_AT_ONCE))

    async def read_history(self, run: str, read: Callable[[History], Value]) -> Value:
        """Call `read`, off the event loop, on a history that holds all that the run has read so far."""
        await self.commit()
        unsaved, is_replaced = list(self._staged.chunks.get(run, ())), self._staged.histories_cut.get(run) == {}

        def read_now() -> Value:
            with self._database.reading() as connection:
                return read(StoredHistory(connection, "" if is_replaced else run, unsaved))

        try:
            return await _on(self._reader, read_now)
        except DAMAGE as error:
            raise self._database.refusal(f"a run's history cannot be read: {error}") from error

    def put(self, kind: Kind, key: str, value: Any) -> None:
        """Stage a document, or with None its removal."""
        self._staged.documents[kind, key] = None if value is None else encode(value)

    def put_cache(self, kind: CacheKind, key: str, value: Any) -> None:
        self._staged.documents[kind, key] = None if value is None else cache.pack(value)

    def add_read(self, stream: str, number: int, body: bytes) -> bool:
        """Stage the next read of a stream's log. False if there is no room for it."""
        if has_room := self._make_room(len(body)):
            self._staged.reads.setdefault(stream, {})[number] = body
        return has_room

    def add_history(self, run: str, chunks: list[Chunk]) -> bool:
        """Stage rows of a run's history. False if there is no room for them."""
        if has_room := self._make_room(sum(chunk.size_bytes for chunk in chunks)):
            self._staged.chunks.setdefault(run, []).extend(chunks)
        return has_room

    def remove_log(self, stream: str) -> None:
        self._staged.remove_log(stream)

    def cut_history(self, run: str, rows: Mapping[Table, int]) -> None:
        self._staged.cut_history(run, dict(rows))

    def remove(self, kind: Literal["run", "stream"], key: str) -> None:
        """Stage the removal of a run or a stream, with all that belongs to it."""
        self._stagers.pop(key, None)
        self.put(kind, key, None)
        for its_cache in cache.KINDS_OF[kind]:
            self.put_cache(its_cache, key, None)
        if kind == "run":
            self.cut_history(key, {})
        else:
            self.remove_log(key)

    def stage_later(self, key: str, stage: Callable[[], None]) -> None:
        """Have the very next commit stage a stream or a run, so that it is saved with the letters that it caused."""
        self._stagers[key] = stage

    async def commit(self) -> None:
        """What fails to commit stays staged. Cursors are in the same transaction, so none gets ahead of its data."""
        await asyncio.shield(self._commit())

    async def give_way(self) -> None:
        """Let the commit under way end. Its thread is starved by a busy loop, while unsaved rows pile up behind it."""
        if self._writing is not None:
            await asyncio.wait([self._writing], timeout=_PATIENCE_SECONDS)

    async def restore_if_deleted(self) -> bool:
        """Write the file out again from our open copy if a cleaner has removed it. True if we did."""
        async with self._committing:
            try:
                if await _on(self._writer, self._database.restore_if_deleted):
                    log.warning("state_restored", path=str(self._database.path), note="it had been deleted")
                    self.failure = None
                    return True
            except (sqlite3.Error, OSError, UserError) as error:
                self._note_failure(f"the state file was deleted, and cannot be written again: {error}")
            return False

    async def give_back_space(self) -> None:
        async with self._committing:
            with suppress(sqlite3.OperationalError):  # a reader is in the way, or the disk is full; it is tried again
                await _on(self._writer, self._database.give_back_space)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._database.close()

    async def _commit(self) -> None:
        async with self._committing:
            while self._stagers:
                self._stagers.popitem()[1]()
            changes, self._staged = self._staged, Changes()
            if not changes:
                return
            try:
                self._under_way, self._writing = changes, _on(self._writer, lambda: self._database.commit(changes))
                await self._writing
            except sqlite3.Error as error:
                changes.extend(self._staged)
                self._staged = changes
                self._note_failure(str(error))
            else:
                if self.failure is not None:
                    log.info("commit_recovered")
                self.failure, self._staged_bytes = None, 0
            finally:
                self._under_way, self._writing = Changes(), None

    def _make_room(self, size_bytes: int) -> bool:
        """Count these bytes as staged. False if the disk has been full for so long that memory has no room either."""
        if has_room := not self.failure or self._staged_bytes <= MAX_UNSAVED_BYTES:
            self._staged_bytes += size_bytes
        return has_room

    def _note_failure(self, error: str) -> None:
        if self.failure is None:
            log.error("commit_failed", path=str(self._database.path), error=error, remedy="free some disk space")
        self.failure, self.failures = error, self.failures + 1


def _on(thread: ThreadPoolExecutor, call: Callable[[], Value]) -> "asyncio.Future[Value]":
    return asyncio.get_running_loop().run_in_executor(thread, call)

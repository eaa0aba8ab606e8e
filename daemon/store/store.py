"""Gathers changes on the event loop, and commits them together on a thread of its own."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import log
from rollwatch.daemon.store.chunks import DAMAGE, Chunk
from rollwatch.daemon.store.database import Changes, Database, peek
from rollwatch.daemon.store.history import StoredHistory
from rollwatch.daemon.store.schema import SETTINGS, JournalPart, Kind, StoredRun
from rollwatch.processors.history.entries import History

Value = TypeVar("Value")

MAX_UNSAVED_HISTORY_BYTES = 64 * 2**20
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
        self._staged_history_bytes = 0
        self._stagers: dict[str, Callable[[], None]] = {}

    def load(self, kind: Kind, shape: type[Value]) -> dict[str, Value]:
        """Every document of a kind. For start-up only, since it blocks."""
        return {key: decode(body, type=shape) for key, body in self._database.documents(kind)}

    def setting(self, name: str, default: Value) -> Value:
        body = dict(self._database.documents("setting")).get(name)
        return default if body is None else decode(body, type=SETTINGS[name])

    async def load_run(self, key: str) -> tuple[StoredRun, list[list[JournalPart]]]:
        await self.commit()
        staged, entries = self._staged.documents.get(("run", key)), list(self._staged.entries.get(key, ()))
        body, saved = (staged, []) if staged else await _on(self._writer, lambda: self._database.run(key))
        return decode(body, type=StoredRun), [decode(entry, type=list[JournalPart]) for entry in saved + entries]

    def peek_run(self, key: str) -> StoredRun:
        """The document of a run at rest. It blocks, but only to read one row, and waits for no commit."""
        body = self._staged.documents.get(("run", key)) or self._under_way.documents.get(("run", key))
        try:
            body = body or peek(self._database.path.parent, "run", key)
        except sqlite3.OperationalError:  # the file has been deleted, and only the writer still has it
            body = self._writer.submit(self._database.run, key).result()[0]
        return decode(body or b"", type=StoredRun)

    async def read_history(self, run: str, read: Callable[[History], Value]) -> Value:
        """Call `read`, off the event loop, on a history that holds all that the run has read so far."""
        await self.commit()
        unsaved, is_replaced = list(self._staged.chunks.get(run, ())), run in self._staged.histories_removed

        def read_now() -> Value:
            with self._database.reading() as connection:
                return read(StoredHistory(connection, "" if is_replaced else run, unsaved))

        try:
            return await _on(self._reader, read_now)
        except DAMAGE as error:
            raise self._database.refusal(f"a run's history cannot be read: {error}") from error

    def put(self, kind: Kind, key: str, value: Any) -> None:
        """Stage a document, or with None its removal."""
        self._staged.put(kind, key, None if value is None else encode(value))

    def append(self, run: str, entries: list[bytes]) -> None:
        self._staged.entries.setdefault(run, []).extend(entries)

    def add_history(self, run: str, chunks: list[Chunk]) -> bool:
        """False if the disk has been full for so long that there is no room for them in memory either."""
        if self.failure and self._staged_history_bytes > MAX_UNSAVED_HISTORY_BYTES:
            return False
        self._staged_history_bytes += sum(chunk.size_bytes for chunk in chunks)
        self._staged.chunks.setdefault(run, []).extend(chunks)
        return True

    def remove_history(self, run: str) -> None:
        self._staged.remove_history(run)

    def remove_run(self, run: str) -> None:
        self._stagers.pop(run, None)
        self.put("run", run, None)
        self.remove_history(run)

    def stage_later(self, run: str, stage: Callable[[], None]) -> None:
        """Have the very next commit stage a run, so that it is saved with the letters and jobs that its news made."""
        self._stagers[run] = stage

    async def commit(self) -> None:
        """What fails to commit stays staged. Cursors are in the same transaction, so none gets ahead of its data."""
        await asyncio.shield(self._commit())

    async def give_way(self) -> None:
        """Let the commit under way end. Its thread is starved by a busy loop, while unsaved rows pile up behind it."""
        if self._writing is not None:
            await asyncio.wait([self._writing], timeout=_PATIENCE_SECONDS)

    async def restore_if_deleted(self) -> bool:
        """A cleaner may remove the state folder. True if we have written the file out again, from our open copy."""
        async with self._committing:
            try:
                if await _on(self._writer, self._database.restore_if_deleted):
                    log.warning("state_restored", path=str(self._database.path), note="it had been deleted")
                    self.failure = None
                    return True
            except (sqlite3.Error, OSError, UserError) as error:
                self._note_failure(f"the state file was deleted, and cannot be written again: {error}")
            return False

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
                self.failure, self._staged_history_bytes = None, 0
            finally:
                self._under_way, self._writing = Changes(), None

    def _note_failure(self, error: str) -> None:
        if self.failure is None:
            log.error("commit_failed", path=str(self._database.path), error=error, remedy="free some disk space")
        self.failure, self.failures = error, self.failures + 1


def _on(thread: ThreadPoolExecutor, call: Callable[[], Value]) -> "asyncio.Future[Value]":
    return asyncio.get_running_loop().run_in_executor(thread, call)

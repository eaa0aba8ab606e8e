"""Gathers changes on the event loop, and commits them together on a thread of its own."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from rollwatch.daemon.logs import log
from rollwatch.daemon.store.database import Database, Kind

Value = TypeVar("Value")

encode = msgspec.msgpack.encode  # unlike JSON and SQLite, msgpack keeps NaN


class Store:
    def __init__(self, database: Database) -> None:
        self.failure: str | None = None
        self.failures = 0
        self._database = database
        self._thread = ThreadPoolExecutor(1, "store")
        self._committing = asyncio.Lock()
        self._documents: dict[tuple[Kind, str], bytes | None] = {}
        self._entries: dict[str, list[bytes]] = {}
        self._stagers: dict[str, Callable[[Store], None]] = {}

    def load(self, kind: Kind, shape: type[Value]) -> dict[str, Value]:
        """Every document of a kind. For start-up only, since it blocks."""
        return {key: self.decode(body, shape) for key, body in self._database.documents(kind)}

    def setting(self, name: str, shape: type[Value], default: Value) -> Value:
        body = dict(self._database.documents("setting")).get(name)
        return default if body is None else self.decode(body, shape)

    async def load_run(self, key: str) -> tuple[bytes, list[bytes]] | None:
        await self.commit()
        if ("run", key) in self._documents:
            staged = self._documents["run", key]
            return (staged, self._entries.get(key, [])) if staged else None
        return await self._on_thread(lambda: self._database.run(key))

    def decode(self, body: bytes, shape: type[Value]) -> Value:
        try:
            return msgspec.msgpack.decode(body, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._database.refusal(str(error)) from None

    def put(self, kind: Kind, key: str, value: Any) -> None:
        """Stage a document, or with None its removal."""
        self._documents[kind, key] = None if value is None else encode(value)
        if kind == "run":
            self._entries.pop(key, None)

    def append(self, run: str, entry: bytes) -> None:
        self._entries.setdefault(run, []).append(entry)

    def stage_later(self, run: str, stage: Callable[["Store"], None]) -> None:
        """Have the very next commit stage a run, so that it is saved with the letters and jobs that its news made."""
        self._stagers[run] = stage

    async def commit(self) -> None:
        """What fails to commit stays staged. Cursors are in the same transaction, so none gets ahead of its data."""
        async with self._committing:
            while self._stagers:
                self._stagers.popitem()[1](self)
            if self._documents or self._entries:
                await asyncio.shield(self._commit())

    def close(self) -> None:
        self._thread.shutdown()
        self._database.close()

    async def _commit(self) -> None:
        documents, entries = self._documents, self._entries
        self._documents, self._entries = {}, {}
        rows = [(run, entry) for run, staged in entries.items() for entry in staged]
        try:
            await self._on_thread(lambda: self._database.commit(documents, rows))
        except sqlite3.Error as error:
            for run, staged in entries.items():
                if ("run", run) not in self._documents:
                    self._entries[run] = staged + self._entries.get(run, [])
            self._documents = documents | self._documents
            if self.failure is None:
                log.error(
                    "commit_failed", path=str(self._database.path), error=str(error), remedy="free some disk space"
                )
            self.failure, self.failures = str(error), self.failures + 1
        else:
            if self.failure is not None:
                log.info("commit_recovered")
            self.failure = None

    async def _on_thread(self, call: Callable[[], Value]) -> Value:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

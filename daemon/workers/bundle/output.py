"""Files of the bundle as they are written: compressed if asked, hashed on the way, and synced."""

import gzip
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.manifest import Entry

BLOCK_BYTES = 1 << 20


class _HashedFile:
    def __init__(self, location: Path) -> None:
        self.file = location.open("xb", buffering=BLOCK_BYTES)
        self.digest = hashlib.sha256()
        self.size_bytes = 0

    def write(self, data: bytes, /) -> int:
        self.digest.update(data)
        self.size_bytes += len(data)
        return self.file.write(data)

    def flush(self) -> None:
        self.file.flush()


class Output:
    def __init__(self, staging: Path, path: str, *, compress: bool) -> None:
        self._path = path
        try:
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            self._hashed = _HashedFile(staging / path)
        except (FileExistsError, NotADirectoryError) as error:
            raise name_clash(path) from error
        # With no name and no time in the header, equal content gives equal bytes.
        self._gzip = gzip.GzipFile("", "wb", compresslevel=6, fileobj=self._hashed, mtime=0) if compress else None

    def write(self, data: bytes) -> None:
        (self._gzip or self._hashed).write(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        with self._hashed.file as file:
            if self._gzip:
                self._gzip.close()
            if kind is None:
                file.flush()
                os.fsync(file.fileno())

    def entry(self, rows: int | None = None, note: str = "", source_bytes: int = 0) -> Entry:
        """The manifest's line for this file, once it is closed."""
        return Entry(self._path, rows, self._hashed.size_bytes, self._hashed.digest.hexdigest(), note, source_bytes)


def name_clash(path: str) -> UserError:
    return UserError(f"two files of the bundle would both be named {path}; rename or `exclude` a source")


def hash_file(location: Path, advance: Callable[[int], None] = lambda _: None) -> str:
    digest = hashlib.sha256()
    with location.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()

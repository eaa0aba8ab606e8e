"""What the last build wrote and from what, so that the next can skip, replace and remove files safely.

It is published with the bundle, so it holds only relative paths, digests and the outputs' own times.
"""

from pathlib import Path
from typing import TypeVar

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.manifest import Entry, is_inside

LEDGER_VERSION = 1

Record = TypeVar("Record")


class Result(msgspec.Struct, frozen=True):
    """What became of one source file."""

    entries: list[Entry]
    withheld_rows: int = 0
    warnings: list[str] = []
    fingerprint: str = ""


class Written(msgspec.Struct, frozen=True):
    size_bytes: int | None
    sha256: str | None
    mtime_ns: int | None = None

    def looks_intact(self, file: Path) -> bool:
        try:
            status = file.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size_bytes, self.mtime_ns)


class Ledger(msgspec.Struct, frozen=True):
    version: int = LEDGER_VERSION
    results: dict[str, Result] = {}
    """By source path."""
    written: dict[str, Written] = {}
    """By path in the bundle."""


class Commit(msgspec.Struct, frozen=True):
    """The journal of a finished build whose files are not all in place yet."""

    version: int
    place: list[str]
    remove: list[str]


class _Versioned(msgspec.Struct):
    version: int


def read_ledger(file: Path) -> Ledger:
    ledger = _read(file, Ledger)
    _check_paths(file, list(ledger.written))
    return ledger


def read_commit(file: Path) -> Commit:
    commit = _read(file, Commit)
    _check_paths(file, commit.place + commit.remove)
    return commit


def _read(file: Path, kind: type[Record]) -> Record:
    data = file.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > LEDGER_VERSION:
            raise UserError(
                f"{file} has format version {version}, newer than this rollwatch's {LEDGER_VERSION}; "
                "upgrade rollwatch, or build into another folder"
            )
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise UserError(f"{file} is damaged ({error}); delete it and build again") from error


def _check_paths(file: Path, paths: list[str]) -> None:
    if not all(map(is_inside, paths)):
        raise UserError(f"{file} names a path outside the bundle; delete it and build again")

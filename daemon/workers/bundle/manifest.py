"""The files of a bundle as they are written and hashed, and MANIFEST.csv and TOTALS.csv, which list them."""

import csv
import gzip
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from types import TracebackType
from typing import Self

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.spec import Grouping

MANIFEST = "MANIFEST.csv"
TOTALS = "TOTALS.csv"
_MANIFEST_HEADER = ["path", "rows", "bytes", "sha256", "note"]
_TOTALS_HEADER = ["group", "files", "rows", "source_bytes", "bundle_bytes"]


class ManifestError(Exception):
    pass


class Entry(msgspec.Struct, frozen=True):
    path: str
    rows: int | None
    size_bytes: int | None
    sha256: str | None
    note: str = ""
    source_bytes: int = 0


class Totals(msgspec.Struct, frozen=True):
    files: int
    rows: int
    source_bytes: int
    bundle_bytes: int


def add_up(entries: Sequence[Entry]) -> Totals:
    return Totals(
        files=len(entries),
        rows=sum(entry.rows or 0 for entry in entries),
        source_bytes=sum(entry.source_bytes for entry in entries),
        bundle_bytes=sum(entry.size_bytes or 0 for entry in entries),
    )


def render_manifest(included: Sequence[Entry], absent: Sequence[Entry]) -> bytes:
    lines = [(entry.path, entry.rows, entry.size_bytes, entry.sha256, entry.note) for entry in (*included, *absent)]
    return _render([_MANIFEST_HEADER, *lines])


def render_totals(included: Sequence[Entry], grouping: Grouping) -> bytes:
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in included:
        folders = PurePosixPath(entry.path).parent.parts[grouping.skip :][: grouping.depth]
        groups["/".join(folders) or "."].append(entry)
    named = [*sorted(groups.items()), ("total", included)]
    return _render([_TOTALS_HEADER, *((name, *msgspec.structs.astuple(add_up(group))) for name, group in named)])


def _render(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_defuse(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    return text.getvalue().encode()


def _defuse(cell: str) -> str:
    """Put an apostrophe before a formula, so that a spreadsheet shows it. One that is already there is doubled."""
    is_live = cell.startswith(("'", "\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_live else cell


def is_inside(path: str) -> bool:
    """Whether a path read from a bundle, which may come from anyone, stays within that bundle."""
    return "\0" not in path and not {"", ".", ".."}.intersection(path.split("/"))


def read_included(bundle: Path) -> tuple[list[Entry], Totals]:
    """The files that the bundle should hold, and its totals.

    No column marks a line as absent. Those lines come last, and TOTALS.csv counts the ones before them.
    """
    lines, sums = _read(bundle / MANIFEST, _MANIFEST_HEADER), _read(bundle / TOTALS, _TOTALS_HEADER)
    try:
        *groups, total = [Totals(*map(int, line[1:])) for line in sums]
        included = [
            Entry(path.removeprefix("'"), int(rows) if rows else None, int(size), sha256, note.removeprefix("'"))
            for path, rows, size, sha256, note in lines[: total.files]
        ]
    except ValueError as error:
        raise ManifestError(f"{MANIFEST} and {TOTALS} disagree, or one of them is damaged") from error
    from_manifest = msgspec.structs.replace(add_up(included), source_bytes=total.source_bytes)
    from_groups = tuple(map(sum, zip(*map(msgspec.structs.astuple, groups), strict=True)))
    if from_manifest != total or from_groups != msgspec.structs.astuple(total):
        raise ManifestError(f"{MANIFEST} and {TOTALS} disagree on the number of files, rows or bytes")
    for entry in included:
        if not is_inside(entry.path):
            raise ManifestError(f"{MANIFEST} lists {entry.path!r}, which is outside the bundle")
    return included, total


def _read(file: Path, header: list[str]) -> list[list[str]]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            lines = [line for line in csv.reader(text) if line]
    except FileNotFoundError as error:
        raise ManifestError(f"{file.name} is missing") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise ManifestError(f"{file.name} is not UTF-8 CSV") from error
    if lines[:1] != [header] or any(len(line) != len(header) for line in lines):
        raise ManifestError(f"{file.name} does not have the columns {','.join(header)} on every line")
    return lines[1:]


def find_unlisted(bundle: Path, included: list[Entry]) -> list[str]:
    """Strays in the bundle's own folders. What stands beside those, such as a README or .git, is the user's."""
    listed = {entry.path for entry in included}
    folders = {bundle / path.partition("/")[0] for path in listed if "/" in path}
    files = (file for folder in folders if not folder.is_symlink() for file in folder.rglob("*") if not file.is_dir())
    return sorted({file.relative_to(bundle).as_posix() for file in files} - listed)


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

"""The output folder: its lock, its staging area, and the commit that moves a finished build into place."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.ledger import (
    LEDGER_VERSION,
    Commit,
    Ledger,
    Result,
    Written,
    read_commit,
    read_ledger,
)
from rollwatch.daemon.workers.bundle.manifest import (
    MANIFEST,
    TOTALS,
    Entry,
    ManifestError,
    Output,
    hash_file,
    read_included,
)
from rollwatch.daemon.workers.bundle.swap import change_atomically, discard_stand_in

STATE = ".rollwatch-bundle"
JOURNAL = f"{STATE}/commit.json"
_LEDGER = f"{STATE}/ledger.json"
_STAGING = f"{STATE}/staging"


class BundleFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / _STAGING
        self.ledger = _recall(path)

    def is_intact(self, path: str) -> bool:
        written = self.ledger.written.get(path)
        return written is not None and written.looks_intact(self.path / path) and not _obstacle_above(self.path, path)

    def holds(self, path: str, content: bytes) -> bool:
        return self.is_intact(path) and (self.path / path).read_bytes() == content

    def check_writable(self, paths: Iterable[str]) -> None:
        """Refuse to replace what no build wrote, or to write through a link."""
        for path in paths:
            if PurePosixPath(path).parts[0] == STATE:
                raise UserError(f"{path}: the name {STATE} is reserved; `exclude` it")
            file = self.path / path
            obstacle = _obstacle_above(self.path, path)
            if file.is_dir() or (os.path.lexists(file) and path not in self.ledger.written):
                obstacle = obstacle or file
            if obstacle:
                raise UserError(f"{obstacle} is in the way, and is no file of this bundle; move it, or change --out")

    def stage(self, path: str, content: bytes) -> Entry:
        with Output(self.staging, path, compress=False) as output:
            output.write(content)
        return output.entry()

    def commit(self, paths: list[str], staged: list[Entry], results: dict[str, Result]) -> tuple[list[str], list[str]]:
        """Make `paths` the bundle. Returns the stale files removed, and those kept because they were edited."""
        fresh = {
            entry.path: Written(entry.size_bytes, entry.sha256, (self.staging / entry.path).stat().st_mtime_ns)
            for entry in staged
        }
        self.check_writable(fresh)
        ledger = Ledger(results=results, written={path: fresh.get(path) or self.ledger.written[path] for path in paths})
        stale = [
            path
            for path in sorted(self.ledger.written.keys() - ledger.written.keys())
            if (self.path / path).is_file() and not _obstacle_above(self.path, path)
        ]
        edited = [path for path in stale if not _is_as_written(self.path / path, self.ledger.written[path])]
        remove = [path for path in stale if path not in edited]
        if fresh or ledger != self.ledger:
            place = [*sorted(fresh, key=lambda path: path == MANIFEST), _LEDGER]
            self.stage(_LEDGER, msgspec.json.encode(ledger))
            self.stage(JOURNAL, msgspec.json.encode(Commit(LEDGER_VERSION, place, remove)))
            _sync_folders(self.staging, place)
            (self.staging / JOURNAL).replace(self.path / JOURNAL)
            _sync_folders(self.path, [JOURNAL])
            _finish_commit(self.path)
        return remove, edited


@contextmanager
def open_folder(path: Path) -> Iterator[BundleFolder]:
    """Lock the folder, and finish or clear away whatever a killed build left."""
    if obstacle := _obstacle_above(path, f"{_STAGING}/"):
        raise UserError(f"{obstacle} should be a folder; move it, or change --out")
    (path / STATE).mkdir(parents=True, exist_ok=True)
    with (path / STATE / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"another build is writing to {path}; wait for it to end") from error
        discard_stand_in(path)
        if (path / JOURNAL).exists():
            _finish_commit(path)
        folder = BundleFolder(path)
        shutil.rmtree(folder.staging, ignore_errors=True)
        folder.staging.mkdir()
        try:
            yield folder
        finally:
            if not (path / JOURNAL).exists():  # An unfinished commit still needs its staged files.
                shutil.rmtree(folder.staging, ignore_errors=True)


def _recall(bundle: Path) -> Ledger:
    """The ledger; or, for a bundle that came without one, what its manifest shows to be its own."""
    if (bundle / _LEDGER).exists():
        return read_ledger(bundle / _LEDGER)
    try:
        included, _ = read_included(bundle)
    except ManifestError:
        return Ledger()
    listed = {entry.path: Written(entry.size_bytes, entry.sha256) for entry in included}
    return Ledger(written={**listed, MANIFEST: Written(None, None), TOTALS: Written(None, None)})


def _is_as_written(file: Path, written: Written) -> bool:
    return written.looks_intact(file) or (not file.is_symlink() and hash_file(file) == written.sha256)


def _obstacle_above(bundle: Path, path: str) -> Path | None:
    """A link or a file where the path needs a folder."""
    folder = bundle
    for name in path.split("/")[:-1]:
        folder /= name
        if folder.is_symlink() or folder.is_file():
            return folder
    return None


def _finish_commit(bundle: Path) -> None:
    if (bundle / MANIFEST).exists():
        change_atomically(bundle, _carry_out_journal)
    else:  # There is no previous bundle to keep whole.
        _carry_out_journal(bundle)


def _carry_out_journal(bundle: Path) -> None:
    """Move the files into place, repeatably. The manifest goes first and returns last, so it vouches for no mixture."""
    commit = read_commit(bundle / JOURNAL)
    staging = bundle / _STAGING
    for path in commit.place + commit.remove:
        if obstacle := _obstacle_above(bundle, path):
            raise UserError(f"{obstacle} should be a folder; move it and build again")
    if (staging / MANIFEST).exists():
        (bundle / MANIFEST).unlink(missing_ok=True)
    for path in commit.remove:
        (bundle / path).unlink(missing_ok=True)
        with suppress(OSError):  # Ends at the first folder that still holds something.
            for parent in PurePosixPath(path).parents[:-1]:
                (bundle / parent).rmdir()
    for path in commit.place:
        if (staging / path).exists():
            (bundle / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).replace(bundle / path)
    _sync_folders(bundle, commit.place)
    (bundle / JOURNAL).unlink()


def _sync_folders(top: Path, paths: Iterable[str]) -> None:
    for folder in {parent for path in paths for parent in PurePosixPath(path).parents}:
        descriptor = os.open(top / folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

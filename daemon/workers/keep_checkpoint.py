"""Copies a checkpoint before its trainer deletes it. It is a script with no imports of ours, so that it starts at once.

Every file is opened before any is copied, since an open file outlives its deletion. The trainer's files are only read.
"""

import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

MARK = ".rollwatch-kept"  # so that the copy is not taken for a run
KEPT = "kept "
_BLOCK_BYTES = 8 * 2**20
_UNSYNCED_BYTES = 256 * 2**20  # any more would crowd the trainer's own writes, and hide the room that it takes
_SPARE_BYTES = 64 * 2**20
_QUIET_SECONDS = 2.0  # a file that has stood still for less may be part of a save that is under way


def keep(checkpoint: Path, out: Path, job: str, *, files_seen: int = 0, seen_ns: int = 0) -> Path:
    """Copy a folder or a file into `out`. So many of its files must date from no later than when it was chosen."""
    kept, draft = out / checkpoint.name, draft_of(out, job)
    if checkpoint.resolve() in (kept.resolve(), out.resolve(), *out.resolve().parents):
        raise OSError(f"{out} is the checkpoint's own folder; choose another `out`")
    with ExitStack() as stack:
        files = {path: stack.enter_context(path.open("rb")) for path in _files_of(checkpoint)}
        before = _versions(files)
        if not files or sum(modified <= seen_ns for _, modified in before) < files_seen:
            raise OSError(f"{checkpoint} is gone, or has been written again")
        out.mkdir(parents=True, exist_ok=True)
        room = _Room(out, sum(size for size, _ in before), checkpoint)
        draft.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        modes = {folder: folder.stat().st_mode for path in files for folder in _folders(path, checkpoint)}
        for path, file in files.items():
            _copy(file, draft / path.relative_to(checkpoint.parent), room)
        time.sleep(
            min(max(max(modified for _, modified in before) / 1e9 + _QUIET_SECONDS - time.time(), 0), _QUIET_SECONDS)
        )
        if _versions(files) != before or _has_new_files(checkpoint, files):
            raise OSError(f"{checkpoint} was written to while it was being copied")
        for folder, mode in modes.items():  # the copy is as private as the original
            (draft / folder.relative_to(checkpoint.parent)).chmod(mode | 0o700)
        (out / MARK).touch()
        return (draft / checkpoint.name).rename(_unused(kept))


def draft_of(out: Path, job: str) -> Path:
    return out / f".{job}.partial"


class _Room:
    """Sees to it that a copy leaves the trainer room for its next save, whoever else is filling the disk."""

    def __init__(self, out: Path, size_bytes: int, checkpoint: Path) -> None:
        is_trainers_disk = out.stat().st_dev == checkpoint.stat().st_dev
        self._out, self._to_copy, self._reserve = out, size_bytes, _SPARE_BYTES + size_bytes * is_trainers_disk
        self.take(0)

    def take(self, size_bytes: int) -> None:
        if (free := shutil.disk_usage(self._out).free) < self._to_copy + self._reserve:
            raise OSError(
                f"{self._out} has {free / 1e6:,.0f} MB free; the copy needs {self._to_copy / 1e6:,.0f} MB, "
                f"and must leave {self._reserve / 1e6:,.0f} MB for the trainer"
            )
        self._to_copy -= size_bytes


def _copy(file: BinaryIO, path: Path, room: _Room) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        os.fchmod(copy.fileno(), os.fstat(file.fileno()).st_mode & 0o777)
        while block := file.read(_BLOCK_BYTES):
            room.take(len(block))
            copy.write(block)
            if copy.tell() % _UNSYNCED_BYTES == 0:
                os.fsync(copy.fileno())
        copy.flush()
        os.fsync(copy.fileno())


def _files_of(checkpoint: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    if checkpoint.is_file():
        return [checkpoint]
    paths = (
        Path(top, name) for top, _, names in os.walk(checkpoint, onerror=refuse, followlinks=True) for name in names
    )
    return sorted(path for path in paths if path.is_file() or not path.exists())  # opening a pipe would wait


def _folders(path: Path, checkpoint: Path) -> list[Path]:
    return [folder for folder in path.parents if folder.is_relative_to(checkpoint)]


def _versions(files: Mapping[Path, BinaryIO]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in (os.fstat(file.fileno()) for file in files.values())]


def _has_new_files(checkpoint: Path, files: Mapping[Path, BinaryIO]) -> bool:
    """Whether the checkpoint has grown. The trainer may well have deleted it by now, which is why it is being kept."""
    with suppress(FileNotFoundError):
        return not files.keys() >= set(_files_of(checkpoint))
    return False


def _unused(path: Path) -> Path:
    """What was kept from an earlier attempt, at the same step, stays."""
    number = 1
    while (candidate := path if number == 1 else path.with_name(f"{path.name}.{number}")).exists():
        number += 1
    return candidate


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    source, target, job_id, count, modified_ns = sys.argv[1:]
    try:
        place = keep(Path(source), Path(target).absolute(), job_id, files_seen=int(count), seen_ns=int(modified_ns))
        print(f"{KEPT}{place}")
    except OSError as error:
        sys.exit(f"not kept: {error}")

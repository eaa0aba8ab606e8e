"""Makes many renames in a folder look like one.

A copy of the folder is made from hard links and changed first. It takes the folder's name in one atomic exchange,
stands in while the real folder is changed, and is exchanged back. So the name always leads to a whole bundle, with
the user's own files in it, and the folder keeps its identity, owner and permissions.

After a kill, whichever copy has the stand-in's name is redundant.
"""

import ctypes
import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def change_atomically(folder: Path, change: Callable[[Path], None]) -> None:
    """Where no copy can stand in (NFS, a mount point, a read-only parent), the change is made in plain view."""
    stand_in = _stand_in(folder)
    try:
        shutil.copytree(folder, stand_in, symlinks=True, copy_function=os.link)
        change(stand_in)
        linked = _files(stand_in)
        _exchange(folder, stand_in)
    except OSError:
        discard_stand_in(folder)
        change(folder)
        return
    change(stand_in)
    _exchange(folder, stand_in)
    _rescue(_files(stand_in) - linked, stand_in, folder)
    discard_stand_in(folder)


def discard_stand_in(folder: Path) -> None:
    shutil.rmtree(_stand_in(folder), ignore_errors=True)


def _stand_in(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.rollwatch-twin")


def _exchange(first: Path, second: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        raise OSError(errno.ENOSYS, "this system cannot exchange folders")
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(first))


def _files(stand_in: Path) -> set[tuple[Path, int]]:
    """Return the files with their inodes, since an editor saves by putting a new file under the old name."""
    return {(file, file.lstat().st_ino) for file in stand_in.rglob("*") if file.is_symlink() or not file.is_dir()}


def _rescue(newcomers: set[tuple[Path, int]], stand_in: Path, folder: Path) -> None:
    """Bring over what someone else saved while the copy stood in."""
    for file, _ in newcomers:
        home = folder / file.relative_to(stand_in)
        home.parent.mkdir(parents=True, exist_ok=True)
        file.replace(home)

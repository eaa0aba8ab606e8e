"""Finds the logs that a file, a folder or a glob stands for."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from rollwatch.daemon.sources.wandb_address import WandbAddress, is_wandb

LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".jsonl", "trainer_state.json")
MAX_DEPTH = 6
# These hold copies of logs that we already read.
_SKIPPED_FOLDER = re.compile(r"\..*|wandb|checkpoint-\d+|global_step_?\d+|node_modules|site-packages|__pycache__")
_NOT_A_LOG = re.compile(r"(?:requirements.*|merges|vocab|LICENSE|README|latest_checkpointed_iteration)\.txt")
_ROTATED = re.compile(r".*(?:\.(?:log|out|err|txt|jsonl)[.-]\d[\d_-]*|\.gz|\.zst|\.xz|\.bz2)")


def absolute(pattern: str) -> str:
    """The same source, whatever the working folder is later."""
    if is_wandb(pattern):
        return str(WandbAddress.of(pattern))
    pattern = os.path.expanduser(pattern)
    if os.path.isabs(pattern):
        return os.path.normpath(pattern)
    is_glob = glob.has_magic(pattern) and not os.path.lexists(pattern)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()) if is_glob else os.getcwd(), pattern))


def find_logs(pattern: str, *, archives: bool = False) -> Iterator[str]:
    """A path that exists is taken as it is, even if it holds a bracket or a star."""
    if _is_there(pattern):
        matches = [pattern]
    else:
        matches = [match for match in glob.iglob(pattern, recursive=True) if archives or not _ROTATED.fullmatch(match)]
    for match in matches:
        if os.path.isdir(match):
            yield from _walk(os.path.normpath(match), MAX_DEPTH, ".gz" if archives else "")
        elif match == pattern or os.path.isfile(match):
            yield os.path.normpath(match)


def is_matched(pattern: str, paths: Iterable[str]) -> bool:
    """Whether a file, a folder or a glob stands for any of these paths."""
    wanted = absolute(pattern)
    parts = (re.escape(part).replace(r"\*", "[^/]*").replace(r"\?", "[^/]") for part in wanted.split("**/"))
    as_glob = "(?:.*/)?".join(parts)
    is_literal = "[" not in wanted
    return any(
        path == wanted
        or path.startswith(f"{wanted}/")
        or bool(re.fullmatch(f"{as_glob}(?:/.*)?", path, re.DOTALL) if is_literal else fnmatchcase(path, wanted))
        for path in map(os.path.abspath, paths)
    )


def link_depth(source: str, real_path: str) -> int:
    """How near the end of a path a link lies. Of a file and a link to it, the file's own name is the one that lasts."""
    given, real = Path(source).absolute().parts, Path(real_path).parts
    shared_end = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(given), reversed(real), strict=False))
    return len(real) - len(list(shared_end))


def why_unusable(pattern: str) -> str | None:
    """Why a source can plainly not be read. One that does not exist yet is fine."""
    path = Path(pattern)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    except OSError as error:
        return error.strerror
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        return "it is not a regular file or a folder; for a pipe, use `-`"
    if path.suffix == ".gz":
        return "a gzip file cannot be followed; use `rollwatch report`"
    return None if os.access(path, os.R_OK) else "Permission denied"


def _is_there(path: str) -> bool:
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    except OSError:
        return not glob.has_magic(path)  # it becomes a run, so that `unreadable` can say what is wrong
    return True


def _walk(folder: str, depth: int, packing: str) -> Iterator[str]:
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError:
        if depth == MAX_DEPTH:
            raise
        return
    for entry in entries:
        if entry.name.removesuffix(packing).endswith(LOG_SUFFIXES) and (
            os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
        ):
            if not entry.name.startswith(".") and not _NOT_A_LOG.fullmatch(entry.name):
                yield entry.path
        elif depth and entry.is_dir(follow_symlinks=False) and not _SKIPPED_FOLDER.fullmatch(entry.name):
            yield from _walk(entry.path, depth - 1, packing)

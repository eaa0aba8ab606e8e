"""Finds the logs that a file, a folder or a glob stands for."""

import glob
import heapq
import os
import re
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path

from rollwatch.daemon.sources.wandb_address import WandbAddress, is_wandb
from rollwatch.processors import lazy

_MAY_BE_A_LOG = lazy.pattern(
    r".*(?:\.(?:log|out|err|txt|jsonl?|csv|tsv|ipynb|wandb|swanlab|db|[oe]\d+)|tfevents.*)"
    r"|completions_\d+\.parquet|mlflow.*\.sqlite3?"
)
MAX_DEPTH = 6
_MOST_ENTRIES = 2000
_DEPTH_OF_A_TABLE = 5  # below a `wandb` folder
KEPT_MARK = ".rollwatch-kept"
_SKIPPED_FOLDER = lazy.pattern(r"\..*|global_step_?\d+|kept|node_modules|site-packages|__pycache__")
# All else in these folders is a copy of what we read, or the model's own files.
_WANTED_IN = {
    "wandb": re.compile(r".*\.(?:wandb|table\.json)"),
    "swanlog": re.compile(r".*\.swanlab"),
    "checkpoint-": re.compile(r"trainer_state\.json"),
}
_OF_ONE_PURPOSE = lazy.pattern(r"wandb$|swanlog$|checkpoint-(?=\d+$)")
_NOT_A_LOG = lazy.pattern(
    r"(?:requirements.*|merges|vocab|LICENSE|README|latest_checkpointed_iteration)\.txt"
    r"|(?:(?:.*[_-])?config|tokenizer|vocab|special_tokens_map|added_tokens|.*\.index|package(?:-lock)?)\.json"
)
_ROTATED = lazy.pattern(r".*(?:\.(?:log|out|err|txt|jsonl)[.-]\d[\d_-]*|\.gz|\.zst|\.xz|\.bz2)")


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
    """Yield a source's logs. A path that exists is taken as it is, even if it holds a bracket or a star."""
    if _is_there(pattern):
        matches = [pattern]
    else:
        matches = [match for match in _matches(pattern) if archives or not _ROTATED.fullmatch(match)]
    for match in matches:
        if os.path.isdir(match):
            folder = os.path.normpath(match)
            name = "wandb" if glob.glob(f"{glob.escape(folder)}/run-*.wandb") else os.path.basename(folder)
            yield from _walk(folder, MAX_DEPTH, ".gz" if archives else "", _WANTED_IN.get(name, _MAY_BE_A_LOG))
        elif match == pattern or os.path.isfile(match):
            yield os.path.normpath(match)


def may_be_a_log(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_MAY_BE_A_LOG.fullmatch(name)) and not name.startswith(".") and not _NOT_A_LOG.fullmatch(name)


def logs_in_newest_folders(top: str, most_folders: int) -> Iterator[str]:
    """Search a tree that may be huge, such as a home, where it has changed last. It enters no folder of a tracker."""
    waiting = [(0.0, top)]
    for _ in range(most_folders):
        if not waiting:
            return
        with suppress(OSError), os.scandir(heapq.heappop(waiting)[1]) as listing:
            entries = list(islice(listing, _MOST_ENTRIES))
            for entry in () if any(one.name == KEPT_MARK for one in entries) else entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield from [entry.path] * may_be_a_log(entry.name)
                elif not (_SKIPPED_FOLDER.fullmatch(entry.name) or _OF_ONE_PURPOSE.match(entry.name)):
                    heapq.heappush(waiting, (-entry.stat().st_mtime, entry.path))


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


def is_excluded(patterns: Iterable[str], paths: Collection[str]) -> bool:
    """Whether a pattern excludes these paths. A relative one matches at any depth, as in a .gitignore."""
    return any(
        is_matched(one if one.startswith(("/", "~")) else f"/**/{one.removeprefix('**/')}", paths) for one in patterns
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


def _matches(pattern: str) -> Iterator[str]:
    """As `glob` finds them, except that `**` enters each real folder once, so a cycle of links ends."""
    before, stars, after = (f"{pattern}/" if pattern.endswith("**") else pattern).partition("**/")
    if not stars or not (before.endswith("/") or not before):
        yield from glob.iglob(pattern)
        return
    for top in glob.iglob(before) if before else [""]:
        for folder in _folders_below(top):
            yield from _matches(glob.escape(folder) + (after or "*"))


def _folders_below(top: str) -> Iterator[str]:
    """Yield folders, each ending with a slash. Links wait until last, so that a folder goes by its own name."""
    seen, waiting = set[tuple[int, int]](), deque([top])
    while waiting:
        folder = waiting.popleft()
        with suppress(OSError), os.scandir(folder or ".") as listing:
            status = os.stat(folder or ".")
            if (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                for entry in (one for one in listing if not one.name.startswith(".") and os.path.isdir(one)):
                    (waiting.append if entry.is_symlink() else waiting.appendleft)(f"{folder}{entry.name}/")
                yield folder


def _walk(folder: str, depth: int, packing: str, wanted: re.Pattern[str] = _MAY_BE_A_LOG) -> Iterator[str]:
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError:
        if depth == MAX_DEPTH:
            raise
        return
    if depth < MAX_DEPTH and any(entry.name == KEPT_MARK for entry in entries):
        return
    for entry in entries:
        name = entry.name
        if wanted.fullmatch(name.removesuffix(packing)) and (
            os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
        ):
            if not name.startswith(".") and not _NOT_A_LOG.fullmatch(name):
                yield entry.path
        elif depth and entry.is_dir(follow_symlinks=False) and not _SKIPPED_FOLDER.fullmatch(name):
            purpose = _OF_ONE_PURPOSE.match(name)
            below = max(depth - 1, _DEPTH_OF_A_TABLE) if name == "wandb" and wanted is _MAY_BE_A_LOG else depth - 1
            yield from _walk(entry.path, below, packing, _WANTED_IN[purpose[0]] if purpose else wanted)

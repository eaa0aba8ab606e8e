"""Which logs were written side by side by one launch, as their names tell: stdout with stderr, and rank with rank.

A name that a sweep could have made joins nothing. So `rank8` and `rank16`, which may be LoRA ranks, need a `rank0`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import TypeVar

from msgspec import Struct

from rollwatch.daemon.sources import places

_CONSOLE_SUFFIX = re.compile(r"(?:\.(?:(?:std)?(?:out|err)|log))+$|\.[oe](?=\d+$)")  # PBS writes job.o123
_STREAM_WORD = re.compile(r"(?:^|[-_.])(?:std)?(?:out|err)(?=$|[-_.])|^(?:output|errors?)(?=$|[-_.]\d|\.txt$)")
_STREAM_FOLDER = re.compile(r"(?:std)?(?:out|err)s?|outputs?|errors?")
_IS_STDERR = re.compile(r"(?:^|[-_.])(?:std)?err(?:$|[-_.])|^errors?(?:$|[-_.]\d|\.)|\.e\d+$")
_NODE = re.compile(r"(?:^|[-_./])node[-_]?(?:rank[-_]?)?(\d{1,6})(?=$|[-_./])")
_RANK = re.compile(
    r"(?:^|[-_./])(?:(?:global|local)[-_])?rank[-_.=]?(\d{1,6})(?=$|[-_./])"
    r"|(?<=\d)_(\d{1,6})(?=_log$)"  # submitit
    r"|(?<=attempt_\d)/(\d{1,6})(?=/$)"  # torchrun --log-dir
)
_JOB_ID = re.compile(r"\d{3}")
_NAMING_PARTS = 3  # the file and two folders
_RANKS_PER_NODE = 1000  # more than any has, so that node and rank make one number

Item = TypeVar("Item")


class Launch(Struct, frozen=True):
    stem: str  # a path that its logs share, once what tells them apart is taken out
    ranks: dict[str, int | None]  # by each log's path

    @property
    def kind(self) -> places.Kind:
        return places.kind_of(next(iter(self.ranks)))


class _Name(Struct, frozen=True):
    path: str
    folder: str
    rest: str  # what is left of the last few parts
    is_stderr: bool
    node: int | None = None
    rank: int | None = None


@lru_cache(maxsize=2**14)
def launch_key(path: str) -> str:
    """Logs can be of one launch only if this is the same."""
    is_text = places.kind_of(path) in ("console", "jsonl")
    return _stem(_without_process(_without_stream(path))) if is_text else path


def launches_of(paths: Iterable[str]) -> list[Launch]:
    """In each, stdout comes before stderr, and a lower rank before a higher."""
    in_order = sorted(paths, key=lambda path: (len(path), path))
    return [launch for kin in _grouped(in_order, launch_key) for launch in _launches_among(kin)]


def _launches_among(paths: list[str]) -> Iterator[Launch]:
    if len(paths) == 1:
        yield Launch(paths[0], {paths[0]: None})
        return
    paths = sorted(paths, key=lambda path: _without_stream(path).is_stderr)
    names = [_without_process(_without_stream(path)) for path in paths]
    if _are_one_jobs_processes(names):
        yield Launch(_stem(names[0]), {name.path: _number(name) for name in names})
        return
    for streams in _grouped(map(_without_stream, paths), _stem):
        if len(streams) > 1 and any(name.is_stderr for name in streams):
            yield Launch(_stem(streams[0]), {name.path: None for name in streams})
        else:
            yield from (Launch(name.path, {name.path: None}) for name in streams)


def _are_one_jobs_processes(names: list[_Name]) -> bool:
    ranks, nodes = {name.rank for name in names}, {name.node for name in names}
    if ranks != {None}:
        has_first = 0 in ranks or {None, 1} <= ranks  # some loggers leave rank 0's name bare
        if not has_first or "lora" in PurePath(names[0].rest).name.lower().replace("-", "_").split("_")[-1]:
            return False
    if nodes != {None}:
        return not nodes.isdisjoint((0, 1)) or bool(_JOB_ID.search(PurePath(names[0].rest).name))
    return ranks != {None}


def _number(name: _Name) -> int | None:
    return (
        name.rank if name.node is None else name.node * (1 if name.rank is None else _RANKS_PER_NODE) + (name.rank or 0)
    )


def _without_stream(path: str) -> _Name:
    *folders, file = PurePath(path.removesuffix(".gz")).parts
    near, far = folders[1 - _NAMING_PARTS :], folders[: 1 - _NAMING_PARTS]
    if near and _STREAM_FOLDER.fullmatch(near[-1]) and file.endswith((".out", ".err")):
        near[-1] = "out"  # as in out/123.out beside err/123.err
    bare = _STREAM_WORD.sub("", _CONSOLE_SUFFIX.sub(lambda suffix: "." * (len(suffix[0]) == 2), file))
    return _Name(path, str(PurePath(*far)), "/".join([*near, bare]), bool(_IS_STDERR.search(file)))


def _without_process(name: _Name) -> _Name:
    numbers: list[int | None] = []
    rest = name.rest
    for pattern in _NODE, _RANK:
        match = next(reversed(list(pattern.finditer(rest))), None)
        numbers.append(match and int(match[match.lastindex or 0]))
        if match:
            rest = rest[: match.start()] + "/" * match[0].startswith("/") + rest[match.end() :]
    return _Name(name.path, name.folder, rest, name.is_stderr, *numbers)


def _stem(name: _Name) -> str:
    parts = (part.strip("-_") for part in name.rest.split("/"))
    return str(PurePath(name.folder, *filter(None, parts)))


def _grouped(items: Iterable[Item], key: Callable[[Item], str]) -> Iterable[list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()

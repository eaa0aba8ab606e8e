"""Which logs were written side by side by one launch: stdout with stderr, rank with rank, and a tracker's files.

A pair of names, or a launcher's own layout, is proof. A name that a sweep could have made needs values that agree.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import TypeVar

from msgspec import Struct

from rollwatch.daemon.runs.agreement import Agreement, compare, have_drifted, lead
from rollwatch.daemon.runs.facts import COMPARED, FIRST_RECORDS, AttemptFacts, StreamFacts
from rollwatch.daemon.sources.stream_id import Kind, StreamId
from rollwatch.processors import lazy

_CONSOLE_SUFFIX = lazy.pattern(r"(?:\.(?:(?:std)?(?:out|err)|log))+$|\.[oe](?=\d+$)")  # PBS writes job.o123
_STREAM_WORD = lazy.pattern(r"(?:^|[-_.])(?:std)?(?:out|err)(?=$|[-_.])|^(?:output|errors?)(?=$|[-_.]\d|\.txt$)")
_STREAM_FOLDER = lazy.pattern(r"(?:std)?(?:out|err)s?|outputs?|errors?")
_IS_STDERR = lazy.pattern(r"(?:^|[-_.])(?:std)?err(?:$|[-_.])|^errors?(?:$|[-_.]\d|\.)|\.e\d+$")
_NODE = lazy.pattern(r"(?:^|[-_./])node[-_]?(?:rank[-_]?)?(\d{1,6})(?=$|[-_./])")
_RANK = lazy.pattern(
    r"(?:^|[-_./])(?:(?:global|local)[-_])?rank[-_.=]?(\d{1,6})(?=$|[-_./])"
    r"|(?<=\d)_(\d{1,6})(?=_log$)"  # submitit
    r"|(?<=attempt_\d)/(\d{1,6})(?=/$)"  # torchrun --log-dir
)
_JOB_ID = lazy.pattern(r"\d{3}")
_WANDB_START = lazy.pattern(r"/(?:offline-)?run-(\d{8}_\d{6})-[^/]+/(?=[^/]+$)")
_LAST_WORDS_SECONDS = 5.0
_NAMING_PARTS = 3  # the file and two folders
_RANKS_PER_NODE = 1000  # more than any has, so that node and rank make one number
SAME_TIME_SECONDS = 3600.0  # the copies of a live run are all written within this, even if its steps are slow

Item = TypeVar("Item")
Key = TypeVar("Key")


class Log(Struct, frozen=True):
    """A stream, as grouping sees it."""

    id: StreamId
    source: str  # the path that it was found by
    facts: StreamFacts = StreamFacts()


class Launch(Struct, frozen=True, eq=False):
    stem: str  # a path that its logs share, once what tells them apart is taken out
    logs: list[Log]  # stdout before stderr, and a lower rank before a higher
    ranks: list[int | None]
    why: str = ""  # the proof, if it has several logs

    @property
    def kind(self) -> Kind:
        return self.logs[0].id.kind

    @property
    def speaker(self) -> Log:
        """The log that gives its values: the first that has records."""
        return next((log for log in self.logs if log.facts.began_at is not None), self.logs[0])

    @property
    def attempts(self) -> tuple[AttemptFacts, ...]:
        return self.speaker.facts.attempts

    @property
    def written_at(self) -> float:
        return max(log.facts.written_at for log in self.logs)

    @property
    def has_died(self) -> bool:
        return any(log.facts.attempts[-1].has_died for log in self.logs)

    @property
    def has_finished(self) -> bool:
        return any(log.facts.attempts[-1].has_finished for log in self.logs)


class _Name(Struct, frozen=True):
    path: str
    folder: str
    rest: str  # what is left of the last few parts
    is_stderr: bool
    node: int | None = None
    rank: int | None = None
    is_of_a_launcher: bool = False  # torchrun or submitit has numbered it


@lru_cache(maxsize=2**14)
def launch_key(stream: StreamId) -> str | StreamId:
    """Return what logs must have in common to be of one launch."""
    if stream.kind in ("console", "jsonl"):
        return _stem(_without_process(_without_stream(stream.path)))
    if stream.curve:
        return StreamId(stream.curve[0], "events")
    return StreamId(_WANDB_START.sub("/", stream.path)) if stream.kind == "wandb" else stream


def launches_of(logs: Iterable[Log], *, is_one_run: bool = False) -> list[Launch]:
    """Sort logs into launches. If the user has said that they are one run, their names are enough."""
    launches: list[Launch] = []
    for kin in grouped(sorted(logs, key=_in_order), lambda log: launch_key(log.id)).values():
        if len(kin) > 1 and kin[0].id.kind == "wandb":
            launches += _sharing_an_id(kin)
            continue
        if curve := kin[-1].id.curve:
            launches.append(Launch(curve[0], kin, [None] * len(kin), "`add_scalars` has made a folder for each curve"))
            continue
        processes = list(_processes(kin)) if len(kin) > 1 else [Launch(kin[0].id.path, kin, [None])]
        launches += _joined(processes, is_one_run=is_one_run) if len(processes) > 1 else processes
    return launches


def is_of_another_time(one: Launch, other: Launch) -> bool:
    """Whether one was last written so long before the other that their latest attempts cannot be the same."""
    older, newer = sorted((one, other), key=lambda launch: launch.written_at)
    if not older.written_at or newer.written_at - older.written_at <= SAME_TIME_SECONDS:
        return False
    ahead = lead(older.attempts[-1], newer.attempts[-1]) if newer.attempts[-1].records else 0
    return ahead > 0 or (ahead < 0 and (older.has_died or older.has_finished))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _in_order(log: Log) -> tuple[int, str, str]:
    return len(log.id.path), log.id.path, log.id.part or ""


def wandb_start(log: Log) -> str:
    """Return the time in the name of a W&B file's folder."""
    return found[1] if (found := _WANDB_START.search(log.id.path)) else ""


def _sharing_an_id(kin: list[Log]) -> Iterator[Launch]:
    """Put together the W&B files of processes that log different parts of a run. One that logs the same resumes it."""
    launches: list[list[Log]] = []
    for log in sorted((one for one in kin if one.facts.began_at is not None or not _has_died(one)), key=wandb_start):
        if launches and all(_parts_logged(log).isdisjoint(_parts_logged(other)) for other in launches[-1]):
            launches[-1].append(log)
        else:
            launches.append([log])
    for log in (one for one in kin if one.facts.began_at is None and _has_died(one)):
        # A driver logs nothing, begins before its workers and outlives them. A relaunch that died early does not.
        workers = next((logs for logs in launches if wandb_start(logs[-1]) >= wandb_start(log)), None)
        if workers and log.facts.written_at >= max(one.facts.written_at for one in workers) - _LAST_WORDS_SECONDS:
            workers.append(log)
        else:
            launches.append([log])
    for logs in launches:
        logs.sort(key=lambda log: not _parts_logged(log) & {"reward", "loss"})
        why = "they are processes of one W&B run" if len(logs) > 1 else ""
        yield Launch(logs[0].id.path, logs, [None] * len(logs), why)


def _parts_logged(log: Log) -> set[str]:
    records = [record for attempt in log.facts.attempts for record in attempt.kept_records()[:FIRST_RECORDS]]
    given = {name for one in records for name, value in zip(COMPARED, one.values, strict=True) if not math.isnan(value)}
    return given & {"reward", "loss"} or {"the rest"}


def _has_died(log: Log) -> bool:
    return log.facts.attempts[-1].has_died


def _processes(kin: list[Log]) -> Iterator[Launch]:
    """Pair each stdout with its stderr."""
    for stem, logs in grouped(kin, lambda log: _stem(_without_stream(log.id.path))).items():
        logs.sort(key=lambda log: _without_stream(log.id.path).is_stderr)
        if len(logs) > 1 and _without_stream(logs[-1].id.path).is_stderr:
            yield Launch(stem, logs, [None] * len(logs), "they are named as one job's stdout and stderr")
        else:
            yield from (Launch(log.id.path, [log], [None]) for log in logs)


def _joined(processes: list[Launch], *, is_one_run: bool) -> list[Launch]:
    """Join the processes that are ranks or nodes of one job, and leave the others as they are."""
    names = {one: _without_process(_without_stream(one.logs[0].id.path)) for one in processes}
    if all(_number(name) is None for name in names.values()):
        return processes
    processes = sorted(processes, key=lambda one: _number(names[one]) or 0)
    first = next((one for one in processes if one.speaker.facts.began_at is not None), processes[0])
    layout, agreements_allowed = _layout(list(names.values()))

    def belongs(process: Launch) -> bool:
        pair = first.attempts[-1], process.attempts[-1]
        is_level = len(first.attempts) == len(process.attempts)  # one may have yet to show a restart
        agreement = compare(*pair) if is_level else compare(first.attempts[0], process.attempts[0])
        is_contradicted = is_of_another_time(first, process) or (is_level and have_drifted(*pair))
        return agreement in agreements_allowed and not is_contradicted

    members = [one for one in processes if one is first or is_one_run or belongs(one)]
    if len(members) == 1:
        return processes
    logs = [(log, _number(names[one])) for one in members for log in one.logs]
    logs.sort(key=lambda pair: _without_stream(pair[0].id.path).is_stderr)
    launch = Launch(_stem(names[first]), [log for log, _ in logs], [rank for _, rank in logs], layout)
    return [launch, *(one for one in processes if one not in members)]


def _layout(names: list[_Name]) -> tuple[str, tuple[Agreement, ...]]:
    """Return what the names show, and the agreements under which that is proof. Each rank may log its own loss."""
    ranks, nodes, file = {name.rank for name in names}, {name.node for name in names}, PurePath(names[0].rest).name
    says_lora = "lora" in file.lower().replace("-", "_").split("_")[-1]
    if all(name.is_of_a_launcher for name in names):
        return "they lie in one launcher's layout", ("same", "unknown", "different")
    if ranks == set(range(len(ranks))) and not says_lora:
        return "they are numbered as one job's ranks, from 0", ("same", "unknown", "different")
    # Some loggers leave rank 0's name bare.
    is_numbered = nodes == set(range(len(nodes))) or (
        ranks == {None, *range(1, len(ranks))} != {None} and not says_lora
    )
    if is_numbered or (ranks == {None} and _JOB_ID.search(file)):
        return "they are named as one job's processes, and no value contradicts it", ("same", "unknown")
    return "they are named as one job's processes, and their values agree", ("same",)


def _number(name: _Name) -> int | None:
    return (
        name.rank if name.node is None else name.node * (1 if name.rank is None else _RANKS_PER_NODE) + (name.rank or 0)
    )


@lru_cache(maxsize=2**14)
def _without_stream(path: str) -> _Name:
    *folders, file = PurePath(path.removesuffix(".gz")).parts
    near, far = folders[1 - _NAMING_PARTS :], folders[: 1 - _NAMING_PARTS]
    if near and _STREAM_FOLDER.fullmatch(near[-1]) and file.endswith((".out", ".err")):
        near[-1] = "out"  # as in out/123.out beside err/123.err
    bare = _STREAM_WORD.sub("", _CONSOLE_SUFFIX.sub(lambda suffix: "." * (len(suffix[0]) == 2), file))
    return _Name(path, str(PurePath(*far)), "/".join([*near, bare]), bool(_IS_STDERR.search(file)))


def _without_process(name: _Name) -> _Name:
    numbers: list[int | None] = []
    rest, is_of_a_launcher = name.rest, False
    for pattern in _NODE, _RANK:
        match = next(reversed(list(pattern.finditer(rest))), None)
        numbers.append(match and int(match[match.lastindex or 0]))
        if match:
            is_of_a_launcher = match.lastindex != 1
            rest = rest[: match.start()] + "/" * match[0].startswith("/") + rest[match.end() :]
    return _Name(name.path, name.folder, rest, name.is_stderr, numbers[0], numbers[1], is_of_a_launcher)


def _stem(name: _Name) -> str:
    parts = (part.strip("-_") for part in name.rest.split("/"))
    return str(PurePath(name.folder, *filter(None, parts)))

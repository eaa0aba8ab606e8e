"""Sorts logs into runs. It is a pure function of their facts and the config, so the order they came in does not count.

A missed join says a thing twice, while a wrong one hides a failure or stops the wrong job. So logs are joined only on
proof. Anything less gives a suggestion, with the `[[run]]` that would confirm it.
"""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import get_args

from msgspec import Struct

from rollwatch.daemon.config.settings import RunEntry
from rollwatch.daemon.runs import proofs
from rollwatch.daemon.runs.agreement import compare
from rollwatch.daemon.runs.launches import Launch, Log, grouped, is_of_another_time, launch_key, launches_of
from rollwatch.daemon.runs.naming import name_launches
from rollwatch.daemon.runs.proofs import SNAPSHOTS, Link, nearness, opening_of
from rollwatch.daemon.sources.discovery import is_matched
from rollwatch.daemon.sources.stream_id import Kind, StreamId
from rollwatch.daemon.text import clean_text, toml_string
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.snapshot import Suggestion

_KIND_ORDER = {kind: place for place, kind in enumerate(get_args(Kind))}
_MOST_DOUBTS = 4  # of one run
_MOST_LOOKED_AT = 32  # launches that lie near one, when we look for what it might be joined to


class Group(Struct):
    """The logs of one run."""

    launches: list[Launch]  # by kind, and then in the order of their attempts; the first names the run
    places: list[tuple[int, int]]  # each launch's segment, and its first attempt
    name: str | None = None  # from the config
    links: list[Link] = []
    suggestions: list[Suggestion] = []
    kept_apart: list[str] = []  # what contradicts a join that the names suggest

    @property
    def logs(self) -> list[Log]:
        return [log for launch in self.launches for log in launch.logs]

    def streams(self) -> list[StreamInfo]:
        """Return what the assembler is told about each of `logs`."""
        return [
            StreamInfo(number, segment, launch.kind, rank, first_attempt)
            for number, (launch, (segment, first_attempt)) in enumerate(zip(self.launches, self.places, strict=True))
            for rank in launch.ranks
        ]

    def reasons(self) -> list[str]:
        """Say why these logs are one run."""
        if self.name is not None:
            return [f"A [[run]] in the config lists {log.source}." for log in self.logs]
        together = [f"{' and '.join(log.source for log in one.logs)}: {one.why}." for one in self.launches if one.why]
        return together + [f"{_shown(link.other)} with {_shown(link.one)}: {link.why}." for link in self.links]


def group_logs(logs: Iterable[Log], entries: Sequence[RunEntry] = ()) -> list[Group]:
    """Return the runs among these logs. `entries` are the config's, and overrule all else."""
    claimed = grouped(logs, lambda log: entry_for(log.id.path, log.source, tuple(entries)))
    free = claimed.pop(None, [])
    launches = launches_of(log for log in free if log.id.is_on_disk)
    resumes = list(proofs.resumes_among(launches))
    groups = _linked(launches, [*resumes, *proofs.copies_among(launches, {link.one for link in resumes})])
    _note_doubts({launch: group for group in groups for launch in group.launches})
    groups += [Group([Launch(log.id.path, [log], [None])], [(0, 1)]) for log in free if not log.id.is_on_disk]
    return groups + [_as_configured(entry, its_logs) for entry, its_logs in claimed.items() if entry]


def name_groups(groups: Sequence[Group], kept_folders: Mapping[StreamId, int], taken: Iterable[str] = ()) -> list[str]:
    unnamed = [group.launches[0] for group in groups if group.name is None]
    guessed = iter(name_launches(unnamed, kept_folders, {*taken, *(group.name for group in groups if group.name)}))
    return [group.name or next(guessed) for group in groups]


@lru_cache(maxsize=2**14)
def entry_for(path: str, source: str, entries: tuple[RunEntry, ...]) -> RunEntry | None:
    return next((one for one in entries for files in one.files if is_matched(files, (source, path))), None)


def _linked(launches: list[Launch], links: list[Link]) -> list[Group]:
    """Follow the links, strongest first, but none that would give one attempt two logs of the same kind."""
    runs = {launch: {launch: 0} for launch in launches}  # the members of a run share one map, to their first attempts
    filled = {id(runs[one]): _places(runs[one]) for link in links for one in (link.one, link.other)}
    followed: list[Link] = []
    for link in sorted(links, key=_has_a_snapshot):
        ours, theirs = runs[link.one], runs[link.other]
        # A snapshot cannot tell in which attempt a record fell, so it joins a run, but never two runs to each other.
        if _has_a_snapshot(link) and all(any(one.kind not in SNAPSHOTS for one in run) for run in (ours, theirs)):
            continue
        if ours is theirs:
            continue
        shift = ours[link.one] + link.offset - theirs[link.other]
        moved = {launch: first + shift for launch, first in theirs.items()}
        if filled[id(ours)].isdisjoint(places := _places(moved)):
            filled[id(ours)] |= places
            ours |= moved
            runs |= dict.fromkeys(moved, ours)
            followed.append(link)
    links_of = grouped(followed, lambda link: id(runs[link.one]))
    return [_placed(members, links_of.get(key, [])) for key, members in {id(one): one for one in runs.values()}.items()]


def _has_a_snapshot(link: Link) -> bool:
    return link.one.kind in SNAPSHOTS or link.other.kind in SNAPSHOTS


def _places(firsts: dict[Launch, int]) -> set[tuple[str, int | None]]:
    """Return each kind with the attempts that these launches fill. A snapshot stands for all of them."""
    return {
        (launch.kind, attempt)
        for launch, first in firsts.items()
        for attempt in ([None] if launch.kind in SNAPSHOTS else range(first, first + len(launch.attempts)))
    }


def _placed(firsts: dict[Launch, int], links: list[Link]) -> Group:
    """Put linked launches in order. A snapshot tells the whole past as one attempt, so it begins with the first."""
    start = min((first for launch, first in firsts.items() if launch.kind not in SNAPSHOTS), default=0)
    launches = sorted(firsts, key=lambda launch: (_KIND_ORDER[launch.kind], firsts[launch]))
    offsets = [0 if launch.kind in SNAPSHOTS else firsts[launch] - start for launch in launches]
    return Group(launches, [(offset, offset + 1) for offset in offsets], links=links)


def _as_configured(entry: RunEntry, logs: list[Log]) -> Group:
    """Group logs that the user says are one run. Those that begin in its middle come after the others."""
    placed: list[tuple[Launch, int]] = []
    by_kind = grouped(launches_of(logs, is_one_run=True), lambda launch: _KIND_ORDER[launch.kind])
    for _, launches in sorted(by_kind.items()):

        def turn(launch: Launch) -> tuple[float, str]:
            opening = opening_of(launch)
            position = opening.positions[0] if opening.is_mid_run else 0.0
            return (launch.written_at, launch.stem) if entry.in_turn else (position, "")

        segments = sorted(grouped(launches, turn).items())
        placed += ((launch, segment) for segment, (_, together) in enumerate(segments) for launch in together)
    return Group([launch for launch, _ in placed], [(segment, 1) for _, segment in placed], entry.name)


def _note_doubts(groups: dict[Launch, Group]) -> None:
    """Tell each run what it might be joined to, and what has kept it from logs of a like name."""

    def suggest(launch: Launch, other: Launch, relation: str) -> None:
        ours, theirs = groups[launch], groups[other]
        if ours is not theirs and len(ours.suggestions) < _MOST_DOUBTS:
            message = f"{_shown(launch)} may {relation} {_shown(other)}, but nothing proves it."
            ours.suggestions = [*ours.suggestions, Suggestion(clean_text(message), _entry_joining(theirs, ours))]

    for kin in grouped(groups, lambda launch: launch_key(launch.logs[0].id)).values():
        for launch in kin[1:] if kin[0].kind != "wandb" else ():
            if contradiction := _contradiction(kin[0], launch):
                groups[launch].kept_apart = [f"{_shown(launch)} from {_shown(kin[0])}: {contradiction}."]
            else:
                suggest(launch, kin[0], "be another process of the job that writes")
    for launches in grouped(groups, lambda launch: launch.kind).values():
        for later, earlier_ones in proofs.mid_run_launches(launches):
            is_a_resume = any(link.other is later and link.one.kind == later.kind for link in groups[later].links)
            for earlier in [] if is_a_resume else _may_be_resumed_by(later, earlier_ones):
                suggest(later, earlier, "resume")
    for launch, other in _neighbours(groups):
        if contradiction := _contradiction(launch, other):
            groups[launch].kept_apart = [f"{_shown(launch)} from {_shown(other)}: {contradiction}."]
        else:
            suggest(launch, other, "record the same training as")


def _may_be_resumed_by(later: Launch, earlier_ones: list[Launch]) -> list[Launch]:
    def fits(earlier: Launch) -> bool:
        (first, *second), end = opening_of(later).positions, earlier.attempts[-1].last_position
        step_before = 2 * first - second[0] if second else first
        is_beside = os.path.dirname(earlier.stem) == os.path.dirname(later.stem)
        is_akin = is_beside or proofs.family_of(earlier) == proofs.family_of(later)
        return end / 2 <= step_before <= end + (first - step_before) / 2 and is_akin

    return [one for one in earlier_ones[-_MOST_LOOKED_AT:] if fits(one) and not proofs.is_a_fork(one, later)]


def _neighbours(groups: dict[Launch, Group]) -> Iterator[tuple[Launch, Launch]]:
    """Pair each run that lacks a console, or has no values, with the nearest run of other kinds, if there is one."""
    leaders = sorted({id(one): one.launches[0] for one in groups.values()}.values(), key=lambda launch: launch.stem)
    trained = {one for one in leaders if opening_of(one).records}
    for place, launch in enumerate(leaders):
        has_only_a_bar = launch not in trained and any(log.facts.attempts[-1].bar_step > 1 for log in launch.logs)
        is_part_of_a_table = launch.kind == "table" and launch.logs[0].id.part
        if is_part_of_a_table or not (has_only_a_bar or (launch in trained and launch.kind != "console")):
            continue
        kinds = {one.kind for one in groups[launch].launches}
        around = islice(leaders, max(place - _MOST_LOOKED_AT // 2, 0), place + _MOST_LOOKED_AT // 2)
        others = (
            one for one in around if one in trained and kinds.isdisjoint(its.kind for its in groups[one].launches)
        )
        by_nearness = grouped(others, lambda other: nearness(launch, other))  # noqa: B023 (used at once)
        if by_nearness and len(nearest := by_nearness[max(by_nearness)]) == 1:
            yield launch, nearest[0]


def _contradiction(one: Launch, other: Launch) -> str | None:
    if compare(one.attempts[-1], other.attempts[-1]) == "different":
        return "their values differ"
    return "they were written at different times" if is_of_another_time(one, other) else None


def _entry_joining(first: Group, second: Group) -> str:
    places = (
        log.id.path if log.id.run_id is None else os.path.abspath(log.source) for log in (*first.logs, *second.logs)
    )
    paths = (toml_string(clean_text(glob.escape(place))) for place in places)
    name = os.path.splitext(os.path.basename(first.launches[0].stem))[0] or "run"
    return f"[[run]]\nname = {toml_string(clean_text(name))}\nfiles = [{', '.join(paths)}]\n"


def _shown(launch: Launch) -> str:
    return launch.logs[0].source

"""Sorts logs into runs: as the config says, and else by their names and by how they begin."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import pairwise

from rollwatch.daemon.config.settings import Config, RunEntry
from rollwatch.daemon.runs.copies import Trainings
from rollwatch.daemon.runs.groups import Group, Placed, Turns
from rollwatch.daemon.runs.launches import Launch, launches_of
from rollwatch.daemon.runs.playing import last_written
from rollwatch.daemon.runs.previews import closing_of, opening_of
from rollwatch.daemon.runs.resumes import find_resumes
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.discovery import is_matched


class Joiner:
    def __init__(self) -> None:
        self._from_the_start: set[str] = set()  # launches known to resume nothing, which need no second look

    def join(
        self, sources: Mapping[str, str], config: Config, new: Collection[str], known: Collection[Placed] = ()
    ) -> list[Group]:
        """`sources` has each log's own path, and the one that it was found by.

        Files are read, which may block, only to place the `new` paths. What is `known` to be joined stays so.
        """
        claimed: dict[RunEntry | None, list[str]] = {}
        for path, source in sources.items():
            claimed.setdefault(entry_for(path, source, config), []).append(path)
        unclaimed, chains = launches_of(claimed.pop(None, ())), list[Turns]()
        for launches in _by_kind(unclaimed):
            by_stem = {launch.stem: launch for launch in launches}
            chains += _chained(by_stem, self._resumes(by_stem, config, new, known))
        groups = Trainings(chains, known, config).join(new)
        for entry, paths in claimed.items():
            assert entry is not None
            may_read = any(path in new for path in paths)
            tracks = (_turns(entry, one, config) if may_read else [one] for one in _by_kind(launches_of(paths)))
            groups.append(Group.of(tracks, entry.name))
        return groups

    def _resumes(
        self, launches: dict[str, Launch], config: Config, new: Collection[str], runs: Collection[Placed]
    ) -> dict[str, str]:
        """The launch that each resume follows."""
        stems = {path: stem for stem, launch in launches.items() for path in launch.ranks}
        known, fresh = dict[str, str](), {stems[path] for path in new if path in stems}
        for run in runs:
            in_order = sorted({place: stems[path] for path, place in run.items() if path in stems}.items())
            known |= {after[1]: before[1] for before, after in pairwise(in_order) if before[0][0] == after[0][0]}
        opening = cache(lambda stem: opening_of(launches[stem], config))
        closing = cache(lambda stem: closing_of(launches[stem], config))
        if len(launches) < 2 or not any(map(opening, fresh)):
            return known
        starts = {stem: opening(stem) for stem in launches.keys() - self._from_the_start - known.keys()}
        self._from_the_start |= {stem for stem, start in starts.items() if start and not start.is_mid_run}
        resumes = [stem for stem, start in starts.items() if start and start.is_mid_run]
        # Most new logs fit nothing, and that is told without a look at every other log.
        if fresh.isdisjoint(resumes) and not find_resumes(resumes, fresh, opening, closing):
            return known
        found = find_resumes(resumes, launches.keys() - known.values(), opening, closing)
        return known | {later: earlier for later, earlier in found.items() if later in fresh or earlier in fresh}


def entry_for(path: str, source: str, config: Config) -> RunEntry | None:
    paths = places.path_of(source), places.path_of(path)
    return next((one for one in config.runs for files in one.files if is_matched(files, paths)), None)


def _by_kind(launches: list[Launch]) -> Iterable[list[Launch]]:
    kinds: dict[str, list[Launch]] = {}
    for launch in launches:
        kinds.setdefault(launch.kind, []).append(launch)
    return kinds.values()


def _chained(launches: dict[str, Launch], follows: dict[str, str]) -> list[Turns]:
    chains = [[[launch]] for stem, launch in launches.items() if stem not in follows]
    followed_by = {earlier: later for later, earlier in follows.items()}
    for turns in chains:
        while turns[-1][0].stem in followed_by:
            turns.append([launches[followed_by[turns[-1][0].stem]]])
    return chains


def _turns(entry: RunEntry, launches: list[Launch], config: Config) -> Turns:
    """The user has said that these are one run. Those that begin in its middle come after the others."""
    if entry.in_turn:
        return [[launch] for launch in sorted(launches, key=_written_at)]
    turns: dict[float, list[Launch]] = {}
    for launch in launches:
        opening = opening_of(launch, config) if len(launches) > 1 else None
        turns.setdefault(opening.position if opening and opening.is_mid_run else 0.0, []).append(launch)
    return [turns[position] for position in sorted(turns)]


def _written_at(launch: Launch) -> tuple[float, str]:
    return max(last_written(path) or 0.0 for path in launch.ranks), launch.stem

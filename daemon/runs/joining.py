"""Sorts logs into runs: as the config says, and else by their names and by how they begin."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import chain, pairwise

from msgspec import Struct

from rollwatch.daemon.config.settings import Config, RunEntry
from rollwatch.daemon.runs.launches import Launch, launches_of
from rollwatch.daemon.runs.previews import closing_of, opening_of
from rollwatch.daemon.runs.resumes import find_resumes
from rollwatch.daemon.sources.discovery import is_matched
from rollwatch.daemon.sources.whole import written_at
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.voices import StreamInfo


class Group(Struct, frozen=True):
    """The logs of one run."""

    turns: list[list[Launch]]  # each turn's launches were written side by side
    name: str | None = None  # from the config

    @property
    def paths(self) -> list[str]:
        return [path for launch in chain(*self.turns) for path in launch.ranks]

    def only(self, paths: Collection[str]) -> "Group":
        turns = (
            launches_of(path for one in launches for path in one.ranks if path in paths) for launches in self.turns
        )
        return Group(list(filter(None, turns)))

    def streams(self) -> list[tuple[str, StreamInfo]]:
        return [
            (path, StreamInfo(clean_text(launch.stem), turn, rank))
            for turn, launches in enumerate(self.turns)
            for launch in launches
            for path, rank in launch.ranks.items()
        ]


class Joiner:
    def __init__(self) -> None:
        self._from_the_start: set[str] = set()  # launches known to resume nothing, which need no second look

    def join(
        self, sources: Mapping[str, str], config: Config, new: Collection[str], chains: Iterable[list[str]] = ()
    ) -> list[Group]:
        """`sources` has each log's own path, and the one that it was found by.

        Files are read, which may block, only to place the `new` paths. `chains` are resumes that are already known,
        as a path of each turn.
        """
        claimed: dict[RunEntry | None, list[str]] = {}
        for path, source in sources.items():
            claimed.setdefault(entry_for(path, source, config), []).append(path)
        unclaimed = {launch.stem: launch for launch in launches_of(claimed.pop(None, ()))}
        follows = self._resumes(unclaimed, config, new, chains)
        groups = [Group([[launch] for launch in turns]) for turns in _chained(unclaimed, follows)]
        for entry, paths in claimed.items():
            assert entry is not None
            launches = launches_of(paths)
            if not any(path in new for path in paths):
                groups.append(Group([launches], entry.name))
            elif entry.in_turn:
                groups.append(Group([[launch] for launch in sorted(launches, key=_written_at)], entry.name))
            else:
                groups.append(Group(_side_by_side(launches, config), entry.name))
        return groups

    def _resumes(
        self, launches: dict[str, Launch], config: Config, new: Collection[str], chains: Iterable[list[str]]
    ) -> dict[str, str]:
        """The launch that each resume follows."""
        stems = {path: stem for stem, launch in launches.items() for path in launch.ranks}
        links = (link for paths in chains for link in pairwise(stems[path] for path in paths if path in stems))
        known, fresh = {later: earlier for earlier, later in links}, {stems[path] for path in new if path in stems}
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
    return next((one for one in config.runs for files in one.files if is_matched(files, (source, path))), None)


def _chained(launches: dict[str, Launch], follows: dict[str, str]) -> list[list[Launch]]:
    chains = [[launch] for stem, launch in launches.items() if stem not in follows]
    followed_by = {earlier: later for later, earlier in follows.items()}
    for links in chains:
        while links[-1].stem in followed_by:
            links.append(launches[followed_by[links[-1].stem]])
    return chains


def _side_by_side(launches: list[Launch], config: Config) -> list[list[Launch]]:
    """The user has said that these are one run. Those that begin in its middle come after the others."""
    turns: dict[float, list[Launch]] = {}
    for launch in launches:
        opening = opening_of(launch, config) if len(launches) > 1 else None
        turns.setdefault(opening.position if opening and opening.is_mid_run else 0.0, []).append(launch)
    return [turns[position] for position in sorted(turns)]


def _written_at(launch: Launch) -> tuple[float, str]:
    return max(written_at(path) or 0.0 for path in launch.ranks), launch.stem

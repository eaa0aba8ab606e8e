"""The logs of one run, by track and by turn."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import get_args

from msgspec import Struct

from rollwatch.daemon.runs.launches import Launch, launches_of
from rollwatch.daemon.sources import places
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.writers import StreamInfo

Turns = list[list[Launch]]  # each turn's launches were written side by side; the first turn may have none
Placed = Mapping[str, tuple[str, int]]  # the logs of a run that is already watched, each with its track and turn


class Group(Struct, frozen=True):
    """The logs of one run. Each track is one copy of the training, and the first gives the run its name."""

    tracks: dict[str, Turns]
    name: str | None = None  # from the config

    @classmethod
    def of(cls, chains: Iterable[Turns], name: str | None = None) -> "Group":
        tracks = {turns[-1][0].kind: turns for turns in chains}
        return cls({kind: tracks[kind] for kind in get_args(places.Kind) if kind in tracks}, name)

    @property
    def launches(self) -> list[Launch]:
        return [launch for turns in self.tracks.values() for launch in chain(*turns)]

    @property
    def paths(self) -> list[str]:
        return [path for launch in self.launches for path in launch.ranks]

    def only(self, paths: Collection[str]) -> "Group":
        def kept(launches: list[Launch]) -> list[Launch]:
            return launches_of(path for launch in launches for path in launch.ranks if path in paths)

        return Group.of(filter(None, (list(filter(None, map(kept, turns))) for turns in self.tracks.values())))

    def streams(self) -> list[tuple[str, StreamInfo]]:
        return [
            (path, StreamInfo(launch=clean_text(launch.stem), segment=turn, kind=track, rank=rank))
            for track, turns in self.tracks.items()
            for turn, launches in enumerate(turns)
            for launch in launches
            for path, rank in launch.ranks.items()
        ]

"""What a stream is: one file, a series of files in one folder, one run's part of a table, or a pipe."""

import os
import re
from typing import Literal

from msgspec import Struct

# Each kind is one copy of a training. A run is named after the first kind that it has.
Kind = Literal[
    "console", "callback", "jsonl", "tensorboard", "wandb", "state", "checkpoints", "table", "notebook", "rollouts"
]
SeriesName = Literal["events", "checkpoints", "completions", "dumps", "tables"]

_SERIES: dict[SeriesName, tuple[Kind, re.Pattern[str]]] = {
    "events": ("tensorboard", re.compile(r"(?:^|/)[^/]*tfevents[^/]*$")),
    "checkpoints": ("checkpoints", re.compile(r"/checkpoint-\d+/trainer_state\.json$")),
    "completions": ("rollouts", re.compile(r"/completions_\d+\.parquet$")),
    "dumps": ("rollouts", re.compile(r"/\d+\.jsonl$")),
    "tables": ("rollouts", re.compile(r"/[^/]*_\d+_[0-9a-f]{8,}\.table\.json$")),
}
_LONGEST_TABLE_BYTES = 8 * 2**20  # a table is one line
_MAY_BE_OF_A_SERIES = re.compile(r"tfevents|\.(?:jsonl?|parquet)$")
_KINDS: dict[str, Kind] = {
    ".jsonl": "jsonl",
    ".json": "state",
    ".wandb": "wandb",
    ".csv": "table",
    ".tsv": "table",
    ".ipynb": "notebook",
    ".parquet": "rollouts",
}


class StreamId(Struct, frozen=True, gc=False):
    path: str  # of the file or of a series' folder, with no link in it; or the source, for a pipe
    series: SeriesName | None = None
    part: str | None = None  # the run, in a table that holds several

    @classmethod
    def series_of(cls, path: str) -> "StreamId | None":
        """Return the series that a file's name makes it a member of."""
        for name, (_, pattern) in _SERIES.items() if _MAY_BE_OF_A_SERIES.search(path) else ():
            if match := pattern.search(path):
                return cls(path[: match.start()], name)
        return None

    @property
    def kind(self) -> Kind:
        if self.series is not None:
            return _SERIES[self.series][0]
        if (name := os.path.basename(self.path.removesuffix(".gz"))) == "rollwatch.jsonl":
            return "callback"
        return "tensorboard" if "tfevents" in name else _KINDS.get(os.path.splitext(name)[1], "console")

    @property
    def is_on_disk(self) -> bool:
        return self.path.startswith("/")

    @property
    def depth(self) -> int:
        """How many levels below its path its files lie."""
        return 0 if self.series is None else 2 if self.series == "checkpoints" else 1

    def shown(self, found_by: str) -> str:
        """Return the path to show, given the one that a file of this stream was found by."""
        return (StreamId.series_of(found_by) or self).path if self.series else found_by

    def files(self) -> list[str]:
        """List its files in reading order. Of checkpoints and verl's tables, the latest repeats all the others."""
        if self.series is None:
            return [self.path]
        try:
            names = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        inside = "/trainer_state.json" if self.series == "checkpoints" else ""
        paths = (f"{self.path}/{name}{inside}" for name in names)
        members = sorted((path for path in paths if StreamId.series_of(path) == self), key=order_in_series)
        if self.series == "checkpoints":
            return sorted(filter(os.path.isfile, members), key=os.path.getmtime)[-1:]
        if self.series == "tables" and members and os.path.basename(members[0]).startswith("generations_"):
            return [path for path in members if os.path.getsize(path) < _LONGEST_TABLE_BYTES][-1:]
        return members


def order_in_series(path: str) -> tuple[int, str]:
    """Return a sort key: the first number in a file's name, which is a step or the time at which it was begun."""
    number = re.search(r"\d+", os.path.basename(path)) or re.search(r"\d+(?=/[^/]*$)", path)
    return int(number[0]) if number else 0, path

"""What a stream is: one file, a series of files in one folder, one run's part of a table or a database, or a pipe."""

import os
import re
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.sources.framing import MAX_DOCUMENT_BYTES
from rollwatch.processors import lazy

STDIN = "-"

# Each kind is one copy of a training. A run is named after the first kind that it has.
Kind = Literal[
    "console", "callback", "jsonl", "tensorboard", "wandb", "swanlab", "mlflow", "trackio", "fragments",
    "state", "checkpoints", "table", "notebook", "rollouts",
]  # fmt: skip
SeriesName = Literal["events", "checkpoints", "completions", "dumps", "tables", "swanlab", "fragments"]

_SERIES: dict[SeriesName, tuple[Kind, re.Pattern[str]]] = {
    "events": ("tensorboard", re.compile(r"(?:^|/)[^/]*tfevents[^/]*$")),
    "checkpoints": ("checkpoints", re.compile(r"/checkpoint-\d+/trainer_state\.json$")),
    "completions": ("rollouts", re.compile(r"/completions_\d+\.parquet$")),
    "fragments": ("fragments", re.compile(r"(?<=/[0-9a-f]{16})/\d{8}\.jsonl$")),  # Trackio's, on a network mount
    "swanlab": ("swanlab", re.compile(r"/run-[^/]+\.swanlab$")),  # with its config
    "dumps": ("rollouts", re.compile(r"/\d+\.jsonl$")),
    "tables": ("rollouts", re.compile(r"/[^/]*_\d+_[0-9a-f]{8,}\.table\.json$")),
}
_MAY_BE_OF_A_SERIES = lazy.pattern(r"tfevents|\.(?:jsonl?|parquet|swanlab)$")
_IN_A_DATABASE: dict[str, Kind] = {"mlflow": "mlflow", "trackio": "trackio"}
_DATABASE_SUFFIX = lazy.pattern(r"\.db$|/mlflow[^/]*\.sqlite3?$")
_KINDS: dict[str, Kind] = {
    ".jsonl": "jsonl",
    ".json": "state",
    ".wandb": "wandb",
    ".swanlab": "swanlab",
    ".csv": "table",
    ".tsv": "table",
    ".ipynb": "notebook",
    ".parquet": "rollouts",
}


class StreamId(Struct, frozen=True, gc=False):
    path: str  # of the file or of a series' folder, with no link in it; or the source, for a pipe
    series: SeriesName | None = None
    part: str | None = None  # the run in a table, KIND:ID in a database, or the tag in a folder of `add_scalars`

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
        kind = "tensorboard" if "tfevents" in name else _KINDS.get(os.path.splitext(name)[1], "console")
        return _IN_A_DATABASE.get(self.part.partition(":")[0], kind) if self.part and kind != "table" else kind

    @property
    def run_id(self) -> str | None:
        """The tracker's id of a run that lies in a database."""
        return self.part.partition(":")[2] if self.part and self.kind in _IN_A_DATABASE else None

    @property
    def curve(self) -> tuple[str, str] | None:
        """Its writer's own folder and its key, if `add_scalars(TAG, {KEY: ...})` may have made this folder.

        PyTorch calls such a folder TAG_KEY, and tensorboardX calls it TAG/KEY.
        """
        if self.series != "events" or not self.part:
            return None
        splits = (self.path.rpartition(one) for one in (f"/{self.part.replace('/', '_')}_", f"/{self.part}/"))
        folder, _, key = max(splits)
        return (folder, key) if folder else None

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
        """List its files in reading order. Of checkpoints and verl's tables, the latest repeats all the others.

        A database is no run's own file, and whoever writes it may be another run.
        """
        if self.series is None:
            return [self.path] if self.run_id is None else []
        try:
            names = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        inside = "/trainer_state.json" if self.series == "checkpoints" else ""
        paths = (f"{self.path}/{name}{inside}" for name in names)
        whole = StreamId(self.path, self.series)
        members = sorted((path for path in paths if StreamId.series_of(path) == whole), key=order_in_series)
        if self.series == "checkpoints":
            return sorted(filter(os.path.isfile, members), key=os.path.getmtime)[-1:]
        if self.series == "tables" and members and os.path.basename(members[0]).startswith("generations_"):
            readable = [path for path in members if os.path.getsize(path) <= MAX_DOCUMENT_BYTES]
            return list(dict.fromkeys([*readable[-1:], members[-1]]))  # one that is too long is counted as such
        if self.series == "swanlab" and os.path.isfile(config := f"{self.path}/files/config.yaml"):
            return [config, *members]
        return members


def is_named_as_a_database(path: str) -> bool:
    return _DATABASE_SUFFIX.search(path) is not None


def order_in_series(path: str) -> tuple[int, str]:
    """Return a sort key: the first number in a file's name, which is a step or the time at which it was begun."""
    number = re.search(r"\d+", os.path.basename(path)) or re.search(r"\d+(?=/[^/]*$)", path)
    return int(number[0]) if number else 0, path

"""How a stream is named. Most are one file, and go by its path.

Some are a series of files, as in `/runs/tb//*tfevents*`, and some are one run's part of a table, as in
`/runs/export.csv//=baseline`. No real path holds the two slashes.
"""

import os
import re
from typing import Literal

Kind = Literal[
    "console", "callback", "jsonl", "tensorboard", "wandb", "state", "checkpoints", "table", "notebook", "rollouts"
]

CHECKPOINTS = "checkpoint-*/trainer_state.json"
_SERIES: dict[str, tuple[Kind, re.Pattern[str]]] = {
    "*tfevents*": ("tensorboard", re.compile(r"(?:^|/)[^/]*tfevents[^/]*$")),
    CHECKPOINTS: ("checkpoints", re.compile(r"/checkpoint-\d+/trainer_state\.json$")),
    "completions_*.parquet": ("rollouts", re.compile(r"/completions_\d+\.parquet$")),
    "*.jsonl": ("rollouts", re.compile(r"/\d+\.jsonl$")),
}
_KINDS: dict[str, Kind] = {
    ".jsonl": "jsonl",
    ".json": "state",
    ".wandb": "wandb",
    ".csv": "table",
    ".tsv": "table",
    ".ipynb": "notebook",
    ".parquet": "rollouts",
}


def series_of(path: str) -> str | None:
    """The series that a file's name makes it a member of."""
    for selector, (_, pattern) in _SERIES.items():
        if selector[-5:].strip("*") in path and (match := pattern.search(path)):
            return f"{path[: match.start()]}//{selector}"
    return None


def part_of_table(path: str, part: str) -> str:
    return f"{path}//={part}"


def path_of(stream: str) -> str:
    """The file, or a series' folder."""
    return stream.partition("//")[0]


def shown(stream: str, source: str) -> str:
    """The path to show for a stream, given the one that a file of it was found by."""
    return path_of(series_of(source) or stream) if is_series(stream) else source


def part_of(stream: str) -> str | None:
    return stream.partition("//=")[2] or None


def is_series(stream: str) -> bool:
    return stream.partition("//")[2] in _SERIES


def kind_of(stream: str) -> Kind:
    path, _, selector = stream.removesuffix(".gz").partition("//")
    if selector in _SERIES:
        return _SERIES[selector][0]
    if (name := os.path.basename(path)) == "rollwatch.jsonl":
        return "callback"
    return "tensorboard" if "tfevents" in name else _KINDS.get(os.path.splitext(name)[1], "console")


def files_of(stream: str) -> list[str]:
    """In the order in which they are read. Each checkpoint repeats those before it, so only the latest is given."""
    folder, _, selector = stream.partition("//")
    if selector not in _SERIES:
        return [folder]
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = (f"{folder}/{name}/trainer_state.json" if selector == CHECKPOINTS else f"{folder}/{name}" for name in names)
    members = sorted((path for path in paths if series_of(path) == stream), key=order_in_series)
    if selector == CHECKPOINTS:
        return sorted(filter(os.path.isfile, members), key=os.path.getmtime)[-1:]
    return members


def order_in_series(path: str) -> tuple[int, str]:
    """By the first number in its name, which is a step or the time at which it was begun."""
    number = re.search(r"\d+", os.path.basename(path)) or re.search(r"\d+(?=/[^/]*$)", path)
    return int(number[0]) if number else 0, path

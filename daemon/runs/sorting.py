"""Which streams a file gives: itself, its series, one for each run in a table, or none if it is a bystander.

A console log is always a run, so that one which we cannot read is reported. Other kinds of file lie in a run's folder
for many reasons, and count only once they show training. A file that the user has named always counts.
"""

import re
from contextlib import suppress
from pathlib import PurePath

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.files.csv_table import parts_in
from rollwatch.daemon.runs.previews import shows_training
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.whole import read_lines, read_whole

_HEAD_BYTES = 256 * 2**10
_HOLDS_A_COMPLETION = re.compile(rb'"(?:output|completion|response)"\s*:')
_OF_VALIDATION = re.compile(r"(?:/|[-_])(?:val|validation|eval)(?:[-_][^/]*)?//\*\.jsonl")  # verl dumps these alike
_OF_WANDB_ITSELF = re.compile(r"/wandb/(?:[^/]+/logs/)?debug[^/]*\.log$")


def streams_of(path: str, config: Config, *, is_named: bool) -> list[str]:
    """It reads the file, so it may block."""
    kind, series = places.kind_of(path), None if is_named else places.series_of(path)
    # Files named by number may as well be the seeds of a sweep.
    if kind == "table" and len(parts := _parts_of(path)) > 1:
        return [places.part_of_table(path, part) for part in parts]
    if series and (kind != "jsonl" or _HOLDS_A_COMPLETION.search(_head(path))):
        return [series] if not _OF_VALIDATION.search(series) and _is_a_log(path, config) else []
    return [path] if is_named or _is_a_log(path, config) else []


def _is_a_log(path: str, config: Config) -> bool:
    kind, name = places.kind_of(path), PurePath(path.removesuffix(".gz"))
    if kind == "console" and name.suffix != ".txt":
        return not _OF_WANDB_ITSELF.search(path)
    return name.name in ("trainer_state.json", "rollwatch.jsonl") or shows_training(path, config)


def _parts_of(path: str) -> list[str]:
    with suppress(UserError):
        return parts_in(read_lines(path))
    return []


def _head(path: str) -> bytes:
    with suppress(UserError):
        block, _ = next(read_whole(path, _HEAD_BYTES))
        return block if isinstance(block, bytes) else b""
    return b""

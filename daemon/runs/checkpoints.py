"""Finds on disk the last checkpoint that a run saved before a fault. It reads folders, so it may block.

A log may name its checkpoints relative to a working folder that it does not name, or not at all. A checkpoint that
was only guessed at must prove itself: the last record in its `trainer_state.json` has to be one of the run's own.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.runs.copies import agree
from rollwatch.daemon.store.schema import CheckpointSearch
from rollwatch.processors.assembly.keys import layout_of, training_signals
from rollwatch.processors.history.entries import Entry, History

_CHECKPOINT = re.compile(r"(?:checkpoint-|global_step_?|iter_|step[-_])(\d{1,12})")
_OUTPUT_OPTION = re.compile(r"\0--output[-_]dir[=\0]([^\0]+)")
_RECORDS_MATCHED = 10_000
_FOLDERS_ABOVE = 3
_SEARCH_DEPTH = 4
_MOST_FOLDERS_SEARCHED = 5000
_NEVER_AN_OUTPUT = re.compile(r"\..*|wandb|kept|node_modules|site-packages|__pycache__|venv")


def latest_records(history: History) -> list[Entry]:
    count = history.count("records")
    return [replace(row, fields={}) for row in history.rows("records", range(count - _RECORDS_MATCHED, count + 1))]


def find_checkpoint(search: CheckpointSearch, records: Sequence[Entry]) -> str | None:
    logs = [Path(os.fsdecode(path)) for path in search.logs]
    working, said = _writers_of(logs)
    near = [folder for log in logs for folder in islice(log.parents, _FOLDERS_ABOVE)]
    bases = list(dict.fromkeys([*working, *near, Path.cwd()]))
    named = [Path(one.path) for one in search.logged if one.path]
    found = [(one.step, path) for one in search.logged if one.path for path in _existing(one.path, bases)[:1]]
    for folder in (found for output in (*search.outputs, *said) for found in _existing(output, bases)[:1]):
        found += _checkpoints_in(folder, records, must_prove=False)
    if not found:
        guesses = _output_folders([*working, *(log if log.is_dir() else log.parent for log in logs), *near])
        found = next(filter(None, (_checkpoints_in(folder, records, must_prove=True) for folder in guesses)), [])
    good = [one for one in found if search.before_step is None or one[0] < search.before_step]
    if good:
        return str(max(good)[1])
    # Where nothing of the trainer's output can be seen from here, a job may still reach it, as through `srun`.
    is_out_of_sight = not found and not any(_existing(str(path.parent), bases) for path in named if path.parent.name)
    return search.as_logged if is_out_of_sight else None


def _writers_of(logs: list[Path]) -> tuple[list[Path], list[str]]:
    """The working folders and the `--output_dir` options of the processes that write these consoles."""
    paths, folders, outputs = set(map(str, logs)), list[Path](), list[str]()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if not paths.isdisjoint(str((process / "fd" / fd).readlink()) for fd in "12"):
                folders.append((process / "cwd").readlink())
                outputs += _OUTPUT_OPTION.findall(os.fsdecode((process / "cmdline").read_bytes()))
    return folders, outputs


def _existing(path: str, bases: list[Path]) -> list[Path]:
    with suppress(ValueError, RuntimeError):
        return [one.resolve() for base in bases if os.path.isdir(one := base / Path(path).expanduser())]  # noqa: PTH112
    return []


def _checkpoints_in(folder: Path, records: Sequence[Entry], *, must_prove: bool) -> list[tuple[int, Path]]:
    """Each with its step as the run counts it, which differs from the trainer's where it was estimated."""
    found = []
    with suppress(OSError):
        for path in folder.iterdir():
            if not (name := _CHECKPOINT.fullmatch(path.name)):
                continue
            if (state := path / "trainer_state.json").is_file():
                found += [(step, path) for step in _steps_of_last_record(state, records)[-1:]]
            elif not (must_prove or path.name.startswith("checkpoint-")):  # a Trainer writes that file last
                found.append((int(name[1]), path))
    return found


def _steps_of_last_record(state: Path, records: Sequence[Entry]) -> list[int]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        saved = json.loads(state.read_bytes())
        for row in reversed(saved["log_history"]):
            if (layout := layout_of(tuple(row))).defining:
                signals, since = training_signals(layout, row), saved["global_step"] - row["step"]
                same = [one.step for one in records if agree([signals], [one.signals])]
                # Steps after the record count only where the run's steps are the trainer's own.
                return [saved["global_step"]] if row["step"] in same else [step + bool(since) for step in same]
    return []


def _output_folders(tops: Iterable[Path]) -> Iterator[Path]:
    """Those that hold a Trainer's checkpoints, nearest first."""
    seen: set[Path] = set()
    for top in tops:
        level = [top]
        for _ in range(_SEARCH_DEPTH):
            below = []
            for folder in (one for one in level if one not in seen and one.parent != one):
                seen.add(folder)
                with suppress(OSError), os.scandir(folder) as listing:
                    names = [entry.name for entry in listing if entry.is_dir()]
                    if any(name.startswith("checkpoint-") for name in names):
                        yield folder
                    below += [
                        folder / name
                        for name in names
                        if not (_NEVER_AN_OUTPUT.fullmatch(name) or _CHECKPOINT.fullmatch(name))
                    ]
                if len(seen) > _MOST_FOLDERS_SEARCHED:
                    return
            level = below

"""`report` and `series`: what the commands `report` and `export` print, as Python values."""

import argparse
import io
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from rollwatch.daemon.cli.reading import Bugs, replay_logs
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.exporters import table
from rollwatch.exporters.terminal.report import render_report
from rollwatch.exporters.views import to_json
from rollwatch.processors.history.entries import each_step
from rollwatch.processors.snapshot import RunSnapshot

Log = str | os.PathLike[str]

_WIDTH = 120
# The colours are a light theme's, whatever the notebook's is.
_HTML = (
    '<pre style="color:{foreground};background:{background};padding:1em;line-height:1.25;overflow:auto">{code}</pre>'
)


class Error(Exception):
    """A log or a config cannot be read. The message names it, and says why."""


class Report(list[dict[str, Any]]):
    """A list of runs, each a dict. In a notebook it displays as the text report."""

    _snapshots: Sequence[RunSnapshot] = ()

    def _repr_html_(self) -> str:
        return self._printed().export_html(code_format=_HTML, inline_styles=True)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(self._printed().export_text())

    def _printed(self) -> Console:
        console = Console(file=io.StringIO(), width=_WIDTH, record=True, highlight=False, force_jupyter=False)
        console.print(*render_report(self._snapshots))
        return console


def report(log: Log, /, *logs: Log, config: Log | None = None, detail: bool = False) -> Report:
    """Judge the runs in these files, folders, globs or `wandb:` sources.

    The result is the list that `rollwatch report --json` has under `runs`, and `detail` is that command's `--detail`.
    """
    runs = _replay((log, *logs), config)
    detailed = [run.snapshot(detail=True) for run in runs]
    result = Report(json.loads(to_json(detailed if detail else [run.snapshot(detail=False) for run in runs])))
    result._snapshots = detailed
    return result


def series(log: Log, /, *logs: Log, keys: str | Iterable[str] = (), config: Log | None = None) -> dict[str, list[Any]]:
    """Every logged number, as columns of one length: `run`, `attempt`, `step`, and then one for each key.

    `keys` are names or globs, of the logs' keys or of our signals. A value that was not logged at a step is None.
    """
    globs = [keys] if isinstance(keys, str) else list(keys)
    runs = [(run, table.Keys(*run.pipeline.state.run.names())) for run in _replay((log, *logs), config)]
    chosen = list(dict.fromkeys(name for _, its_keys in runs for name in its_keys.chosen(globs)))
    if not chosen:
        raise Error(f"no key matches {' or '.join(globs)}" if globs else "the logs hold no values that we can read")
    rows = [
        row
        for run, its_keys in runs
        for row in table.rows_of(run.pipeline.state.name, its_keys, chosen, each_step(run.history))
    ]
    columns: dict[str, list[Any]] = {name: [getattr(row, name) for row in rows] for name in table.OWN_COLUMNS}
    for place, name in enumerate(chosen):
        if any(row.cells[place] != table.ABSENT for row in rows):
            cells = (row.cells[place] for row in rows)
            columns[table.heading_of(name)] = [None if cell == table.ABSENT else _number(cell) for cell in cells]
    return columns


def _number(cell: float | str | None) -> float | None:
    """Read back a cell, in which a table spells NaN and infinity out."""
    return float(cell) if isinstance(cell, str) else cell


def _replay(logs: Iterable[Log], config: Log | None) -> list[Replayed]:
    """Read logs as `report` does. No shell has expanded a `~` for us."""
    paths = [os.path.expanduser(log) for log in logs]  # noqa: PTH111 (a glob or a `wandb:` source is no path)
    arguments = argparse.Namespace(logs=paths, config=None if config is None else Path(config).expanduser())
    try:
        return replay_logs(arguments, Bugs(), keeps_history=True)
    except UserError as error:
        raise Error(str(error)) from None

"""Trackio: a project's SQLite database, and the fragments of JSON lines that it writes instead on a network mount.

Trackio records no ending, so a run ends only by a Trainer's last row, or by reaching the last step of its config.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.files.run_config import described_by
from rollwatch.daemon.formats.files.wandb_history import WandbHistory, numbers_in
from rollwatch.daemon.sources.binary import MAX_RECORD_BYTES, DatabaseLayout, Frames, Page, pages_in
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Ended, Item, Row, TrackerRun


def _layout(run: str) -> DatabaseLayout:
    return DatabaseLayout(
        kind="trackio",
        columns=frozenset({run, "run_name", "timestamp", "step", "metrics"}),
        run=run,
        name="run_name",
        seconds="ifnull((julianday(timestamp) - julianday('1970-01-01')) * 86400, 0.0)",
        values=f"CAST(step AS INT), CASE WHEN length(metrics) < {MAX_RECORD_BYTES} THEN CAST(metrics AS TEXT) END",
        runs=f"SELECT CAST({run} AS TEXT), CAST(run_name AS TEXT), '', 0, rowid FROM configs WHERE {run} NOT NULL",
        settings=f"SELECT '', CAST(config AS TEXT) FROM configs WHERE {run} = ?",
    )


LAYOUTS = _layout("run_id"), _layout("run_name")  # older versions know a run only by its name
_OPENING = r'\{"v": ?1, ?"kind": ?"(?:metric|system_metric|alert)", ?"project":'
_OF_A_TRAINER = {"train/epoch", "train/global_step"}


class Trackio(Struct):
    """Reads a database's pages."""

    history: WandbHistory = field(default_factory=WandbHistory)
    run_id: str | None = None
    has_loss: bool = False  # in the latest of a Trainer's rows that was no evaluation

    def read(self, frames: Frames) -> Iterator[Item]:
        for page in pages_in(frames, Page[tuple[int, str | None]]):
            if page is None:
                yield UNPARSABLE
                continue
            yield from self.described(page.run_id, mappings.parse(page.settings[0][1]) if page.settings else None)
            for step, text in page.rows:
                yield from self.logged(step, mappings.parse(text or ""))

    def described(self, run_id: str, config: Any) -> Iterator[Item]:
        if run_id[: limits.LABEL_CHARS] != self.run_id:
            self.run_id = mappings.storable(run_id[: limits.LABEL_CHARS])
            yield TrackerRun(self.run_id)
        if isinstance(config, dict):  # Trackio's own entries are such as `_Created`
            yield from described_by({key: one for key, one in config.items() if not re.match("_[A-Z]", str(key))})

    def logged(self, step: object, metrics: Any) -> list[Item]:
        if not isinstance(metrics, dict):
            return [UNPARSABLE]
        fields = mappings.plain(dict(numbers_in(metrics)))
        items = self.history.read(fields | {"_step": step}, format_name="trackio")
        if not fields.keys() >= _OF_A_TRAINER:
            return [replace(one, may_be_last=True) if isinstance(one, Row) else one for one in items]
        if any(key.startswith(("eval/", "test/")) for key in fields):
            return items
        # A Trainer takes the summary out of its last row, which is then the only one that has no loss.
        had_loss, self.has_loss = self.has_loss, "train/loss" in fields
        return [*items, Ended()] if had_loss and not self.has_loss else items


class Fragments(Struct):
    run: Trackio | None = None

    def open(self, line: str) -> Said:
        return self.read(line) if line.startswith('{"v":') and re.match(_OPENING, line) else None

    def read(self, line: str) -> Said:
        match mappings.parse(line):
            case {"kind": "metric", "run": str(name), "metrics": metrics} as record:
                run = self.run = self.run or Trackio()
                described = run.described(str(record.get("run_id") or name), record.get("config"))
                return [*described, *run.logged(record.get("step"), metrics)]
            case {"kind": str()}:
                return ()
        return [UNPARSABLE] if line.strip() else ()

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        return ()

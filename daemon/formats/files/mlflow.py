"""MLflow's SQLite database: a run's metrics, its parameters and its status."""

import math
import sys
from collections.abc import Iterator

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.run_config import described_by
from rollwatch.daemon.formats.files.tracked import Scalar, TrackedRows, late_rows
from rollwatch.daemon.sources.binary import DatabaseLayout, Frames, Page, pages_in
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Ended, Item
from rollwatch.processors.events import Error, Skipped

LAYOUT = DatabaseLayout(
    kind="mlflow",
    columns=frozenset({"run_uuid", "key", "value", "timestamp", "step", "is_nan"}),
    run="run_uuid",
    name="''",
    seconds="ifnull(timestamp / 1e3, 0.0)",
    values="""CAST(timestamp AS INT), CAST(step AS INT), CASE WHEN NOT is_nan THEN CAST(value AS REAL) END,
        CAST(key AS TEXT)""",
    # A run with no metrics is listed only if it has failed, as on its first step.
    runs="""SELECT CAST(run_uuid AS TEXT), CAST(name AS TEXT),
        CASE lifecycle_stage WHEN 'deleted' THEN 'deleted' ELSE ifnull(CAST(status AS TEXT), '') END, end_time / 1e3,
        (SELECT ifnull(max(rowid), 0) FROM params WHERE run_uuid = runs.run_uuid)
        FROM runs WHERE run_uuid NOT NULL
        AND (status = 'FAILED' OR EXISTS (SELECT 1 FROM metrics WHERE run_uuid = runs.run_uuid))""",
    settings="SELECT CAST(key AS TEXT), CAST(value AS TEXT) FROM params WHERE run_uuid = ?",
)
_ENDS: dict[str, Item] = {
    "FINISHED": Ended("at_exit"),
    "FAILED": Error("unexplained", "process", "MLflow says that the run failed"),
    "KILLED": Error("interrupt", "process", "MLflow says that the run was killed"),
    "deleted": Error("interrupt", "process", "The run has been deleted from MLflow"),
}
_LEFT_EARLY = Error("unexplained", "process", "The script ended before its Trainer did, though MLflow says FINISHED")
_A_TRAINERS_PARAMETERS = {"num_train_epochs", "logging_strategy", "report_to"}
_NOT_TRAINING = ("system/", "profiling/")

_Row = tuple[int, int, float | None, str]  # milliseconds, step, value and key


class Mlflow(Struct):
    rows: TrackedRows = field(default_factory=TrackedRows)
    newest: tuple[int, int] = (0, 0)  # the time and the step of the latest value
    is_a_trainers: bool = False

    def read(self, frames: Frames) -> Iterator[Item]:
        for page in pages_in(frames, Page[_Row]):
            if page is None:
                yield Skipped("damaged")
                continue
            if page.settings:
                config = {key.replace("/", "."): mappings.setting_in(text) for key, text in page.settings}
                self.is_a_trainers = config.keys() >= _A_TRAINERS_PARAMETERS
                yield from described_by(config)
            in_turn, late = self._scalars(page.rows)
            yield from self.rows.read_scalars("mlflow", in_turn)
            yield from late_rows("mlflow", late)
            if page.state == "FINISHED" and self.is_a_trainers and self.rows.awaits_summary:
                yield _LEFT_EARLY
            elif page.state in _ENDS:
                yield _ENDS[page.state]

    def _scalars(self, rows: list[_Row]) -> tuple[list[Scalar], list[Scalar]]:
        """Return the values by time, with the late ones apart. A Trainer logs through threads, which may overtake."""
        in_turn, late = list[Scalar](), list[Scalar]()
        for time, step, value, key in sorted(rows, key=lambda row: row[0]):
            if key.startswith(_NOT_TRAINING):
                continue
            number = math.nan if value is None else value * math.inf if abs(value) == sys.float_info.max else value
            name = key[: limits.TEXT_CHARS].replace("_at_", "@") if key.startswith("val") else key
            if time < self.newest[0] and step < self.newest[1]:
                late.append((step, name, number))
            else:
                in_turn.append((step, name, number))
                self.newest = time, step
        return in_turn, late

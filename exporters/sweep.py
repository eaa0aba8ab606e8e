"""A sweep as one table. The terminal and the page print the same cells, and CSV has the figures behind them."""

import csv
from collections.abc import Callable, Sequence
from typing import TextIO

from msgspec import Struct
from msgspec.structs import astuple

from rollwatch.exporters.table import as_text
from rollwatch.processors.history.summary import Outcome, score
from rollwatch.processors.snapshot import HEALTH_ORDER
from rollwatch.processors.wording import number, percent


class Cell(Struct, frozen=True):
    text: str
    order: float | str | None  # what it sorts by; None goes last
    more: str | None = None


class Heading(Struct, frozen=True):
    name: str
    title: str
    is_number: bool


class SweepTable(Struct, frozen=True):
    headings: list[Heading]
    rows: list[list[Cell]]
    note: str


_ABSENT = Cell("-", None)
_NOTE = (
    "Rewards are means over a tenth of the run, from 5 to 100 records. "
    "Waste counts from the onset of an incident that did not recover."
)


def _figure(value: float | None, step: int | None = None, word: Callable[[float], str] = number) -> Cell:
    return _ABSENT if value is None else Cell(word(value), value, None if step is None else f"step {step:,}")


def _validation(outcome: Outcome) -> Cell:
    """Give the best validation with its step, since the checkpoint that stands beside it may be of another."""
    if (best := outcome.best_validation) is None:
        return _ABSENT
    word, order = ("", best) if outcome.validation_signal == "validation" else ("loss ", -best)
    return Cell(f"{word}{score(best)} at step {outcome.best_validation_step:,}", order, outcome.best_validation_path)


def _learning(outcome: Outcome) -> Cell:
    return _ABSENT if outcome.learning == "unknown" else Cell(outcome.learning, outcome.learning)


def _resume(outcome: Outcome) -> Cell:
    step = outcome.resume_step
    return _ABSENT if step is None else Cell(f"step {step:,}", step, outcome.resume_path)


def _whole(count: float) -> str:
    return f"{count:,.0f}"


def _hours(hours: float | None) -> Cell:
    return _figure(hours or None, word=lambda value: "<0.1" if value < 0.05 else f"{value:,.1f}")


_COLUMNS: dict[Heading, Callable[[Outcome], Cell]] = {
    Heading("health", "health", False): lambda one: Cell(one.health, HEALTH_ORDER.index(one.health)),
    Heading("name", "run", False): lambda one: Cell(one.name, one.name),
    Heading("step", "last step", True): lambda one: _figure(one.step, word=_whole),
    Heading("final_reward", "final reward", True): lambda one: _figure(one.final_reward, word=score),
    Heading("best_reward", "best reward", True): lambda one: _figure(one.best_reward, one.best_reward_step, score),
    Heading("learning", "trend", False): _learning,
    Heading("best_validation", "best validation", True): _validation,
    Heading("resume_step", "resume from", True): _resume,
    Heading("wasted_steps", "wasted steps", True): lambda one: _figure(one.wasted_steps or None, word=_whole),
    Heading("wasted_hours", "wasted hours", True): lambda one: _hours(one.wasted_hours),
    Heading("wasted_gpu_hours", "wasted GPU-hours", True): lambda one: _hours(one.wasted_gpu_hours),
    Heading("tied_share", "tied groups", True): lambda one: _figure(one.tied_share, word=percent),
    Heading("verdict", "verdict", False): lambda one: Cell(one.verdict, one.verdict),
}


def sweep_table(outcomes: Sequence[Outcome]) -> SweepTable:
    """Lay out a sweep's table, without the columns that no run can fill."""
    columns = {heading: list(map(cell_of, outcomes)) for heading, cell_of in _COLUMNS.items()}
    filled = {heading: cells for heading, cells in columns.items() if any(cell is not _ABSENT for cell in cells)}
    return SweepTable(list(filled), [list(row) for row in zip(*filled.values(), strict=True)], _NOTE)


def write_csv(file: TextIO, outcomes: Sequence[Outcome]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(Outcome.__struct_fields__)
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in astuple(one)] for one in outcomes)

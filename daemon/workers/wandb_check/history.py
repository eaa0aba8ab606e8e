"""A run's validations, wherever they were read from."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_number, layout_of


class Figure(Enum):
    """A figure that the check reads. The value lists the keys it has been logged under, oldest first."""

    REWARD = ("val/reward",)
    ROLLOUTS = ("val/n_rollouts",)
    WITH_REWARD = ("val/n_rollouts_w_reward",)
    WITH_TRACE = ("val/n_rollouts_w_trace",)
    RESPONSE_LENGTH = ("val/mean_response_length", "val/mean_response_length_per_turn")  # renamed in 1.0


KEYS = tuple(key for figure in Figure for key in figure.value)


class CouldNotCheckError(Exception):
    """The run could not be read. That says nothing about its health."""


class Validation(Struct, frozen=True):
    step: int
    values: dict[str, float | None]  # None was logged as null; a key that was not logged is absent.

    def key(self, figure: Figure) -> str | None:
        """The key under which this validation logged the figure, if it did."""
        return next((key for key in figure.value if key in self.values), None)

    def value(self, figure: Figure) -> float | None:
        key = self.key(figure)
        return None if key is None else self.values[key]

    def mean(self) -> float | None:
        numbers = [value for value in self.values.values() if value is not None]
        return sum(numbers) / len(numbers) if numbers else None

    def name_of_mean(self) -> str:
        first, *others = self.values
        return f"the mean of {first} and {len(others)} more" if others else first


class RunInfo(Struct, frozen=True):
    name: str
    source: str  # ENTITY/PROJECT, or a file
    id: str | None = None
    state: str | None = None  # as W&B names it; a console log has none
    matches: int = 1  # how many runs fitted the request; this is the newest


class Score(Struct, frozen=True):
    """What another trainer's validations hold: a reward or a loss, as the mean of whatever keys they have."""

    is_loss: bool


class History(Struct, frozen=True):
    run: RunInfo
    validations: tuple[Validation, ...]  # in step order
    caveats: tuple[str, ...] = ()  # what the reader had to leave out, as sentences
    score: Score | None = None  # None for a run of Agent Lightning


def validation_values(row: Mapping[str, object]) -> dict[str, float | None]:
    """The figures in a logged row. Empty unless the row is a validation."""
    return {key: _number(row[key]) for key in KEYS if key in row}


def join_on_step(rows: Iterable[Mapping[str, object]]) -> tuple[Validation, ...]:
    """Gather W&B history rows, each of which may hold only some of the keys, into one validation per step."""
    steps: dict[int, dict[str, float | None]] = {}
    for row in rows:
        step = row.get("_step")
        if isinstance(step, int | float) and (values := validation_values(row)):
            steps.setdefault(int(step), {}).update(values)
    return tuple(Validation(step, values) for step, values in sorted(steps.items()))


def _number(value: object) -> float | None:
    # W&B spells non-finite numbers "NaN", "Infinity" and "-Infinity", all of which float() reads.
    if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return None


Rows = Iterable[tuple[int, Fields]]  # by the trainer's own step

_LIGHTNING_TRAINING_KEY = "training/n_rollouts"
_VERL_PREFIXES = ("actor/", "critic/")  # Agent Lightning trains with verl
_SIGNALS = ("validation", "validation_loss")  # the better measure first


def may_be_another_trainers(history: History) -> bool:
    """Whether nothing proves Agent Lightning. Anyone may log `val/reward`, but only it the other figures."""
    return all(validation.values.keys() <= set(Figure.REWARD.value) for validation in history.validations)


def with_other_evaluations(history: History, rows: Rows) -> History:
    """The history as it is, unless the rows show that another trainer logged them."""
    scores: dict[str, dict[int, Validation]] = {signal: {} for signal in _SIGNALS}
    keys: set[str] = set()
    has_trained, previous_step = False, 0
    for step, fields in rows:
        if step < previous_step:  # a restart, which abandons what came after its checkpoint
            scores = {name: {at: one for at, one in kept.items() if at < step} for name, kept in scores.items()}
        layout, previous_step = layout_of(tuple(fields)), step
        keys.update(fields)
        has_trained |= bool(layout.defining)
        for signal in scores.keys() & layout.validation.keys():
            scores[signal][step] = Validation(step, {key: as_number(fields[key]) for key in layout.validation[signal]})

    best = next((signal for signal in _SIGNALS if scores[signal]), None)
    fits_lightning = not has_trained or any(key.startswith(_VERL_PREFIXES) for key in keys)
    if _LIGHTNING_TRAINING_KEY in keys or (fits_lightning and (history.validations or best is None)):
        return history
    validations = tuple(scores[best].values()) if best else ()
    return replace(history, validations=validations, score=Score(is_loss=best == "validation_loss"))


def by_own_step(wandb_rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, Fields]]:
    """Yield rows by the trainer's step. An export has a null for each key that a row lacks, so nulls are dropped."""
    history = WandbHistory()
    for wandb_row in wandb_rows:
        for row in history.read(mappings.plain({key: value for key, value in wandb_row.items() if value is not None})):
            if isinstance(row, Row) and row.step is not None:
                yield row.step, row.fields

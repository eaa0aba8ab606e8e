"""A run's validations, wherever they were read from."""

from collections.abc import Iterable, Mapping
from enum import Enum

from msgspec import Struct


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

"""The evaluations of a run that is not Agent Lightning's, and so logs no counts of rollouts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.daemon.workers.wandb_check.history import Figure, History, Score, Validation
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_number, layout_of

Rows = Iterable[tuple[int, Fields]]  # by the trainer's own step

_LIGHTNING_TRAINING_KEY = "training/n_rollouts"
_VERL_PREFIXES = ("actor/", "critic/")  # Agent Lightning trains with verl
_SIGNALS = ("validation", "validation_loss")  # the better measure first


def may_be_another_trainers(history: History) -> bool:
    """Anyone may log `val/reward`, but only Agent Lightning the other figures."""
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
    """Exported history has a null for each key that a row lacks, so here a null is no value."""
    history = WandbHistory()
    for wandb_row in wandb_rows:
        for row in history.read(mappings.plain({key: value for key, value in wandb_row.items() if value is not None})):
            if isinstance(row, Row) and row.step is not None:
                yield row.step, row.fields

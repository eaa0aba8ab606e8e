"""Reads a run from its console log, where the trainer prints the same figures that it sends to W&B."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from rollwatch.daemon.workers.wandb_check.history import (
    CouldNotCheckError,
    History,
    RunInfo,
    Validation,
    validation_values,
)
from rollwatch.daemon.workers.wandb_check.other_trainers import Rows, may_be_another_trainers, with_other_evaluations

_FIRST_TRAINING_STEP = 1


def history_of_log(
    path: Path, run_name: str | None, rows: Iterable[tuple[int | None, Mapping[str, object]]], assembled: Rows = ()
) -> History:
    """Keep the validations that led to the end of the log.

    When the step goes back, the run was restarted. What it had logged from that step on describes weights that were
    thrown away; so does all of it, if training began again from the start.

    Other trainers may print no steps, so theirs are read from the `assembled` run.
    """
    kept: dict[int, Validation] = {}
    abandoned = 0
    previous_step: int | None = None
    for step, row in rows:
        if step is None:  # A validation always has a step; "Final validation metrics" merely repeats one.
            continue
        if previous_step is not None and step < previous_step:
            resumed = step > _FIRST_TRAINING_STEP
            survivors = {at: validation for at, validation in kept.items() if resumed and at < step}
            abandoned += len(kept) - len(survivors)
            kept = survivors
        previous_step = step
        if values := validation_values(row):
            kept[step] = Validation(step, values)

    caveats = (
        (f"The run was restarted; validations of abandoned steps were left out: {abandoned}.",) if abandoned else ()
    )
    history = History(RunInfo(run_name or path.name, str(path)), tuple(kept.values()), caveats)
    if may_be_another_trainers(history):
        history = with_other_evaluations(history, assembled)
    if previous_step is None and history.score is None:
        raise CouldNotCheckError(f"{path} has no metrics that we can read; is the trainer's console logger on?")
    return history

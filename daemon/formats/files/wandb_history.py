"""Rows of a W&B history, from the service or from a run's file, and the trainer's own step in them.

W&B's `_step` counts the calls to `wandb.log`. It is the trainer's step only if the trainer passes its own, as verl
does. The others log theirs as a key, and TRL makes dozens of calls a step just to time itself.
"""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from rollwatch.processors.assembly.items import Item, Row
from rollwatch.processors.assembly.keys import as_step
from rollwatch.processors.events import Fields

_STEP_KEYS = ("train/global_step", "training/global_step", "trainer/global_step", "global_step", "step")
_OWN_AXIS = re.compile(r"(?:rollout|train|training|grpo|ppo|rl|sft|update|optim|optimizer)[_/]step")
_NOT_TRAINING = ("_", "profiling/")
_TOTAL_STEPS = (
    ("max_steps",),
    ("trainer", "total_training_steps"),
    ("actor_rollout_ref", "actor", "optim", "total_training_steps"),
    ("num_rollout",),
)


class WandbHistory(Struct):
    axis: str | None = None  # the key that holds the trainer's step
    step: int | None = None  # its latest value

    def read(self, row: Fields, size_bytes: int = 0) -> list[Item]:
        """Take a flat row with W&B's own keys in it. One that has no axis belongs to the latest step."""
        fields = {key: value for key, value in row.items() if not key.startswith(_NOT_TRAINING)}
        if self.axis not in _STEP_KEYS:
            self.axis = _named_axis(fields) or self.axis or _own_axis(fields)
        if self.axis is not None and (step := as_step(fields.get(self.axis))) is not None:
            self.step = step
        if not fields.keys() - {self.axis}:
            return []
        return [Row("wandb", fields, self._step_of(row), size_bytes=size_bytes, is_certain=True)]

    def _step_of(self, row: Fields) -> int | None:
        return as_step(row.get("_step")) if self.step is None else self.step


def total_steps(config: Mapping[str, Any]) -> int | None:
    """How far a run's config says that it will go."""
    for path in _TOTAL_STEPS:
        value: Any = config
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if total := as_step(value):
            return total
    return None


def _named_axis(fields: Fields) -> str | None:
    return next((key for key in _STEP_KEYS if _is_whole(fields.get(key))), None)


def _own_axis(fields: Fields) -> str | None:
    return next((key for key in fields if _OWN_AXIS.fullmatch(key) and _is_whole(fields[key])), None)


def _is_whole(value: object) -> bool:
    return as_step(value) is not None and as_step(value) == value

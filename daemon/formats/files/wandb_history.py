"""Rows of a W&B history, or of a tracker that counts as W&B does, and the trainer's own step in them.

W&B's `_step` counts the calls to `wandb.log`. It is the trainer's step only if the trainer passes its own, as verl
does. The others log theirs as a key, and TRL makes dozens of calls a step just to time itself.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, field

from rollwatch.daemon.formats.files.tracked import OF_SLIMES_SAMPLER, TrackedRows
from rollwatch.daemon.formats.mappings import MAX_NESTING
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_step

_STEP_KEYS = ("train/global_step", "training/global_step", "trainer/global_step", "global_step", "step")
_OWN_AXIS = lazy.pattern(r"(?:rollout|train|training|grpo|ppo|rl|sft|update|optim|optimizer)[_/]step")
_SLIMES_AXIS = "train/step"
_SLIMES_BATCH_SIZES = "rollout_batch_size", "n_samples_per_prompt", "global_batch_size"
_MOST_STEPS_A_ROLLOUT = 10_000
_COUNTS_STEPS = lazy.pattern(r"step|iter|update|batch|episode", re.IGNORECASE)
_OF_EVALUATION = lazy.pattern(r"eval|test|(?<![a-z])val", re.IGNORECASE)
_NOT_TRAINING = ("_", "profiling/")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_TOTAL_STEPS = (
    ("max_steps",),
    ("trainer", "total_training_steps"),
    ("actor_rollout_ref", "actor", "optim", "total_training_steps"),
)


class WandbHistory(Struct):
    axis: str | None = None  # the key that holds the trainer's step
    step: int | None = None  # its latest value
    declared_axes: list[str] = []
    rows: TrackedRows = field(default_factory=TrackedRows)
    steps_a_rollout: int = 1

    def note_config(self, config: Mapping[str, Any]) -> None:
        """Note slime's steps a rollout. Its sampler's file counts rollouts, and its trainer's counts steps."""
        prompts, answers, batch = (as_step(config.get(key)) or 0 for key in _SLIMES_BATCH_SIZES)
        if batch and not config.get("wandb_always_use_train_step"):
            self.steps_a_rollout = min(max(prompts * answers // batch, 1), _MOST_STEPS_A_ROLLOUT)

    def declare_axis(self, key: str) -> None:
        """Note that the run has told W&B to chart some metric against this key."""
        is_new = key not in self.declared_axes and len(self.declared_axes) < limits.LABELS
        if is_new and len(key) <= limits.LABEL_CHARS and _COUNTS_STEPS.search(key) and not _OF_EVALUATION.search(key):
            self.declared_axes.append(key)

    def read(self, row: Fields, size_bytes: int = 0, format_name: str = "wandb") -> list[Item]:
        """Take a flat row with W&B's own keys in it. One that has no axis belongs to the latest step."""
        fields = {key: value for key, value in row.items() if not key.startswith(_NOT_TRAINING)}
        if self.rows.is_slime:
            self.axis = _SLIMES_AXIS
        elif self.axis not in _STEP_KEYS:
            self.axis = _named_axis(fields) or self.axis or self._own_axis(fields)
        if self.axis is not None and (step := as_step(fields.get(self.axis))) is not None:
            is_a_rollout = self.axis != _SLIMES_AXIS and not fields.keys().isdisjoint(OF_SLIMES_SAMPLER)
            self.step = as_step(step * self.steps_a_rollout) if is_a_rollout else step
        step = as_step(row.get("_step")) if self.step is None else self.step
        if step is None or not fields.keys() - {self.axis}:
            return []
        return self.rows.read(format_name, step, fields, size_bytes)

    def _own_axis(self, fields: Fields) -> str | None:
        axes = (key for key in fields if key in self.declared_axes or _OWN_AXIS.fullmatch(key))
        return next((key for key in axes if _is_whole(fields[key])), None)


def total_steps(config: Mapping[str, Any]) -> int | None:
    """How far a run's config says that it will go."""
    for path in _TOTAL_STEPS:
        value: Any = config
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if total := as_step(config.get(".".join(path), value)):
            return total
    return None


def numbers_in(row: Mapping[str, Any], scope: str = "", depth: int = 0) -> Iterator[tuple[str, float]]:
    """Yield the numbers of a row of JSON, with nested keys joined by `/`. An export has a null for a key not logged."""
    for key, value in row.items():
        if isinstance(value, int | float):
            yield f"{scope}{key}", value
        elif value in _NON_FINITE:
            yield f"{scope}{key}", float(value)
        elif isinstance(value, dict) and "_type" not in value and depth < MAX_NESTING:  # media have a type
            yield from numbers_in(value, f"{scope}{key}/", depth + 1)


def _named_axis(fields: Fields) -> str | None:
    return next((key for key in _STEP_KEYS if _is_whole(fields.get(key))), None)


def _is_whole(value: object) -> bool:
    return as_step(value) is not None and as_step(value) == value

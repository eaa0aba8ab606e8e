"""A JSON object with a list of numbers under each key, as a hand-written loop dumps its curves."""

from collections.abc import Iterator
from typing import Any

from rollwatch.daemon.formats.mappings import MAX_KEYS, MAX_NESTING
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import layout_of

_FEWEST_STEPS = 3
MOST_STEPS = 250_000  # they all come at once, and hold up the daemon for some seconds
_STEP_LISTS = ("steps", "iterations", "iters", "updates", "global_steps")


def lists_in(value: dict[str, Any], scope: str = "", depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    """Each list in nested objects, by its path."""
    for key, inner in value.items():
        if isinstance(inner, list):
            yield scope + key, inner
        elif isinstance(inner, dict) and depth < MAX_NESTING:
            yield from lists_in(inner, f"{scope}{key[:200]}/", depth + 1)


class TooLongError(Exception):
    """The curves have more than `MOST_STEPS`."""


def steps_in(document: dict[str, Any]) -> Iterator[Fields]:
    """Without steps or a loss beside them, rewards may as well be those of one evaluation's samples."""
    curves = {name: values for name, values in lists_in(document) if _is_a_curve(values)}
    if not curves or len(curves) > MAX_KEYS:
        return
    layout = layout_of(tuple(curves))
    step_key = layout.step_key or next((name for name in curves if name.rpartition("/")[2] in _STEP_LISTS), None)
    if not layout.defining or (axis := step_key or dict(layout.training).get("loss")) is None:
        return
    if len(curves[axis]) > MOST_STEPS:
        raise TooLongError
    # A list of another length, such as an evaluation's, does not say which steps it is of.
    in_step = {name: values for name, values in curves.items() if len(values) == len(curves[axis])}
    for number, values in enumerate(zip(*in_step.values(), strict=True), start=1):
        fields = dict(zip(in_step, values, strict=True))
        yield {"step": fields.pop(step_key) if step_key else number} | fields


def _is_a_curve(values: list[Any]) -> bool:
    return len(values) >= _FEWEST_STEPS and all(value is None or isinstance(value, int | float) for value in values)

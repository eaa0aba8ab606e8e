"""The settings that a trainer logs: flat, bounded and without secrets."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollwatch.processors.masking import MASK, excerpt, masked_value, names_a_secret

MOST_SETTINGS = 2000  # verl prints about 600, and Megatron with SGLang 1,200
SETTING_CHARS = 160

_DEEPEST = 8
_UNSET = ("None", "True", "False", "")

# Each product is the number of GPUs in the whole job. The first that a run has is used.
_GPU_COUNTS = (
    ("n_gpus_per_node", "nnodes"),
    ("actor_num_gpus_per_node", "actor_num_nodes"),
    ("gpus_per_node", "num_nodes"),
    ("global_world_size",),
    ("world_size",),
    ("gpu_count",),
)


def remember(settings: dict[str, str], values: Mapping[str, Any], literals: Iterable[str] = ()) -> None:
    """Add to a run's settings. Nested names are joined with dots, and a later value replaces an earlier one."""
    for name, value in _leaves(values, "", _DEEPEST):
        if (short := name[-SETTING_CHARS:]) in settings or len(settings) < MOST_SETTINGS:
            text = excerpt(_as_text(value), SETTING_CHARS, literals)
            text = MASK if text not in _UNSET and names_a_secret(short) else masked_value(short, text)
            # The runs of a sweep have nearly all of these in common.
            settings[sys.intern(short)] = sys.intern(text)


def _leaves(values: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and depth:
            yield from _leaves(value, f"{prefix}{name}.", depth - 1)
        else:
            yield f"{prefix}{name}", value


def _as_text(value: Any) -> str:
    """One spelling for a number, since one source has 1.0 where another has 1."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else str(value)


def gpu_count(settings: Mapping[str, str]) -> int | None:
    # verl's reward model and rollout have counts of their own, so the trainer's come last, and win.
    in_order = sorted(settings.items(), key=lambda item: item[0].startswith("trainer."))
    counts = {name.rpartition(".")[2]: int(text) for name, text in in_order if text.isdecimal() and len(text) < 7}
    for names in _GPU_COUNTS:
        if all(counts.get(name) for name in names):
            return math.prod(counts[name] for name in names)
    return None

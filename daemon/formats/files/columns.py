"""What a table's first line says: how its cells are parted, and what each column is for."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats.files.cells import split
from rollwatch.daemon.formats.files.samples import SampleKeys, sample_keys
from rollwatch.daemon.formats.mappings import MAX_KEYS
from rollwatch.processors import limits
from rollwatch.processors.key_mapping.layout import layout_of

DELIMITERS = ",;\t|"
_OF_RUN = " - "  # a W&B panel calls its columns `RUN - KEY`
_PANEL_BOUNDS = ("__MIN", "__MAX")
_ENDS_IN_A_VALUE = re.compile(r"(?:^|[\s:=])[-+]?\d[\d.e+/%-]{0,40}$")
_RUN_NAMES = ("run", "run_name", "run name", "run_id", "run_uuid", "experiment")
_KEY_NAMES = ("key", "metric", "metric_name", "tag", "variable", "name")
_VALUE_NAMES = ("value", "metric_value")
_STEP_OF_TOTAL = "global_step/max_steps"  # ms-swift's


class Header(Struct, frozen=True):
    delimiter: str
    keys: list[str]  # of each column, and empty for one that is not read
    shape: Literal["wide", "panel", "long", "samples"]
    step: int | None  # this and the next three are places among the columns
    run: int | None = None
    key: int | None = None
    value: int | None = None
    sample_keys: SampleKeys | None = None
    parts: list[str] = []


def header_in(line: str, part: str | None = None, delimiters: Iterable[str] = DELIMITERS) -> Header | None:
    """None unless it is nothing but names, with a step or a training signal among them."""
    if line.lstrip().startswith(("{", "|")) or len(line) > MAX_KEYS * limits.LABEL_CHARS:
        return None
    delimiter, names = max(((one, split(line, one) or []) for one in delimiters), key=lambda cut: len(cut[1]))
    names = [name[: limits.TEXT_CHARS] for name in names]
    parts = _runs_side_by_side(names)
    keys = _keys_of(part or parts[0], names) if parts else names[:MAX_KEYS]
    named = tuple(filter(None, keys))
    if len(named) < 2 or 2 * sum(bool(_ENDS_IN_A_VALUE.search(key)) for key in named) >= len(named):
        return None
    layout = layout_of(named)
    step_key = layout.step_key or (_STEP_OF_TOTAL if _STEP_OF_TOTAL in keys else None)
    if step_key is None and not layout.defining:
        return None
    step, run = keys.index(step_key) if step_key else None, _place_of(_RUN_NAMES, keys)
    key, value = _place_of(_KEY_NAMES, keys), _place_of(_VALUE_NAMES, keys)
    if parts:
        return Header(delimiter, keys, "panel", step, parts=parts)
    if key is not None and value is not None:
        return Header(delimiter, keys, "long", step, run, key, value)
    samples = sample_keys(named)
    return Header(delimiter, keys, "samples" if samples else "wide", step, run, value=value, sample_keys=samples)


def _runs_side_by_side(names: list[str]) -> list[str]:
    """A panel's first column is its axis, and every other is some run's."""
    columns = [name.rpartition(_OF_RUN)[0] for name in names[1:] if name]
    return list(dict.fromkeys(columns)) if all(columns) else []


def _keys_of(run: str, names: list[str]) -> list[str]:
    columns = (name.rpartition(_OF_RUN) for name in names[1:])
    return [names[0], *(key if its == run and not key.endswith(_PANEL_BOUNDS) else "" for its, _, key in columns)]


def _place_of(names: tuple[str, ...], keys: list[str]) -> int | None:
    lowered = [key.lower() for key in keys]
    return next((lowered.index(name) for name in names if name in lowered), None)

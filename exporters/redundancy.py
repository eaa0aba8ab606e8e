"""Finds the signals that tell a reader nothing, which the terminal and the page both leave out."""

import math
import re

from msgspec.structs import astuple

from rollwatch.processors.snapshot import RunSnapshot

_RESULT = re.compile(r"reward($|[/{])|accuracy|validation($|\{)")  # a zero in one of these is a finding
_TOTALS = {"reward/": "reward", "reward{source=": "reward", "reward_std{component=": "reward_std"}


def zeros(run: RunSnapshot) -> list[str]:
    """Return the signals whose every finite value is 0."""
    return [name for name, one in run.signals.items() if one.min == one.max == 0 and not _RESULT.match(name)]


def repeats(run: RunSnapshot) -> list[str]:
    """Return the signals that are the only part of their total, and have its values."""
    totals = {"accuracy": "reward"}
    for prefix, total in _TOTALS.items():
        if len(parts := [name for name in run.signals if name.startswith(prefix)]) == 1:
            totals[parts[0]] = total
    return [part for part, total in totals.items() if _are_alike(run, part, total)]


def _are_alike(run: RunSnapshot, part: str, total: str) -> bool:
    if part not in run.signals or total not in run.signals:
        return False
    figures = zip(astuple(run.signals[part]), astuple(run.signals[total]), strict=True)
    return all(math.isclose(one, other, rel_tol=1e-6) for one, other in figures)

"""Makes a flat row out of a dict as people log it: nested, with lists of rewards, or marked as an evaluation."""

from collections.abc import Iterator
from typing import Any

from rollwatch.daemon.formats.text import mappings
from rollwatch.processors.events import Fields
from rollwatch.processors.naming.known import is_known
from rollwatch.processors.naming.senses import counter_in, guess
from rollwatch.processors.naming.words import is_of_validation, words_in

_WRAPPERS = ("data", "logs", "metrics")  # verl's file logger and many callbacks nest the metrics beside the step
_NUMERIC = frozenset({float, int, bool, type(None)})
_STAGE_KEYS = ("split", "phase", "stage", "mode", "type", "event", "kind", "tag")


def as_metrics(mapping: dict[str, Any]) -> Fields:
    fields = mappings.plain(dict(_flattened(mapping)) if dict in map(type, mapping.values()) else mapping)
    if _NUMERIC.issuperset(map(type, fields.values())):
        return fields  # as nearly every row is
    for key in [key for key, value in fields.items() if isinstance(value, str | list) and guess(key)]:
        if _is_a_batch(values := fields[key]):
            fields[key] = sum(values) / len(values)
        elif not is_known(key):
            del fields[key]  # `reward_style: "strict"` is no reward that has gone missing
    if any(_names_an_evaluation(fields.get(key)) for key in _STAGE_KEYS):
        return {
            f"eval/{key}" if guess(key) and not is_of_validation(key) and not counter_in(key) else key: value
            for key, value in fields.items()
        }
    return fields


def _flattened(mapping: dict[str, Any], scope: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Joining a path with `/` gives back the names that a trainer split."""
    for key, value in mapping.items():
        if type(value) is not dict or not value or depth == mappings.MAX_NESTING:
            yield scope + key, value
        else:
            yield from _flattened(value, "" if not depth and key in _WRAPPERS else f"{scope}{key[:200]}/", depth + 1)


def _is_a_batch(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, int | float) for value in values)


def _names_an_evaluation(value: Any) -> bool:
    return isinstance(value, str) and words_in(value)[:1] in (["eval"], ["test"], ["valid"])

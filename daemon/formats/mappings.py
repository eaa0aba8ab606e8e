"""Reads one dict, printed as JSON or as a Python repr, into plain values that are safe to store."""

import ast
import json
import math
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec

from rollwatch.daemon.text import clean_text
from rollwatch.processors import limits
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.known import is_known
from rollwatch.processors.key_mapping.patterns import counter_in, guess, is_of_validation, words_in

MAX_REPR_CHARS = 256 * 2**10  # parsing Python source takes some hundred times its size in memory
MAX_CONTAINERS = 200_000  # lists and dicts in one line; each costs thirty times its brackets
MAX_KEYS = limits.HISTORY_KEYS + 1  # so that the history can tell, and count, that a line had too many
MAX_NESTING = 8
_MAX_NESTED_CHARS = 4096
_MAX_NESTED_ITEMS = 1000
_NAMES = {"nan": math.nan, "inf": math.inf}

_decode_numbers = msgspec.json.Decoder(dict[str, float], strict=False).decode


def parse_numbers(text: str) -> dict[str, float] | None:
    """The usual Trainer dict, whose values are all numbers, at many times the speed of `parse`."""
    if '"' in text or "\\" in text or len(text) > 4 * MAX_KEYS:
        return None
    try:
        return _decode_numbers(text.replace("'", '"'))
    except msgspec.DecodeError:
        return None


def parse(text: str) -> Any:
    """Any JSON or Python literal, or None if it is neither."""
    if len(text) > MAX_CONTAINERS and text.count("[") + text.count("{") > MAX_CONTAINERS:
        return None
    if '"' not in text and "\\" not in text:
        as_json = text.replace("'", '"').replace(": None", ": null").replace(": nan", ": NaN")
    else:
        as_json = text
    for decode in msgspec.json.decode, json.loads:  # the second is slower, but reads the NaN that trainers write
        try:
            return decode(as_json)
        except (ValueError, RecursionError, msgspec.DecodeError):
            continue
    if len(text) > MAX_REPR_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def setting_in(text: str) -> object:
    """Return the value that a printed setting stands for, so that it is spelt alike in every copy of a run."""
    return text if "(" in text or (value := parse(text)) is None else storable(value)


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=name) if name in _NAMES:
            return _NAMES[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand) if isinstance(number := _literal(operand), int | float):
            return -number
        case ast.Call(args=[wrapped, *_]):  # np.float64(0.5), tensor(0.5, device='cuda:0')
            return _literal(wrapped)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True)}
    return None


def plain(mapping: dict[str, Any]) -> dict[str, Any]:
    """Return a row to keep: quoted numbers become numbers, and what is too large is cut or left out."""
    fields = {}
    for key, value in mapping.items():
        if type(value) is str:
            try:
                value = float(value)
            except ValueError:
                value = storable(value)
        elif type(value) is not float:
            value = storable(value)
            if isinstance(value, dict | list) and len(str(value)) > _MAX_NESTED_CHARS:
                continue
        fields[key if key.isascii() and len(key) < limits.TEXT_CHARS else storable(key)] = value
        if len(fields) == MAX_KEYS:
            break
    return fields


def storable(value: Any, depth: int = 0) -> Any:
    """Return a value bounded, and with no half character or huge integer, which the store could not encode."""
    match value:
        case str():
            return clean_text(value[: limits.TEXT_CHARS])
        case int() if abs(value) >= 2**63:
            return float(value) if abs(value) < 2**1023 else None
        case list() | dict() if depth == MAX_NESTING:
            return None
        case list():
            return [storable(item, depth + 1) for item in value[:_MAX_NESTED_ITEMS]]
        case dict():
            return {storable(key): storable(item, depth + 1) for key, item in list(value.items())[:_MAX_NESTED_ITEMS]}
    return value


_WRAPPERS = ("data", "logs", "metrics")  # verl's file logger and many callbacks nest the metrics beside the step
_NUMERIC = frozenset({float, int, bool, type(None)})
_STAGE_KEYS = ("split", "phase", "stage", "mode", "type", "event", "kind", "tag")


def as_metrics(mapping: dict[str, Any]) -> Fields:
    kinds = set(map(type, mapping.values()))
    if kinds <= {float, int} and _is_storable(mapping):
        return mapping  # as nearly every row is
    fields = plain(dict(_flattened(mapping)) if dict in kinds else mapping)
    if _NUMERIC.issuperset(map(type, fields.values())):
        return fields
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


def _is_storable(numbers: dict[str, Any]) -> bool:
    has_plain_keys = (
        len(numbers) < MAX_KEYS and "".join(numbers).isascii() and max(map(len, numbers), default=0) < limits.TEXT_CHARS
    )
    return has_plain_keys and all(-(2**63) < value < 2**63 for value in numbers.values() if type(value) is int)


def _flattened(mapping: dict[str, Any], scope: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield nested values by their paths joined with `/`, which gives back the names that a trainer split."""
    for key, value in mapping.items():
        if type(value) is not dict or not value or depth == MAX_NESTING:
            yield scope + key, value
        else:
            yield from _flattened(value, "" if not depth and key in _WRAPPERS else f"{scope}{key[:200]}/", depth + 1)


def _is_a_batch(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, int | float) for value in values)


def _names_an_evaluation(value: Any) -> bool:
    return isinstance(value, str) and words_in(value)[:1] in (["eval"], ["test"], ["valid"])

"""Reads one dict, printed as JSON or as a Python repr, into plain values that are safe to store."""

import ast
import json
import math
import warnings
from typing import Any

import msgspec

from rollwatch.daemon.text import clean_text
from rollwatch.processors import limits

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
    try:
        return json.loads(as_json)  # unlike msgspec, it reads the NaN that trainers write
    except (ValueError, RecursionError):
        pass
    if len(text) > MAX_REPR_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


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
    """Quoted numbers become numbers, and what is too large to keep is cut or left out."""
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
    """Bounded, and with no half character or huge integer, which the store could not encode."""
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

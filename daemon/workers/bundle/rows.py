"""JSON values as the bundler reads and writes them."""

import json
from collections import Counter
from typing import Any

import msgspec

MAX_ROW_BYTES = 64 << 20

JsonObject = dict[str, Any]


class RowError(ValueError):
    """A fault in one row. Whoever reads the file adds its name and the line."""


class Row(msgspec.Struct):
    value: Any
    objects: list[JsonObject]
    """Every object in the value, at any depth."""
    non_finite: int
    """How many NaN and Infinity were read as null."""


class RowParser:
    """Collects a row's objects while parsing, so that no later search has to step through its token ids."""

    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(object_pairs_hook=self._collect, parse_constant=self._nullify)
        self._row = Row(None, [], 0)

    def parse(self, text: str) -> Row:
        row = self._row = Row(None, [], 0)
        row.value = self._decoder.decode(text)
        return row

    def parse_at(self, text: str, start: int) -> tuple[Row, int]:
        """The value that begins at `start`, and where it ends."""
        row = self._row = Row(None, [], 0)
        row.value, end = self._decoder.raw_decode(text, start)
        return row, end

    def _collect(self, pairs: list[tuple[str, Any]]) -> JsonObject:
        found = dict(pairs)
        if len(found) < len(pairs):
            # The shadowed value would be published with the row's bytes, unseen by any check.
            [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise RowError(f"the key {repeated!r} appears twice in one object; keep one")
        self._row.objects.append(found)
        return found

    def _nullify(self, _constant: str) -> None:
        self._row.non_finite += 1


# The standard library's spacing and number formats are part of the bundle's bytes; msgspec's differ.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
to_ascii_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def to_line(text: str) -> bytes:
    # UTF-8 cannot hold half a surrogate pair, but its backslash form is the JSON escape that it came from.
    return f"{text}\n".encode(errors="backslashreplace")


def describe(error: ValueError | RecursionError) -> str:
    """What is wrong with a row. Never quotes its content, which may be private."""
    match error:
        case UnicodeDecodeError():
            return "not UTF-8 text; save the file as UTF-8, uncompressed"
        case json.JSONDecodeError():
            return f"not valid JSON ({error.msg.removesuffix(' at')})"
        case RecursionError():
            return "nested too deeply; mend or remove the row"
        case _:
            return str(error)

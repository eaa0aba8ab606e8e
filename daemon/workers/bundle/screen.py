"""What may be published of a row. Every doubt ends in withholding it, or in an error."""

import re
from collections.abc import Iterable

from rollwatch.daemon.workers.bundle.plan import Recipe
from rollwatch.daemon.workers.bundle.rows import JsonObject, Row, RowError, to_json


class Screen:
    """Screens the rows of one file, and counts what it changed."""

    def __init__(self, recipe: Recipe) -> None:
        withhold = recipe.withhold
        self._id_fields = withhold.fields if withhold else ()
        # Longest first, so that a row is listed under the most specific source that it matches.
        sources = sorted(withhold.sources if withhold else (), key=len, reverse=True)
        self._sources = {source.casefold(): source for source in sources}
        self._requires_id = recipe.rule.require_id
        self._redacted_keys = frozenset(recipe.redact.drop)
        self._dropped_keys = self._redacted_keys.union(recipe.rule.drop)
        self._forbidden = {to_json(text)[1:-1]: text for text in recipe.redact.forbid}
        is_ascii = all(text.isascii() and text.isprintable() for text in recipe.redact.forbid)
        self._disguise = re.compile(r"\\(?:/|u00[2-7])" if is_ascii else r"\\[/u]")
        self.redacted = 0
        self.non_finite = 0

    def withheld_source(self, objects: Iterable[JsonObject]) -> str | None:
        """The withheld source that an id field mentions, however it is prefixed, suffixed, cased or nested."""
        for found in objects:
            for field in self._id_fields:
                if field in found:
                    value = found[field]
                    text = (value if isinstance(value, str) else to_json(value)).casefold()
                    for folded, source in self._sources.items():
                        if folded in text:
                            return source
        return None

    def check_id(self, row: object) -> None:
        if not self._requires_id:
            return
        field = self._id_fields[0]
        value = row.get(field) if isinstance(row, dict) else None
        if not isinstance(value, str) or not value.strip():
            raise RowError(f"`{field}` is missing or not text, so the row may be one to withhold; give it its id")

    def public_id(self, row: JsonObject) -> str | int | None:
        field = self._id_fields[0]
        value = row.get(field)
        return value if isinstance(value, str | int) and field not in self._dropped_keys else None

    def drops(self, key: str) -> bool:
        """Whether the key is to be removed. The caller must then remove it."""
        self.redacted += key in self._redacted_keys
        return key in self._dropped_keys

    def scrub(self, row: Row) -> bool:
        """Remove the dropped keys at every depth. True if the row now differs from its source text."""
        self.non_finite += row.non_finite
        changed = row.non_finite > 0
        for found in row.objects:
            for key in self._dropped_keys.intersection(found):
                self.redacted += key in self._redacted_keys
                del found[key]
                changed = True
        return changed

    def check_text(self, text: str, value: object) -> None:
        """Refuse the JSON `text` of `value` if it holds a forbidden string, even one spelt with escapes."""
        if self._forbidden and self._disguise.search(text):
            text = to_json(value)
        for spelling, forbidden in self._forbidden.items():
            if spelling in text:
                raise RowError(f"holds the forbidden text {forbidden!r}; remove it, or add its field to `drop`")

"""Finds the data sources or environments by which a row's keys break a figure down."""

import re
from collections.abc import Collection, Iterator
from itertools import takewhile

from rollwatch.processors import lazy
from rollwatch.processors.key_mapping.patterns import NEUTRAL, OTHERWISE, SENSES, word_set, words_in

_WHOLE = ("all", "agg", "overall", "total")  # what stands in a source's place for the total
_BEFORE_A_SOURCE = lazy.pattern(
    r"(?:(.*)_)??(?:by_|per_)?(?:data_?)?(?:source|env|environment|task|domain|dataset|subset)s?"
)
_NO_NAME = (NEUTRAL | OTHERWISE | word_set("smoothed samples components chosen rejected normalized")).union(
    *(sense.allows for sense in SENSES)
)
_VERLS_SCORE = lazy.pattern(r"val-core/(.+)/[^/]+/mean@\d+")
_MOST_PARTS = 8
_PARTING = lazy.pattern(r"([/_])")


def rows_by_source(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """Return each source's own keys, under the names that they would have as the total's."""
    rows: dict[str, dict[str, str]] = {}
    for key in keys:
        if found := next(_sources_in(key, keys), None):
            rows.setdefault(found[0], {})[found[1]] = key
    return rows


def _sources_in(key: str, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield a key's sources. A part names one if the row has the same key for the total, or the part before says so."""
    parts = key.split("/", _MOST_PARTS)
    for place, part in enumerate(parts if len(parts) > 1 else ()):
        before, after = parts[:place], parts[place + 1 :]
        if part in _WHOLE or _NO_NAME.issuperset(words_in(part)):
            continue
        totals = ("/".join([*before, *whole, *after]) for whole in ([], *([word] for word in _WHOLE)))
        if after and (total := next(filter(keys.__contains__, totals), None)):
            yield part, total
        elif before and (says := _BEFORE_A_SOURCE.fullmatch(before[-1])):
            yield part, "/".join(filter(None, [*before[:-1], says[1], *after]))


def validation_sources(scores: list[str], keys: Collection[str]) -> dict[str, str]:
    """Return each test set's name and key, given the keys whose mean is the validation score."""
    if len(scores) == 1:
        return {source: row[scores[0]] for source, row in rows_by_source(keys).items() if scores[0] in row}
    named = {found[1]: key for key in scores if (found := _VERLS_SCORE.fullmatch(key))}
    if len(named) == len(scores):
        return named
    parted = [_PARTING.split(key) if "/" not in key else re.split("(/)", key) for key in scores]
    shared_start, shared_end = _count_shared(parted), _count_shared([parts[::-1] for parts in parted])
    names = ("".join(parts[shared_start : len(parts) - shared_end]) for parts in parted)
    return {name: key for name, key in zip(names, scores, strict=True) if name}


def _count_shared(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*lists, strict=False))))

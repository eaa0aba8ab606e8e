"""What the HTTP interface asks of a run's history."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import asdict, replace

from rollwatch.daemon.service.run import WatchedRun
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.table import strict
from rollwatch.exporters.views import to_json
from rollwatch.processors.history.entries import History
from rollwatch.processors.snapshot import RunSnapshot

MAX_KEYS = 200
MIN_POINTS = 8  # both ends, the highest, the lowest, and each of four kinds of gap
_POINTS_AT_ONCE = 50_000
_STEPS = range(10**13)


class SeriesQuery(Struct, frozen=True):
    keys: list[str]
    steps: range | None
    points: int | None

    @classmethod
    def of(cls, keys: Sequence[str], given: Mapping[str, str]) -> "SeriesQuery":
        """Raises ValueError, with a message for the caller."""
        if not 0 < len(keys) <= MAX_KEYS:
            raise ValueError(f"give from 1 to {MAX_KEYS} keys, as in &key=reward")
        first, last, points = (_whole_number(name, given.get(name)) for name in ("from", "to", "points"))
        if points is not None and points < MIN_POINTS:
            raise ValueError(f"`points` must be at least {MIN_POINTS}, or no extreme could be promised")
        steps = range(first or 0, _STEPS.stop if last is None else last + 1)
        return cls(list(dict.fromkeys(keys)), None if steps == _STEPS else steps, points)


def _whole_number(name: str, text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) <= 12):
        raise ValueError(f"`{name}` must be a whole number of at most 12 digits")
    return None if text is None else int(text)


async def series_json(store: Store, run: WatchedRun, query: SeriesQuery) -> AsyncIterator[bytes]:
    """Yield the answer a few keys at a time, so that a request for many of them costs no more memory."""
    signals = set(run.state.signals.series)

    def read(keys: list[str], history: History) -> bytes:
        from rollwatch.processors.history.curves import curves  # numpy costs memory that many daemons never need

        def encoded(key: str) -> bytes:
            found = curves(history, key, is_signal=key in signals, steps=query.steps, most=query.points)
            return to_json({key: [asdict(one) | {"values": list(map(strict, one.values))} for one in found]}).strip()[
                1:-1
            ]

        return b",".join(map(encoded, keys))

    rows = min(query.points or math.inf, max(run.life.records, 1))
    at_once = max(int(_POINTS_AT_ONCE // rows), 1)
    for start in range(0, len(query.keys), at_once):
        piece = await store.read_history(run.key, partial(read, query.keys[start : start + at_once]))
        yield (b"," if start else b'{"series":{') + piece
    yield b"}}\n"


async def with_detail(store: Store, run: WatchedRun) -> RunSnapshot:
    snapshot, state = run.snapshot(), run.state
    totals, comparisons = dict(state.totals), state.comparisons

    def read(history: History) -> RunSnapshot:
        from rollwatch.processors.history.run_history import take_detail

        return replace(snapshot, detail=take_detail(history, snapshot.signals, totals, comparisons))

    return await store.read_history(run.key, read)

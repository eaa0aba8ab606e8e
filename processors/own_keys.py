"""Picks the keys that the owner has asked for out of every row."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollwatch.processors import limits
from rollwatch.processors.events import Fields, Signals
from rollwatch.processors.history.entries import Table
from rollwatch.processors.key_mapping.layout import as_number
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.signal_set import CheckedKey, Direction
from rollwatch.processors.statistics.trend import Scale, Trend


class Exports(Struct, frozen=True, forbid_unknown_fields=True):
    keys: tuple[str, ...] = ()  # globs
    keys_per_run: Annotated[int, Meta(ge=1, le=limits.HISTORY_KEYS)] = 100


class OwnKeys:
    def __init__(self, state: RunState, checked: Iterable[tuple[str, Direction | None]], exports: Exports) -> None:
        """Take up the keys that are asked for, and drop the rest, since the config may have changed."""
        self._state, self._keys, self._exports = state, state.signals.keys, exports
        earlier, now = self._keys.checked, dict[str, CheckedKey]()
        for name, direction in checked:
            if name not in now:
                known = earlier.get(name) or self._new_key()
                now[name] = replace(known, trends={})
            if direction:
                kept = earlier[name].trends.get(direction) if name in earlier else None
                now[name].trends[direction] = kept or Series(trend=Trend(Scale(higher_is_better=direction == "fall")))
        self._keys.checked = now
        still_exported = _matching(exports.keys, tuple(self._keys.exported))[: exports.keys_per_run]
        self._keys.exported = {name: self._keys.exported[name] for name in still_exported}

    @property
    def are_wanted(self) -> bool:
        return bool(self._keys.checked or self._exports.keys)

    def observe(self, table: Table, step: int, fields: Fields, signals: Signals) -> None:
        for name, key in self._keys.checked.items():
            if (value := self._value(name, fields, signals)) is not None:
                # Two evaluations may share an estimated step. Any other row of a known step is more of the same.
                may_repeat_step = table == key.table == "validations"
                for series in (key.series, *key.trends.values()):
                    _place(series, value, step, may_repeat_step=may_repeat_step)
                key.table, key.heard_at = table, self._state.life.attempt_records
        if self._exports.keys:
            self._export(step, fields, signals)

    def values(self) -> dict[str, float]:
        return {name: value for name, (_, value) in self._keys.exported.items()}

    def count_left_out(self) -> int | None:
        """Count the matching keys that there is no room to export. None if no key is asked for."""
        if not self._exports.keys:
            return None
        keys, signals = self._state.names()
        matching = {*_matching(self._exports.keys, (*keys, *signals))} - self._keys.exported.keys()
        is_full = len(self._keys.exported) >= self._exports.keys_per_run
        return sum(is_full or len(name) > limits.LABEL_CHARS for name in matching)

    def _new_key(self) -> CheckedKey:
        return CheckedKey(heard_at=self._state.life.attempt_records, has_missed_rows=bool(self._state.history.rows))

    def _value(self, name: str, fields: Fields, signals: Signals) -> float | None:
        """Return the value of a name. Our signal wins over a key that is spelled the same."""
        return as_number((signals if name in self._state.signals.series else fields).get(name))

    def _export(self, step: int, fields: Fields, signals: Signals) -> None:
        exported = self._keys.exported
        for name in _matching(self._exports.keys, (*fields, *signals)):
            if name in exported:
                is_wanted = step >= exported[name][0]
            else:
                is_wanted = len(exported) < self._exports.keys_per_run and len(name) <= limits.LABEL_CHARS
            if is_wanted and (value := self._value(name, fields, signals)) is not None:
                exported[name] = step, value


def _place(series: Series, value: float, step: int, *, may_repeat_step: bool) -> None:
    is_finite, latest = abs(value) < LARGEST_VALUE, series.latest_step()
    if step < latest:
        if is_finite:
            series.correct(value, step)
        return
    if step == latest and not may_repeat_step:
        series.withdraw()
    if is_finite:
        series.add(value, step)
    else:
        series.add_gap(step)


@lru_cache(maxsize=256)  # the rows of a log, and of a whole sweep, come in a few shapes
def _matching(globs: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names that match a glob. One with brackets in it, such as `score[0]`, also matches itself."""
    return tuple(name for name in names if name in globs or any(fnmatchcase(name, glob) for glob in globs))

"""Which records a rule must look at. While each signal stays in the band that its rules call calm, none need be."""

import math
from dataclasses import dataclass

from rollwatch.processors.events import Records
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.signals import parse_name
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.trend import Level

_NEVER = 2**30 - 1  # a count that no attempt reaches, and that Python compares quickly


@dataclass(slots=True)
class _Watch:
    """One signal, with the rules that read it."""

    name: str
    series: Series
    rules: list[tuple[str, Rule]]
    low: float = math.inf  # where all the rules' bands overlap
    high: float = -math.inf
    until: int = 0  # the count of values at which they must be drawn again
    best: Level | None = None  # the signal's best level when they were drawn
    calm_until: int = 0  # the count through which a batch's coming values are known to stay within them


class CalmBands:
    """The bands of one attempt's series. It is made afresh whenever a signal is added or amended."""

    def __init__(self, state: RunState, rules: list[tuple[str, Rule]]) -> None:
        self._state = state
        self._unbanded = {key for key, rule in rules if not rule.needs}
        readers: dict[str, list[tuple[str, Rule]]] = {}
        for key, rule in rules:
            for name in (*rule.needs, *rule.also_reads):
                readers.setdefault(name, []).append((key, rule))
        self._watches = [
            _Watch(name, series, its_rules)
            for name, series in state.signals.series.items()
            if (its_rules := readers.get(parse_name(name).family))
        ]

    def roused(self) -> set[str]:
        """Return the keys of the rules whose band a signal's latest value is outside. A gap is outside every band."""
        keys = set(self._unbanded)
        for watch in self._watches:
            series = watch.series
            if series.gap_streak:
                keys.update(key for key, _ in watch.rules)
                watch.until, watch.low, watch.calm_until = 0, math.inf, 0
            elif series.count and (series.count >= watch.until or not watch.low < series.values[-1] < watch.high):
                keys.update(self._draw(watch))
        return keys

    def add_calm_rows(self, batch: Records, start: int, stop: int) -> int:
        """Add a batch's rows to the signals, through the first that rouses a rule, and return where that has ended."""
        signals, columns, steps = self._state.signals, batch.signals, batch.steps
        has_the_same_signals = columns.keys() <= signals.series.keys() and columns.keys() >= set(signals.rewards)
        if not has_the_same_signals or self.roused():
            return start
        watches = [watch for watch in self._watches if watch.name in columns]
        # A series is added to only as far as every other is known to be calm, and only when its bands depend on it.
        added = dict.fromkeys(columns, start)
        horizons = [_horizon(watch, columns[watch.name], start, stop) for watch in watches] or [stop]
        while (row := min(horizons)) < stop:
            watch = watches[place := horizons.index(row)]
            values = columns[watch.name]
            watch.series.extend(values, steps, added[watch.name], row + 1)
            added[watch.name] = row + 1
            if self._draw(watch):
                break
            horizons[place] = _horizon(watch, values, row + 1, stop)
        end = min(row + 1, stop)
        for name, values in columns.items():
            signals.series[name].extend(values, steps, added[name], end)
        return end

    def _draw(self, watch: _Watch) -> list[str]:
        """Draw a signal's bands afresh, and return the keys of the rules that its latest value rouses."""
        series, roused, low, high = watch.series, [], -math.inf, math.inf
        latest, best = series.values[-1], series.trend.best if series.trend else None
        watch.until = series.due if series.trend else _NEVER
        if best is watch.best and watch.low < latest < watch.high:
            return []
        for key, rule in watch.rules:
            its_low, its_high = rule.calm_band(self._state, watch.name, series)
            low, high = its_low if its_low > low else low, its_high if its_high < high else high
            if not its_low < latest < its_high and rule.is_roused(series):
                roused.append(key)
        watch.low, watch.high, watch.best, watch.calm_until = low, high, best, 0
        return roused


def _horizon(watch: _Watch, values: list[float], start: int, stop: int) -> int:
    """Return the first row from `start` on after which the bands must be drawn again, or `stop` if none is sooner."""
    count = watch.series.count
    due = start + watch.until - count - 1
    if due <= start:
        return start
    end = stop if due > stop else due
    unchecked = start + watch.calm_until - count if watch.calm_until > count else start
    low, high = watch.low, watch.high
    for value in values[unchecked:end] if low > -math.inf or high < math.inf else ():
        if value <= low or value >= high:
            end = values.index(value, unchecked)
            break
    watch.calm_until = count + end - start
    return end

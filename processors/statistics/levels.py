"""What is usual for a signal, and how far it must come back before its alert ends. Every rule takes both from here."""

from rollwatch.processors.incidents.alerts import Alert
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import trailing

ORDER_OF_MAGNITUDE = 10.0
_HYSTERESIS = 2.0  # an alert that ended at the very line that raised it would flap


def baseline(series: Series, firing: Alert | None, spell: int, quantile: float = 0.5) -> float | None:
    """Return the typical value before the latest `spell` of values. Spikes do not move it, and an alert pins it."""
    if firing and firing.baseline is not None:
        return firing.baseline
    earlier = sorted(series.values[:-spell])
    return earlier[int(quantile * len(earlier))] if earlier else None


def spell_of(series: Series, factor: float = ORDER_OF_MAGNITUDE) -> int:
    """Count the latest values that are within `factor` of the last, or over it, and so no part of its baseline."""
    return trailing(series, lambda value: value >= series.values[-1] / factor)


def upper_line(line: float, firing: Alert | None, usual: float = 0.0) -> float:
    """Return the line that a signal must be over. Once it has fired, it must come halfway back to the usual."""
    return usual + (line - usual) / _HYSTERESIS if firing else line


def lower_line(line: float, firing: Alert | None) -> float:
    """Return the line that a positive signal must be under. Once it has fired, it must come back to twice that."""
    return line * _HYSTERESIS if firing else line


def count_needed(count: int, firing: Alert | None) -> int:
    """Return how many bad values it takes. Once it has fired, one is enough."""
    return 1 if firing else count

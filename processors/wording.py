"""Numbers and lists as a person would write them."""

from collections.abc import Sequence


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def counted(count: float, noun: str) -> str:
    shown = f"{count:,}" if isinstance(count, int) else number(count)
    return f"{shown} {noun}" if shown == "1" else f"{shown} {noun}s"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def cut(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[: most_chars - 1] + "…"


def listed(names: Sequence[str], most: int = 4) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def printable(text: str) -> str:
    """Return text with an escape in place of whatever could begin a line or steer a terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)

"""TOML, as the config and a bundle's spec are written in."""

import tomllib
from typing import Any

from rollwatch.processors import lazy

_MOST_KEY_PARTS = 100  # tomllib's time and memory are quadratic in them
_LONG_KEY = lazy.pattern(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_KEY_PARTS}}}""")


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML. Every fault is a ValueError."""
    if _LONG_KEY.search(text):
        raise ValueError(f"a dotted key has more than {_MOST_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None

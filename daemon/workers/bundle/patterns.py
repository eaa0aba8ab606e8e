"""Path patterns: `*`, `?`, `[a-z]`, `**`, `{a,b}`, and `{name}` for a list in the spec's [names].

pathlib's glob would pass over a folder that it may not read, and the bundle would be silently smaller.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from rollwatch.daemon.errors import UserError

Pattern = tuple[str, ...]
"""The segments of a pattern that has no braces left."""


def expand(patterns: Iterable[str], names: Mapping[str, Sequence[str]]) -> list[Pattern]:
    return [_split(plain) for pattern in patterns for plain in _alternatives(pattern, names)]


def _alternatives(pattern: str, names: Mapping[str, Sequence[str]]) -> list[str]:
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if braces is None:
        return [pattern]
    inside = braces[1]
    if "," not in inside and inside not in names:
        raise UserError(f"the pattern {pattern!r} uses {braces[0]}; define `{inside}` under [names]")
    choices = names.get(inside) or [choice.strip() for choice in inside.split(",")]
    tails = _alternatives(pattern[braces.end() :], names)
    return [pattern[: braces.start()] + choice + tail for choice in choices for tail in tails]


def _split(pattern: str) -> Pattern:
    path = PurePosixPath(pattern)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise UserError(f"the pattern {pattern!r} must name something under `root`, with no leading / and no ..")
    if "\\" in pattern:
        raise UserError(f"the pattern {pattern!r} holds a backslash; separate folders with /")
    return (*path.parts, "*") if path.parts[-1] == "**" else path.parts


def covers(patterns: Iterable[Pattern], path: PurePosixPath) -> bool:
    """Whether a pattern matches the path, or a folder above it."""
    return any(_covers(pattern, path.parts) for pattern in patterns)


def _covers(pattern: Pattern, parts: tuple[str, ...]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _covers(pattern[1:], parts) or _covers(pattern, parts[1:])
    return fnmatchcase(parts[0], pattern[0]) and _covers(pattern[1:], parts[1:])


def find(folder: Path, pattern: Pattern) -> Iterator[Path]:
    """Every match under the folder. As in a shell, wildcards skip hidden names and `**` follows no link."""
    if not pattern:
        yield folder
    elif folder.is_dir():
        segment, rest = pattern[0], pattern[1:]
        if segment == "**":
            yield from find(folder, rest)
            for child in _children(folder, "*"):
                if not child.is_symlink():
                    yield from find(child, pattern)
        else:
            for child in _children(folder, segment):
                yield from find(child, rest)


def _children(folder: Path, segment: str) -> list[Path]:
    if not re.search(r"[*?\[]", segment):
        child = folder / segment
        return [child] if child.exists() or child.is_symlink() else []
    return [
        child
        for child in folder.iterdir()
        if fnmatchcase(child.name, segment) and (segment.startswith(".") or not child.name.startswith("."))
    ]

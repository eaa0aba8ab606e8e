"""The files that `setup` would write, and how they are made from the examples that we ship."""

import argparse
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class File:
    path: Path
    text: str
    secret_of: str | None = None  # the one group that may read it


@dataclass(frozen=True)
class Plan:
    files: list[File]  # the first is the one that is printed
    next_step: str
    warnings: list[str] = field(default_factory=list)


def folder_for(args: argparse.Namespace, system: str, user: str) -> Path:
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(args.dir or (config_home / user if args.user else system))


def with_line(text: str, start: str, line: str) -> str:
    """Replace the last line that begins with `start`, whether or not it is commented out."""
    *_, found = re.finditer(rf"(?m)^( *)#?{re.escape(start)}.*$", text)
    return f"{text[: found.start()]}{found[1]}{line}{text[found.end() :]}"


def literal(value: object) -> str:
    """Spell a string or a list for TOML or YAML, which both accept JSON's."""
    return json.dumps(value, ensure_ascii=False)

"""What the config that a trainer hands to its tracker says of the run."""

import json
from collections.abc import Mapping
from typing import Any

from rollwatch.daemon.formats.files.wandb_history import total_steps
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.items import Item, Plan
from rollwatch.processors.events import Settings


def described_by(config: Mapping[str, Any]) -> list[Item]:
    total = total_steps(config)
    return [settings_of(config), *([Plan(total)] if total else [])]


def settings_of(config: Mapping[str, Any]) -> Settings:
    """Return a config as settings that can be stored. JSON can hold half a character, and integers of any size."""
    text = clean_text(json.dumps(config, ensure_ascii=False))
    return Settings(json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits))

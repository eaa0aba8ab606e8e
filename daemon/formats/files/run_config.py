"""What the config that a trainer hands to its tracker says of the run."""

from collections.abc import Mapping
from typing import Any

from rollwatch.daemon.formats.files.wandb_history import total_steps
from rollwatch.processors.assembly.items import Item, Plan
from rollwatch.processors.events import Settings


def described_by(config: Mapping[str, Any]) -> list[Item]:
    total = total_steps(config)
    return [Settings(dict(config)), *([Plan(total)] if total else [])]

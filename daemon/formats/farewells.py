"""The last words of trainers whose records the general shapes read. Each is specific enough to be believed anywhere."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.text.prefixes import Speaker
from rollwatch.processors.assembly.items import Ended

_FAREWELLS = {
    "AReaL": r"Training completes! Total time elapsed",
    "NeMo-RL": r"(?:Max number of steps|Timeout) has been reached",
    "prime-rl": r"Orchestrator finished\.|RL trainer finished!",
    "ROLL": r"pipeline complete!",
    "mlx-lm-lora": r"Saved final weights to ",
}
_ANY = re.compile("|".join(_FAREWELLS.values()))


class Farewells(Struct):
    def read(self, line: str, speaker: Speaker) -> Said:
        return [Ended("after_training")] if _ANY.match(line) else None

"""The file in which a worker mirrors a run of the W&B service.

It is JSON lines: `FIRST_LINE`, and then the history's rows, among which are notes of the run's `_settings`, of
its `_state`, and that it was `_rewound` or `_synced`. Every line has the `_step` that W&B had reached, so the last one
says where to go on.
"""

from typing import Any

from msgspec import Struct, ValidationError, convert, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.files.run_config import settings_of
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.processors.assembly.items import Ended, Item, Plan
from rollwatch.processors.events import Error, Recognised
from rollwatch.processors.key_mapping.layout import as_step

FIRST_LINE = '{"_wandb_mirror": 1, "_step": -1}'
ENDS: dict[str, Item] = {
    "finished": Ended(),
    "failed": Error("unexplained", "process", "W&B says that the run failed, with an exit code other than 0"),
    "crashed": Error("unexplained", "process", "W&B says that the run crashed, since its heartbeat stopped"),
    "killed": Error("interrupt", "process", "W&B says that the run was killed"),
    "preempted": Error("preempted", "process", "W&B says that the run was preempted"),
    "pending": Error("requeued", "process", "W&B says that the run is back in its queue"),
    "deleted": Error("interrupt", "process", "W&B no longer has the run"),
}
_FAILED_AT_EXIT = Error("unexplained", "process", "W&B recorded exit code 0")


class WandbMirror(Struct):
    history: WandbHistory = field(default_factory=WandbHistory)
    last_step: int = -1  # W&B's, so that rows which are fetched again after a power cut count once

    def open(self, line: str) -> Said:
        return [Recognised("wandb")] if line == FIRST_LINE else None

    def read(self, line: str) -> Said:
        match mappings.parse(line):
            case {"_state": str(state), "_step": int(step)} as note if state in ENDS and step >= self.last_step:
                causes = _causes_in(note)
                # Older versions of verl report 0 from a destructor, however they ended.
                return [*causes, _FAILED_AT_EXIT if causes and state == "finished" else ENDS[state]]
            case {"_rewound": True, "_step": int(step)} if step == -1 or as_step(step) is not None:
                self.last_step = int(step)
            case {"_settings": dict(settings), "_total_steps": int() | None as total}:
                return [settings_of(settings), Plan(as_step(total))]
            case {"_step": int(step)} as row if step > self.last_step and as_step(step) is not None:
                self.last_step = int(step)  # `true` matches too
                return self.history.read(mappings.plain(row), len(line))
        return ()  # A line that was cut short is followed by the whole of it.

    def pause(self, may_go_on: bool = False) -> list[Item]:
        return []


def _causes_in(note: dict[str, Any]) -> list[Error]:
    try:
        return convert(note.get("_causes", []), list[Error])
    except ValidationError:
        return []

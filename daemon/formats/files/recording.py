"""The file that `rollwatch.log` and `rollwatch.Callback` write: JSON lines, each of which names its `event`.

Every line begins alike, so the file may be rotated or truncated at any of them.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.errors import Errors
from rollwatch.daemon.formats.console.prefixes import NOBODY
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.items import Ended, Item, Plan, Resumed, Row, Saved, Started
from rollwatch.processors.events import (
    Busy,
    CheckpointDeleted,
    CheckpointWritten,
    Error,
    Progress,
    Reach,
    Recognised,
    Settings,
)
from rollwatch.processors.key_mapping.layout import as_step

_NAME = "rollwatch"
_OPENING = '{"rollwatch": 1, '
_LEFT_EARLY = Error("unexplained", "process", "The script failed, or ended before training did")
_STOPPED_SHORT = Error("interrupt", "process", "The script exited with 0, well before its last step")
_SOME_EXCEPTION = Error("exception", "process", "An exception ended the script")


class Recording(Struct):
    def open(self, line: str) -> Said:
        return [Recognised(_NAME), *self.read(line)] if line.startswith(_OPENING) else None

    def read(self, line: str) -> list[Item]:
        if not line.strip():
            return []
        event = mappings.parse(line)
        return list(_items(event, len(line))) if isinstance(event, dict) else [UNPARSABLE]

    def pause(self, may_go_on: bool = False) -> list[Item]:
        return []


def _items(event: dict[str, Any], size_bytes: int) -> Iterator[Item]:
    """Yield an event's items. One that a later version has added is passed over."""
    step, worker = as_step(event.get("step")), as_step(event.get("worker"))
    # Other processes of the run live on after a worker's death, so what follows decides whether it was fatal.
    reach: Reach = "process" if worker is None else "thread"
    match event:
        case {"event": "metrics", "metrics": dict(metrics)}:
            yield Row(_NAME, mappings.plain(metrics), step, worker, size_bytes, is_certain=True)
        case {"event": "begin"}:
            yield Started()
            yield from [Resumed(step)] if step else []
            yield Plan(as_step(event.get("total_steps")))
        case {"event": "settings", "settings": dict(settings)}:
            yield Settings(mappings.plain(settings))
        case {"event": "progress", "step_seconds": float(seconds)}:
            yield Progress(step, None, seconds if 0 < seconds < 1e9 else None)
        case {"event": "busy"}:
            yield Busy()
        case {"event": "saved", "path": str() | None as path, "deleted": list(deleted)} if step is not None:
            yield from (Saved(step, path and clean_text(path)), CheckpointWritten())
            yield from (CheckpointDeleted(one) for one in map(as_step, deleted) if one is not None)
        case {"event": "end"}:
            yield Ended()
        case {"event": "stop"}:
            yield _STOPPED_SHORT
        case {"event": "exit"}:
            yield replace(_LEFT_EARLY, reach=reach)
        case {"event": "exception", "traceback": list(lines)}:
            yield replace(_error_in(lines), reach=reach, rank=as_step(event.get("rank")))


def _error_in(traceback: list[Any]) -> Error:
    reader = Errors()
    said = (item for line in traceback for item in reader.read(clean_text(str(line)), NOBODY) or ())
    errors = [item for item in said if isinstance(item, Error)]
    return min(errors, key=lambda error: error.kind == "unexplained", default=_SOME_EXCEPTION)  # not its wrapper

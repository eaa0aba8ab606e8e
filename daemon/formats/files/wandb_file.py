"""W&B's `run-*.wandb` files: the history, the config, the errors on the console, and the exit code."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.files.console import ConsoleErrors
from rollwatch.daemon.formats.files.protobuf import DAMAGED, Parser, Schema, parser_for
from rollwatch.daemon.formats.files.run_config import described_by
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Ended, Item
from rollwatch.processors.events import Error, Fields

_SCHEMA: Schema = {
    "Record": {
        "history": (2, "History"),
        "summary": (3, "Update"),
        "output": (4, "Output"),
        "config": (5, "Update"),
        "metric": (12, "Metric"),
        "output_raw": (13, "Output"),
        "run": (17, "Run"),
        "exit": (18, "Exit"),
        "preempting": (23, "bytes"),
        "output_logger": (27, "Logged"),
    },
    "History": {"items": (1, "Item[]"), "step": (2, "Step")},
    "Step": {"number": (1, "int64")},
    "Update": {"items": (1, "Item[]")},
    "Item": {"key": (1, "bytes"), "nested_key": (2, "bytes[]"), "json": (16, "bytes")},
    "Output": {"stream": (1, "int32"), "text": (3, "bytes")},
    "Metric": {"step_metric": (4, "bytes")},
    "Run": {"config": (4, "Update")},
    "Exit": {"code": (1, "int32"), "not_complete": (3, "bool")},
    "Logged": {"text": (1, "bytes")},
}
_STDERR = 0
_ERRORS_KEPT = 8
_PREEMPTING = Error("preempted", "unknown", "The run told W&B that it was being preempted")
_TRAINERS_SUMMARY = "train_runtime"  # which newer Trainers keep out of the history


class WandbFile(Struct):
    history: WandbHistory = field(default_factory=WandbHistory)
    stderr: ConsoleErrors = field(default_factory=ConsoleErrors)
    errors: list[Error] = []  # that came together most recently, and may be what ends the run
    rows_since_error: int = 0
    is_preempting: bool = False

    def read(self, frames: Frames) -> Iterator[Item]:
        yield from [DAMAGED] * frames.damaged
        for record in map(_parser(), frames.payloads):
            if record is None:
                yield DAMAGED
                continue
            for part, content in record.ListFields():
                yield from self._read(part.name, content)

    def _read(self, part: str, content: Any) -> Iterable[Item]:
        match part:
            case "history":
                self.rows_since_error += 1
                return self.history.read({"_step": content.step.number} | _numbers_in(content.items))
            case "metric":
                self.history.declare_axis(content.step_metric.decode(errors="replace"))
            case "summary" if any(_key_of(item) == _TRAINERS_SUMMARY for item in content.items):
                return [Ended("after_training")]
            case "config" | "run":
                items = content.config.items if part == "run" else content.items
                config = {_key_of(item): mappings.parse(item.json.decode(errors="replace")) for item in items}
                self.history.note_config(config)
                return described_by({key: value for key, value in config.items() if not key.startswith("_wandb")})
            case "output" | "output_raw" if content.stream == _STDERR:
                return self._errors_in(content.text.decode(errors="replace"))
            case "output_logger":
                return self._errors_in(content.text.decode(errors="replace"))
            # Some scripts say so as they start, only to be requeued should they die.
            case "preempting" if self.rows_since_error or self.errors:
                self.is_preempting = True
                return self._noted([_PREEMPTING])
            case "exit" if not content.not_complete:  # or else other processes go on with the run
                return [*self._errors_in("\n"), *self._exit(content.code)]
        return ()

    def _errors_in(self, text: str) -> list[Error]:
        return self._noted(self.stderr.read(text))

    def _noted(self, errors: list[Error]) -> list[Error]:
        if errors:
            earlier = [] if self.rows_since_error else self.errors
            self.errors, self.rows_since_error = (earlier + errors)[:_ERRORS_KEPT], 0
        return errors

    def _exit(self, code: int) -> list[Item]:
        """Return how the run ended. W&B holds a step until the next begins, so a row may follow the fatal error."""
        causes = self.errors if self.rows_since_error <= 1 else []
        if _PREEMPTING in causes or (code and self.is_preempting):
            return [replace(_PREEMPTING, reach="process")]
        # Older versions of verl report 0 from a destructor, however they ended.
        if code == 0 and not any(error.reach == "main" for error in causes):
            return [] if self.history.rows.is_slimes_sampler else [Ended()]
        return [*causes, Error("unexplained", "process", f"W&B recorded exit code {code}")]


@cache
def _parser() -> Parser:
    return parser_for(_SCHEMA)


def _key_of(item: Any) -> str:
    key: bytes = item.key or b"/".join(item.nested_key)
    return key[: limits.TEXT_CHARS].decode(errors="replace")


def _numbers_in(items: Any) -> Fields:
    """Return the numbers by sorted key, since W&B shuffles them. A table's or a picture's own figures are left out."""
    paths = (item.nested_key for item in items[: mappings.MAX_KEYS])
    media = {tuple(path[:-1]) for path in paths if len(path) > 1 and path[-1] == b"_type"}
    fields: Fields = {}
    for item in items[: mappings.MAX_KEYS]:
        if not (media and any(tuple(item.nested_key[:depth]) in media for depth in range(1, mappings.MAX_NESTING))):
            try:
                fields[_key_of(item)] = None if item.json == b"null" else float(item.json.strip(b'"'))
            except ValueError:
                continue
    return dict(sorted(fields.items()))

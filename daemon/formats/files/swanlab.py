"""SwanLab's `run-*.swanlab` files, with the scalars, the console's errors and the ending; and its `config.yaml`."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.files.console import ConsoleErrors
from rollwatch.daemon.formats.files.protobuf import DAMAGED, Parser, Schema, parser_for
from rollwatch.daemon.formats.files.run_config import described_by
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Ended, Item
from rollwatch.processors.events import Error, Fields

_SCHEMA: Schema = {
    "Record": {"finish": (11, "Finish"), "scalar": (13, "Scalar"), "log": (16, "Log")},
    "Finish": {"state": (1, "int32"), "error": (2, "bytes")},
    "Scalar": {"key": (1, "bytes"), "step": (2, "int64"), "time": (4, "bytes"), "value": (5, "Value")},
    "Value": {"number": (1, "double")},
    "Log": {"line": (1, "bytes"), "level": (2, "int32")},
}
_FINISHED, _CRASHED, _ABORTED = 1, 2, 3
_STDERR = 1
_KINDS_OF_CALL = 16
_OF_THE_SYSTEM = b"__swanlab__."
_OF_A_TRAINERS_SUMMARY = "single_value/"


class SwanLab(Struct):
    """Each scalar is a record of its own. Those of one call share a step and a time, and are gathered into a row."""

    history: WandbHistory = field(default_factory=WandbHistory)
    stderr: ConsoleErrors | None = None
    call: tuple[int, str] = (0, "")
    fields: Fields = {}
    closing_keys: list[str] = []  # with which calls have ended

    def read(self, frames: Frames) -> Iterator[Item]:
        yield from [DAMAGED] * frames.damaged
        for record in map(_parser(), frames.payloads):
            if record is None:
                yield DAMAGED
            elif record.HasField("scalar") and not record.scalar.key.startswith(_OF_THE_SYSTEM):
                yield from self._add(record.scalar)
            elif record.log.level == _STDERR and (errors := self._errors_in(record.log.line)):
                yield from (*self._row(), *errors)
            elif record.HasField("finish"):
                yield from (*self._row(), *_ending(record.finish))
        # The file is flushed in the middle of a call, perhaps before the key that gives the trainer's step.
        if next(reversed(self.fields), None) in self.closing_keys:
            yield from self._row()

    def _add(self, scalar: Any) -> list[Item]:
        call, key = (scalar.step, scalar.time.hex()[:32]), scalar.key[: limits.TEXT_CHARS].decode(errors="replace")
        items = self._row() if call != self.call or len(self.fields) == mappings.MAX_KEYS else []
        self.call, self.fields[key.removeprefix(_OF_A_TRAINERS_SUMMARY)] = call, scalar.value.number
        return items

    def _row(self) -> list[Item]:
        fields, self.fields = self.fields, {}
        if fields and (last := next(reversed(fields))) not in self.closing_keys:
            self.closing_keys = [*self.closing_keys[1 - _KINDS_OF_CALL :], last]
        return self.history.read(fields | {"_step": self.call[0]}, format_name="swanlab") if fields else []

    def _errors_in(self, line: bytes) -> list[Error]:
        self.stderr = self.stderr or ConsoleErrors()
        return self.stderr.read(f"{line.decode(errors='replace')}\n")


def _ending(finish: Any) -> list[Item]:
    if finish.state == _CRASHED:
        causes = ConsoleErrors().read(f"{finish.error.decode(errors='replace')}\n")
        return [
            *(replace(one, reach="main") for one in causes),
            Error("unexplained", "process", "SwanLab says that the run crashed"),
        ]
    if finish.state == _ABORTED:
        return [Error("interrupt", "process", "SwanLab says that the run was interrupted")]
    return [Ended("at_exit")] if finish.state == _FINISHED else []


@cache
def _parser() -> Parser:
    return parser_for(_SCHEMA)


_YAML_LINE = lazy.pattern(
    r"(?P<indent> *+)(?:(?P<item>- )|(?P<key>'[^']{0,200}'|[^\s'].{0,200}?):(?: |$))?(?P<value>.*)"
)
_YAML_WORDS = {"null": None, "true": True, "false": False}
_DEEPEST = 10
_LIST_ITEMS = 16


class SwanLabConfig(Struct):
    """Reads YAML only as SwanLab dumps it: in block style, with each setting's value under the key `value`."""

    is_expected: bool = False  # nothing in its first line tells it from a log
    path: list[tuple[int, str]] = []  # the indent and the name of each key above this line
    items: list[Any] = []
    text: str = ""  # of the latest key's value, which may be folded over several lines

    def open(self, line: str) -> Said:
        self.path, self.items, self.text = [], [], ""
        return self.read(line) if self.is_expected else None

    def read(self, line: str) -> Said:
        if not line.strip() or (found := _YAML_LINE.match(line, 0, limits.TEXT_CHARS)) is None:
            return ()
        indent, above = len(found["indent"]), self.path[-1][0] if self.path else -1
        value: Any
        if indent > above and (self.items or self.text):
            self.text = f"{self.text} {line.strip()}"[: limits.TEXT_CHARS]
            value = self.items or _scalar(self.text)
        elif found["item"]:
            value = self.items = [*self.items, _scalar(found["value"])][:_LIST_ITEMS]
        elif found["key"]:
            self.path = [*(one for one in self.path if one[0] < indent), (indent, found["key"].strip("'"))][:_DEEPEST]
            self.items, self.text, value = [], found["value"], _scalar(found["value"])
        else:
            return ()
        names = [name for _, name in self.path]
        is_a_value = names[1:2] == ["value"] and (self.text or self.items)
        return described_by({".".join([names[0], *names[2:]]): value}) if is_a_value else ()

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        return ()


def _scalar(text: str) -> object:
    if text.startswith("'"):
        return text[1:].removesuffix("'").replace("''", "'")
    return _YAML_WORDS.get(text, text if "(" in text or (value := mappings.parse(text)) is None else value)

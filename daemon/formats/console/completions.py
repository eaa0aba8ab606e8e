"""The table of prompts and completions that TRL prints."""

from contextlib import suppress

from msgspec import Struct

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.picking import Picker, hash_of
from rollwatch.processors import lazy, limits
from rollwatch.processors.events import Rollout, Rollouts

_BOX_CHARACTERS = "╭│╰"
_TITLE = lazy.pattern(r"╭─+ Step (\d{1,12}) ")
_CELL_CHARS = 64_000


class Completions(Struct):
    """Reads printed tables of completions. Every line of one is model output, so no other format may read it."""

    picker: Picker | None = None
    headings: list[str] = []
    cells: list[str] = []  # of the row that is being read
    last_step: int | None = None

    def read(self, line: str, speaker: Speaker) -> Said:
        if line[0] not in _BOX_CHARACTERS:
            return None
        if title := _TITLE.match(line):
            self.picker, self.headings, self.cells = Picker(int(title[1])), [], []
        elif self.picker is None:
            return None
        elif line.startswith("│ ┃"):
            self.headings = _joined(self.headings, line.split("┃")[1:-1][: limits.LABELS])
        elif line.startswith("│ │"):
            self.cells = _joined(self.cells, line.split("│")[2:-2][: limits.LABELS])
        elif line.startswith(("│ ├", "│ └")):
            self._end_row(self.picker)
        if line.startswith(("│ └", "╰")):
            return self._end_table(self.picker)
        return ()

    def _end_row(self, picker: Picker) -> None:
        row, self.cells = dict(zip(self.headings, self.cells, strict=False)), []
        prompt, text, advantage = (_pop(row, start) for start in ("Prom", "Comp", "Adva"))
        if text is not None:
            rewards = {name.rstrip("…"): paid for name, cell in row.items() if (paid := _number(cell)) is not None}
            total, group = sum(rewards.values()) if rewards else None, hash_of(prompt)
            picker.add(Rollout(text, prompt, total, rewards, group=group, advantage=_number(advantage)), group)

    def _end_table(self, picker: Picker) -> list[Rollouts]:
        """Give a table's samples, unless it is the last step's, printed again when training ends."""
        is_news, self.last_step, self.picker = picker.step != self.last_step, picker.step, None
        return [picker.rollouts(is_printed=True)] if is_news and picker.count else []


def _joined(cells: list[str], more: list[str]) -> list[str]:
    """Add a line to each cell. The table has wrapped their text, so its own line breaks are lost."""
    pairs = zip(cells or [""] * len(more), more, strict=False)
    return [f"{cell} {line.strip()}".strip()[:_CELL_CHARS] for cell, line in pairs]


def _pop(row: dict[str, str], start: str) -> str | None:
    """Take the cell whose heading begins so, since a narrow terminal cuts the headings short."""
    return row.pop(next((name for name in row if name.startswith(start)), "\0"), None)


def _number(cell: str | None) -> float | None:
    with suppress(ValueError):
        return number if abs(number := float(cell or "")) < limits.LARGEST_VALUE else None
    return None

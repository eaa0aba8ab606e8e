"""What the text report and the status overview share: safe text, compact tables and sparklines."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollwatch.exporters.cards import Card
from rollwatch.processors.wording import number

STYLES = {
    "critical": "bold red",
    "warning": "bold yellow",
    "unknown": "bold magenta",
    "ok": "bold green",
    "info": "dim",
}
_PIPED_WIDTH = 120
_BARS = "▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show(*parts: RenderableType, wraps: bool = True) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(*parts, soft_wrap=not wraps)
    # Rich pads every line to the width of its table.
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().rstrip().split("\n"))
    sys.stdout.buffer.write(text.encode(console.encoding, errors="replace"))


def show_lines(lines: Iterable[Text]) -> None:
    """Never wrapped: a terminal cuts them at its edge, and a pipe gets them whole."""
    is_terminal = sys.stdout.isatty()
    show(
        Group(Text("\n", no_wrap=True, overflow="ellipsis" if is_terminal else "ignore").join(lines)), wraps=is_terminal
    )


def safe(text: str, style: str = "") -> Text:
    """Neither rich's markup nor the terminal's escapes may come from a log."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style)


def badge(level: str) -> Text:
    return Text(level.upper(), STYLES[level])


def figure(value: float | None) -> str:
    return "-" if value is None else number(value)


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def sparkline(values: Sequence[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_BARS[round(7 * (value - low) / (high - low)) if high > low else 0] for value in values)


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str | Text]], left: Sequence[int] = ()) -> Table:
    """Columns are numbers, and so set to the right, unless `left` lists them."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    if title:
        made.title, made.title_justify, made.min_width = Text(title, "bold"), "left", len(title)
    for place, heading in enumerate(headings):
        made.add_column(safe(heading), justify="left" if place in left else "right", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else safe(cell) for cell in row))
    return made


def overview(cards: Iterable[Card]) -> Table:
    def row(card: Card) -> list[str | Text]:
        state, score = ", ".join(filter(None, (card.state, card.time_left, *card.flags))), card.score
        trend = f"{score.signal} {score.latest}\n{sparkline(score.shape[::-2][::-1])}" if score else "-"
        verdict = Text.assemble(safe(card.verdict), " ", safe(card.learning or "", "dim"))
        return [badge(card.health), card.name, Text(f"{card.step}\n{state}"), Text(trend), verdict]

    made = table("", ("health", "run", "step", "trend", "verdict"), map(row, cards), left=range(5))
    for column in made.columns[0], made.columns[3]:
        column.no_wrap = True
    return made

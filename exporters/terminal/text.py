"""Prints to a terminal: safe text, tables, sparklines, and the overview, summary and comparison of several runs."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rollwatch.exporters.cards import Card
from rollwatch.exporters.sweep import SweepTable
from rollwatch.processors.history.compare import Difference
from rollwatch.processors.history.groups import Comparison, SeedGroup, Spread
from rollwatch.processors.wording import counted, number

STYLES = {
    "critical": "bold red",
    "warning": "bold yellow",
    "unknown": "bold magenta",
    "ok": "bold green",
    "info": "dim",
}
_SETTINGS_SHOWN = 12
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
    """Print lines unwrapped: a terminal cuts them at its edge, and a pipe gets them whole."""
    is_terminal = sys.stdout.isatty()
    show(
        Group(Text("\n", no_wrap=True, overflow="ellipsis" if is_terminal else "ignore").join(lines)), wraps=is_terminal
    )


def safe(text: str, style: str = "") -> Text:
    """Make a log's text inert, so that neither rich's markup nor the terminal's escapes come from it."""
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
    """Make a table. Columns are numbers, and so set to the right, unless `left` lists them."""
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


def summary_lines(sweep: SweepTable) -> Iterator[Text]:
    """One line for each run, however wide, so that `grep` and `sort` work on it."""
    titles = [heading.title.rpartition(" ") for heading in sweep.headings]
    rows = [[Text(title[part], "bold") for title in titles] for part in (0, 2)]
    rows += [[badge(health.text), *(safe(cell.text) for cell in cells)] for health, *cells in sweep.rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        for cell, width, heading in zip(row, widths, sweep.headings, strict=True):
            cell.align("right" if heading.is_number else "left", width)
        yield Text("  ").join(row)
    yield Text(f"\n{sweep.note}", "dim")


def render_comparison(comparison: Comparison) -> Iterator[RenderableType]:
    if len(comparison.groups) < len(comparison.runs):
        headings = "group", "runs counted", "final reward", "best validation", "runs"
        yield table("", headings, map(_group_row, comparison.groups), left=(0, 4))
        notes = (safe(note, "dim") for note in comparison.notes)
        yield Text("\n").join([Text(), safe(comparison.finding, "bold"), *notes, Text()])
    for place, one in enumerate(comparison.runs):
        yield Text.assemble("\n" if place else "", safe(one.name, "bold"), "  ", badge(one.health))
        yield Padding(Text("\n").join([safe(one.finding), *(_settings(one) if place else ())]), (0, 0, 0, 2))


def _group_row(group: SeedGroup) -> list[str]:
    def cell(spread: Spread | None) -> str:
        return "loss " * (spread.signal == "validation_loss") + spread.text if spread else "-"

    counts = f"{len(group.counted)} of {len(group.runs)}"
    return [group.name, counts, cell(group.final_reward), cell(group.best_validation), ", ".join(group.runs)]


def _settings(difference: Difference) -> Iterator[Text]:
    yield safe(difference.settings_finding, "dim")
    changes = difference.settings or []
    for change in changes[:_SETTINGS_SHOWN]:
        first, value = ("(not set)" if text is None else text for text in (change.first_value, change.value))
        yield safe(f"  {change.name}: {first} → {value}")
    if (hidden := len(changes) - _SETTINGS_SHOWN) > 0:
        yield Text(f"  and {counted(hidden, 'other')}, which --json lists", "dim")

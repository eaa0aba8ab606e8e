"""`report --summary` and `compare` for a terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from rollwatch.exporters.sweep import SweepTable
from rollwatch.exporters.terminal.parts import badge, safe
from rollwatch.processors.history.comparison import Difference
from rollwatch.processors.wording import counted

_SETTINGS_SHOWN = 12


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


def render_comparison(differences: Sequence[Difference]) -> Iterator[RenderableType]:
    for place, one in enumerate(differences):
        yield Text.assemble("\n" if place else "", safe(one.name, "bold"), "  ", badge(one.health))
        yield Padding(Text("\n").join([safe(one.finding), *(_settings(one) if place else ())]), (0, 0, 0, 2))


def _settings(difference: Difference) -> Iterator[Text]:
    yield safe(difference.settings_finding, "dim")
    changes = difference.settings or []
    for change in changes[:_SETTINGS_SHOWN]:
        first, value = ("(not set)" if text is None else text for text in (change.first_value, change.value))
        yield safe(f"  {change.name}: {first} → {value}")
    if (hidden := len(changes) - _SETTINGS_SHOWN) > 0:
        yield Text(f"  and {counted(hidden, 'other')}, which --json lists", "dim")

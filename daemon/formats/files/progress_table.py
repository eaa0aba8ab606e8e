"""The bar and the table of metrics that a Hugging Face Trainer draws in a notebook."""

from html.parser import HTMLParser

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.processors.events import Fields

_HEADINGS = {"Step": "step", "Epoch": "epoch", "Training Loss": "loss", "Validation Loss": "eval_loss"}


class ProgressTable(Struct, frozen=True):
    done: int | None
    total: int | None
    rows: list[Fields]


def progress_table(html: str) -> ProgressTable | None:
    # A Trainer writes no marked section, and Python's parser raises on one that is malformed.
    if "<progress" not in html or "Training Loss" not in html or "<![" in html:
        return None
    page = _Page()
    page.feed(html)
    if not page.rows or "Training Loss" not in page.rows[0]:
        return None
    headings, *lines = page.rows
    evaluates = "Validation Loss" in headings
    keys = [_key_of(heading, evaluates=evaluates) for heading in headings]
    rows = (mappings.plain(dict(zip(keys, cells, strict=False))) for cells in lines)
    numbers = [{key: value for key, value in row.items() if isinstance(value, float)} for row in rows]
    return ProgressTable(_count(page.bar.get("value")), _count(page.bar.get("max")), numbers)


def _key_of(heading: str, *, evaluates: bool) -> str:
    """The key that the heading was made from. An evaluation's are capitalised, and have lost their prefix."""
    if heading in _HEADINGS:
        return _HEADINGS[heading]
    key = heading.replace(" / ", "/")
    return "eval_" + key.lower().replace(" ", "_") if evaluates and key[:1].isupper() else key


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 13 else None


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.bar: dict[str, str | None] = {}
        self.rows: list[list[str]] = []
        self._cell: list[str] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "progress":
            self.bar = self.bar or dict(attrs)  # a second one is an evaluation's
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = []

    def handle_data(self, data: str) -> None:
        if self._cell is not None:
            self._cell.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th") and self._cell is not None and self.rows:
            self.rows[-1].append("".join(self._cell).strip())
            self._cell = None

"""Values that are printed over many lines and have a closing one: a table, a panel and a pretty-printed dict."""

import re
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats.loops.pairs import pairs_in
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.text.metrics import as_metrics
from rollwatch.processors.events import Fields

_MOST_CHARS = 2**17
_PANEL_TITLE = re.compile(r"╭─++ Metrics ─")
_PANEL_ROW = re.compile(r"│ {1,3}([\w-]++)  ")
_DICT_ENTRY = re.compile(r"""\s*+(?:['"][^'"]{1,200}+['"]:|[\]}]|[-\d])""")
_CELL_KEY = re.compile(r"[^\W\d][\w/.@ -]{0,200}+")
_RULES = "├╞┡┏┃╒┌╔╠+"
_BOTTOMS = "└╘╰╚"
_NO_PREFIX = "other"  # open-instruct's row for keys without one


def opens_a_dict(text: str) -> bool:
    return text == "{" or (text.endswith(",") and "}" not in text and text.count("': ") + text.count('": ') == 1)


class Frame(Struct):
    """The one that is open. Each method that takes a line returns None while there is more to come."""

    kind: Literal["dict", "panel"] | None = None
    text: str = ""

    def opens(self, text: str) -> bool:
        if text[0] == "{" and opens_a_dict(text):
            self.kind, self.text = "dict", text
        elif _PANEL_TITLE.match(text):
            self.kind, self.text = "panel", ""
        else:
            return False
        return True

    def holds(self, line: str) -> bool:
        """Whether this line can be more of it. Another worker's line cannot, and does it no harm."""
        if len(self.text) > _MOST_CHARS:
            self.kind, self.text = None, ""
        if self.kind == "dict":
            return line[0] in " \t}" and _DICT_ENTRY.match(line) is not None
        return self.kind == "panel" and line.lstrip()[0] in "│╰"

    def add(self, line: str) -> Fields | None:
        text = line.strip()
        self.text += "\n" + text
        is_closed = text[0] == "╰" if self.kind == "panel" else text[-1] == "}"
        if not is_closed or (self.kind == "dict" and text == "}" and line[0] == " "):
            return None
        kind, whole, self.kind, self.text = self.kind, self.text, None, ""
        if kind == "panel":
            return _panel(whole)
        return as_metrics(mapping) if isinstance(mapping := mappings.parse(whole), dict) else {}


def _panel(whole: str) -> Fields:
    """A row has a prefix and then pairs, which wrap wherever the terminal ends."""
    rows: list[tuple[str, list[str]]] = []
    for line in whole.split("\n"):
        if row := _PANEL_ROW.match(line):
            rows.append(("" if row[1] == _NO_PREFIX else row[1] + "/", [line[row.end() :].strip(" │")]))
        elif rows and line.startswith("│"):
            rows[-1][1].append(line.strip(" │"))
    return mappings.plain(
        {prefix + pair.key: pair.value for prefix, parts in rows for pair in pairs_in(" ".join(parts)) if pair.key}
    )


def is_table_rule(text: str) -> bool:
    return (text[0] in _RULES and not text[1:2].isalnum() and text[1:2] != " ") or text[0] == "┃"


def is_table_bottom(text: str) -> bool:
    return text[0] in _BOTTOMS


def table_cells(text: str) -> Fields | None:
    """A row whose cells are a key and a number by turns. None if the line is no row of a table."""
    if text[0] not in "│|" or text[-1] != text[0]:
        return None
    cells = [cell.strip() for cell in text[1:-1].split(text[0], 2 * mappings.MAX_KEYS)]
    pairs = mappings.plain(
        {key: value for key, value in zip(cells[::2], cells[1::2], strict=False) if _CELL_KEY.fullmatch(key)}
    )
    return {key: value for key, value in pairs.items() if type(value) is float}

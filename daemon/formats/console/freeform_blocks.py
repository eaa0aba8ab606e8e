"""The lines that belong to one step, gathered until the next is named."""

import re
from typing import Literal

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.console.freeform_lines import AXES, Counter, LineValues, pairs_in, read_line
from rollwatch.daemon.formats.console.freeform_steps import IN_A_BAR, NO_COUNTER
from rollwatch.daemon.formats.mappings import as_metrics
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Bar, Meanings
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import layout_of

_TREE_NODE = lazy.pattern(r"( *+)([\w@./-]{1,100}+):(?: (\S{1,40}+))?")
_MOST_TREE_LEVELS = 8


class Block(Struct):
    """The latest step that was named, and what has been printed for it and not yet given."""

    counter: Counter = NO_COUNTER
    rank: int | None = None
    is_open: bool = False  # lines without a counter belong to it
    ends_at_a_gap: bool = False  # it began with values, so only the lines right after can add to them
    is_evaluation: bool = False
    signals: list[str] = []  # those that it has given, if they made a record
    has_validation: bool = False
    fields: Fields = {}
    idle_keys: int = 0  # how many of the first are known to make neither a record nor an evaluation
    times_seen: dict[str, int] = {}  # of the keys in `fields` that have come again
    size_bytes: int = 0
    path: list[tuple[int, str]] = []  # the indentation and name of each level of a YAML tree

    def is_of(self, counter: Counter) -> bool:
        ours = self.counter
        return (ours.axis, ours.value, ours.outer) == (counter.axis, counter.value, counter.outer)

    def encloses(self, counter: Counter, *, has_signals: bool) -> bool:
        """Whether this counts something within the block, such as its rollouts, so that the block goes on."""
        ours = self.counter.axis
        if not self.is_open or self.ends_at_a_gap or self.is_evaluation or ours in (counter.axis, "epoch"):
            return False
        return has_signals or AXES.index(counter.axis) > AXES.index(ours)

    def in_tree(self, line: str) -> Fields | None:
        """What this line of a YAML tree holds, under its whole path. None if it is no such line."""
        if self.ends_at_a_gap or (node := _TREE_NODE.fullmatch(line.rstrip())) is None:
            return None
        indent, name, text = len(node[1]), node[2], node[3]
        self.path = [level for level in self.path if level[0] < indent][:_MOST_TREE_LEVELS]
        if text is None:
            self.path.append((indent, name))
            return {}
        if not self.path:
            return None
        key = "/".join([*(level[1] for level in self.path), name])
        leaf = mappings.plain({key: text.replace(".nan", "nan").replace(".inf", "inf")})
        return leaf if type(leaf[key]) is float else {}

    def add(self, fields: Fields) -> None:
        """Add a line's values. A key that comes again is a sample's or a micro-batch's, so its mean is kept."""
        for key, value in fields.items() if len(self.fields) < mappings.MAX_KEYS else ():
            if key not in self.fields:
                self.fields[key] = value
            elif type(value) is float and type(mean := self.fields[key]) is float:
                times = self.times_seen[key] = self.times_seen.get(key, 1) + 1
                self.fields[key] = mean + (value - mean) / times

    def named_fields(self) -> Fields:
        """Return the values. Our own means get a scope, so that a mean which the loop itself prints is preferred."""
        return {f"samples/{key}" if key in self.times_seen else key: value for key, value in self.fields.items()}


_LONGEST_LINE = 2000
_PARTING = lazy.pattern(r"[|│┃\t]|  ")
_NAME = lazy.pattern(r"[^\W\d][\w/.@%() -]{0,60}+")
_CELL = lazy.pattern(r"[^\s|│]++")


class Columns(Struct):
    names: list[str] = []

    def is_heading(self, text: str, meanings: Meanings) -> bool:
        """Take the names, if there is a step among them and something that makes a record."""
        names = [name for part in _PARTING.split(text[:_LONGEST_LINE]) if (name := part.strip())]
        if len(names) < 2 or not all(map(_NAME.fullmatch, names)):
            return False
        if all(name[-1].isdigit() for name in names):  # as in `step 5 | loss 0.3`; a new layout is dear
            return False
        layout = layout_of(tuple(names), meanings)
        if is_heading := bool(layout.step_key and layout.defining):
            self.names = names
        return is_heading

    def row(self, text: str) -> Fields | None:
        if not self.names or len(cells := _CELL.findall(text, 0, _LONGEST_LINE)) != len(self.names):
            return None
        fields = mappings.plain({name: cell.partition("/")[0] for name, cell in zip(self.names, cells, strict=True)})
        numbers = {name: value for name, value in fields.items() if type(value) is float}
        return numbers if self.names[0] in numbers and 2 * len(numbers) > len(self.names) else None


_MOST_CHARS = 2**17
_PANEL_TITLE = lazy.pattern(r"╭─++ Metrics ─")
_PANEL_ROW = lazy.pattern(r"│ {1,3}([\w-]++)  ")
_DICT_ENTRY = lazy.pattern(r"""\s*+(?:['"][^'"]{1,200}+['"]:|[\]}]|[-\d])""")
_CELL_KEY = lazy.pattern(r"[^\W\d][\w/.@ -]{0,200}+")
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
    """Read a panel. A row has a prefix and then pairs, which wrap wherever the terminal ends."""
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
    """Return the pairs of a row whose cells are a key and a number by turns. None if it is no row of a table."""
    if text[0] not in "│|" or text[-1] != text[0]:
        return None
    cells = [cell.strip() for cell in text[1:-1].split(text[0], 2 * mappings.MAX_KEYS)]
    pairs = mappings.plain(
        {key: value for key, value in zip(cells[::2], cells[1::2], strict=False) if _CELL_KEY.fullmatch(key)}
    )
    return {key: value for key, value in pairs.items() if type(value) is float}


# Bars that start again within every step, and show one micro-batch or a running mean.
_INNER_BAR = lazy.pattern(r"\s*(?:Train epoch|gather|make_experience)|.*?(?i:eval|valid|test|generat|rollout|sampl)")
_BAR_EPOCH = lazy.pattern(r"(?:epoch|episode) ?\[?(\d{1,9})(?:/(\d{1,9}))?", re.IGNORECASE)


class Postfix(Struct):
    """The values that a loop sets on its bar, as they were last drawn."""

    done: int = -1
    text: str = ""

    def read(self, bar: Bar) -> LineValues | None:
        """Read a bar's values, if they are news. tqdm draws them when a loop sets them, and again when it moves on."""
        bracket = bar.text.rfind("[", 0, bar.text.find("=", len(bar.title)))
        text = bar.text[bracket:].split(", ", 2)[-1].rstrip("]")  # after the times and the rate
        if "=" not in bar.text:
            is_news, self.text = bar.title != self.text, bar.title
            return self._reading(bar, bar.title) if is_news else None
        is_news = text != self.text or (bar.done == self.done and bar.done != bar.total)
        self.done, self.text = bar.done, text
        return self._reading(bar, text) if is_news else None

    @staticmethod
    def _reading(bar: Bar, text: str) -> LineValues | None:
        if _INNER_BAR.match(bar.title) or (reading := read_line(text)) is None:
            return None
        outer = _BAR_EPOCH.search(bar.title)
        epochs = (int(outer[1]), int(outer[2]) if outer[2] else None) if outer else (None, None)
        return LineValues(Counter(IN_A_BAR, bar.done, bar.total, *epochs), reading.fields)

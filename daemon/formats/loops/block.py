"""The lines that belong to one step, gathered until the next is named."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.loops.course import NO_COUNTER
from rollwatch.daemon.formats.loops.lines import AXES, Counter
from rollwatch.daemon.formats.text import mappings
from rollwatch.processors.events import Fields

_TREE_NODE = re.compile(r"( *+)([\w@./-]{1,100}+):(?: (\S{1,40}+))?")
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
        """A key that comes again within a step is one sample's or one micro-batch's, so its mean is kept."""
        for key, value in fields.items() if len(self.fields) < mappings.MAX_KEYS else ():
            if key not in self.fields:
                self.fields[key] = value
            elif type(value) is float and type(mean := self.fields[key]) is float:
                times = self.times_seen[key] = self.times_seen.get(key, 1) + 1
                self.fields[key] = mean + (value - mean) / times

    def named_fields(self) -> Fields:
        """Such a mean gets a scope, so that a mean which the loop itself prints is preferred."""
        return {f"samples/{key}" if key in self.times_seen else key: value for key, value in self.fields.items()}

"""Reads whatever lines no other format wants, until a trainer that we know has given a reward."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.console.freeform_blocks import (
    Block,
    Columns,
    Frame,
    Postfix,
    is_table_bottom,
    is_table_rule,
    table_cells,
)
from rollwatch.daemon.formats.console.freeform_lines import BARE, Counter, LineValues, read_line
from rollwatch.daemon.formats.console.freeform_steps import IN_A_BAR, NO_COUNTER, UNCOUNTED, StepCounter, StepValues
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Bar, Ended, Item, Meanings, Row, Saved, Started
from rollwatch.processors.events import Error, Fields
from rollwatch.processors.key_mapping.layout import Layout, as_step, layout_of, step_of
from rollwatch.processors.key_mapping.patterns import guess, is_of_validation, words_in

_OWN_END = lazy.pattern(
    r"[\W_]{0,20}+(?:\w++ )?(?:training (?:is )?(?:completed?|finished|done)|(?:finished|done) training)\b"
    r"(?! (?:for|on|step|iter|epoch|batch|round))",
    re.IGNORECASE,
)


def says_the_end(text: str) -> bool:
    return _OWN_END.match(text) is not None


class EndMarker(Struct):
    """A line that says training has ended. It may be a phase of every step, or a script's word after a crash."""

    is_said: bool = False  # since the last record
    follows_error: bool = False
    has_misled: bool = False

    def believe(self) -> bool:
        is_believed, self.is_said = not (self.is_said or self.follows_error or self.has_misled), True
        return is_believed

    def note_record(self) -> None:
        self.has_misled |= self.is_said
        self.is_said = self.follows_error = False


_MAY_MATTER = lazy.pattern(r"step|iter|\bit\b|update|round|batch|rollout|ep|\d ?/ ?\d|rew|loss|val|test|奖励|损失")
_LONGEST_HEADING = 60
_MOST_KEYS_MAPPED_AGAIN = 32
_BRANCH = lazy.pattern(r"[╰├└]─+ ([\w./@:-]{1,100}+) *+\|(.+)")
# NeMo-RL gives these in sentences. It says that it masks, and then how many sequences, unless there are none.
_COUNTS = lazy.pattern(
    r"responses for batch of size (?P<generated_sequences>\d{1,9})"
    r"|(?:^Masked (?=\d{1,9} sequences)|sequence-level logprob error masking)(?P<masked_sequences>\d{0,9})"
)


class Loop(Struct):
    meanings: Meanings = ()  # the user's
    trainer_gives: Literal["nothing", "loss", "reward"] = "nothing"
    steps: StepCounter = field(default_factory=StepCounter)
    block: Block = field(default_factory=Block)
    frame: Frame = field(default_factory=Frame)
    columns: Columns = field(default_factory=Columns)
    postfix: Postfix = field(default_factory=Postfix)
    end_marker: EndMarker = field(default_factory=EndMarker)
    lists_samples: bool = False
    reward_comes_first: bool | None = None  # as the first line with a loss has shown
    early: Fields = {}  # a mean reward on a line of its own, which the line of its step and its loss may follow

    def hear(self, said: Sequence[Item]) -> list[Item]:
        """Take what another format said of a line. Returns what must come before that."""
        items: list[Item] = []
        for item in said:
            if type(item) is Row:
                self._hear_row(item)
            elif isinstance(item, Error | Ended | Saved | Started):
                items += self.pause() if self.steps.standing or not isinstance(item, Started) else ()
                self.end_marker.follows_error |= isinstance(item, Error) and item.reach != "caught"
        return items

    def pause(self, may_go_on: bool = False) -> list[Item]:
        """Give what was held back. A block that lists its samples has lulls between them, so it stays open."""
        return ([] if may_go_on and self.lists_samples else self._flush()) + self.steps.release()

    def read(self, line: str, speaker: Speaker) -> list[Item]:
        text = line.strip()
        if self.frame.kind and self.frame.holds(line):
            return [] if (fields := self.frame.add(line)) is None else self._whole(fields, speaker)
        if self.frame.opens(text):
            return []
        if (row := self.columns.row(text)) is not None:
            return self._whole(row, speaker)
        if (branch := _BRANCH.match(text)) and self.block.signals:
            return self._of_a_source(branch[1], branch[2], len(line))
        if self.block.is_open and (counted := _COUNTS.search(text, 0, _LONGEST_HEADING * 2)):
            self.block.fields[counted.lastgroup or ""] = float(counted[counted.lastgroup or 0] or 0)
            return []
        if self.block.is_open and (items := self._in_block(line, text)) is not None:
            return items
        may_matter = self.block.is_open or _MAY_MATTER.search(text[:300].lower())
        if not may_matter or self.columns.is_heading(text, self.meanings):
            return self._remark(text)
        reading = read_line(text)
        if reading is not None and (reading := _with_own_step(reading)).counter is not None:
            return self._counted(reading, reading.counter, speaker, len(line))
        if reading is not None and reading.fields and reading.is_bare:
            return self._uncounted(reading, len(line))
        return self._remark(text)

    def read_bar(self, bar: Bar) -> list[Item]:
        if (reading := self.postfix.read(bar)) is None or reading.counter is None:
            return []
        found = StepValues(reading.counter, reading.fields, None, len(bar.text), self.meanings)
        # A postfix with only a loss is often a micro-batch's, while a loop sets its description for the whole step.
        return self._take(found) if "reward" in found.defining or (found.defining and ":" in bar.title) else []

    def _of_a_source(self, source: str, text: str, size_bytes: int) -> list[Item]:
        """Take a line that gives one environment's figures, under the line of its step."""
        reading = read_line(text)
        fields = {f"env/{source}/{key}": value for key, value in reading.fields.items()} if reading else {}
        return (
            self._take(StepValues(self.block.counter, fields, self.block.rank, size_bytes, self.meanings))
            if fields
            else []
        )

    def _layout(self, fields: Fields) -> Layout:
        return layout_of(tuple(fields), self.meanings)

    def _hear_row(self, row: Row) -> None:
        layout = layout_of(tuple(row.fields), row.meanings + self.meanings)
        if self.trainer_gives == "loss" and "reward" not in layout.defining:
            return
        is_a_trainers = "epoch" in row.fields or step_of(row, layout) is not None or len(layout.training) > 3
        if layout.defining and is_a_trainers:
            self.trainer_gives = "reward" if "reward" in layout.defining else "loss"
            self.steps.held, self.block, self.frame = [], Block(), Frame()

    def _in_block(self, line: str, text: str) -> list[Item] | None:
        """Take a line of a table or of a YAML tree."""
        if (cells := table_cells(text)) is not None:
            self._add(cells, len(line))
        elif is_table_bottom(text):
            return self._flush()
        elif (leaf := self.block.in_tree(line)) is not None:
            self._add(leaf, len(line))
        elif not is_table_rule(text):
            return None
        return []

    def _counted(self, reading: LineValues, counter: Counter, speaker: Speaker, size_bytes: int) -> list[Item]:
        block, early, self.early = self.block, self.early, {}
        is_told_already = block.is_open and (block.ends_at_a_gap or block.counter.axis == counter.axis)
        has_only_a_loss = self._layout(reading.fields).defining == ("loss",)
        if has_only_a_loss and self.reward_comes_first is None:
            self.reward_comes_first = bool(early)
        if early and has_only_a_loss and self.reward_comes_first and not is_told_already:
            block.fields = {key: value for key, value in block.fields.items() if key not in early}
            reading = replace(reading, fields=reading.fields | early)
        has_signals = any(map(guess, reading.fields)) or bool(self._layout(reading.fields).training)
        if block.encloses(counter, has_signals=has_signals) and not reading.is_evaluation:
            inner = replace(counter, outer=block.counter.value) if counter.outer is None else counter
            found = StepValues(inner, reading.fields, speaker.rank, size_bytes, self.meanings)
            return self._take(found) if found.defining else []
        items = self._flush()
        if counter.axis == BARE and (reading.is_evaluation or not has_signals):
            return items  # it counts samples or files
        if not block.is_of(counter):
            if reading.fields and not has_signals and block.is_open and not block.ends_at_a_gap:
                return items  # a worker's own counter, between a heading and its values
            block = self.block = Block(counter)
        elif counter.total:
            block.counter = counter
        block.rank, block.is_open, block.path = speaker.rank, True, []
        block.ends_at_a_gap, block.is_evaluation = has_signals, reading.is_evaluation
        if reading.has_decimals or len(reading.fields) > 1:
            self._add(reading.fields, size_bytes)
        return items + self._flush()

    def _uncounted(self, reading: LineValues, size_bytes: int) -> list[Item]:
        if reading.is_evaluation or all(map(is_of_validation, reading.fields)):
            items = self._flush()
            self._add(_as_evaluation(reading.fields), size_bytes)
            return items + self._flush()
        keys = dict(self._layout(reading.fields).training)
        is_a_mean_reward = "reward" in keys and "mean" in words_in(keys["reward"])
        self.early = reading.fields if is_a_mean_reward and len(keys) == 1 else {}
        if self.block.is_open and self.block.ends_at_a_gap:
            said = {key for name, key in self._layout(reading.fields).training if name in self.block.signals}
            self._add({key: value for key, value in reading.fields.items() if key not in said}, size_bytes)
            return self._flush()
        if self.block.is_open:
            named = {key: value for key, value in reading.fields.items() if len(key) > 1}  # `r = 2.5` is algebra
            self._add(named if reading.has_decimals or self.block.fields else {}, size_bytes)
            return []
        # With no other counter on the line, a `[7]` in front is as likely to be the step as a rank.
        found = StepValues(NO_COUNTER, reading.fields, None, size_bytes, self.meanings)
        is_of_a_step = "reward" in keys and len(keys) > 1 and ("loss" in keys or is_a_mean_reward)
        return self._take(found) if is_of_a_step else []

    def _whole(self, fields: Fields, speaker: Speaker) -> list[Item]:
        """Take a dict, a panel or a row of a table."""
        reading = _with_own_step(LineValues(None, fields, is_bare=True))
        if reading.counter is None:
            return self._uncounted(reading, 0) + self._flush() if fields else []
        return self._counted(reading, reading.counter, speaker, 0)

    def _remark(self, text: str) -> list[Item]:
        """Take a line without values. It may be a heading, or the loop's last word."""
        items: list[Item] = []
        block = self.block
        if says_the_end(text):
            items = self.pause()
            if self.steps.may_be_done and self.end_marker.believe():
                items.append(Ended("after_training"))
        elif block.is_open and block.ends_at_a_gap:
            block.is_open = False
        elif block.is_open and len(text) <= _LONGEST_HEADING and not text.startswith(("│", "|")):
            words = words_in(text)
            block.is_evaluation = "eval" in words or (block.is_evaluation and "train" not in words)
        return items

    def _add(self, fields: Fields, size_bytes: int) -> None:
        block = self.block
        block.add(_as_evaluation(fields) if block.is_evaluation else fields)
        block.size_bytes += size_bytes
        self.lists_samples |= bool(block.times_seen)

    def _flush(self) -> list[Item]:
        """Close the block. Values that make no record are kept for the next one, or added to the one before."""
        block = self.block
        if not block.fields or self._stays_idle(block):
            return []
        layout, block.idle_keys = self._layout(fields := block.named_fields()), 0
        found = StepValues(block.counter, fields, block.rank, block.size_bytes, self.meanings, not block.ends_at_a_gap)
        if layout.validation and not layout.defining and block.has_validation:
            block.fields = {key: value for key, value in block.fields.items() if not is_of_validation(key)}
            return []
        if not (layout.defining or layout.validation or block.signals):
            block.idle_keys = len(block.fields)
            return []
        block.fields, block.times_seen, block.size_bytes = {}, {}, 0
        if layout.defining:
            block.signals = list(dict.fromkeys([*block.signals, *(name for name, _ in layout.training)]))
        block.has_validation |= bool(layout.validation)
        if layout.has_validation and not layout.validation:
            found = replace(found, fields={key: one for key, one in found.fields.items() if not is_of_validation(key)})
        return self._take(found) if found.fields else []

    def _stays_idle(self, block: Block) -> bool:
        """Whether a large block still makes nothing, going by its new keys alone. Mapping all again is quadratic."""
        if block.idle_keys < _MOST_KEYS_MAPPED_AGAIN:
            return False
        new = layout_of(tuple(islice(block.fields, block.idle_keys, None)), self.meanings)
        block.idle_keys = 0 if new.training or new.has_validation else len(block.fields)
        return block.idle_keys > 0

    def _take(self, found: StepValues) -> list[Item]:
        if self.trainer_gives == "loss" and "reward" not in found.defining:
            return []
        items = self.steps.take(found)
        if found.defining:
            self.end_marker.note_record()
            # Where no line names a step, one block lasts for the whole run.
            self.block.has_validation &= found.counter.axis not in (IN_A_BAR, UNCOUNTED)
        return items + self.steps.release() if self.trainer_gives == "loss" else items


def _with_own_step(reading: LineValues) -> LineValues:
    """Take the step from among a printed dict's keys, if it is there."""
    key = layout_of(tuple(reading.fields)).step_key if reading.counter is None and reading.is_bare else None
    step = as_step(reading.fields[key]) if key else None
    return reading if step is None else replace(reading, counter=Counter("step", step))


def _as_evaluation(fields: Fields) -> Fields:
    return {key if is_of_validation(key) else f"eval/{key}": value for key, value in fields.items()}

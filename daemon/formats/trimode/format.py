"""Gives TriMode's diagnostics the little that a line alone does not say."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats.trimode import lines
from rollwatch.daemon.formats.trimode.lines import UNKNOWN_STEP, Diagnostic
from rollwatch.processors.assembly.items import Item, NextStep, Started
from rollwatch.processors.events import Recognised, Skipped
from rollwatch.processors.trimode.events import Probe, RankRouting


class TriMode(Struct):
    is_recognised: bool = False
    step: int = 0
    wants_sample: bool = True

    def read(self, line: str) -> Sequence[Item]:
        return self.place(lines.parse(line.encode()))

    def place(self, said: Diagnostic | None) -> Sequence[Item]:
        """Take what `lines.parse` made of a line."""
        if isinstance(said, lines.Unread):
            said = lines.read(said.line) if self.wants_sample else None
        if said is None or isinstance(said, RankRouting | Skipped):
            return () if said is None else (said,)
        items: list[Item] = [] if self.is_recognised else [Recognised("trimode")]
        self.is_recognised = True
        if isinstance(said, Started):
            return [*items, said]
        if said.step == UNKNOWN_STEP:
            said = replace(said, step=self.step)
        self.step = said.step
        if isinstance(said, Probe):
            if said.training:
                items.append(NextStep(self.step + 1))
            # A completion from every step would double the cost of a probe, so a healthy run gives one now and then.
            is_odd = said.one_token_count or said.paren_then_eos_count or said.repeat_loop_count
            self.wants_sample = bool(is_odd or (said.eos_terminated_rate or 0) < 0.7 or self.step % 10 == 5)
        items.append(said)
        return items

"""Decides which of a loop's lines are its records, and numbers them.

Such lines have no fixed look, so the first are held until they show a pattern. By then a real trainer may have spoken,
and they were only its reward function's chatter. Or a better kind of line has come, and they were its details.
"""

from collections.abc import Iterator

from msgspec import Struct

from rollwatch.daemon.formats.console.freeform_lines import AXES, Counter
from rollwatch.processors.assembly.items import Ended, Item, Meanings, Plan, Row
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_step, layout_of

IN_A_BAR = "bar"
UNCOUNTED = "uncounted"
NO_COUNTER = Counter(UNCOUNTED, 0)
_AXES = (*AXES, IN_A_BAR, UNCOUNTED)
_MOST_HELD = 60  # a Trainer that logs every 50 steps has spoken by then
_MOST_KINDS = 32
_NEARLY_DONE = 0.9


class StepValues(Struct, frozen=True):
    """Values that one line, block or box gave."""

    counter: Counter
    fields: Fields
    rank: int | None = None
    size_bytes: int = 0
    meanings: Meanings = ()
    is_gathered: bool = False  # from the lines under a heading, and a model writes `Step 2` over its sums too

    @property
    def defining(self) -> tuple[str, ...]:
        return layout_of(tuple(self.fields), self.meanings).defining

    @property
    def kind(self) -> str:
        return " ".join(self.fields)[:200]

    @property
    def standing(self) -> tuple[bool, int]:
        """Rank this kind of line, the lowest best. The loop's steps are those of the lines that give its reward."""
        return "reward" not in self.defining, _AXES.index(self.counter.axis)

    @property
    def speaks_for_itself(self) -> bool:
        signals = [name for name, _ in layout_of(tuple(self.fields), self.meanings).training if "/" not in name]
        return "reward" in signals and len(signals) > 1 and self.counter.axis in AXES and not self.is_gathered


class StepCounter(Struct):
    held: list[StepValues] = []
    standing: tuple[bool, int] | None = None  # of the best lines so far; None while the first are held
    per_sample: list[str] = []  # the kinds of line that come many times in a step
    last: Counter | None = None
    offset: int = 0  # the steps of earlier epochs, where each counts afresh
    total: int | None = None

    @property
    def step(self) -> int | None:
        return None if self.last is None or self.last.axis == UNCOUNTED else self.offset + self.last.value

    @property
    def may_be_done(self) -> bool:
        return self.step is not None and self.step >= _NEARLY_DONE * (self.total or 0)

    def take(self, found: StepValues) -> list[Item]:
        if self.standing is not None:
            return list(self._place(found))
        self.held.append(found)
        if len(self.held) < _MOST_HELD:
            return []
        items = self.release()
        del self.held[: _MOST_HELD // 2]
        return items

    def release(self) -> list[Item]:
        """Give what is held, if it is enough to go by."""
        self.per_sample = self._kinds_per_sample() if self.held else self.per_sample
        records = [one for one in self.held if one.defining and one.kind not in self.per_sample]
        if not records:
            return []
        best = min(one.standing for one in records)
        records = [one for one in records if one.standing[1] == best[1]]
        steps = len(records) if _AXES[best[1]] == UNCOUNTED else len({one.counter for one in records})
        if steps < 2 and not any(one.speaks_for_itself for one in records):
            return []
        held, self.held, self.standing = self.held, [], best
        return [item for one in held for item in self._place(one)]

    def _kinds_per_sample(self) -> list[str]:
        """Return the kinds of line whose rewards differ within a step, if another kind gives one reward a step."""
        seen: dict[tuple[str, Counter, int | None], Fields] = {}
        rewards = [one for one in self.held if "reward" in one.defining and one.counter.axis != UNCOUNTED]
        varying = {
            one.kind
            for one in rewards
            if seen.setdefault((one.kind, one.counter, one.rank), one.fields) is not one.fields
        }
        return sorted(varying)[:_MOST_KINDS] if any(one.kind not in varying for one in rewards) else []

    def _place(self, found: StepValues) -> Iterator[Item]:
        assert self.standing is not None
        if found.kind in self.per_sample:
            return
        if found.defining:
            self.standing = min(self.standing, found.standing)
        counter, is_on_axis = found.counter, _AXES.index(found.counter.axis) == self.standing[1]
        if found.defining and is_on_axis:
            yield from self._advance(counter)
            yield Row("loop", found.fields, self.step, found.rank, found.size_bytes)
            if self.step is not None and self.step == self.total and counter.axis != IN_A_BAR:
                yield Ended("after_training")
        elif not found.defining and (is_on_axis or counter.axis in ("epoch", UNCOUNTED)):
            step = self.offset + counter.value if is_on_axis and counter.axis != UNCOUNTED else self.step
            yield Row("loop", found.fields, step, found.rank, found.size_bytes)

    def _advance(self, counter: Counter) -> Iterator[Item]:
        last, self.last = self.last, counter
        if last is None or last.axis != counter.axis or counter.outer is None or last.outer is None:
            self.offset = 0
        elif counter.outer > last.outer and counter.value <= last.value:
            self.offset += max(last.total or 0, last.value + (counter.value == 0))
        elif (counter.outer, counter.value) < (last.outer, last.value) and counter.outer != last.outer:
            self.offset = 0
        if (total := as_step(self._total(counter))) and total != self.total:
            self.total = total
            yield Plan(total)

    def _total(self, counter: Counter) -> int | None:
        """Return the run's total. Beside an epoch, a total may be the epoch's, and only the second epoch tells."""
        if counter.outer is None or counter.outer_total == 1:
            return counter.total
        return counter.total * counter.outer_total if self.offset and counter.total and counter.outer_total else None

"""Gathers the steps of a table that has one value on each line."""

from msgspec import Struct

from rollwatch.processors.events import Fields

MOST_HELD_VALUES = 500_000

Steps = list[tuple[int, Fields]]


class LongTable(Struct):
    """A logger writes step after step. An export gives one key's every step first, so it is held until it ends."""

    held: dict[int, Fields] = {}
    values: int = 0
    last: tuple[int, str] | None = None
    is_by_step: bool = False

    def add(self, step: int, key: str, value: float) -> Steps:
        """The steps that are now known to be whole."""
        last_step, last_key = self.last or (step, key)
        self.is_by_step |= step == last_step and key != last_key and step == next(reversed(self.held), step)
        is_again = key in self.held.get(step, ())
        is_due = is_again or (self.is_by_step and step != last_step) or self.values == MOST_HELD_VALUES
        whole = self.release() if is_due else []
        self.held.setdefault(step, {})[key] = value
        self.values, self.last = self.values + 1, (step, key)
        return whole

    def release(self) -> Steps:
        whole, self.held, self.values = sorted(self.held.items()), {}, 0
        return whole

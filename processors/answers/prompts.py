"""Which prompts are never rewarded, and which always. Their groups have no advantage, so their rollouts are wasted."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from rollwatch.processors.events import GroupResult

MOST_PROMPTS = 20_000
_FEWEST_VISITS, _FEWEST_SAMPLES = 2, 16  # a hard prompt can fail a group or two by chance
_RARE_REWARD_SHARE = 0.02  # in a run that pays less often, no prompt stands out

Outcome = Literal["never", "always"]


class Prompt(Struct, frozen=True):
    prompt: str
    samples: int


class _Record(Struct, array_like=True, gc=False):
    is_paid: bool
    visits: int = 0
    samples: int = 0
    text: str | None = None  # kept from its second visit, since most prompts of a large dataset never have one


class Prompts(Struct):
    records: dict[int, _Record | None] = {}  # None for a prompt whose answers have been told apart
    samples: int = 0
    paid: int = 0
    left_out: int = 0  # groups that there was no room for

    def add(self, results: Iterable[GroupResult]) -> None:
        for result in results:
            self.samples, self.paid = self.samples + result.samples, self.paid + result.paid
            if result.group not in self.records and len(self.records) >= MOST_PROMPTS:
                self.left_out += 1
                continue
            record = self.records.setdefault(result.group, _Record(result.paid > 0))
            if record is None or result.paid != result.samples * record.is_paid:
                self.records[result.group] = None
                continue
            record.visits, record.samples = record.visits + 1, record.samples + result.samples
            if record.visits >= _FEWEST_VISITS:
                record.text = record.text or result.prompt

    def listed(self, outcome: Outcome) -> list[Prompt]:
        """Return the prompts of which every answer had this outcome, the most sampled first."""
        rarer = self.paid if outcome == "never" else self.samples - self.paid
        if rarer < _RARE_REWARD_SHARE * self.samples:
            return []
        found = (
            Prompt(one.text, one.samples)
            for one in self.records.values()
            if one and one.text and one.is_paid == (outcome == "always") and one.samples >= _FEWEST_SAMPLES
        )
        return sorted(found, key=lambda one: -one.samples)

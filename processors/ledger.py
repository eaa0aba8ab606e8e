"""The trainer's own rows, kept for the dashboard JSON: thinned when long, with summaries that stay exact."""

import math
from fractions import Fraction
from typing import Any

import msgspec
from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.events import Record
from rollwatch.processors.thinning import Table

_PackedRow = tuple[int, int, bytes]  # row number, layout, values: a fifth of the size of a dict
_pack = msgspec.msgpack.Encoder().encode
_NO_ROW: _PackedRow = (0, 0, b"")


class ExactMean(Struct):
    """A mean with no rounding error on the way, so that it equals `statistics.mean` of the same values."""

    terms: list[float] = []
    count: int = 0

    def add(self, value: float | None) -> None:
        if value is not None and abs(value) < 1e300:
            self.terms.append(value)
            self.count += 1
            if len(self.terms) > 64:
                self.terms = _shortest_sum(self.terms)

    def value(self) -> float | None:
        return float(sum(map(Fraction, _shortest_sum(self.terms)), Fraction()) / self.count) if self.count else None


def _shortest_sum(terms: list[float]) -> list[float]:
    parts: list[float] = []
    while remainder := math.fsum([*terms, *(-part for part in parts)]):
        parts.append(remainder)
    return parts


class Rows(Struct):
    layouts: list[tuple[str, ...]] = []
    table: Table[_PackedRow] = field(default_factory=Table)
    latest: dict[str, Any] = {}

    def add(self, fields: dict[str, Any], most: float) -> None:
        self.latest = fields
        kept = self.table.count % self.table.stride == 0
        self.table.add(self._packed(fields, most) if kept else _NO_ROW, most)

    def numbered(self, most: float = math.inf) -> list[tuple[int, dict[str, Any]]]:
        kept = self.table.kept[:: max(1, math.ceil(len(self.table.kept) / most))]
        rows = [
            (number, dict(zip(self.layouts[layout], msgspec.msgpack.decode(values), strict=True)))
            for number, layout, values in kept
            if 0 < number < self.table.count
        ]
        return [*rows, (self.table.count, self.latest)] if self.table.count else []

    def _packed(self, fields: dict[str, Any], most: float) -> _PackedRow:
        keys = tuple(fields)
        if keys not in self.layouts:
            if len(self.layouts) >= limits.DASHBOARD_LAYOUTS and most < math.inf:
                return _NO_ROW
            self.layouts.append(keys)
        return self.table.count + 1, self.layouts.index(keys), _pack(list(fields.values()))


class Ledger(Struct):
    most_rows: float = limits.DASHBOARD_ROWS
    steps: Rows = field(default_factory=Rows)
    reward_batches: Rows = field(default_factory=Rows)
    first: dict[str, float | None] = {}
    last: dict[str, float | None] = {}
    best_reward: float | None = None
    means: dict[str, ExactMean] = field(
        default_factory=lambda: {name: ExactMean() for name in ("reward", "loss", "truncated", "length")}
    )

    def add_record(self, record: Record) -> None:
        signals = self.last = record.signals
        if not self.steps.table.count:
            self.first = signals
        reward = signals.get("reward")
        if reward is not None and math.isfinite(reward) and (self.best_reward is None or reward > self.best_reward):
            self.best_reward = reward
        for name, mean in self.means.items():
            mean.add(signals.get(name))
        aliases = {
            "reward": reward,
            "completion_length": signals.get("length"),
            "clipped_ratio": signals.get("truncated"),
        }
        self.steps.add(aliases | record.fields, self.most_rows)

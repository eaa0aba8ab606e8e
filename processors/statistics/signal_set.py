"""Every series of one run: its signals, and the keys that its owner has asked for."""

from collections.abc import Collection
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.events import Amendment, Signals
from rollwatch.processors.history.entries import Table
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.signals import parse_name
from rollwatch.processors.statistics.series import Outline, Series
from rollwatch.processors.statistics.trend import Trend

Direction = Literal["fall", "rise"]
EXACTLY_SUMMARISED = ("reward", "loss", "truncated", "length")
_LOWEST_VALUE = -LARGEST_VALUE  # two comparisons cost less than a call of `abs`


class CheckedKey(Struct):
    series: Series = field(default_factory=Series)
    trends: dict[Direction, Series] = {}  # the same values, for the change test in each direction that is asked for
    table: Table | None = None  # where its latest value came from; None until it has had one, in any attempt
    heard_at: int = 0  # how many records this attempt had by then
    has_missed_rows: bool = False  # it was first asked for when the run was under way


class KeySet(Struct):
    checked: dict[str, CheckedKey] = {}
    exported: dict[str, tuple[int, float]] = {}  # the latest step and value

    def begin_attempt(self) -> None:
        self.exported.clear()
        for key in self.checked.values():
            key.series, key.heard_at = key.series.next_attempt(), 0
            key.trends = {direction: series.next_attempt() for direction, series in key.trends.items()}


class SignalSet(Struct):
    series: dict[str, Series] = {}
    rewards: list[str] = []  # the total and the components that this attempt has logged
    labels_dropped: int = 0
    keys: KeySet = field(default_factory=KeySet)

    def __getitem__(self, name: str) -> Series:
        series = self.series.get(name)
        if series is None:
            parsed = parse_name(name)
            scale, has_spark = parsed.signal.scale, parsed.signal.has_spark and parsed.label is None
            series = self.series[name] = Series(
                trend=Trend(scale, is_component=parsed.label == "component") if scale else None,
                outline=Outline() if has_spark else None,
                is_exact=name in EXACTLY_SUMMARISED,
            )
        return series

    def get(self, name: str) -> Series | None:
        """The series, if it has a value in this attempt."""
        series = self.series.get(name)
        return series if series is not None and series.count else None

    def mean(self, name: str, last: int) -> float | None:
        series = self.get(name)
        return None if series is None else series.mean(last)

    def each(self, signal: str, label: str) -> list[tuple[str, str, Series]]:
        """Return a signal's series that have values, each with its name and the label's value."""
        named = _names_by_label(tuple(self.series), signal, label)
        return [(name, value, series) for name, value in named if (series := self.series[name]).count]

    def labelled(self, signal: str, label: str) -> dict[str, Series]:
        return {value: series for _, value, series in self.each(signal, label)}

    def admits(self, name: str) -> bool:
        """Whether there is room for a series. A label's values come from the log, so their number is bounded."""
        if name in self.series or (new := parse_name(name)).value is None:
            return True
        siblings = sum(
            (one.signal.name, one.label) == (new.signal.name, new.label) for one in map(parse_name, self.series)
        )
        admitted = siblings < limits.LABELS and len(new.value) <= limits.LABEL_CHARS
        self.labels_dropped += not admitted
        return admitted

    def observe(self, signals: Signals, step: int) -> None:
        known = self.series
        for name, value in signals.items():
            series = known.get(name)
            if series is None or not series.count:
                if not self.admits(name):
                    continue
                series = self._begin(name)
            if value is not None and value > _LOWEST_VALUE and value < LARGEST_VALUE:
                series.add(value, step)
            elif value is not None or name in self.rewards:
                series.add_gap(step)

    def note_absences(self, present: Collection[str], step: int) -> None:
        """Take a whole record's signals. One with no rollout, as when a batch is reused, says nothing about rewards."""
        if "length" in present or "reward" in present:
            for name in self.rewards:
                if name not in present and (series := self.series[name]).latest_step() < step:
                    series.add_gap(step)

    def amend(self, amendment: Amendment) -> None:
        step, current = amendment.step, {}
        for name in (*amendment.withdrawn, *amendment.signals):
            if (series := self.series.get(name)) is not None and series.latest_step() == step:
                series.withdraw()
        for name, value in amendment.signals.items():
            if (series := self.series.get(name)) is None or series.latest_step() <= step:
                current[name] = value
            elif value is not None and _LOWEST_VALUE < value < LARGEST_VALUE:
                series.correct(value, step)
        self.observe(current, step)
        self.note_absences(amendment.completes, step)

    def observe_shares(self, shares: Signals, batch_size: float, step: int) -> Signals:
        """Add a batch's shares, and return those that made sense."""
        observed: Signals = {}
        known = self.series
        for name, share in shares.items() if 0 < batch_size < LARGEST_VALUE else ():
            if share is not None and 0.0 <= share < LARGEST_VALUE and (name in known or self.admits(name)):
                observed[name] = share = share if share < 1.0 else 1.0
                (known.get(name) or self[name]).add_share(share, batch_size, step)
        return observed

    def compact(self) -> None:
        """Let equal values share one object. Many are 0, or have few digits, and windows are most of a run's memory."""
        shared: dict[float, float] = {}
        for series in self.series.values():
            series.values[:] = map(shared.setdefault, series.values, series.values)

    def begin_attempt(self) -> None:
        self.series = {name: series.next_attempt() for name, series in self.series.items()}
        self.rewards = []
        self.keys.begin_attempt()

    def _begin(self, name: str) -> Series:
        if parse_name(name).family == "reward" and name not in self.rewards:
            self.rewards.append(name)
        series = self[name]
        if self.rewards and "loss" in self.series:
            self.series["loss"].trend = None  # an RL loss measures nothing
        return series


@lru_cache(maxsize=1024)
def _names_by_label(names: tuple[str, ...], signal: str, label: str) -> list[tuple[str, str]]:
    parsed = zip(names, map(parse_name, names), strict=True)
    return [(name, one.value or "") for name, one in parsed if (one.signal.name, one.label) == (signal, label)]

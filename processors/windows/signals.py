"""Every series of one run, by name."""

from msgspec import Struct

from rollwatch.processors import limits
from rollwatch.processors.events import Signals
from rollwatch.processors.vocabulary import COMPONENT_PREFIX
from rollwatch.processors.windows.series import Series

# Past this a value is as good as infinite, and sums of squares would overflow.
_LARGEST = 1e100
_JUDGED_BY_BEST = ("reward", "reward_std", "length")


class SignalSet(Struct):
    series: dict[str, Series] = {}
    rewards: list[str] = []  # the total and the components that this attempt has logged
    labels_dropped: int = 0

    def __getitem__(self, name: str) -> Series:
        series = self.series.get(name)
        if series is None:
            series = self.series[name] = Series(
                tracks_best=name in _JUDGED_BY_BEST or name.startswith(COMPONENT_PREFIX)
            )
        return series

    def get(self, name: str) -> Series | None:
        """The series, if it has a value in this attempt."""
        series = self.series.get(name)
        return series if series is not None and series.count else None

    def mean(self, name: str, last: int) -> float | None:
        series = self.get(name)
        return None if series is None else series.mean(last)

    def labelled(self, prefix: str) -> dict[str, Series]:
        return {name[len(prefix) :]: one for name, one in self.series.items() if one.count and name.startswith(prefix)}

    def admits(self, name: str) -> bool:
        """Names after a slash come from the log, so their number is bounded."""
        prefix, slash, label = name.partition("/")
        if name in self.series or not slash:
            return True
        room = sum(known.startswith(prefix + slash) for known in self.series) < limits.LABELS
        admitted = room and len(label) <= limits.LABEL_CHARS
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
            if value is not None and abs(value) < _LARGEST:
                series.add(value, step)
            elif value is not None or name in self.rewards:
                series.add_gap(step)
        # A record with no rollout in it, as when a batch is reused, says nothing about rewards.
        if "length" in signals or "reward" in signals:
            for name in self.rewards:
                if name not in signals:
                    known[name].add_gap(step)

    def observe_share(self, name: str, share: float | None, batch_size: float, step: int) -> None:
        if share is None or not (0 <= share < _LARGEST and 0 < batch_size < _LARGEST):
            return
        series = self.series.get(name) or (self[name] if self.admits(name) else None)
        if series is not None:
            series.weights.append(batch_size)
            series.add(share if share < 1 else 1.0, step)

    def begin_attempt(self) -> None:
        self.series = {name: series.next_attempt() for name, series in self.series.items()}
        self.rewards = []

    def _begin(self, name: str) -> Series:
        if (name == "reward" or name.startswith(COMPONENT_PREFIX)) and name not in self.rewards:
            self.rewards.append(name)
        return self[name]

"""Every series of one run, by name."""

from collections.abc import Collection

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.events import Amendment, Signals
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.vocabulary import COMPONENT_PREFIX
from rollwatch.processors.windows.keys import KeySet
from rollwatch.processors.windows.series import Series
from rollwatch.processors.windows.summary import Outline
from rollwatch.processors.windows.trend import Scale, Trend

_SCORE = Scale()
# The signals that the change test is used on, besides the reward's components.
_SCALES = {
    **dict.fromkeys(("reward", "validation", "preference_margin", "chosen_reward", "tool_calls"), _SCORE),
    **dict.fromkeys(("loss", "value_loss"), Scale(higher_is_better=False, is_size=True)),
    "validation_loss": Scale(higher_is_better=False),
    **dict.fromkeys(
        ("step_seconds", "sampling_rounds"), Scale(higher_is_better=False, is_size=True, shows_learning=False)
    ),
    **dict.fromkeys(("host_memory", "gpu_memory"), Scale(higher_is_better=False, shows_learning=False)),
    **dict.fromkeys(("length", "length_words"), Scale(is_size=True, shows_learning=False)),
}
SPARKED = ("reward", "length", "loss")


class SignalSet(Struct):
    series: dict[str, Series] = {}
    rewards: list[str] = []  # the total and the components that this attempt has logged
    labels_dropped: int = 0
    keys: KeySet = field(default_factory=KeySet)

    def __getitem__(self, name: str) -> Series:
        series = self.series.get(name)
        if series is None:
            scale = _SCORE if name.startswith(COMPONENT_PREFIX) else _SCALES.get(name)
            series = self.series[name] = Series(
                trend=Trend(scale) if scale else None,
                outline=Outline() if name in SPARKED else None,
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
            if value is not None and abs(value) < LARGEST_VALUE:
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
            elif value is not None and abs(value) < LARGEST_VALUE:
                series.correct(value, step)
        self.observe(current, step)
        self.note_absences(amendment.completes, step)

    def observe_shares(self, shares: Signals, batch_size: float, step: int) -> Signals:
        """Returns those that made sense."""
        observed: Signals = {}
        known = self.series
        for name, share in shares.items() if 0 < batch_size < LARGEST_VALUE else ():
            if share is not None and 0 <= share < LARGEST_VALUE and (name in known or self.admits(name)):
                observed[name] = share = share if share < 1 else 1.0
                (known.get(name) or self[name]).add_share(share, batch_size, step)
        return observed

    def begin_attempt(self) -> None:
        self.series = {name: series.next_attempt() for name, series in self.series.items()}
        self.rewards = []
        self.keys.begin_attempt()

    def _begin(self, name: str) -> Series:
        if (name == "reward" or name.startswith(COMPONENT_PREFIX)) and name not in self.rewards:
            self.rewards.append(name)
        series = self[name]
        if self.rewards and "loss" in self.series:
            self.series["loss"].trend = None  # an RL loss measures nothing
        return series

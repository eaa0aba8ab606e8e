"""What is common to the rows of every tracker: scalars that come one by one, a Trainer's summary, and slime's axes."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from rollwatch.daemon.formats.mappings import MAX_KEYS
from rollwatch.processors.assembly.items import NO_FILE, Ended, Item, Row, as_late
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_step
from rollwatch.processors.limits import HISTORY_KEYS

_RUNTIME_KEYS = frozenset({"train/train_runtime", "train_runtime"})
_SUMMARY_KEYS = frozenset(
    prefix + name
    for prefix in ("", "train/")
    for name in ("train_runtime", "train_loss", "train_samples_per_second", "train_steps_per_second", "total_flos")
)
_SLIME_KEYS = frozenset({"rollout/raw_reward", "rollout/response_lengths"})
OF_SLIMES_SAMPLER = ("rollout/repetition_frac", "rollout/response_len/max")
_MOST_SAMPLED = 50_000
_AFTER_SLIMES_TRAINING = ("perf/", "eval/")

Scalar = tuple[int, str, float]  # a step, a key and a value


class TrackedRows(Struct):
    """Makes rows of a tracker's values. As on slime's console, its rollout joins the step that follows it."""

    is_slime: bool = False
    rollout: Fields = {}  # that no step has trained on yet
    rollout_number: int = 0
    sampled: dict[int, Fields] = {}  # by rollout, since the sampler has a file of its own, which may be far ahead
    trained_step: int | None = None
    end_step: int | None = None  # the rest of the summary may come in another part
    awaits_summary: bool = False  # a loss has been logged since the last one
    keys_at_zero: list[str] | None = []  # None once any other step has been given
    lacks_steps: bool = False  # the writer gives none, so all are 0

    @property
    def is_slimes_sampler(self) -> bool:
        return bool(self.sampled) and not self.is_slime

    def read_scalars(self, format_name: str, scalars: Iterable[Scalar]) -> list[Item]:
        """Take values that come one by one, and gather those of one step into a row."""
        rows, items = list(_gathered(scalars)), list[Item]()
        if self.keys_at_zero is not None and any(step for step, _ in rows):
            self.keys_at_zero, self.lacks_steps = None, False
        elif self.keys_at_zero is not None and not self.lacks_steps:
            keys = [*self.keys_at_zero, *(key for _, fields in rows for key in fields)]
            self.lacks_steps = len(set(keys)) < len(keys)
            self.keys_at_zero = [] if self.lacks_steps else keys[:HISTORY_KEYS]
        for step, fields in rows:
            if self.lacks_steps:
                items.append(Row(format_name, fields, is_certain=True))
            elif as_step(step) is not None:
                items += self.read(format_name, step, fields)
        return items

    def read(self, format_name: str, step: int, fields: Fields, size_bytes: int = 0) -> list[Item]:
        """Take values that were logged together, or a part of them, in the order in which they were logged."""
        self.is_slime = self.is_slime or not _SLIME_KEYS.isdisjoint(fields)
        if len(self.sampled) < _MOST_SAMPLED and (
            own := {key: fields[key] for key in OF_SLIMES_SAMPLER if key in fields}
        ):
            self.sampled[step] = self.sampled.get(step, {}) | own
        has_ended = not _RUNTIME_KEYS.isdisjoint(fields)
        self.end_step = step if has_ended or step == self.end_step else None
        self.awaits_summary = self.end_step is None and (self.awaits_summary or "loss" in fields)
        if self.end_step is not None:
            fields = {key: value for key, value in fields.items() if key not in _SUMMARY_KEYS}
        by_step = self._on_slimes_training_axis(step, fields) if self.is_slime else {step: fields}
        items: list[Item] = [
            Row(format_name, part, at, size_bytes=size_bytes, is_certain=True) for at, part in by_step.items() if part
        ]
        return [*items, Ended()] if has_ended else items

    def _on_slimes_training_axis(self, step: int, fields: Fields) -> dict[int, Fields]:
        by_step: dict[int, Fields] = {}
        for key, value in fields.items():
            if key.startswith("train/"):
                sampled = self.sampled.pop(self.rollout_number, {}) if self.rollout else {}
                by_step.setdefault(step, {}).update(sampled | self.rollout, **{key: value})
                self.rollout, self.trained_step = {}, step
            elif key in OF_SLIMES_SAMPLER:
                continue
            elif key.startswith(_AFTER_SLIMES_TRAINING):
                by_step.setdefault(step if self.trained_step is None else self.trained_step, {})[key] = value
            elif len(self.rollout) < HISTORY_KEYS:
                if key in self.rollout and self.trained_step is None:  # nothing trains, so there is only this axis
                    by_step.setdefault(self.rollout_number, {}).update(self.rollout)
                    self.rollout = {}
                self.rollout[key], self.rollout_number = value, step
        return by_step


def late_rows(format_name: str, scalars: Iterable[Scalar]) -> list[Item]:
    """Return the rows of values that were stored after those of later steps."""
    rows = ((step, fields) for step, fields in _gathered(scalars) if as_step(step) is not None)
    return as_late([Row(format_name, fields, step, is_certain=True) for step, fields in rows], NO_FILE)


def _gathered(scalars: Iterable[Scalar]) -> Iterator[tuple[int, Fields]]:
    step, fields = 0, Fields()
    for its_step, key, number in scalars:
        if fields and (its_step != step or key in fields or len(fields) == MAX_KEYS):
            yield step, fields
            fields = {}
        step, fields[key] = its_step, number
    if fields:
        yield step, fields

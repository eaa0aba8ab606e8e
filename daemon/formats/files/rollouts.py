"""Dumps of rollouts, as JSON lines or Parquet. A step's samples are tallied into one row, and a few are kept."""

from bisect import insort
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.dicts import Dicts
from rollwatch.daemon.formats.console.prefixes import NOBODY
from rollwatch.daemon.formats.files.samples import TEXT_OR_TURNS, DumpedSample, SampleKeys, sample_keys, samples_in
from rollwatch.daemon.formats.picking import Picker
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.framing import TOO_LONG_TEXT
from rollwatch.processors import lazy, limits
from rollwatch.processors.answers.features import HAN, loops
from rollwatch.processors.assembly.items import Item, Row
from rollwatch.processors.events import LATE, STRAY, Fields, Skipped, Unreadable
from rollwatch.processors.signals import BY_SOURCE, COMPONENT_PREFIX, SIGNALS, ZERO_RATE_PREFIX

_WHOLLY_READ_CHARS = 2**13  # of a step's answers; the words and loops of the rest are estimated
_WORDS_COUNTED_IN_CHARS, _LOOPS_SOUGHT_IN_ONE_OF = 128, 32
_UNNUMBERED_BATCH = 32  # samples that are taken together where a dump gives no steps
_AWAITED_LAG = 2  # steps for which slow workers are waited for
_LONGEST_LAG = 8  # a sample from further back is no straggler
_MOST_OPEN = 2 * (_AWAITED_LAG + 1)  # each of those steps with its validation
_LONGEST_TOKEN_CHARS = 12
_UNSPACED_SCRIPTS = lazy.pattern(f"[{HAN}]")
_VERLS_KEYS = frozenset({"input", "output", "score", "step"})


class _Paid(Struct, array_like=True):
    count: int = 0
    total: float = 0.0
    zeros: int = 0

    def add(self, reward: float) -> None:
        self.count, self.total, self.zeros = self.count + 1, self.total + reward, self.zeros + (reward == 0)


class _Lengths(Struct, array_like=True):
    count: int = 0
    total: float = 0.0
    singles: int = 0

    def add(self, length: float, *, is_single: bool) -> None:
        self.count, self.total, self.singles = self.count + 1, self.total + length, self.singles + is_single


class _Batch(Struct):
    picker: Picker
    makes_a_record: bool
    is_validation: bool
    chars: int = 0
    reward: _Paid = field(default_factory=_Paid)
    components: dict[str, _Paid] = {}
    sources: dict[str, _Paid] = {}
    failures: dict[str, _Paid] = {}  # by source, with "" for all: 1 for a sample that ended in an error
    is_summed: bool = False
    words: _Lengths = field(default_factory=_Lengths)
    tokens: _Lengths = field(default_factory=_Lengths)
    looping: _Paid = field(default_factory=_Paid)

    def takes(self, sample: DumpedSample) -> bool:
        is_full = sample.step is None and self.picker.count >= _UNNUMBERED_BATCH
        return sample.step == self.picker.step and sample.is_validation == self.is_validation and not is_full

    def add(self, sample: DumpedSample) -> None:
        rollout, self.is_summed = sample.rollout, sample.is_summed
        self.picker.add(rollout, sample.group)
        if rollout.reward is not None:
            self.reward.add(rollout.reward)
        source = rollout.source if rollout.source in self.sources or len(self.sources) < limits.LABELS else None
        if source is not None:
            paid_there = self.sources.setdefault(source, _Paid())
            if rollout.reward is not None:
                paid_there.add(rollout.reward)
        for name in dict.fromkeys(("", source or "")) if sample.has_failed is not None else ():
            self.failures.setdefault(name, _Paid()).add(float(bool(sample.has_failed)))
        for name, paid in rollout.components.items():
            if name in self.components or len(self.components) < limits.LABELS - 1:
                self.components.setdefault(name, _Paid()).add(paid)
        if sample.tokens is not None:
            self.tokens.add(sample.tokens, is_single=sample.tokens <= 1)
        self._add_text(rollout.text)

    def items(self) -> list[Item]:
        rollouts = self.picker.rollouts(is_validation=self.is_validation)
        if not self.makes_a_record or self.is_validation:
            return [rollouts]
        if self.picker.count == 1:
            return [STRAY, rollouts]  # a turn of an episode, or one example that was printed
        figures = self._figures()
        fields: Fields = {f"rollouts/{key}": value for key, _, value in figures}
        meanings = tuple((signal, f"rollouts/{key}") for key, signal, _ in figures if signal)
        return [Row("rollouts", fields, self.picker.step, meanings=meanings, is_certain=True), rollouts]

    def _add_text(self, text: str) -> None:
        self.chars += len(text)
        is_read_whole = self.chars <= _WHOLLY_READ_CHARS or len(text) <= 4 * _WORDS_COUNTED_IN_CHARS
        part = text if is_read_whole else text[(middle := len(text) // 2) : middle + _WORDS_COUNTED_IN_CHARS]
        words = len((part if part.isascii() else _UNSPACED_SCRIPTS.sub(" _ ", part)).split())
        is_single = words <= 1 and is_read_whole and len(text.strip()) <= _LONGEST_TOKEN_CHARS
        self.words.add(words * len(text) / len(part) if part else 0, is_single=is_single)
        if is_read_whole or self.picker.count % _LOOPS_SOUGHT_IN_ONE_OF == 1:
            self.looping.add(loops(text))

    def _figures(self) -> list[tuple[str, str | None, float | None]]:
        """Return the step's figures, each with its key and its signal."""
        paid, samples = self.reward, self.picker.count
        figures: list[tuple[str, str | None, float | None]] = [
            ("samples", None, float(samples)),
            # Our sum is taken for the reward by its name alone, so the trainer's own figure wins where there is one.
            ("reward_mean", None if self.is_summed else "reward", paid.total / paid.count if paid.count else None),
            ("unpaid_ratio", "reward_missing", 1 - paid.count / samples),
            ("looping_ratio", "repetition", self.looping.total / max(self.looping.count, 1)),
        ]
        if paid.count:
            figures.append(("reward_zero_ratio", ZERO_RATE_PREFIX + "total", paid.zeros / paid.count))
        for name, part in self.components.items():
            figures.append((f"components/{name}/mean", COMPONENT_PREFIX + name, part.total / part.count))
            figures.append((f"components/{name}/zero_ratio", ZERO_RATE_PREFIX + name, part.zeros / part.count))
        for name, part in self.sources.items():
            if part.count:
                figures.append(
                    (f"by_source/{name}/mean", SIGNALS["reward"].labelled(BY_SOURCE, name), part.total / part.count)
                )
                zero_rate = SIGNALS["reward_zero"].labelled(BY_SOURCE, name)
                figures.append((f"by_source/{name}/zero_ratio", zero_rate, part.zeros / part.count))
        for name, part in self.failures.items():
            key = f"by_source/{name}/error_ratio" if name else "error_ratio"
            signal = SIGNALS["failed"].labelled(BY_SOURCE, name) if name else None
            figures.append((key, signal, part.total / part.count))
        if ties := self.picker.ties():
            figures.append(("tied_ratio", "tied", sum(ties) / len(ties)))
        if (tokens := self.tokens).count:
            figures.append(("length_tokens_mean", "length", tokens.total / tokens.count))
            figures.append(("one_token_ratio", "one_token", tokens.singles / tokens.count))
        else:
            figures.append(("length_words_mean", "length_words", self.words.total / samples))
            figures.append(("one_word_ratio", "one_token", self.words.singles / samples))
        return figures


class Batches(Struct):
    """Gathers samples by step. A step's row is given once, when no more of its samples are to be expected."""

    open: list[_Batch] = []  # by step
    behind: dict[int, _Batch] = {}  # the latest samples, if their steps have been given: stragglers, or a restart's
    step: int | None = None  # the furthest of this attempt
    given_step: int | None = None
    last_samples: int | None = None  # in that step
    is_interleaved: bool = False  # a sample has come after one of a later batch, as slow workers' do
    has_a_policy: bool = False  # in self-play, `source` tells its rows from those of other roles

    @property
    def is_in_first_step(self) -> bool:
        return self.last_samples is None and len(self.open) <= 1

    def add(self, sample: DumpedSample, keys: SampleKeys) -> list[Item]:
        self.has_a_policy |= sample.rollout.source == "policy"
        if self.has_a_policy and sample.rollout.source != "policy":
            return [STRAY]
        for batch in reversed(self.open):
            if batch.takes(sample):
                self.is_interleaved |= batch is not self.open[-1]
                batch.add(sample)
                return self._stragglers() if self.behind and not sample.is_validation else []
        items: list[Item] = []
        if keys.make_records and not sample.is_validation and (step := sample.step) is not None:
            if self.given_step is not None and step <= self.given_step:
                return self._add_behind(sample, step)
            items = self._stragglers()
            lags = self.step is not None and 0 <= self.step - step <= self._lag()
            self.step = self.step if lags else step
        items += self._close_while(lambda oldest: not self._may_get_more(oldest, sample.step))
        (batch := _Batch(Picker(sample.step), keys.make_records, sample.is_validation)).add(sample)
        insort(self.open, batch, key=lambda one: one.picker.step or 0)
        return items

    def pause(self, may_go_on: bool) -> list[Item]:
        if not may_go_on:
            return self.close()
        return ([] if self._may_be_a_restart() else self._stragglers()) + self._close_while(self._looks_whole)

    def close(self) -> list[Item]:
        return self._stragglers() + self._close_while(lambda _: True)

    def _add_behind(self, sample: DumpedSample, step: int) -> list[Item]:
        """Hold a sample of a step that has been given, until it shows whether it is a straggler or a restart's."""
        is_far_back = (self.step or 0) - step > _LONGEST_LAG
        items = self._stragglers() if is_far_back or max(self.behind, default=step) - step > _AWAITED_LAG else []
        if step not in self.behind:
            self.behind[step] = _Batch(Picker(step), makes_a_record=True, is_validation=False)
        self.behind[step].add(sample)
        fills_a_step = sum(batch.picker.count for batch in self.behind.values()) >= (self.last_samples or 0)
        goes_on = len(self.behind) > 1 or not self._lag()  # a slow worker's step is followed by the others' next
        if is_far_back or (fills_a_step and goes_on and self._may_be_a_restart()):
            items += self._close_while(lambda _: True)
            self.open, self.step = [self.behind[one] for one in sorted(self.behind)], max(self.behind)
            self.behind, self.given_step = {}, None
        return items

    def _may_be_a_restart(self) -> bool:
        return bool(self.behind) and (self.step or 0) - min(self.behind) > self._lag()

    def _stragglers(self) -> list[Item]:
        """Give the samples that were behind. They are kept, but their steps' figures have been judged without them."""
        if not self.behind:
            return []
        batches = [batch.picker.rollouts() for batch in self.behind.values()]
        count = sum(batch.count for batch in batches)
        if not self._may_be_a_restart():
            # Steps are larger than they looked, so the next must wait for its slow workers.
            self.is_interleaved, self.last_samples = True, (self.last_samples or 0) + count
        self.behind = {}
        return [*[LATE] * count, *batches]

    def _lag(self) -> int:
        """Return how many steps a sample may lag. None may where each is the turn of an episode, and so a step."""
        samples = self.last_samples or (self.open[0].picker.count if self.open else 0)
        return _AWAITED_LAG if samples > 1 else 0

    def _may_get_more(self, batch: _Batch, new_step: int | None) -> bool:
        step, lag = batch.picker.step, self._lag()
        if not batch.makes_a_record or step is None or new_step is None or len(self.open) > _MOST_OPEN:
            return False
        may_be_short = self.last_samples is None or batch.picker.count < self.last_samples
        return 0 < lag >= abs(new_step - step) and (self.is_interleaved or (may_be_short and not batch.is_validation))

    def _looks_whole(self, batch: _Batch) -> bool:
        has_been_left = batch is not self.open[-1] and (batch.is_validation or not self.is_interleaved)
        return has_been_left or batch.picker.count == self.last_samples or not batch.makes_a_record

    def _close_while(self, is_done: Callable[[_Batch], bool]) -> list[Item]:
        items: list[Item] = []
        while self.open and is_done(self.open[0]):
            items += (batch := self.open.pop(0)).items()
            if not batch.is_validation:
                self.given_step, self.last_samples = batch.picker.step, batch.picker.count
        return items


class RolloutLines(Struct):
    """JSON lines. Several files may follow one another, as verl writes one for each step."""

    batches: Batches = field(default_factory=Batches)
    is_verls: bool = False
    other_lines: Dicts = field(default_factory=Dicts)

    def open(self, line: str) -> Said:
        row = mappings.parse(line) if line.startswith('{"') else None
        if not isinstance(row, dict):
            return None
        self.is_verls = row.keys() >= _VERLS_KEYS and "gts" in row
        return self._samples(row)

    def read(self, line: str) -> Said:
        if line == TOO_LONG_TEXT:
            return [Skipped("too_long")]
        if not isinstance(row := mappings.parse(line), dict):
            return [UNPARSABLE] if line.strip() else ()
        said = self._samples(row)
        return self.other_lines.read(line, NOBODY) or () if said is None else said

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        """Give the step under way if it looks whole. verl writes a step all at once, so even its first does."""
        is_verls_first = self.is_verls and self.batches.is_in_first_step
        return self.batches.pause(may_go_on and not is_verls_first)

    def _samples(self, row: Fields) -> list[Item] | None:
        if len(row) > mappings.MAX_KEYS or (keys := sample_keys(tuple(row))) is None or keys.is_beside_a_step:
            return None
        if not isinstance(row[keys.text], TEXT_OR_TURNS) and not keys.make_records:
            return None
        return [item for sample in samples_in(row, keys) for item in self.batches.add(sample, keys)]


MOST_ROWS = 100_000
MOST_UNPACKED_BYTES = 256 * 2**20
_ROWS_AT_ONCE = 64
_NO_ROLLOUTS = Unreadable(
    "This Parquet file has no completion with a step or a reward, so it holds no rollouts. Save metrics as CSV."
)
_TOO_LARGE = Unreadable(
    f"This Parquet file holds over {MOST_ROWS:,} rows or {MOST_UNPACKED_BYTES // 2**20} MiB. Save it as JSON lines."
)
_DAMAGED = Unreadable("This Parquet file is damaged. Copy it again from where it was written.")


class Parquet(Struct):
    batches: Batches = field(default_factory=Batches)

    def read(self, frames: Frames) -> Iterator[Item]:
        import pyarrow  # type: ignore[import-untyped]  # it costs memory that many daemons never need

        for whole_file in frames.payloads:
            try:
                yield from self._rollouts_in(whole_file)
            except (pyarrow.ArrowException, OSError, UnicodeError):
                yield _DAMAGED
            yield from self.batches.close()

    def _rollouts_in(self, whole_file: bytes) -> Iterator[Item]:
        from pyarrow import BufferReader, parquet

        file = parquet.ParquetFile(BufferReader(whole_file))
        if (keys := sample_keys(tuple(file.schema_arrow.names))) is None:
            yield _NO_ROLLOUTS
            return
        stated_bytes = sum(file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))
        if file.metadata.num_rows > MOST_ROWS or stated_bytes > MOST_UNPACKED_BYTES:
            yield _TOO_LARGE
            return
        unpacked_bytes = 0
        for rows in file.iter_batches(_ROWS_AT_ONCE, columns=keys.all(), use_threads=False):
            unpacked_bytes += rows.nbytes  # a text that repeats is stored, and stated, only once
            if unpacked_bytes > MOST_UNPACKED_BYTES:
                yield _TOO_LARGE
                return
            for row in rows.to_pylist():
                for sample in samples_in(row, keys):
                    yield from self.batches.add(sample, keys)

"""Dumps of rollouts, as JSON lines or Parquet. A step's samples are tallied into one row, and not kept."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.dicts import Dicts
from rollwatch.daemon.formats.console.prefixes import NOBODY
from rollwatch.daemon.formats.files.samples import Sample, sample_keys, samples_in
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.framing import TOO_LONG
from rollwatch.daemon.text import clean_text
from rollwatch.processors import limits
from rollwatch.processors.assembly.items import Completion, Item, Row
from rollwatch.processors.events import Fields, Skipped, Unreadable
from rollwatch.processors.signals import BY_SOURCE, COMPONENT_PREFIX, SIGNALS, ZERO_RATE_PREFIX
from rollwatch.processors.windows import loops

MOST_GROUPS = 16_384  # in one step; the share of tied groups is taken from these
_KEPT_CHARS = 2 * limits.TEXT_CHARS
_LAGGING_STEPS = 2  # a sample from this far back is a slow worker's, and from further a restart's
_LONGEST_TOKEN_CHARS = 12
_UNSPACED_SCRIPTS = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")  # where each character counts as a word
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


class _Group(Struct, array_like=True):
    first_reward: float
    is_tied: bool | None = None  # until it has a second sample


class _Batch(Struct):
    step: int
    samples: int = 0
    reward: _Paid = field(default_factory=_Paid)
    components: dict[str, _Paid] = {}
    sources: dict[str, _Paid] = {}
    failures: dict[str, _Paid] = {}  # by source, with "" for all: 1 for a sample that ended in an error
    is_summed: bool = False
    groups: dict[int, _Group] = {}
    words: _Lengths = field(default_factory=_Lengths)
    tokens: _Lengths = field(default_factory=_Lengths)
    looping: int = 0
    texts: list[str] = []

    def add(self, sample: Sample) -> None:
        self.samples, self.is_summed = self.samples + 1, sample.is_summed
        if sample.reward is not None:
            self.reward.add(sample.reward)
            self._add_to_group(sample.group, sample.reward)
        source = sample.source if sample.source in self.sources or len(self.sources) < limits.LABELS else None
        if source is not None:
            paid_there = self.sources.setdefault(source, _Paid())
            if sample.reward is not None:
                paid_there.add(sample.reward)
        for name in dict.fromkeys(("", source or "")) if sample.has_failed is not None else ():
            self.failures.setdefault(name, _Paid()).add(float(bool(sample.has_failed)))
        for name, paid in sample.components.items():
            if name in self.components or len(self.components) < limits.LABELS - 1:
                self.components.setdefault(name, _Paid()).add(paid)
        text = sample.text
        words = len((text if text.isascii() else _UNSPACED_SCRIPTS.sub(" _ ", text)).split())
        self.words.add(words, is_single=words <= 1 and len(text.strip()) <= _LONGEST_TOKEN_CHARS)
        if sample.tokens is not None:
            self.tokens.add(sample.tokens, is_single=sample.tokens <= 1)
        self.looping += loops(text)
        if len(self.texts) < limits.SAMPLES_PER_STEP:
            self.texts.append(clean_text(text[:_KEPT_CHARS]))

    def items(self) -> list[Item]:
        if self.samples == 1:
            return [Skipped("stray")]  # a turn of an episode, or one example that was printed
        figures = self._figures()
        fields: Fields = {f"rollouts/{key}": value for key, _, value in figures}
        meanings = tuple((signal, f"rollouts/{key}") for key, signal, _ in figures if signal)
        row = Row("rollouts", fields, self.step, meanings=meanings, is_certain=True)
        return [row, *(Completion(text, self.step) for text in self.texts)]

    def _add_to_group(self, key: int | None, reward: float) -> None:
        if group := self.groups.get(key) if key is not None else None:
            group.is_tied = group.is_tied is not False and reward == group.first_reward
        elif key is not None and len(self.groups) < MOST_GROUPS:
            self.groups[key] = _Group(reward)

    def _figures(self) -> list[tuple[str, str | None, float | None]]:
        """Each with its key and its signal."""
        paid, samples = self.reward, self.samples
        figures: list[tuple[str, str | None, float | None]] = [
            ("samples", None, float(samples)),
            # Our sum is taken for the reward by its name alone, so the trainer's own figure wins where there is one.
            ("reward_mean", None if self.is_summed else "reward", paid.total / paid.count if paid.count else None),
            ("unpaid_ratio", "reward_missing", 1 - paid.count / samples),
            ("looping_ratio", "repetition", self.looping / samples),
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
        if ties := [group.is_tied for group in self.groups.values() if group.is_tied is not None]:
            figures.append(("tied_ratio", "tied", sum(ties) / len(ties)))
        if (tokens := self.tokens).count:
            figures.append(("length_tokens_mean", "length", tokens.total / tokens.count))
            figures.append(("one_token_ratio", "one_token", tokens.singles / tokens.count))
        else:
            figures.append(("length_words_mean", "length_words", self.words.total / samples))
            figures.append(("one_word_ratio", "one_token", self.words.singles / samples))
        return figures


class Batches(Struct):
    """A step's row is given once: when the next step begins, or when the file pauses with the step looking whole."""

    batch: _Batch | None = None
    step: int | None = None
    last_samples: int | None = None  # in the step before

    def add(self, sample: Sample) -> list[Item]:
        items: list[Item] = []
        if self.batch is None or sample.step != self.step:
            lag = _LAGGING_STEPS if (self.last_samples or 0) > 1 else 0  # the turns of episodes go back all the time
            if self.step is not None and 0 <= self.step - sample.step <= lag:
                return [Skipped("late")]
            items, self.batch, self.step = self.close(), _Batch(sample.step), sample.step
        self.batch.add(sample)
        return items

    def pause(self, may_go_on: bool) -> list[Item]:
        looks_whole = self.batch is not None and self.batch.samples == self.last_samples
        return self.close() if looks_whole or not may_go_on else []

    def close(self) -> list[Item]:
        batch, self.batch = self.batch, None
        if batch is None:
            return []
        self.last_samples = batch.samples
        return batch.items()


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
        if line == TOO_LONG.decode():
            return [Skipped("too_long")]
        if not isinstance(row := mappings.parse(line), dict):
            return [UNPARSABLE] if line.strip() else ()
        said = self._samples(row)
        return self.other_lines.read(line, NOBODY) or () if said is None else said

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        """verl writes a step all at once, so even its first needs no next step to be whole."""
        is_verls_first = self.is_verls and self.batches.last_samples is None
        return self.batches.pause(may_go_on and not is_verls_first)

    def _samples(self, row: Fields) -> list[Item] | None:
        if len(row) > mappings.MAX_KEYS or (keys := sample_keys(tuple(row))) is None:
            return None
        return [item for sample in samples_in(row, keys) for item in self.batches.add(sample)]


MOST_ROWS = 100_000
MOST_UNPACKED_BYTES = 256 * 2**20
_ROWS_AT_ONCE = 64
_NO_PYARROW = Unreadable("Reading a Parquet file needs pyarrow. Install it with: pip install pyarrow")
_NO_ROLLOUTS = Unreadable(
    "This Parquet file lacks a step, a completion or a reward, so it holds no rollouts. Save a table of metrics as CSV."
)
_TOO_LARGE = Unreadable(
    f"This Parquet file holds over {MOST_ROWS:,} rows or {MOST_UNPACKED_BYTES // 2**20} MiB. Save it as JSON lines."
)
_DAMAGED = Unreadable("This Parquet file is damaged. Copy it again from where it was written.")


class Parquet(Struct):
    batches: Batches = field(default_factory=Batches)

    def read(self, frames: Frames) -> Iterator[Item]:
        try:
            import pyarrow  # type: ignore[import-untyped]
        except ImportError:
            yield _NO_PYARROW
            return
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
                    yield from self.batches.add(sample)

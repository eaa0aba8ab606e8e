"""Rollouts in a Parquet file, as TRL writes one at each logged step."""

from collections.abc import Iterator

from msgspec import Struct, field

from rollwatch.daemon.formats.files.rollouts import Batches
from rollwatch.daemon.formats.files.samples import sample_keys, samples_in
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.events import Unreadable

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
        columns = [key for key in (keys.step, keys.text, keys.prompt, keys.total, keys.tokens, *keys.components) if key]
        unpacked_bytes = 0
        for rows in file.iter_batches(_ROWS_AT_ONCE, columns=list(dict.fromkeys(columns)), use_threads=False):
            unpacked_bytes += rows.nbytes  # a text that repeats is stored, and stated, only once
            if unpacked_bytes > MOST_UNPACKED_BYTES:
                yield _TOO_LARGE
                return
            for row in rows.to_pylist():
                for sample in samples_in(row, keys):
                    yield from self.batches.add(sample)

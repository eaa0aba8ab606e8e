"""Gathers a Parquet file, which can be read only from its footer, and gives it as one record."""

from msgspec import Struct

from rollwatch.daemon.sources.frames import Frames, refusal

SIGNATURE = b"PAR1"
MAX_PARQUET_BYTES = 32 * 2**20  # one step's completions take a few MiB at most, and the file waits in memory


class ParquetFile(Struct, tag="parquet"):
    so_far: bytearray = bytearray()
    is_done: bool = False

    def feed(self, data: bytes) -> Frames | None:
        if self.is_done:
            return None
        self.so_far += data
        if len(self.so_far) > MAX_PARQUET_BYTES:
            limit = f"{MAX_PARQUET_BYTES // 2**20} MiB"
            return self._end(refusal(f"This Parquet file is larger than {limit}. Save its rows as JSON lines."))
        return self._end(Frames("parquet", [bytes(self.so_far)])) if self._has_footer() else None

    def flush(self) -> Frames | None:
        cut_short = refusal("This Parquet file has no footer. Read it again once it has been written in full.")
        return None if self.is_done else self._end(cut_short)

    def rewound(self) -> tuple["ParquetFile", int]:
        return ParquetFile(is_done=self.is_done), len(self.so_far)

    def _has_footer(self) -> bool:
        """It ends with a NUL, its own length and the signature. A completion could hold the last of these."""
        data = self.so_far
        length = int.from_bytes(data[-8:-4], "little")
        return data.endswith(SIGNATURE) and 0 < length <= len(data) - 12 and data[-9] == 0

    def _end(self, frames: Frames) -> Frames:
        self.so_far, self.is_done = bytearray(), True
        return frames

"""What a rotated file's later lines are to the run: the log itself, a lagging writer's, or another job's."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors import limits
from rollwatch.processors.assembly.writers import Writer

_MOST_FILES = 64  # of all a run's streams; the earliest is forgotten, and then counts as lagging


class RotatedFile(Struct, gc=False):
    """It stays the log until a newer file trains beside it, or another launch begins there."""

    attempt: int  # the latest in which it was the log
    lags: bool = False  # a newer file has trained, so later steps may have come before its own
    is_replaced: bool = False
    writers: dict[int | None, Writer] = {}  # by rank; if they run ahead, the newer file must not seem to go back

    def leave_behind(self, writer: Writer, rank: int | None) -> None:
        """Note how far a writer has come in this file."""
        self.writers[self._known(rank)] = replace(writer, reached=dict(writer.reached), doubtful=[])

    def writer(self, rank: int | None) -> Writer:
        return self.writers.setdefault(self._known(rank), Writer())

    def look_at(self, attempt: int) -> None:
        """Note which attempt the run is in. One that began elsewhere, while this was the log, is another launch."""
        self.is_replaced |= not self.lags and attempt > self.attempt

    def _known(self, rank: int | None) -> int | None:
        return rank if rank in self.writers or len(self.writers) < limits.RANKS else None


class Rotations(Struct, gc=False):
    files: dict[tuple[int, int], RotatedFile] = {}  # by stream and file
    late: dict[int, int] = {}  # the file of each stream that is amid late items

    def add(self, stream: int, file: int, rotated: RotatedFile) -> None:
        self.files.pop((stream, file), None)  # an inode may be used again
        self.files[stream, file] = rotated
        if len(self.files) > _MOST_FILES:
            del self.files[next(iter(self.files))]

    def being_read(self, stream: int) -> RotatedFile | None:
        return self.files.get((stream, self.late[stream])) if stream in self.late else None

    def lags(self, stream: int) -> bool:
        """Whether a stream's present items are late, and so cannot show a restart."""
        return stream in self.late and ((file := self.being_read(stream)) is None or file.lags)

    def note_training(self, stream: int, writer: Writer, rank: int | None, attempt: int) -> None:
        """Take a training row that came in its turn, from the newest file or from one that is still the log."""
        if (file := self.being_read(stream)) is not None:
            file.leave_behind(writer, rank)
            return
        for (its_stream, _), one in self.files.items():
            if its_stream == stream:
                one.look_at(attempt)
                one.lags = True

    def writers(self) -> Iterator[Writer]:
        return (writer for file in self.files.values() for writer in file.writers.values())

"""When one attempt ends and the next begins. Every rank and stream may show the same restart, and it counts once."""

from collections.abc import Sequence

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.assembly.records import AttemptRecords
from rollwatch.processors.assembly.rotations import RotatedFile, Rotations
from rollwatch.processors.assembly.steps import StepEstimator
from rollwatch.processors.assembly.writers import KindState, StreamInfo, Writer
from rollwatch.processors.events import Event, Restarted


class Attempt(Struct, gc=False):
    number: int = 1
    records: AttemptRecords = field(default_factory=AttemptRecords)
    first_step: int | None = None
    previous_end: int = -1  # the last step of the attempt before
    streams_heard: list[int] = []  # those that have given it a record
    error_stream: int | None = None
    validating_kind: str | None = None  # the first to give an evaluation gives them all
    last_validation: tuple[int, list[str]] | None = None
    has_unseen_records: bool = False  # it was picked up midway
    has_died: bool = False
    has_finished: bool = False

    @property
    def has_ended(self) -> bool:
        return self.has_died or self.has_finished


class Assembly(Struct, gc=False):
    """What the assembler remembers."""

    attempt: Attempt = field(default_factory=Attempt)
    steps: StepEstimator = field(default_factory=StepEstimator)
    writers: dict[tuple[int, int | None], Writer] = {}  # by stream and rank
    kinds: dict[str, KindState] = {}
    rotations: Rotations = field(default_factory=Rotations)
    bar_stream: int | None = None  # where each node draws the training bar, only one is followed
    other_bar: str = ""
    format: str = ""
    resumed_from: str | None = None
    has_dump: bool = False  # of training samples
    has_late_rows: bool = False  # a stream gave rows after their place had passed, which a replay would fit in


class Attempts:
    def __init__(self, state: Assembly, streams: Sequence[StreamInfo], events: list[Event]) -> None:
        self._state, self._streams, self._events = state, streams, events
        self.has_copies = len({stream.kind for stream in streams}) > 1
        self._kinds = [state.kinds.setdefault(stream.kind, KindState()) for stream in streams]

    def kind(self, stream: int) -> KindState:
        return self._kinds[stream]

    def would_begin_attempt(self, stream: int) -> bool:
        """Whether this is a later launch whose start no other copy has shown yet."""
        kind = self._kinds[stream]
        is_catching_up = self.has_copies and kind.attempt < self._state.attempt.number
        return self._streams[stream].segment > kind.segment and not is_catching_up

    def writer(self, stream: int, rank: int | None) -> Writer:
        writers = self._state.writers
        if (writer := writers.get((stream, rank))) is None:
            if rank is not None and len(writers) >= limits.RANKS:
                return self.writer(stream, None)
            writer = writers[stream, rank] = Writer()
        return writer

    def is_current(self, stream: int) -> bool:
        """Whether a stream's launch is the latest. A later one begins an attempt, and an earlier one is over."""
        state, kind, segment = self._state, self._kinds[stream], self._streams[stream].segment
        if segment > kind.segment:
            if self.would_begin_attempt(stream):
                state.bar_stream = None
                state.steps.restart(state.attempt.records.epoch)
                self.begin()
            kind.segment, kind.attempt = segment, state.attempt.number
        return segment == kind.segment

    def rotate(self, stream: int, file: int) -> None:
        self._state.rotations.add(stream, file, rotated := RotatedFile(self._state.attempt.number))
        for (its_stream, rank), writer in self._state.writers.items():
            if its_stream == stream:
                rotated.leave_behind(writer, rank)

    def begin(self, leader: Writer | None = None) -> None:
        """Begin an attempt. Until it has trained or died, one may begin several times, as its banners are printed."""
        state, old = self._state, self._state.attempt
        old.records.close(self._events)
        if old.records.count or old.has_unseen_records or old.has_ended:
            self._events.append(Restarted())
            state.attempt = Attempt(old.number + 1, previous_end=old.records.step)
            for writer in (*state.writers.values(), *state.rotations.writers()):
                writer.fall_behind()
        if leader is not None:
            leader.forget_attempt()

    def begin_in(self, stream: int) -> None:
        """Begin an attempt, since a banner or a bar shows that a whole stream has begun again."""
        self.begin()
        self._state.steps.restart()
        for (its_stream, _), writer in self._state.writers.items():
            if its_stream == stream:
                writer.forget_attempt()

    def go_back(self, writer: Writer) -> None:
        """Begin an attempt, unless it has begun already, for a writer that has returned to an earlier step or epoch."""
        if writer.owes_restart:
            writer.forget_attempt()
            return
        if writer.step is None:
            self._state.steps.restart(writer.epoch)
        self.begin(writer)

    def hear_banner(self, stream: int, rank: int | None) -> None:
        state, attempt, writer = self._state, self._state.attempt, self.writer(stream, rank)
        was_in_this_attempt = (
            writer.has_trained
            or (rank is None and stream in attempt.streams_heard)
            or (writer.records_at_banner is not None and writer.records_at_banner < attempt.records.count)
        )
        is_first_to_speak = not attempt.records.count and {state.bar_stream, attempt.error_stream} <= {None, stream}
        if was_in_this_attempt or is_first_to_speak:
            self.begin_in(stream)
            state.bar_stream = None
        else:
            writer.forget_attempt()  # it is catching up with a start that another writer has shown
        writer.records_at_banner = state.attempt.records.count

    def is_straggling(self, writer: Writer, step: int) -> bool:
        """Whether a writer is still printing the attempt before this one."""
        return (
            writer.owes_restart and writer.step is not None and writer.step <= step <= self._state.attempt.previous_end
        )

    def takes_over(self, stream: int, step: int, defining: tuple[str, ...]) -> bool:
        """Whether a new writer is another launch that picks the run up in its middle."""
        attempt = self._state.attempt
        if attempt.first_step is None or step <= attempt.first_step:
            return False
        ours, heard = self._streams[stream], [self._streams[number] for number in attempt.streams_heard]
        launches = {one.launch for one in heard if one.kind == ours.kind}
        is_known = any(attempt.records.reached.get(name, -1) >= step for name in defining)
        return is_known and bool(launches) and ours.launch not in launches

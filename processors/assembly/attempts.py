"""When one attempt ends and the next begins. Every rank and stream may show the same restart, and it counts once."""

from collections.abc import Sequence

from msgspec import Struct, field

from rollwatch.processors import limits
from rollwatch.processors.assembly.records import Records
from rollwatch.processors.assembly.steps import StepEstimator
from rollwatch.processors.assembly.voices import StreamInfo, Track, Voice
from rollwatch.processors.events import Event, Restarted


class Attempt(Struct):
    number: int = 1
    records: Records = field(default_factory=Records)
    first_step: int | None = None
    previous_end: int = -1  # the last step of the attempt before
    streams_heard: list[int] = []  # those that have given it a record
    error_stream: int | None = None
    validating_track: str | None = None  # the first to give an evaluation gives them all
    last_validation: tuple[int, list[str]] | None = None
    has_unseen_records: bool = False  # it was picked up midway
    has_died: bool = False
    has_finished: bool = False

    @property
    def has_ended(self) -> bool:
        return self.has_died or self.has_finished


class Assembly(Struct):
    """What the assembler remembers."""

    attempt: Attempt = field(default_factory=Attempt)
    steps: StepEstimator = field(default_factory=StepEstimator)
    voices: dict[tuple[int, int | None], Voice] = {}  # by stream and rank
    tracks: dict[str, Track] = {}
    bar_stream: int | None = None  # where each node draws the training bar, only one is followed
    other_bar: str = ""
    format: str = ""
    resumed_from: str | None = None


class Attempts:
    def __init__(self, state: Assembly, streams: Sequence[StreamInfo], events: list[Event]) -> None:
        self._state, self._streams, self._events = state, streams, events
        self.has_copies = len({stream.track for stream in streams}) > 1
        self._tracks = [state.tracks.setdefault(stream.track, Track()) for stream in streams]

    def track(self, stream: int) -> Track:
        return self._tracks[stream]

    def would_begin_attempt(self, stream: int) -> bool:
        """Whether this is a later launch whose start no other copy has shown yet."""
        track = self._tracks[stream]
        is_catching_up = self.has_copies and track.attempt < self._state.attempt.number
        return self._streams[stream].turn > track.turn and not is_catching_up

    def voice(self, stream: int, rank: int | None) -> Voice:
        voices = self._state.voices
        if (voice := voices.get((stream, rank))) is None:
            if rank is not None and len(voices) >= limits.RANKS:
                return self.voice(stream, None)
            voice = voices[stream, rank] = Voice()
        return voice

    def is_in_turn(self, stream: int) -> bool:
        """A later launch begins an attempt, and an earlier one has had its say."""
        state, track, turn = self._state, self._tracks[stream], self._streams[stream].turn
        if turn > track.turn:
            if self.would_begin_attempt(stream):
                state.bar_stream = None
                state.steps.restart(state.attempt.records.epoch)
                self.begin()
            track.turn, track.attempt = turn, state.attempt.number
        return turn == track.turn

    def begin(self, leader: Voice | None = None) -> None:
        """Until it has trained or died, an attempt may begin several times, as its banners are printed."""
        state, old = self._state, self._state.attempt
        old.records.close(self._events)
        if old.records.count or old.has_unseen_records or old.has_ended:
            self._events.append(Restarted())
            state.attempt = Attempt(old.number + 1, previous_end=old.records.step)
            for voice in state.voices.values():
                voice.fall_behind()
        if leader is not None:
            leader.forget_attempt()

    def begin_in(self, stream: int) -> None:
        """A banner or a bar shows that a whole stream has begun again."""
        self.begin()
        self._state.steps.restart()
        for (its_stream, _), voice in self._state.voices.items():
            if its_stream == stream:
                voice.forget_attempt()

    def go_back(self, voice: Voice) -> None:
        """A voice has returned to an earlier step or epoch."""
        if voice.owes_restart:
            voice.forget_attempt()
            return
        if voice.step is None:
            self._state.steps.restart(voice.epoch)
        self.begin(voice)

    def hear_banner(self, stream: int, rank: int | None) -> None:
        state, attempt, voice = self._state, self._state.attempt, self.voice(stream, rank)
        was_in_this_attempt = (
            voice.has_trained
            or (rank is None and stream in attempt.streams_heard)
            or (voice.records_at_banner is not None and voice.records_at_banner < attempt.records.count)
        )
        is_first_to_speak = not attempt.records.count and {state.bar_stream, attempt.error_stream} <= {None, stream}
        if was_in_this_attempt or is_first_to_speak:
            self.begin_in(stream)
            state.bar_stream = None
        else:
            voice.forget_attempt()  # it is catching up with a start that another voice has shown
        voice.records_at_banner = state.attempt.records.count

    def is_straggling(self, voice: Voice, step: int) -> bool:
        """Whether a voice is still printing the attempt before this one."""
        return voice.owes_restart and voice.step is not None and voice.step <= step <= self._state.attempt.previous_end

    def takes_over(self, stream: int, step: int, defining: tuple[str, ...]) -> bool:
        """Whether a new voice is another launch that picks the run up in its middle."""
        attempt = self._state.attempt
        if attempt.first_step is None or step <= attempt.first_step:
            return False
        ours, heard = self._streams[stream], [self._streams[number] for number in attempt.streams_heard]
        launches = {one.launch for one in heard if one.track == ours.track}
        is_known = any(attempt.records.reached.get(name, -1) >= step for name in defining)
        return is_known and bool(launches) and ours.launch not in launches

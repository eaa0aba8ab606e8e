"""One run's whole path from lines to verdicts. The daemon and every command that reads a log go through it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import Filtered
from rollwatch.daemon.runs.tails import Tail, errors_in_unfinished
from rollwatch.daemon.sources import places
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.merge import Buffer, in_order
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Arrival, EndOfInput, Event, Tick
from rollwatch.processors.rules.checks import Check
from rollwatch.processors.run import Run
from rollwatch.processors.snapshot import Origin, RunSnapshot, take_snapshot
from rollwatch.processors.state import RunState
from rollwatch.processors.windows.own_keys import OwnKeys

OnError = Callable[[str, Exception], None]


@dataclass
class Stream:
    source: str
    info: StreamInfo = field(default_factory=StreamInfo)
    decoder: ParserState = field(default_factory=ParserState)
    lane: Buffer = field(default_factory=Buffer)
    tail: Tail = field(default_factory=Tail)

    @classmethod
    def of(cls, path: str, source: str, info: StreamInfo | None = None) -> "Stream":
        stream = cls(source, info or StreamInfo())
        stream.decoder.formats.table.part = places.part_of(path)
        if places.kind_of(path) == "checkpoints":
            stream.decoder.formats.json.state_file.output_dir = source
        return stream


@dataclass
class PipelineState:
    name: str
    streams: list[Stream]
    assembly: Assembly = field(default_factory=Assembly)
    run: RunState = field(default_factory=RunState)

    @property
    def source(self) -> str:
        """The log that stands for the run: of its first track, the one that gives its records now."""
        track = self.streams[0].info.kind
        turn = self.assembly.kinds[track].segment if track in self.assembly.kinds else 0
        in_turn = [n for n, one in enumerate(self.streams) if (one.info.kind, one.info.segment) == (track, turn)]
        heard = set(in_turn).intersection(self.assembly.attempt.streams_heard)
        return self.streams[min(heard or in_turn, default=0)].source


class Piece(Struct, frozen=True):
    """What one read of one stream gave."""

    stream: int
    lines: Filtered
    arrival: Arrival | None = None
    written_at: float | None = None
    begins_file: bool = False
    has_more: bool = False


class Pipeline:
    """With `on_error`, a bug in a format or a rule costs one line or one check. Without it, the bug is raised.

    With `hand_on`, the events are not judged here.
    """

    def __init__(
        self,
        state: PipelineState,
        config: Config,
        on_error: OnError | None = None,
        *,
        keeps_history: bool = True,
        hand_on: Callable[[Iterable[Event]], None] | None = None,
    ) -> None:
        self.state = state
        self._windows, self._on_error, self._customs = config.windows, on_error, config.formats_for(state.name)
        self._meanings = meanings_of(self._customs)
        self._attach_to_streams()
        rules = config.rules_for(state.name)
        checked = [(rule.key, rule.direction) for rule in rules if isinstance(rule, Check) and rule.enabled]
        self._own_keys = OwnKeys(state.run, checked, config.metrics)
        on_row = self._own_keys.observe if self._own_keys.are_wanted else None
        on_rule_error = on_error and (lambda _, error: on_error("rule", error))
        self.run = Run(state.run, rules, on_rule_error, keeps_history=keeps_history, on_row=on_row)
        self._take_events = hand_on or self.run.apply

    def read_on_from(self, other: PipelineState) -> None:
        """Take over from a pipeline that has handed its events on to this one."""
        self.state.streams[:], self.state.assembly = other.streams, other.assembly
        self._attach_to_streams()
        self._note_last_lines()

    def wanted(self) -> list[int]:
        """The streams to read next, in order.

        Those that give records come last, so that a record written before an error is never read a round after it.
        """
        heard = self.state.assembly.attempt.streams_heard
        idle = (number for number, stream in enumerate(self.state.streams) if not stream.lane.held)
        return sorted(idle, key=heard.__contains__)

    def feed(self, pieces: Iterable[Piece]) -> None:
        """Take one round of reads."""
        streams = self.state.streams
        for piece in pieces:
            stream, decoder = streams[piece.stream], self._decoders[piece.stream]
            stream.lane.has_more, stream.info.written_at = piece.has_more, piece.written_at or stream.info.written_at
            if piece.arrival is not None:
                self.apply(piece.arrival)
            if piece.begins_file:
                decoder.begin_file()
            stream.tail.add(piece.lines.tail)
            for items in decoder.decode(piece.lines):
                if len(streams) == 1:
                    self._assemble((0, item) for item in items)
                else:
                    stream.lane.held += items
        if len(streams) > 1:
            self._assemble(in_order([stream.lane for stream in streams], self._assembler))
        for stream in streams:
            stream.info.is_backlog &= stream.lane.has_more or bool(stream.lane.held)
        self._note_last_lines()

    def glimpse(self, stream: int, unfinished: bytes) -> bool:
        """Look for an error in a line that has no newline yet. True if there is one."""
        streams = self.state.streams
        if errors := errors_in_unfinished(unfinished, streams[stream].decoder):
            streams[stream].lane.held += errors
            self._assemble(in_order([one.lane for one in streams], self._assembler))
            streams[stream].tail.unfinished = unfinished
            self._note_last_lines()
        return bool(errors)

    def tick(self, now: float, read_error: str | None = None) -> None:
        # A snapshot is written only at each save, so its silence says nothing.
        if read_error or not all(stream.info.kind == "checkpoints" for stream in self.state.streams):
            self.apply(Tick(now, read_error))
        if self.state.run.life.state in ("crashed", "stopped", "abandoned"):
            self.state.assembly.attempt.has_died = True

    def pause(self, *, may_go_on: bool = False) -> bool:
        """The logs have stopped growing for now. True if a format had held anything back."""
        held = [(number, item) for number, decoder in enumerate(self._decoders) for item in decoder.pause(may_go_on)]
        life = self.state.run.life
        if life.suspect is None and life.state in ("waiting", "running"):
            for number, stream in enumerate(self.state.streams):
                held += ((number, error) for error in stream.tail.broken_traceback(stream.decoder))
        self._assemble(held)
        return bool(held)

    def end(self) -> None:
        """Nothing more will come."""
        self.pause()
        self._assembler.flush()
        self.apply(*self._assembler.take_events(), EndOfInput())

    def apply(self, *events: Event) -> None:
        remaining = iter(events)
        self._contained(lambda: self._take_events(remaining))

    def snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        state = self.state
        in_turn = sorted(
            state.streams, key=lambda stream: (stream.info.kind != state.streams[0].info.kind, stream.info.segment)
        )
        ranges = [times for stream in in_turn if (times := stream.decoder.time_range())]
        time_range = (ranges[0][0], ranges[-1][1]) if ranges else None
        origin = Origin(state.name, state.source, [stream.source for stream in in_turn], time_range, self._meanings)
        snapshot = take_snapshot(state.run, origin, self._windows, is_brief=is_brief)
        return replace(snapshot, values=self._own_keys.values(), values_left_out=self._own_keys.count_left_out())

    def let_go(self) -> None:
        """Have the state freed with its last reference. The collector would leave a hundred ended runs lying."""
        self.run.let_go()
        self._assembler.let_go()

    def _attach_to_streams(self) -> None:
        streams, on_format_error = self.state.streams, self._on_error and partial(self._on_error, "decoder")
        self._decoders = [Parser(stream.decoder, self._customs, on_format_error) for stream in streams]
        self._assembler = Assembler(self.state.assembly, [stream.info for stream in streams], self._meanings)

    def _note_last_lines(self) -> None:
        stream = self.state.assembly.attempt.error_stream
        if stream is not None and self.state.run.life.suspect is not None:
            self.apply(*self.state.streams[stream].tail.last_lines())

    def _assemble(self, items: Iterable[tuple[int, Item]]) -> None:
        remaining, add = iter(items), self._assembler.add

        def add_remaining() -> None:
            for stream, item in remaining:
                add(stream, item)

        self._contained(add_remaining)
        self.apply(*self._assembler.take_events())

    def _contained(self, work_on_the_rest: Callable[[], None]) -> None:
        while True:
            try:
                return work_on_the_rest()
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error("processor", error)

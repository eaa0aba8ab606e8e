"""A run as a view of its streams: their items go in, in the order in which they were written, and verdicts come out.

Watching a run, reading it once, and working it out again after a join, a split or an upgrade all come through here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import repeat

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.batching import unbatched
from rollwatch.processors.assembly.items import Item
from rollwatch.processors.assembly.merge import Buffer, in_order
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import EndOfInput, Event, Tick
from rollwatch.processors.incidents.judge import OnError
from rollwatch.processors.own_keys import OwnKeys
from rollwatch.processors.rules.checks import Check
from rollwatch.processors.run import Run
from rollwatch.processors.snapshot import Origin, RunSnapshot, take_snapshot
from rollwatch.processors.state import RunState


@dataclass
class PipelineState:
    name: str
    sources: list[str]  # how each stream is shown
    streams: list[StreamInfo]
    buffers: list[Buffer] = field(default_factory=list)
    assembly: Assembly = field(default_factory=Assembly)
    run: RunState = field(default_factory=RunState)

    def __post_init__(self) -> None:
        self.buffers = self.buffers or [Buffer() for _ in self.streams]

    @property
    def speaker(self) -> int:
        """The stream that stands for the run: of its first kind, the one that gives its records now."""
        if len(self.streams) == 1:
            return 0
        kind, kinds = self.streams[0].kind, self.assembly.kinds
        segment = max(kinds[kind].segment if kind in kinds else 0, self.streams[0].segment)
        current = [number for number, one in enumerate(self.streams) if (one.kind, one.segment) == (kind, segment)]
        return min(set(current).intersection(self.assembly.attempt.streams_heard) or current, default=0)

    @property
    def source(self) -> str:
        return self.sources[self.speaker]


class Read(Struct, frozen=True):
    """Some items of one stream."""

    stream: int
    items: list[Item]
    written_at: float | None = None
    has_more: bool = False


class Pipeline:
    """Works a run out from its streams' items. With `on_error`, a bug costs one item or check, and is not raised."""

    def __init__(
        self, state: PipelineState, config: Config, on_error: OnError | None = None, *, keeps_history: bool = True
    ) -> None:
        self.state = state
        self._windows, self._on_error = config.windows, on_error
        self._meanings = meanings_of(config.formats_for(state.name))
        self._assembler = Assembler(state.assembly, state.streams, self._meanings)
        rules = config.rules_for(state.name)
        checked = [(rule.key, rule.direction) for rule in rules if isinstance(rule, Check) and rule.enabled]
        self._own_keys = OwnKeys(state.run, checked, config.metrics)
        on_row = self._own_keys.observe if self._own_keys.are_wanted else None
        on_rule_error = on_error and (lambda _, error: on_error("rule", error))
        self.run = Run(state.run, rules, on_rule_error, keeps_history=keeps_history, on_row=on_row)

    def wanted(self) -> list[int]:
        """Return the streams to read next, in order.

        Those that give records come last, so that a record written before an error is never read a round after it.
        """
        idle = (number for number, buffer in enumerate(self.state.buffers) if not buffer.held)
        return sorted(idle, key=self.state.assembly.attempt.streams_heard.__contains__)

    def feed(self, reads: Iterable[Read]) -> None:
        """Take one round of reads."""
        streams, buffers = self.state.streams, self.state.buffers
        for read in reads:
            info, buffer = streams[read.stream], buffers[read.stream]
            buffer.has_more, info.written_at = read.has_more, read.written_at or info.written_at
            if len(streams) == 1:
                self._assemble(zip(repeat(0), read.items))
            else:
                buffer.held += unbatched(read.items)
        if len(streams) > 1:
            self._assemble(in_order(buffers, self._assembler))
        for info, buffer in zip(streams, buffers, strict=True):
            info.is_backlog &= buffer.has_more or bool(buffer.held)

    def tick(self, now: float, read_error: str | None = None) -> None:
        # A snapshot is written only at each save, so its silence says nothing.
        if read_error or not all(stream.kind == "checkpoints" for stream in self.state.streams):
            self.apply(Tick(now, read_error))
        if self.state.run.life.state in ("crashed", "stopped", "abandoned"):
            self.state.assembly.attempt.has_died = True

    def end(self) -> None:
        """Note that nothing more will come."""
        self._assemble([(0, EndOfInput())])

    def apply(self, *events: Event) -> None:
        remaining = iter(events)
        self._contained(lambda: self.run.apply(remaining))

    def snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        state, first_kind = self.state, self.state.streams[0].kind
        pairs = zip(state.streams, state.sources, strict=True)
        streams = sorted(pairs, key=lambda pair: (pair[0].kind != first_kind, pair[0].segment))
        ranges = [info.time_range for info, _ in streams if info.time_range]
        time_range = (ranges[0][0], ranges[-1][1]) if ranges else None
        origin = Origin(state.name, state.source, [source for _, source in streams], time_range, self._meanings)
        snapshot = take_snapshot(state.run, origin, self._windows, is_brief=is_brief)
        return replace(snapshot, values=self._own_keys.values(), values_left_out=self._own_keys.count_left_out())

    def let_go(self) -> None:
        """Have the state freed with its last reference. The collector would leave a hundred ended runs lying."""
        self.run.let_go()
        self._assembler.let_go()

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

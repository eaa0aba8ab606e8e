"""One run's whole path from lines to verdicts. `run`, `report` and `dashboard` all go through it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from msgspec import Struct, field

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.decoder import Decoder, DecoderState
from rollwatch.daemon.formats.sieve import Sifted, sift
from rollwatch.processors.events import Arrival, Event, Tick
from rollwatch.processors.run import Run
from rollwatch.processors.snapshot import Origin, RunSnapshot, take_snapshot
from rollwatch.processors.state import RunState

OnError = Callable[[str, Exception], None]


class PipelineState(Struct):
    name: str
    source: str
    decoder: DecoderState = field(default_factory=DecoderState)
    run: RunState = field(default_factory=RunState)


class Pipeline:
    """With `on_error`, a bug in a decoder or a rule costs one line or one check. Without it, the bug is raised."""

    def __init__(self, state: PipelineState, config: Config, on_error: OnError | None = None) -> None:
        self.state = state
        self._windows = config.windows
        self._decoder = Decoder(
            state.decoder, config.formats_for(state.name), on_error and partial(on_error, "decoder")
        )
        self.run = Run(state.run, config.rules_for(state.name), on_error and (lambda _, error: on_error("rule", error)))
        self._on_error = on_error

    def feed(self, block: bytes | Sifted, arrival: Arrival, *, begins_file: bool = False) -> None:
        if begins_file:
            self._decoder.begin_file()
        self._apply(chain([arrival], self._decoder.decode(sift(block) if isinstance(block, bytes) else block)))

    def tick(self, now: float, read_error: str | None = None) -> None:
        self.apply(Tick(now, *self.state.decoder.ends.laggards(), read_error))

    def apply(self, *events: Event) -> None:
        self._apply(iter(events))

    def snapshot(self, *, detail: bool = False) -> RunSnapshot:
        state = self.state
        origin = Origin(state.name, state.source, tuple(state.decoder.position.formats), state.decoder.time_range())
        return take_snapshot(state.run, origin, self._windows, detail=detail)

    def _apply(self, remaining: Iterator[Event]) -> None:
        while True:
            try:
                return self.run.apply(remaining)
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error("processor", error)

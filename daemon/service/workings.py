"""A run's pipeline is most of its memory, so it has none before its first read, and gives it up after its end.

A run at rest keeps only its life, its alerts and a packed snapshot. Anything more is fetched from the store.
"""

import hashlib
import time
import zlib
from collections.abc import Callable
from functools import cache, partial

from msgspec import Struct, msgpack
from msgspec.structs import replace

from rollwatch import __version__
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs import saving
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Stream
from rollwatch.daemon.service.surroundings import Surroundings
from rollwatch.daemon.store import history
from rollwatch.daemon.store.schema import Announced, RunHeader, RunOutline, StoredRun, View
from rollwatch.daemon.store.shapes import shape_of
from rollwatch.processors.incidents.alerts import AlertBook
from rollwatch.processors.life import Life
from rollwatch.processors.snapshot import RunSnapshot
from rollwatch.processors.state import RunState

_WAKEFUL_SECONDS = 60.0  # a dead job's children may print on, and each waking costs a document
_decode_snapshot = msgpack.Decoder(RunSnapshot).decode


class Rest(Struct, frozen=True):
    life: Life
    book: AlertBook
    failed_jobs: dict[str, str]
    view: View | None = None  # None until the run has been read

    @classmethod
    def before_reading(cls) -> "Rest":
        return cls(Life(), AlertBook(), {})

    @classmethod
    def of(cls, outline: RunOutline) -> "Rest":
        return cls(*saving.life_and_book(outline), outline.failed_jobs, outline.view)


class Workings:
    def __init__(
        self,
        key: str,
        header: RunHeader,
        state: PipelineState | Rest,
        around: Surroundings,
        on_waking: Callable[[], None],
    ) -> None:
        self.awake_until = 0.0
        self._key, self._header, self._around, self._on_waking = key, header, around, on_waking
        self._snapshot: bytes | None = None
        self._held = state if isinstance(state, Rest) else self._pipeline_for(state)

    @property
    def is_awake(self) -> bool:
        return isinstance(self._held, Pipeline)

    @property
    def view(self) -> View | None:
        """Only of a run that has ended and is at rest."""
        return self._held.view if isinstance(self._held, Rest) else None

    @property
    def pipeline(self) -> Pipeline:
        """Wakes the run."""
        if isinstance(self._held, Rest):
            self.awake_until = time.time() + _WAKEFUL_SECONDS if self.view else 0.0
            self._held = self._pipeline_for(self.state())
            self._on_waking()
        return self._held

    @property
    def facts(self) -> RunState | Rest:
        return self._held.state.run if isinstance(self._held, Pipeline) else self._held

    @property
    def source(self) -> str:
        if isinstance(self._held, Pipeline):
            return self._held.state.source
        return self.view.source if self.view else self._header.streams[0].source

    def state(self) -> PipelineState:
        """For reading. A run at rest gives a copy, and stays at rest."""
        if isinstance(self._held, Pipeline):
            return self._held.state
        if self.view is None:
            return PipelineState(self._header.name, [])
        stored = self._around.store.peek_run(self._key)
        return saving.remembered(stored) or saving.recalled(stored, history.empty())

    def snapshot(self, *, is_brief: bool = False) -> RunSnapshot:
        if packed := self.view.snapshot if self.view else self._snapshot:
            return _decode_snapshot(zlib.decompress(packed))
        if isinstance(self._held, Pipeline):
            snapshot = self._held.snapshot(is_brief=is_brief)
            self._snapshot = None if is_brief else _packed(snapshot)
            return snapshot
        sources = [stream.source for stream in self._header.streams]
        return replace(_snapshot_of_nothing(), name=self._header.name, source=self.source, sources=sources)

    def forget_snapshot(self) -> None:
        self._snapshot = None

    def rebuild(self, state: PipelineState | None = None) -> None:
        """For another header or config, or with another state."""
        if state is not None or self.is_awake or self.view:
            self._held = self._pipeline_for(state or self.state())

    def document(self, announced: Announced) -> StoredRun:
        if self.view:  # only what the daemon knows of it can have changed
            return saving.with_header(self._around.store.peek_run(self._key), self._header, announced)
        if not self.is_awake:
            return saving.as_unread(self._header, announced)
        saving.fit_to_header(state := self.state(), self._header)
        return saving.as_stored(self._header, announced, state)

    def rest(self, announced: Announced) -> StoredRun:
        """Returns the document that must be stored before the run is next woken."""
        view = View(self._around.conditions, self.source, _packed(self.snapshot()))
        stored = replace(self.document(announced), view=view)
        if isinstance(self._held, Pipeline):
            self._held.let_go()
        self._held, self._snapshot = Rest.of(stored), None
        return stored

    def _pipeline_for(self, state: PipelineState) -> Pipeline:
        self._snapshot = None
        saving.fit_to_header(state, self._header)
        return Pipeline(state, self._around.config, partial(self._around.faults.record, run=self._header.name))


def _packed(snapshot: RunSnapshot) -> bytes:
    """This takes a fraction of the memory that its objects do."""
    return zlib.compress(msgpack.encode(snapshot), 1)


def conditions_of(config: Config) -> str:
    judging = config.rules, config.overrides, config.checks, config.formats, config.windows, config.metrics
    conditions = __version__, saving.memory_shape(), shape_of(RunSnapshot), judging
    return hashlib.blake2b(msgpack.encode(conditions), digest_size=8).hexdigest()


@cache
def _snapshot_of_nothing() -> RunSnapshot:
    return Pipeline(PipelineState("", [Stream("")]), Config()).snapshot()

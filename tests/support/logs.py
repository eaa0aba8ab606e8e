"""Small made-up logs, and what rollwatch makes of them."""

import random

from msgspec import msgpack
from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.runs import saving
from rollwatch.daemon.runs.pipeline import Piece, Pipeline, PipelineState, Stream
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.daemon.sources.framing import LineSplitter
from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import pack
from rollwatch.daemon.store.schema import Announced, RunHeader, StoredRun, StoredStream
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Arrival
from rollwatch.processors.trimode.diagnostics import Diagnostics, TriModeState
from rollwatch.processors.trimode.events import SyncPoints
from rollwatch.processors.windows.signals import SignalSet

ABSENT = object()
FINISHED = "{'train_runtime': 60.0, 'train_loss': 0.01, 'epoch': 1.0}\n"
TRACEBACK = """\
Traceback (most recent call last):
  File "/work/train.py", line 86, in <module>
    trainer.train()
  File "/work/rewards.py", line 12, in accuracy
    return row["solution"]
  File "/venv/lib/python3.11/site-packages/datasets/row.py", line 5, in __getitem__
    return self.data[key]
KeyError: 'solution'
"""
_TRL_KEYS = {
    "length": "completions/mean_length",
    "max_length": "completions/max_length",
    "truncated": "completions/clipped_ratio",
    "accuracy": "rewards/accuracy/mean",
    "format": "rewards/format/mean",
    "tied": "frac_reward_zero_std",
    "importance_ratio": "sampling/importance_sampling_ratio/mean",
}


def trl(first, last, /, **changes):
    """Steps `first` to `last` of a healthy TRL run. A change is a value, a function of the step, or ABSENT."""
    lines = []
    for step in range(first, last + 1):
        noise = random.Random(step).gauss
        row = {
            "loss": noise(0, 0.02),
            "grad_norm": noise(0.5, 0.05),
            "length": noise(300, 15),
            "max_length": 512,
            "truncated": 0.0,
            "accuracy": noise(0.6, 0.04),
            "format": noise(0.4, 0.02),
            "reward_std": 0.4,
            "tied": 0.25,
            "kl": noise(0.05, 0.005),
            "entropy": noise(0.6, 0.02),
            "epoch": step / 1e6,
        }
        row |= {name: change(step) if callable(change) else change for name, change in changes.items()}
        row.setdefault(
            "reward", sum(row[name] for name in ("accuracy", "format") if isinstance(row[name], int | float))
        )
        lines.append(str({_TRL_KEYS.get(name, name): value for name, value in row.items() if value is not ABSENT}))
    return "".join(line + "\n" for line in lines)


def collapsed(first, last):
    return trl(first, last, length=1.0, accuracy=0.0, format=0.0)


def verl(step, **fields):
    usual = {"critic/score/mean": 0.5, "response_length/mean": 300.0, "actor/grad_norm": "np.float64(0.4)"}
    pairs = usual | {key.replace("__", "/"): value for key, value in fields.items()}
    return f"step:{step} - " + " - ".join(f"{key}:{value}" for key, value in pairs.items()) + "\n"


def bar(done, total, seconds=1.0):
    return f"\r{100 * done // total:3}%|██        | {done}/{total} [00:10<00:50, {seconds:5.2f}s/it]"


def append(path, text):
    with path.open("ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)


def items_of(*chunks, formats=(), prefilter=prefilter):
    splitter, decoder = LineSplitter(), Parser(ParserState(), formats)
    blocks = [splitter.feed(chunk.encode() if isinstance(chunk, str) else chunk) for chunk in chunks]
    return [
        item for block in (*blocks, splitter.flush()) for items in decoder.decode(prefilter(block)) for item in items
    ]


def events_of(*chunks, formats=()):
    assembler = Assembler(Assembly(), [StreamInfo()], meanings_of(formats))
    for item in items_of(*chunks, formats=formats):
        assembler.add(0, item)
    assembler.flush()
    events, trimode = assembler.take_events(), TriModeState()
    # Each block gives the sync points at its end, so only their sum can be compared.
    diagnostics = Diagnostics(trimode, SignalSet(), {}, None)
    for points in (event for event in events if isinstance(event, SyncPoints)):
        diagnostics.add_sync_points(points)
    return [event for event in events if not isinstance(event, SyncPoints)] + sorted(trimode.sync_points.items())


class Watch:
    """A run fed by hand, on a clock driven by hand."""

    def __init__(self, text="", config=None, streams=1):
        self.now = 1000.0
        state = PipelineState("run", [Stream("run.log") for _ in range(streams)])
        for stream in state.streams:
            stream.lane.has_more = False
        self._config = config or Config()
        self.pipeline = Pipeline(state, self._config)
        self._splitters = [LineSplitter() for _ in range(streams)]
        self._database = history.temporary_database()
        self.write(text)

    def write(self, text, after_seconds=0.0, stream=0):
        self.now += after_seconds
        data = text.encode() if isinstance(text, str) else text
        lines, arrival = prefilter(self._splitters[stream].feed(data)), Arrival(self.now, len(data), live=True)
        self.pipeline.feed([Piece(stream, lines, arrival, self.now)])
        return self

    def wait(self, seconds):
        self.now += seconds
        self.pipeline.tick(self.now)
        return self

    def end(self):
        self.write("\n").pipeline.end()
        return self

    def restart(self, *, keeps_memory=True):
        """Go through the stored format. Without the memory, as a later release would."""
        state = self.pipeline.state
        streams = [StoredStream(path=b"run.log", source=one.source, pattern=b"") for one in state.streams]
        header = RunHeader(id="id", name=state.name, streams=streams, active_at=self.now)
        stored = msgpack.decode(msgpack.encode(saving.as_stored(header, Announced(), state)), type=StoredRun)
        kept = self.history
        self.pipeline = Pipeline(
            saving.remembered(stored) if keeps_memory else saving.recalled(stored, kept), self._config
        )
        return self

    @property
    def history(self):
        history.append(self._database, "run", pack(self.pipeline.run.take_history()))
        return history.StoredHistory(self._database, "run")

    @property
    def run(self):
        detail = Replayed(self.pipeline, self.history).snapshot(detail=True).detail
        return replace(self.pipeline.snapshot(), detail=detail)

    @property
    def firing(self):
        return {alert.rule: alert.severity for alert in self.run.alerts if alert.status == "firing"}


def judged(text, config=None):
    return Watch(text, config).end().run


def alerts(text, config=None):
    """The first alert of each rule, by name."""
    return {alert.rule: alert for alert in reversed(judged(text, config).alerts)}

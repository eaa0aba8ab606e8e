"""Small made-up logs, and what rollwatch makes of them."""

import json
import random

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import meanings_of
from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Read
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.daemon.service.run_cache import CachedPipeline
from rollwatch.daemon.sources.framing import LineSplitter, Reading
from rollwatch.daemon.store import cache, history, stream_log
from rollwatch.daemon.store.chunks import pack
from rollwatch.processors.assembly.assembler import Assembler
from rollwatch.processors.assembly.attempts import Assembly
from rollwatch.processors.assembly.batching import unbatched
from rollwatch.processors.assembly.items import Row
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.events import Arrival
from rollwatch.processors.statistics.signal_set import SignalSet
from rollwatch.processors.trimode.diagnostics import Diagnostics, TriModeState
from rollwatch.processors.trimode.events import SyncPoints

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
    items = unbatched(item for block in (*blocks, splitter.flush()) for item in decoder.parse(prefilter(block)))
    return [replace(one, size_bytes=0) if isinstance(one, Row) else one for one in items]  # a batch keeps only one size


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
        self._config = config or Config()
        self.ingests = [Ingest(IngestState(), self._config.formats_for("run")) for _ in range(streams)]
        self._splitters = [LineSplitter() for _ in range(streams)]
        self.logs = [[] for _ in range(streams)]
        self._begin()
        self.write(text)

    def write(self, text, after_seconds=0.0, stream=0):
        self.now += after_seconds
        data = text.encode() if isinstance(text, str) else text
        return self.take(Reading(self._splitters[stream].feed(data)), Arrival(self.now, len(data), live=True), stream)

    def take(self, reading, arrival=None, stream=0):
        return self._feed(stream, self.ingests[stream].take(reading, arrival))

    def pause(self, *, may_go_on=False):
        for stream, ingest in enumerate(self.ingests):
            self._feed(stream, ingest.pause(may_go_on=may_go_on))
        return self

    def wait(self, seconds):
        self.now += seconds
        self.pipeline.tick(self.now)
        return self

    def end(self):
        self.write("\n").pause().pipeline.end()
        return self

    def items(self):
        """Return all that the first stream has said, as it is stored."""
        return list(unbatched(item for body in self.logs[0] for item in stream_log.unpack(body)))

    def restart(self, *, keeps_memory=True):
        """Go through the caches. Without them, as after an upgrade, the streams' logs are replayed."""
        if not keeps_memory:
            self._begin()
            reads = ([item for body in log for item in stream_log.unpack(body)] for log in self.logs)
            self.pipeline.feed([Read(number, items, self.now) for number, items in enumerate(reads)])
            return self
        state, _ = self.pipeline.state, self.history
        cached = cache.unpack(cache.pack(CachedPipeline.of(state, [], is_in_replay_order=True)), CachedPipeline)
        self.pipeline = Pipeline(cached.state(state.name, state.sources), self._config)
        self.pipeline.feed([Read(number, []) for number in range(len(self.logs))])
        parsers = (cache.unpack(cache.pack(one.state.masked()), IngestState) for one in self.ingests)
        self.ingests = [Ingest(one, self._config.formats_for("run")) for one in parsers]
        return self

    def _begin(self):
        state = PipelineState("run", ["run.log"] * len(self.logs), [StreamInfo() for _ in self.logs])
        for buffer in state.buffers:
            buffer.has_more = False
        self.pipeline, self._database = Pipeline(state, self._config), history.temporary_database()

    def _feed(self, stream, items):
        self.logs[stream].append(stream_log.pack(items))
        self.pipeline.feed([Read(stream, items, self.now)])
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
        return {alert.rule: alert.severity for alert in self.pipeline.snapshot().alerts if alert.status == "firing"}


def judged(text, config=None):
    return Watch(text, config).end().run


def alerts(text, config=None):
    """The first alert of each rule, by name."""
    return {alert.rule: alert for alert in reversed(Watch(text, config).end().pipeline.snapshot().alerts)}


def multi_task(names, steps=3):
    """JSON lines with every figure of each source, lost rollouts, and phases."""
    row = {"reward": 0.5, "response/aborted_ratio": 0.01, "timing_s/step": 10.0, "timing_s/gen": 7.0}
    for name in names:
        row |= {f"env/{name}/reward": 0.25, f"env/{name}/zero_reward_rate": 0.75, f"env/{name}/error_rate": 0.125}
        row[f"val-core/{name}/acc/mean@1"] = 0.5
    return "".join(json.dumps({"step": step} | row) + "\n" for step in range(1, steps + 1))

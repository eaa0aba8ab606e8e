"""What the model writes: how long its answers are, how they end, and whether they degenerate."""

import re
import zlib

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.processors import limits
from rollwatch.processors.events import GenerationStats, Probe, Sample
from rollwatch.processors.thinning import Table
from rollwatch.processors.windows.signals import SignalSet

EDGE_PROBES = 10  # how many probes count as early, or as late
_LOOP_CHARS = 40
_ENDS_IN_LOOP = re.compile(r"(.{1,12}?)\1+", re.DOTALL)


class GenerationWindow(Struct, frozen=True):
    length_tokens: float | None
    eos_ratio: float | None
    truncated_ratio: float | None
    one_token_ratio: float | None
    bracket_then_eos_ratio: float | None
    repetition_ratio: float | None


class GenerationProcessor(Struct):
    batch_size: int = 1
    one_token: int = 0
    paren_then_eos: int = 0
    probes: Table[Probe] = field(default_factory=Table)
    early_probes: list[Probe] = []
    late_probes: list[Probe] = []
    table: Table[GenerationStats] = field(default_factory=Table)
    samples: Table[list[Sample]] = field(default_factory=Table)

    def add_probe(self, probe: Probe, signals: SignalSet) -> None:
        one_token, bracket, step = probe.one_token_count, probe.paren_then_eos_count, probe.step
        self.probes.add(probe)
        self.one_token += one_token or 0
        self.paren_then_eos += bracket or 0
        if not probe.training:
            return
        if len(self.early_probes) < EDGE_PROBES:
            self.early_probes.append(probe)
        self.late_probes.append(probe)
        del self.late_probes[:-EDGE_PROBES]
        size = self.batch_size = probe.batch_size or self.batch_size
        signals.observe_share("probe_eos", probe.eos_terminated_rate, size, step)
        if probe.batch_size:
            counts = ("one_token", one_token), ("bracket_then_eos", bracket), ("repeat_loop", probe.repeat_loop_count)
            for name, count in counts:
                if count is not None:
                    signals.observe_share(name, count / size, size, step)

    def add_stats(self, stats: GenerationStats) -> None:
        self.table.add(stats)
        self.batch_size = stats.batch_size or self.batch_size

    def add_sample(self, sample: Sample, signals: SignalSet) -> None:
        signals["looping_samples"].add(float(loops(sample.text)), sample.step)
        if len(sample.text) > limits.TEXT_CHARS:
            sample = replace(sample, text=sample.text[: limits.TEXT_CHARS - 1] + "…")
        same_step = self.samples.last
        if not same_step or same_step[0].step != sample.step:
            self.samples.add([sample], most=limits.TABLE_ROWS // 2)
        elif len(same_step) < limits.SAMPLES_PER_STEP and all(sample.text != seen.text for seen in same_step):
            self.samples.replace_last([*same_step, sample])

    def sample_since(self, step: int) -> str | None:
        """A completion from this step or later. An earlier one would show the run before its fault."""
        latest = self.samples.last
        return latest[0].text if latest and latest[0].step >= step else None

    def window(self, signals: SignalSet, last: int) -> GenerationWindow:
        probed_eos = signals.mean("probe_eos", last)
        loop_shares = [signals.mean(name, last) for name in ("repetition", "repeat_loop")]
        return GenerationWindow(
            length_tokens=signals.mean("length", last),
            eos_ratio=signals.mean("eos", last) if probed_eos is None else probed_eos,
            truncated_ratio=signals.mean("truncated", last),
            one_token_ratio=signals.mean("one_token", last),
            bracket_then_eos_ratio=signals.mean("bracket_then_eos", last),
            repetition_ratio=max((share for share in loop_shares if share is not None), default=None),
        )


def loops(text: str) -> bool:
    """Whether a completion ends in a short cycle, or its end says the same thing over and over."""
    ending = text[-_LOOP_CHARS:][::-1]
    cycle = _ENDS_IN_LOOP.match(ending)
    if cycle and cycle.end() >= 0.75 * _LOOP_CHARS:
        return True
    if len(text) < 400:
        return False
    tail = text[-2000:].encode(errors="replace")
    return len(zlib.compress(tail, 1)) < 0.15 * len(tail)

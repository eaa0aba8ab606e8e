"""Everything known about one run, as plain data. It holds observations and verdicts, and never a threshold."""

import re
from collections.abc import Iterator

from msgspec import Struct, field

from rollwatch.processors.answers.state import Answers
from rollwatch.processors.complaints import Complaints, Tally
from rollwatch.processors.events import Fields, Sample, Tick
from rollwatch.processors.history.entries import Contents
from rollwatch.processors.incidents.alerts import AlertLog
from rollwatch.processors.lifecycle import Life
from rollwatch.processors.recent_keys import RecentKeys
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.signal_set import SignalSet
from rollwatch.processors.trimode.diagnostics import TriModeState


class RunState(Struct, gc=False):
    life: Life = field(default_factory=Life)
    signals: SignalSet = field(default_factory=SignalSet)
    alert_log: AlertLog = field(default_factory=AlertLog)
    history: Contents = field(default_factory=Contents)
    trimode: TriModeState = field(default_factory=TriModeState)
    complaints: Complaints = field(default_factory=Complaints)
    recent_keys: RecentKeys = field(default_factory=RecentKeys)
    samples: list[Sample] = []  # of the latest step that printed any
    answers: Answers | None = None  # until the log gives a sample
    totals: dict[str, int] = {}  # whatever the log counts
    formats: list[str] = []
    roles: list[str] = []
    phase: str | None = None
    comparisons: list[Fields] = []
    failed_jobs: dict[str, str] = {}
    skipped: dict[str, int] = {}
    settings: dict[str, str] = {}  # as the trainer logged them, with secrets masked
    tick: Tick | None = None
    input_ended: bool = False

    def observations(self) -> int:
        """How much the log has said about training: records, or else probes and reward batches, or else samples."""
        batches = self.totals.get("probes", 0) + self.totals.get("reward_batches", 0)
        return self.life.records or batches or (self.answers.samples if self.answers else 0)

    def names(self) -> tuple[list[str], list[str]]:
        """The log's keys that hold numbers, and our signals."""
        return [key for key, is_numeric in self.history.keys.items() if is_numeric], list(self.signals.series)

    def complaint_series(self, wanted: re.Pattern[str] | None = None) -> Iterator[tuple[Tally, Series]]:
        """Yield each kind of error line, with how often it came before each of the latest records."""
        life = self.life
        for tally in self.complaints.tallies.values() if life.attempt_records else ():
            if wanted is None or wanted.search(tally.text):
                yield tally, tally.series(life.attempt_records, life.step or 0, life.cadence)

    def sample_since(self, step: int) -> str | None:
        """A completion from this step or later. An earlier one would show the run before its fault."""
        return self.samples[0].text if self.samples and self.samples[0].step >= step else None

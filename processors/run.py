"""One run's state machine: events go in, and its state changes. Live watching and replay both come through here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rollwatch.processors import events, limits
from rollwatch.processors.incidents.judge import Judge, OnRuleError
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.state import RunState


class Run:
    def __init__(self, state: RunState, rules: Sequence[Rule], on_rule_error: OnRuleError | None = None) -> None:
        self.state = state
        self._life = state.life
        self._signals = state.signals
        self._judge = Judge(state, rules, on_rule_error)
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Record: self._record,
            events.Validation: self._validation,
            events.RewardBatch: self._reward_batch,
            events.Comparison: self._comparison,
            events.Identity: self._identity,
            events.Sample: self._sample,
            events.Probe: self._probe,
            events.Routing: self._routing,
            events.RankRouting: state.routing.add_rank,
            events.RewardStats: lambda e: state.rewards.add_stats(e, state.generation.batch_size, state.signals),
            events.SampleReward: state.rewards.add_sample,
            events.GenerationStats: state.generation.add_stats,
            events.Losses: lambda e: state.optimisation.add_losses(e, state.signals),
            events.Started: self._started,
            events.Progress: self._progress,
            events.Busy: lambda _: state.life.make_progress(),
            events.Checkpoint: state.life.add_checkpoint,
            events.Finished: self._finished,
            events.Error: self._error,
            events.Skipped: self._skipped,
            events.Arrival: self._arrival,
            events.Tick: self._tick,
            events.EndOfInput: self._end_of_input,
            events.JobResult: self._job_result,
        }

    def apply(self, batch: Iterable[events.Event]) -> None:
        handlers = self._handlers
        for event in batch:
            handlers[type(event)](event)

    def abandon(self) -> None:
        """The log has been silent for so long that nobody is waiting for it."""
        if self._life.state in ("waiting", "running"):
            self._life.state = "abandoned"
        self._judge.close_all("run_abandoned")

    def _record(self, record: events.Record) -> None:
        state = self.state
        if self._life.state == "finished":
            self._started(events.Started())
        self._life.add_record(record)
        self._signals.observe(record.signals, record.step)
        if state.ledger is not None:
            state.ledger.add_record(record)
        if state.routing.this_step:
            state.routing.close_step(record.step, self._signals)
            self._judge.consider("routing")
        self._judge.consider("record")
        if self._judge.is_firing:
            self._judge.consider("life")

    def _validation(self, validation: events.Validation) -> None:
        self._life.validations += 1
        self._life.make_progress()
        self._signals.observe(validation.signals, validation.step)
        self._judge.consider("validation")

    def _reward_batch(self, batch: events.RewardBatch) -> None:
        state, life = self.state, self._life
        self._note_training()
        # A batch is scored before its step is logged.
        step = life.step + 1 if life.step is not None else state.rewards.batches + 1
        state.rewards.add_batch(batch, step, self._signals)
        if state.ledger is not None:
            state.ledger.reward_batches.add(batch.fields, state.ledger.most_rows)
        self._judge.consider("reward_batch")

    def _comparison(self, comparison: events.Comparison) -> None:
        self._life.validations += 1
        self.state.comparisons = latest_comparisons([*self.state.comparisons, comparison.fields])[-limits.COMPARISONS :]

    def _identity(self, identity: events.Identity) -> None:
        roles = self.state.roles
        if identity.role and identity.role not in roles and len(roles) < limits.LABELS:
            roles.append(identity.role)
        self.state.phase = self.state.phase or identity.phase

    def _sample(self, sample: events.Sample) -> None:
        self.state.generation.add_sample(sample, self._signals)
        self._judge.consider("sample")

    def _probe(self, probe: events.Probe) -> None:
        self._note_training()
        self.state.generation.add_probe(probe, self._signals)
        self._judge.consider("probe")

    def _routing(self, routing: events.Routing) -> None:
        self.state.routing.add(routing, self._signals)
        self._judge.consider("routing")

    def _note_training(self) -> None:
        self._life.make_progress()
        if self._life.state in ("waiting", "abandoned"):
            self._life.state = "running"

    def _started(self, _: events.Started) -> None:
        life = self._life
        has_died = life.state not in ("waiting", "running") or (life.suspect and life.suspect.error.reach == "main")
        if not (life.attempt_records or has_died):
            return  # until it has trained, an attempt may print several banners, and errors that it handles
        life.settle_suspect()
        self._judge.consider("life")
        self._judge.close_all("run_restarted")
        life.begin_attempt()
        self._signals.begin_attempt()

    def _progress(self, progress: events.Progress) -> None:
        self._life.add_progress(progress)
        if self._judge.is_firing:
            self._judge.consider("life")

    def _finished(self, _: events.Finished) -> None:
        self._life.finish()
        self._judge.close_all("run_ended")
        self._judge.consider("life")

    def _error(self, error: events.Error) -> None:
        self._life.add_error(error)
        self._review_life()

    def _skipped(self, skipped: events.Skipped) -> None:
        self.state.skipped[skipped.reason] = self.state.skipped.get(skipped.reason, 0) + 1

    def _arrival(self, arrival: events.Arrival) -> None:
        self._life.arrive(arrival)
        self.state.tick, self.state.input_ended = None, False

    def _tick(self, tick: events.Tick) -> None:
        self.state.tick = tick
        self._life.pass_time(tick.time)
        self._review_life()

    def _end_of_input(self, _: events.EndOfInput) -> None:
        self.state.input_ended = True
        self._life.settle_suspect()
        self._review_life()

    def _job_result(self, result: events.JobResult) -> None:
        if result.failed:
            self.state.failed_jobs[result.job] = result.summary[: limits.TEXT_CHARS]
        else:
            self.state.failed_jobs.pop(result.job, None)
        self._judge.consider("life")

    def _review_life(self) -> None:
        if self._life.state == "stopped":
            self._judge.close_all("run_ended")
        else:
            self._judge.consider("life")


def latest_comparisons(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One evaluation per role and label: the last, in the place where it came."""
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows:
        key = (str(row.get("role")), str(row.get("label")))
        latest.pop(key, None)
        latest[key] = row
    return list(latest.values())

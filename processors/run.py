"""One run's state machine: events go in, and its state changes. Live watching and replay both come through here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import astuple

from rollwatch.processors import blame, events, limits
from rollwatch.processors.answers.features import loops
from rollwatch.processors.answers.state import Answers
from rollwatch.processors.batch import row_of
from rollwatch.processors.complaints import Complaints
from rollwatch.processors.history.entries import WITHDRAWN, Entries, Entry, Recorder, Table
from rollwatch.processors.incidents.alerts import Ending
from rollwatch.processors.incidents.judge import Judge, OnError
from rollwatch.processors.incidents.resume import checkpoint_for
from rollwatch.processors.masking import excerpt
from rollwatch.processors.recent_keys import RecentKeys
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.settings import remember
from rollwatch.processors.state import RunState
from rollwatch.processors.trimode import events as trimode
from rollwatch.processors.trimode.diagnostics import Diagnostics

OnRow = Callable[[Table, int, events.Fields, events.Signals], None]


class Run:
    def __init__(
        self,
        state: RunState,
        rules: Sequence[Rule],
        on_rule_error: OnError | None = None,
        *,
        keeps_history: bool = True,
        on_row: OnRow | None = None,
    ) -> None:
        self.state = state
        self._on_row = on_row
        self._life = state.life
        self._signals = state.signals
        self._judge = Judge(state, rules, on_rule_error)
        self._recorder = Recorder(state.history, state.skipped, is_on=keeps_history)
        self._wants_rows = keeps_history or on_row is not None
        keep = self._keep if self._wants_rows else None
        self._trimode = Diagnostics(state.trimode, state.signals, state.totals, keep)
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Record: self._record,
            events.Records: self._records,
            events.Amendment: self._amendment,
            events.Validation: self._validation,
            events.Extra: lambda extra: self._keep("extras", extra.step, extra.fields, {}),
            events.RewardBatch: self._reward_batch,
            events.Comparison: self._comparison,
            events.Identity: self._identity,
            events.Recognised: self._recognised,
            events.Sample: self._sample,
            events.Rollouts: self._rollouts,
            events.Restarted: self._restarted,
            events.Progress: self._progress,
            events.Busy: lambda _: state.life.note_other_bar(),
            events.Checkpoint: self._checkpoint,
            events.CheckpointWritten: lambda _: state.life.saves.end(),
            events.CheckpointLoaded: lambda loaded: state.life.saves.resume_from(loaded.step, loaded.path),
            events.CheckpointDeleted: lambda deleted: state.life.saves.delete(deleted.step, deleted.path),
            events.CheckpointKept: lambda kept: state.life.saves.note_copy(kept.original, kept.copy),
            events.CheckpointsSeen: self._checkpoints_seen,
            events.LastLines: state.life.note_last_lines,
            events.Unreadable: self._unreadable,
            events.Settings: lambda logged: remember(state.settings, logged.values),
            events.StopRequested: state.life.note_stop_request,
            events.Finished: self._finished,
            events.Error: self._error,
            events.Complaint: lambda one: state.complaints.add(one.text, one.count, state.life.attempt_records),
            events.Skipped: self._skipped,
            events.Arrival: self._arrival,
            events.Tick: self._tick,
            events.EndOfInput: self._end_of_input,
            events.JobResult: self._job_result,
            trimode.Probe: self._probe,
            trimode.Routing: self._routing,
            trimode.RankRouting: self._trimode.add_rank_routing,
            trimode.RewardStats: self._trimode.add_rewards,
            trimode.SampleReward: self._trimode.add_sample_reward,
            trimode.GenerationStats: self._trimode.add_generation,
            trimode.Losses: self._trimode.add_losses,
            trimode.SyncPoints: self._trimode.add_sync_points,
        }

    def apply(self, batch: Iterable[events.Event]) -> None:
        handlers = self._handlers
        for event in batch:
            handlers[type(event)](event)

    def take_history(self) -> list[Entry | Entries]:
        """The entries made since this was last called."""
        entries, self._recorder.entries = self._recorder.entries, []
        return entries

    def abandon(self) -> None:
        """Give the run up, since its log has been silent for so long that nobody is waiting for it."""
        if self._life.state in ("waiting", "running"):
            self._life.state = "abandoned"
        self.close_alerts("run_abandoned")

    def close_alerts(self, ending: Ending) -> None:
        self._judge.close_all(ending)

    def let_go(self) -> None:
        """Break the cycles that its bound methods make. It takes no event afterwards."""
        del self._handlers, self._trimode

    def _keep(
        self, table: Table, step: int, fields: events.Fields, signals: events.Signals, amends: bool = False
    ) -> None:
        if amends:
            self._recorder.amend(table, 0, self._life.attempt, step, fields, signals)
        else:
            self._recorder.add(table, self._life.attempt, step, fields, signals)
        if self._on_row:
            self._show_row(table, step, fields, signals)

    def _show_row(self, table: Table, step: int, fields: events.Fields, signals: events.Signals) -> None:
        """Show a row to the owner's checks, which can ask for any key of any row."""
        assert self._on_row is not None
        self._on_row(table, step, fields, signals)
        self._judge.consider("row")

    def _record(self, record: events.Record) -> None:
        self._recorder.add("records", self._life.attempt, record.step, record.fields, record.signals)
        self.state.recent_keys.add(record.step, record.fields)
        self._judge_record(record)

    def _records(self, batch: events.Records) -> None:
        """Take a batch in stretches. Only the rows at which something may happen are judged one by one."""
        life, steps, row = self._life, batch.steps, 0
        self._recorder.add_batch("records", life.attempt, steps, batch.fields, batch.signals)
        while row < len(steps):
            start, is_routine = row, not (self._on_row or self.state.trimode.this_step or life.awaits_a_record())
            row = self._judge.add_calm_rows(batch, start) if is_routine else start
            signals = {} if row > start else row_of(batch.signals, row)  # those of a stretch have been added
            row = max(row, start + 1)
            self.state.recent_keys.add_batch(steps, batch.fields, start, row)
            life.add_calm_records(steps[start : row - 1])
            if batch.is_at_the_bar:
                self._progress(events.Progress(steps[row - 1], life.total_steps))
            fields = row_of(batch.fields, row - 1) if self._on_row else {}
            self._judge_record(events.Record(steps[row - 1], batch.estimated, signals, fields, batch.size_bytes))

    def _judge_record(self, record: events.Record) -> None:
        self._life.add_record(record)
        self._signals.observe(record.signals, record.step)
        if record.is_whole:
            self._signals.note_absences(record.signals, record.step)
        if self.state.trimode.this_step:
            self._trimode.close_step(record.step)
            self._judge.consider("routing")
        self._judge.consider_record()
        if (complaints := self.state.complaints).are_new or (complaints.tallies and self._judge.is_firing):
            complaints.are_new = False
            self._judge.consider("complaint")
        if self._on_row:
            self._show_row("records", record.step, record.fields, record.signals)
        if self._judge.is_firing:
            self._judge.consider("life")

    def _amendment(self, amendment: events.Amendment) -> None:
        self._signals.amend(amendment)
        step, fields = amendment.step, amendment.fields
        signals: dict[str, Any] = amendment.signals | dict.fromkeys(amendment.withdrawn, WITHDRAWN)
        if amendment.records_back is None:
            self._keep("extras", step, fields, signals)
        elif fields or signals:
            self.state.recent_keys.amend(step, fields)
            self._recorder.amend("records", amendment.records_back, self._life.attempt, step, fields, signals)
        if signals or amendment.completes:
            self._judge.forget_bands()
            self._judge.consider("record")
        if self._on_row and amendment.records_back is not None:
            self._show_row("records", step, fields, amendment.signals)

    def _validation(self, validation: events.Validation) -> None:
        self._life.validations += 1
        self._life.make_progress()
        self._signals.observe(validation.signals, validation.step)
        self._keep("validations", validation.step, validation.fields, validation.signals)
        self._judge.consider("validation")

    def _reward_batch(self, batch: events.RewardBatch) -> None:
        totals = self.state.totals
        self._note_training()
        invalid = {"invalid_payloads": batch.invalid_payloads, "invalid_actions": batch.invalid_actions}
        for name, count in {"reward_batches": 1, **invalid}.items():
            totals[name] = totals.get(name, 0) + int(count)
        # A batch is scored before its step is logged.
        step = totals["reward_batches"] if self._life.step is None else self._life.step + 1
        signals: events.Signals = {"batch_reward": batch.mean_reward}
        self._signals.observe(signals, step)
        if batch.count:
            shares: events.Signals = {name: count / batch.count for name, count in invalid.items()}
            signals |= self._signals.observe_shares(shares, batch.count, step)
        self._keep("reward_batches", step, batch.fields, signals)
        self._judge.consider("reward_batch")

    def _comparison(self, comparison: events.Comparison) -> None:
        self._life.validations += 1
        self.state.comparisons = latest_comparisons([*self.state.comparisons, comparison.fields])[-limits.COMPARISONS :]

    def _identity(self, identity: events.Identity) -> None:
        roles = self.state.roles
        if identity.role and identity.role not in roles and len(roles) < limits.LABELS:
            roles.append(identity.role)
        self.state.phase = self.state.phase or identity.phase

    def _recognised(self, recognised: events.Recognised) -> None:
        if recognised.format not in self.state.formats:
            self.state.formats.append(recognised.format)

    def _sample(self, sample: events.Sample) -> None:
        state, signals = self.state, self._signals
        is_looping, printed = loops(sample.text), signals["looping_samples"]
        printed.add(float(is_looping), sample.step)
        sample = events.Sample(sample.step, excerpt(sample.text, limits.TEXT_CHARS), sample.tokens)
        is_same_step = bool(state.samples) and state.samples[0].step == sample.step
        if not is_same_step:
            state.samples = [sample]
        elif len(state.samples) < limits.SAMPLES_PER_STEP and all(sample.text != one.text for one in state.samples):
            state.samples.append(sample)
        if self._wants_rows:
            looping = printed.mean(printed.steps[-limits.WINDOW_VALUES :].count(sample.step) if is_same_step else 1)
            kept = [(one.text, one.tokens) for one in state.samples]
            self._keep("samples", sample.step, {"samples": kept}, {"looping_samples": looping}, is_same_step)
        if is_looping or self._judge.is_firing:
            self._judge.consider("sample")

    def _rollouts(self, batch: events.Rollouts) -> None:
        answers = self.state.answers = self.state.answers or Answers()
        step = self._life.step or 0 if batch.step is None else batch.step
        for rollout in sorted(batch.kept, key=lambda one: one.group or 0):
            stored = batch.step is not None, batch.is_validation, astuple(rollout)
            self._recorder.add("rollouts", self._life.attempt, step, {"rollout": stored}, {})
        for rollout in [one for one in batch.kept if not one.is_extreme][: limits.SAMPLES_PER_STEP]:
            self._sample(events.Sample(step, rollout.text))
        if answers.add(batch):
            self._judge.consider("answers")

    def _probe(self, probe: trimode.Probe) -> None:
        self._note_training()
        self._trimode.add_probe(probe)
        if probe.is_odd or self._judge.is_firing:
            self._judge.consider("probe")

    def _routing(self, routing: trimode.Routing) -> None:
        self._trimode.add_routing(routing)
        self._judge.consider("routing")

    def _note_training(self) -> None:
        self._life.make_progress()
        if self._life.state in ("waiting", "abandoned"):
            self._life.state = "running"

    def _restarted(self, _: events.Restarted) -> None:
        life = self._life
        life.settle_suspect()
        self._judge.consider("life")
        self._judge.close_all("run_restarted")
        life.begin_attempt()
        self._signals.begin_attempt()
        self._judge.forget_bands()
        self.state.samples, self.state.complaints, self.state.recent_keys = [], Complaints(), RecentKeys()
        self.state.failed_jobs.clear()
        if self.state.answers:
            self.state.answers.has_restarted = True

    def _progress(self, progress: events.Progress) -> None:
        self._life.add_progress(progress)
        if self._judge.is_firing:
            self._judge.consider("life")

    def _checkpoint(self, checkpoint: events.Checkpoint) -> None:
        self._life.add_checkpoint(checkpoint)
        self._limit_saves()

    def _checkpoints_seen(self, seen: events.CheckpointsSeen) -> None:
        self._life.saves.see(seen)
        self._limit_saves()

    def _limit_saves(self) -> None:
        if len(self._life.saves.whole) > limits.CHECKPOINTS:
            self._life.saves.forget_oldest({checkpoint_for(self.state, one) for one in self.state.alert_log.incidents})

    def _finished(self, finished: events.Finished) -> None:
        if finished.unless_dead and self._life.state != "running":
            return
        self._life.finish()
        self._judge.close_all("run_ended")
        self._review_life()

    def _error(self, error: events.Error) -> None:
        if blame.was_caught(error):
            self.state.complaints.add(error.text, 1, self._life.attempt_records)
        self._life.add_error(error)
        self._review_life()

    def _unreadable(self, unreadable: events.Unreadable) -> None:
        self._life.note_unreadable(unreadable)
        self._judge.consider("life")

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
        self._judge.consider("row")  # a stopped run, too, must answer to the owner's checks

    def _job_result(self, result: events.JobResult) -> None:
        firing = self.state.alert_log.firing().get("job_failed")
        if firing and result.failed and result.job not in self.state.failed_jobs:
            self.state.alert_log.renew(firing, self._life.now or None)
        if result.failed:
            self.state.failed_jobs[result.job] = excerpt(result.summary, limits.TEXT_CHARS)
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

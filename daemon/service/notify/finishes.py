"""The message that a run has finished: its verdict, what it learned, and its best checkpoint."""

from rollwatch.daemon.service.run import WatchedRun
from rollwatch.exporters.chat import Notification
from rollwatch.processors.events import Checkpoint
from rollwatch.processors.incidents.alerts import Severity
from rollwatch.processors.incidents.resume import last_good_step, resume_point

_SEVERITIES: dict[str, Severity] = {"critical": "critical", "warning": "warning"}


def finish_notification(run: WatchedRun, host: str) -> Notification:
    snapshot, (checkpoint, why) = run.snapshot(), _best_checkpoint(run)
    place = (checkpoint.path or f"step {checkpoint.step}") if checkpoint else None
    sentences = snapshot.verdict, snapshot.learning.text, place and f"{why}: {place}."
    note_id = f"{run.stored.id}-finished-{run.life.finishes}"
    return Notification(
        id=note_id,
        incident=note_id,
        status="finished",
        run=run.name,
        rule="finished",
        severity=_SEVERITIES.get(snapshot.health, "info"),
        message=" ".join(filter(None, sentences)),
        host=host,
        source=run.source,
        step=snapshot.step,
        checkpoint=checkpoint.path if checkpoint else None,
    )


def _best_checkpoint(run: WatchedRun) -> tuple[Checkpoint | None, str]:
    life, signals = run.life, run.state.signals
    saved = {checkpoint.step: checkpoint for checkpoint in life.saves.available()}
    for name, sign in ("validation", 1), ("validation_loss", -1):
        series = signals.get(name)
        scores = {step: sign * value for step, value in zip(series.steps, series.values, strict=True)} if series else {}
        if scored := scores.keys() & saved.keys():
            return saved[max(scored, key=lambda step: (scores[step], step))], "Best checkpoint by validation"
    has_fault = last_good_step(run.state, life.attempt) is not None
    return resume_point(run.state), "Last checkpoint before the fault" if has_fault else "Last checkpoint"

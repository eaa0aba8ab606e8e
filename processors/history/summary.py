"""Sums up what a run came to and what it wasted, as one line of a sweep's table."""

import numpy as np
from msgspec import Struct

from rollwatch.processors.history.run_history import Line, RunHistory
from rollwatch.processors.incidents.verdict import Health, IncidentView
from rollwatch.processors.learning import Direction
from rollwatch.processors.lifecycle import State
from rollwatch.processors.settings import gpu_count

_WINDOW_RECORDS = range(5, 101)
_NOT_OF_TRAINING = ("job_failed", "unreadable")


class Outcome(Struct, frozen=True):
    """What the log cannot give is None. The steps that a restart discarded count only as waste."""

    name: str
    health: Health
    verdict: str
    learning: Direction
    state: State
    step: int | None
    window: int | None  # the records that a reward is a mean over
    final_reward: float | None
    best_reward: float | None
    best_reward_step: int | None  # where its window ends
    validation_signal: str | None
    best_validation: float | None
    best_validation_step: int | None
    resume_step: int | None
    resume_path: str | None
    wasted_steps: int
    wasted_hours: float | None
    gpus: int | None
    wasted_gpu_hours: float | None
    tied_share: float | None


def outcome_of(past: RunHistory) -> Outcome:
    run, signals = past.run, past.run.signals
    rewards = past.line("reward" if "reward" in past.facts.signals else "batch_reward")
    window = _window(len(rewards.steps))
    best_reward, best_reward_step = _best_mean(rewards, window)
    validation_signal = next((name for name in ("validation", "validation_loss") if name in signals), None)
    validations, sign = past.line(validation_signal or "validation"), 1 if "validation" in signals else -1
    best_validation, best_validation_step = _best_mean(Line(validations.steps, sign * validations.values), 1)
    wasted, checkpoint, gpus = _wasted(past), run.resume_from, gpu_count(past.facts.settings)
    hours = _hours(past, wasted)
    return Outcome(
        name=run.name,
        health=run.health,
        verdict=run.verdict,
        learning=run.learning.trend,
        state=run.state,
        step=run.step,
        window=window or None,
        final_reward=_final_mean(rewards, window),
        best_reward=best_reward,
        best_reward_step=best_reward_step,
        validation_signal=validation_signal,
        best_validation=None if best_validation is None else sign * best_validation,
        best_validation_step=best_validation_step,
        resume_step=checkpoint.step if checkpoint else None,
        resume_path=checkpoint.path if checkpoint else None,
        wasted_steps=sum(map(len, wasted.values())),
        wasted_hours=hours,
        gpus=gpus,
        wasted_gpu_hours=hours * gpus if gpus and hours is not None else None,
        tied_share=signals["tied"].mean if "tied" in signals else None,
    )


def _window(records: int) -> int:
    """A tenth of the run."""
    return min(max(records // 10, _WINDOW_RECORDS[0]), _WINDOW_RECORDS[-1], records)


def _final_mean(line: Line, window: int) -> float | None:
    last = line.values[len(line.values) - window :]
    return float(last[np.isfinite(last)].mean()) if np.isfinite(last).any() else None


def _best_mean(line: Line, window: int) -> tuple[float | None, int | None]:
    finite = np.isfinite(line.values)
    if not finite.any():
        return None, None
    window = min(window, int(finite.sum()))
    means = np.convolve(line.values[finite], np.ones(window), "valid") / window
    return float(means.max()), int(line.steps[finite][means.argmax() + window - 1])


def _unrecovered(past: RunHistory) -> list[IncidentView]:
    lasting = (one for one in past.run.incidents if one.ending not in ("recovered", "rule_disabled"))
    return [one for one in lasting if one.rule not in _NOT_OF_TRAINING]


def _wasted(past: RunHistory) -> dict[int, range]:
    """In each attempt, the steps from the first onset that it never recovered from."""
    incidents, wasted = {one.number for one in _unrecovered(past)}, {}
    alerts = [alert for alert in past.run.alerts if alert.incident in incidents]
    for attempt in past.attempts:
        onsets = [one.onset_step for one in alerts if one.attempt == attempt.number and one.onset_step is not None]
        if onsets:
            wasted[attempt.number] = range(min(onsets), attempt.last_step + 1)
    return wasted


def _hours(past: RunHistory, wasted: dict[int, range]) -> float | None:
    """At the pace that those steps logged, or else at the progress bar's."""
    paces = {curve.attempt: curve for curve in past.curves("step_seconds")} if wasted else {}
    seconds = 0.0
    for attempt, steps in wasted.items():
        logged = zip(paces[attempt].steps, paces[attempt].values, strict=True) if attempt in paces else ()
        times = [time for step, time in logged if step in steps and time is not None and 0 < time < np.inf]
        if not (pace := sum(times) / len(times) if times else past.facts.bar_step_seconds):
            return None
        seconds += pace * len(steps)
    return seconds / 3600

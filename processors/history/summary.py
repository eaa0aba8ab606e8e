"""Sums up what a run came to and what it wasted, as one line of a sweep's table."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollwatch.processors.history.run_history import Line, RunHistory
from rollwatch.processors.incidents.verdict import Health, IncidentView
from rollwatch.processors.learning import Direction
from rollwatch.processors.lifecycle import State
from rollwatch.processors.settings import gpu_count
from rollwatch.processors.wording import number

_WINDOW_RECORDS = range(5, 101)
_NOT_OF_TRAINING = ("job_failed", "unreadable")
_HALTS = ("crash", "stall")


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
    best_validation_path: str | None  # of a checkpoint from that very step


def outcome_of(past: RunHistory) -> Outcome:
    run, signals = past.run, past.run.signals
    rewards = past.line("reward" if "reward" in past.facts.signals else "batch_reward")
    window = _window(len(rewards.steps))
    best_reward, best_reward_step = _best_mean(rewards, window)
    validation_signal = next((name for name in ("validation", "validation_loss") if name in signals), None)
    validations = past.line(validation_signal or "validation")
    best_validation, best_validation_step = best_of(validations, is_a_loss="validation" not in signals)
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
        final_reward=final_mean(rewards),
        best_reward=best_reward,
        best_reward_step=best_reward_step,
        validation_signal=validation_signal,
        best_validation=best_validation,
        best_validation_step=best_validation_step,
        resume_step=checkpoint.step if checkpoint else None,
        resume_path=checkpoint.path if checkpoint else None,
        wasted_steps=sum(map(len, wasted.values())),
        wasted_hours=hours,
        gpus=gpus,
        wasted_gpu_hours=hours * gpus if gpus and hours is not None else None,
        tied_share=signals["tied"].mean if "tied" in signals else None,
        best_validation_path=next((one.path for one in run.checkpoints if one.step == best_validation_step), None),
    )


def failure_of(past: RunHistory) -> str | None:
    """Return the rule of a critical fault in the training itself, if the latest attempt has not recovered from one."""
    standing = (one for one in _unrecovered(past) if one.attempt == past.run.attempts and one.severity == "critical")
    return next((one.rule for one in standing if one.rule not in _HALTS), None)


def final_values(line: Line) -> NDArray[np.float64]:
    """Return the last window of numbers. A line that ends without a number, or with few, has none."""
    window, finite = _window(len(line.values)), np.isfinite(line.values)
    has_lasted = window and finite[-1] and finite[-window:].mean() >= 0.5
    return line.values[finite][-window:] if has_lasted else line.values[:0]


def final_mean(line: Line) -> float | None:
    return _means(values, len(values)).item() if len(values := final_values(line)) else None


def best_of(line: Line, *, is_a_loss: bool) -> tuple[float | None, int | None]:
    """Return the highest score or the lowest loss, and its step."""
    sign = -1 if is_a_loss else 1
    best, step = _best_mean(Line(line.steps, sign * line.values), 1)
    return None if best is None else sign * best, step


def score(value: float) -> str:
    """Word a reward or a validation. A sweep's runs may differ only in the fourth digit."""
    return f"{value:,.2f}" if 10 <= abs(value) < 1e4 else f"{value:.3f}" if 0.1 <= abs(value) < 10 else number(value)


def _window(records: int) -> int:
    """A tenth of the run."""
    return min(max(records // 10, _WINDOW_RECORDS[0]), _WINDOW_RECORDS[-1], records)


def _means(values: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    return np.asarray(np.convolve(values, np.ones(window), "valid") / window)


def _best_mean(line: Line, window: int) -> tuple[float | None, int | None]:
    finite = np.isfinite(line.values)
    if not finite.any():
        return None, None
    window = min(window, int(finite.sum()))
    means = _means(line.values[finite], window)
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
    """Return the hours wasted, at the pace that those steps logged, or else at the progress bar's."""
    paces = {curve.attempt: curve for curve in past.curves("step_seconds")} if wasted else {}
    seconds = 0.0
    for attempt, steps in wasted.items():
        logged = zip(paces[attempt].steps, paces[attempt].values, strict=True) if attempt in paces else ()
        times = [time for step, time in logged if step in steps and time is not None and 0 < time < np.inf]
        if not (pace := sum(times) / len(times) if times else past.facts.bar_step_seconds):
            return None
        seconds += pace * len(steps)
    return seconds / 3600

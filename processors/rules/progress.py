"""What a run has learned, and so how far its reward must fall to matter. Its unit and its zero play no part."""

import math
from bisect import bisect_left
from itertools import takewhile
from operator import lt
from statistics import fmean
from typing import Literal

from rollwatch.processors import limits
from rollwatch.processors.key_mapping.patterns import scores_the_task
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import best_of, find_change
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW, Streak
from rollwatch.processors.statistics.trend import noise, robust_noise

SMALL_FALL = 0.25  # of the spread of single rewards; for right-or-wrong rewards, about ten points
_SIGNS_OF_RL = ("length", "tied", "kl", "value_loss", "batch_reward", "distillation_loss")
_CALM_LENGTH = 0.1  # noise, as a share of the length
_LENGTHS_JUDGED = 40
_SHARES_OF_TWO_GROUPS = {0.0, 0.5, 1.0}
_FALLS_OF_A_TREND = 4  # noise falls this often in a row one time in 120
# Healthy rewards wander with the data, by about this many times the noise of one record.
_WANDER = 2.0
_WANDER_AFTER_A_GAIN = 0.5
_SIDE_EVIDENCE_SHARE = 0.3  # a fall that only backs up another rule can be smaller, and less sure
_SIDE_EVIDENCE_SIGMAS = 4.0
_RECORDS_COMPARED = 10
_SMALL_BATCH_PATIENCE, _ONCE_SEEN_PATIENCE = 2, 2


def gain_of(series: Series) -> float:
    """Return the gain from the start to the best level, in heights; or 0, if noise and luck can explain it."""
    return series.trend.gain if series.trend else 0.0


def fall_that_matters(series: Series, share: float) -> float:
    """Return the least such fall, in heights: `share` of what was learned, and more than a healthy signal wanders."""
    assert series.trend is not None and series.trend.best is not None
    gain = gain_of(series)
    return max(share * gain, (_WANDER_AFTER_A_GAIN if gain else _WANDER) * series.trend.best.noise)


def sample_spread(run: RunState) -> float:
    """How much single rewards differ, which is the size of a right answer against a wrong one. 0 if not logged."""
    spread = run.signals.get("reward_std")
    return max(spread.opening, spread.mean(len(spread.values))) if spread else 0.0


def reward_trend(run: RunState) -> Literal["rose", "fell", "flat"] | None:
    """Whether the reward is now clearly under its best, clearly over its start, or neither."""
    reward = run.signals.get("reward")
    if reward is None or reward.trend is None or (best := reward.trend.best) is None:
        return None
    fall = max(fall_that_matters(reward, _SIDE_EVIDENCE_SHARE), _SIDE_EVIDENCE_SHARE * sample_spread(run))
    if find_change(reward, best.height - fall, _SIDE_EVIDENCE_SIGMAS):
        return "fell"
    gain = gain_of(reward)
    return "rose" if gain and reward.mean(best.count) > best.height - gain / 2 else "flat"


def harms_the_run(run: RunState, component: str, onset_step: int) -> bool:
    """Whether a component's fall is the run's too. It may be logged with weight 0, or be traded for a better one."""
    total = shift(reward, onset_step) if (reward := run.signals.get("reward")) else "fell"
    if scores_the_task(component):  # another may hide its fall, as when a format is gamed
        return total != "rose"
    tasks = (run.signals[name] for name in run.signals.rewards if scores_the_task(name))
    return total == "fell" and all(shift(task, onset_step) != "rose" for task in tasks)


def shift(series: Series, step: int) -> Literal["rose", "fell", "flat"]:
    """How the latest values compare with those just before a step, beyond noise."""
    onset = bisect_left(series.steps, step)
    before, since = series.values[:onset][-_RECORDS_COMPARED:], series.values[onset:][-_RECORDS_COMPARED:]
    if not before and (best := best_of(series)) is not None:  # the step has left the window
        before = [best]
    if not before or not since:
        return "flat"
    least = _SIDE_EVIDENCE_SIGMAS * robust_noise(series.values) * math.sqrt(1 / len(before) + 1 / len(since))
    rise = fmean(since) - fmean(before)
    return "rose" if rise > least else "fell" if rise < -least else "flat"


def is_supervised(run: RunState) -> bool:
    """Whether the loss measures progress, as in SFT and DPO. In RL it may be 0, negative or rising."""
    signals = run.signals
    loss = signals.get("loss")
    if loss is None or loss.trend is None or any(name in signals.series for name in _SIGNS_OF_RL):
        return False
    return loss.low() >= 0


def has_small_batches(run: RunState) -> bool:
    """Whether a record has one or two prompts. Logs seldom say, but its ties are then coarse and its length noisy."""
    length, tied = run.signals.get("length"), run.signals.get("tied")
    if tied and {0.0, 1.0} <= set(tied.values[:-FEW]) <= _SHARES_OF_TWO_GROUPS:
        return True
    if length is None or length.trend is None:
        return False
    # The latest three may be the fault, and so may a fall that has led up to them.
    earlier = length.values[-_LENGTHS_JUDGED - FEW : -FEW]
    falling = sum(1 for _ in takewhile(bool, map(lt, reversed(earlier), reversed(earlier[:-1]))))
    calm = earlier[:-falling] if falling >= _FALLS_OF_A_TREND else earlier
    return noise(length.trend.scale.heights(calm)) > _CALM_LENGTH


def patience(run: RunState, records: int, streak: Streak) -> int:
    """How long to wait for a rare reward: longer if one has been seen, or if each record holds few samples."""
    return min(
        records * (_SMALL_BATCH_PATIENCE if has_small_batches(run) else _ONCE_SEEN_PATIENCE if streak.past else 1),
        limits.WINDOW_VALUES,
    )


def is_distillation(run: RunState) -> bool:
    """Whether the run learns from a teacher, so that its reward may be 0 and its groups tied by design."""
    return "distillation_loss" in run.signals.series

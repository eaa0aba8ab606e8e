"""Looks for the cause of a fault: an error line that began to repeat, failing rollouts, or the keys that moved."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from operator import le
from statistics import fmean, pstdev

from rollwatch.processors import lazy
from rollwatch.processors.key_mapping.patterns import counter_in, word_set, words_in
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.streaks import FEW
from rollwatch.processors.wording import counted, listed, number

_EARLY_RECORDS = 2  # a cause may show this long before its effect
_SURGE_FACTOR = 5.0
_FEWEST_LINES = 5
_FEWEST_FAILING = 0.1  # of the rollouts; a smaller rise explains no fall
_FEWEST_BEFORE = 5
_MOVED_SIGMAS = 6.0  # hundreds of keys are tried
_MOVED_SHARE = 0.15
_KEYS_NAMED = 3
_KEY_CHARS = 80
# These only restate the reward, or follow from it.
_OF_THE_REWARD = word_set("reward score advantage return accuracy correct pass epoch")
# A grader also fails, or runs out of time, on the junk that a broken policy writes. These words are no model's doing.
_OF_INFRASTRUCTURE = lazy.pattern(
    r"(?:code|status|http|error)\W{0,3}(?:40[13]|429|5\d\d)\b|rate.?limit|too many (?:requests|tokens)|quota"
    r"|connect|unavailable|sandbox|container|docker|server|out of memory"
    r"|(?:request|read|agent|api|computation).?time[d ]{0,2}out",
    re.IGNORECASE,
)
INFRASTRUCTURE = "This is the infrastructure, and not the policy."


def advice_with_cause(run: RunState, onset_step: int, advice: str, *, names_movers: bool) -> str:
    """Return a rule's advice, led by whatever the log shows of the cause."""
    since = onset_step - _EARLY_RECORDS * run.life.cadence
    line, failing = max(_surging_lines(run, since), default=None), max(_surging_failures(run, since), default=None)
    evidence = " ".join(one[-1] for one in (failing if names_movers else None, line) if one)
    if names_movers and (failing or (line and line[0])):
        return f"{INFRASTRUCTURE} {evidence} Mend that, and go back to before the onset if bad rewards were trained on."
    movers = _movers(run, onset_step) if names_movers else []
    moved = f"What else moved, earliest first: {listed(movers)}." if movers else ""
    return " ".join(filter(None, (evidence, moved, advice)))


def _surge(series: Series, since: int) -> tuple[float, float, int] | None:
    """Return the means before and after, and the first raised step, if most values from this step on are far higher."""
    place = bisect_left(series.steps, since)
    usual = fmean(series.values[:place]) if place >= FEW else math.inf
    raised = [n for n in range(place, len(series.values)) if series.values[n] > _SURGE_FACTOR * usual]
    if len(raised) < max((len(series.values) - place - _EARLY_RECORDS) / 2, 2):
        return None
    return usual, fmean(series.values[raised[0] :]), series.steps[raised[0]]


def _surging_lines(run: RunState, since: int) -> Iterator[tuple[bool, int, str]]:
    """Yield whether each such line speaks of the infrastructure, its count, and a sentence."""
    for tally, series in run.complaint_series():
        if surge := _surge(series, since):
            count = int(sum(series.values[series.steps.index(surge[2]) :]))
            if count >= _FEWEST_LINES:
                text = f'From step {surge[2]}, the log has said this {counted(count, "time")}: "{tally.text}".'
                yield bool(_OF_INFRASTRUCTURE.search(tally.text)), count, text


def _surging_failures(run: RunState, since: int) -> Iterator[tuple[float, str]]:
    for signal, least in ("failed", _FEWEST_FAILING), ("failed_count", _FEWEST_LINES):
        for key, series in run.signals.labelled(signal, "key").items():
            if (surge := _surge(series, since)) and surge[1] >= least and not is_a_running_total(series):
                yield surge[1] / least, f"{key} rose from {number(surge[0])} to {number(surge[1])} at step {surge[2]}."


def is_a_running_total(series: Series) -> bool:
    values = series.values
    return all(map(le, values, values[1:])) and values[-1] > values[0]


def _movers(run: RunState, onset_step: int) -> list[str]:
    """Describe the few keys that moved most beyond their noise, one from each scope."""
    best: dict[str, tuple[float, int, str]] = {}
    for key, steps, values in run.recent_keys.curves():
        split = bisect_left(steps, onset_step)
        split = split if split >= _FEWEST_BEFORE else len(steps) // 2
        is_a_schedule = values in (sorted(values), sorted(values, reverse=True)) and len(set(values)) > FEW
        if split < _FEWEST_BEFORE or split == len(steps) or is_a_schedule or _restates_the_reward(key):
            continue
        before, after, count = fmean(values[:split]), fmean(values[split:]), len(values) - split
        error = pstdev(values[:split]) * math.sqrt(1 / split + 1 / count)  # a key that was drifting is no news
        moved = abs(after - before)
        if moved > _MOVED_SIGMAS * error and moved > _MOVED_SHARE * max(abs(before), abs(after)):
            began = _where_it_moved(values, before, after)
            levels = f"{number(fmean(values[:began] or [before]))} to {number(fmean(values[began:]))}"
            found = moved / (error or _MOVED_SHARE * moved / _MOVED_SIGMAS), steps[began]
            scope = key.rpartition("/")[0] if len(words_in(key.rpartition("/")[2])) <= 2 else ""
            described = *found, f"{key[:_KEY_CHARS]} from {levels} at step {steps[began]}"
            best[scope or key] = max(described, best.get(scope or key, described))
    return [text for _, _, text in sorted(sorted(best.values())[-_KEYS_NAMED:], key=lambda one: one[1])]


def _restates_the_reward(key: str) -> bool:
    return bool(counter_in(key)) or not _OF_THE_REWARD.isdisjoint(words_in(key))


def _where_it_moved(values: list[float], before: float, after: float) -> int:
    """Return the place from which the values lie furthest on the new side."""
    middle, sign = (before + after) / 2, math.copysign(1, after - before)
    leads = list(accumulate(sign * (value - middle) for value in reversed(values)))
    return len(values) - 1 - leads.index(max(leads))

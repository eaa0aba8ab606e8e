"""Compares two runs: where their signals diverge beyond noise, and which settings differ.

The gap between the two is measured in units of what would be no news: the runs' own jitter, or a margin by which two
seeds of one recipe may differ, whichever is larger. They diverge once the gap has stayed above one unit for long enough
(a CUSUM). This is tried on single steps and on ever wider means, so a collapse is found at once and a drift in the end.
"""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rollwatch.processors.history.run_history import Line, RunHistory
from rollwatch.processors.history.seeds import names_the_launch
from rollwatch.processors.history.summary import failure_of
from rollwatch.processors.incidents.verdict import Health
from rollwatch.processors.lifecycle import State
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.wording import counted, listed, number

Values = NDArray[np.float64]

FEWEST_STEPS = 8  # with fewer in common, noise cannot be told from a gap
_REWARDS = {"reward", "batch_reward"}
_JITTERS_IN_A_UNIT = 2.0
_MOST_UNITS = 3.0  # that one step can count for, so that a lone spike parts nothing
_EVIDENCE_UNITS = 5.0
_WIDENING = 4
_FEWEST_MEANS = 12
_HEAD_START_STEPS = 8
_TREND_REACH = 20
_TREND_SAMPLES = 2000
_MOST_WANDER = 8.0  # times the usual noise between neighbours
_BROKEN_STEPS = 3
_SHOWN_STEPS = 10


class Margin(Struct, frozen=True):
    """A difference too small to report, however steady it is."""

    kind: Literal["ratio", "points", "share_of_range"]
    size: float
    floor: float = 1e-9  # as good as zero


_SCORE = Margin("share_of_range", 0.2)
_SHARE = Margin("points", 0.2)
# In order of what an owner would rather be told, where several part at one step.
_MARGINS = {
    "reward": _SCORE,
    "batch_reward": _SCORE,
    COMPONENT_PREFIX: Margin("share_of_range", 0.2, floor=0.05),
    "preference_margin": _SCORE,
    "validation": _SCORE,
    "length": Margin("ratio", 1.25, floor=0.1),
    "length_words": Margin("ratio", 1.25, floor=0.1),
    "truncated": _SHARE,
    "repetition": _SHARE,
    "one_token": _SHARE,
    "tied": _SHARE,
    "reward_missing": _SHARE,
    "entropy": Margin("ratio", 1.4, floor=0.01),
    "kl": Margin("ratio", 2.0, floor=0.005),
    "grad_norm": Margin("ratio", 2.0, floor=1e-6),
    "value_loss": Margin("ratio", 2.0, floor=1e-6),
    "loss": _SCORE,
    "validation_loss": _SCORE,
}


class Divergence(Struct, frozen=True):
    """The values are means over the steps that showed it, and None where a run has no number there."""

    signal: str
    step: int
    value: float | None
    first_value: float | None


def margin_of(signal: str) -> Margin | None:
    """Return how far two runs' signal may differ, or None if it is not compared."""
    return _MARGINS.get(_family(signal))


def precedence(signal: str) -> int:
    return list(_MARGINS).index(_family(signal))


def _family(signal: str) -> str:
    return COMPONENT_PREFIX if signal.startswith(COMPONENT_PREFIX) else signal


def aligned(first: Line, other: Line) -> tuple[NDArray[np.int64], Values, Values]:
    """The steps of the one that logs less often, as far as both reach, and each one's mean since the step before."""
    if not len(first.steps) or not len(other.steps):
        return first.steps[:0], first.values[:0], other.values[:0]
    start, end = max(first.steps[0], other.steps[0]), min(first.steps[-1], other.steps[-1])
    grid = min((np.unique(line.steps[(line.steps >= start) & (line.steps <= end)]) for line in (first, other)), key=len)
    (first_counts, first_sums), (other_counts, other_sums) = (gathered(line, grid, start) for line in (first, other))
    both = (first_counts > 0) & (other_counts > 0)
    return grid[both], first_sums[both] / first_counts[both], other_sums[both] / other_counts[both]


def gathered(line: Line, grid: NDArray[np.int64], start: int) -> tuple[Values, Values]:
    """Return the count and the sum of a line's values up to each step of a grid, since the step before it."""
    places = np.searchsorted(grid, line.steps)
    inside = (line.steps >= start) & (places < len(grid))
    values = np.where(np.isfinite(line.values), np.clip(line.values, -LARGEST_VALUE, LARGEST_VALUE), math.nan)[inside]
    counts, sums = (np.bincount(places[inside], weights, len(grid)) for weights in (None, values))
    return counts.astype(np.float64), sums.astype(np.float64)


def find_divergence(
    signal: str, steps: NDArray[np.int64], first: Values, other: Values, margin: Margin
) -> Divergence | None:
    """Find where two runs part, in the steps and values that `aligned` gives."""
    finite = np.flatnonzero(np.isfinite(first) & np.isfinite(other))
    gaps = _gaps(steps[finite], _scaled(first[finite], margin), _scaled(other[finite], margin), margin)
    spans = [(finite[began], finite[shown]) for began, shown in gaps]
    if (broken := _first_break(first, other)) is not None:
        spans.append((broken, broken))
    if not spans:
        return None
    began, shown = min(spans, key=lambda span: span[1])
    since = slice(began, shown + 1 if began == shown else max(shown + 1, began + _SHOWN_STEPS))
    return Divergence(signal, int(steps[began]), _level(other[since]), _level(first[since]))


def _level(values: Values) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def _scaled(values: Values, margin: Margin) -> Values:
    return np.log(np.maximum(values, margin.floor)) if margin.kind == "ratio" else values


def _first_break(first: Values, other: Values) -> int | None:
    """Where only one has numbers, for some steps or to the end. Mixed precision skips a lone step by design."""
    differs = np.isfinite(first) != np.isfinite(other)
    if not differs.any():
        return None
    padded = np.append(differs, [True] * (_BROKEN_STEPS - 1))
    lasting = np.flatnonzero(np.convolve(padded, np.ones(_BROKEN_STEPS), "valid") == _BROKEN_STEPS)
    return int(lasting[0]) if len(lasting) else None


def _gaps(steps: NDArray[np.int64], first: Values, other: Values, margin: Margin) -> Iterator[tuple[int, int]]:
    """For each width of mean and each direction that shows a gap: where it began, and where it was beyond doubt."""
    if len(first) < FEWEST_STEPS:
        return
    least, width = _least_unit(first, other, margin), 1
    head_start_records = int(_HEAD_START_STEPS // np.median(np.diff(steps)))
    while width == 1 or len(first) >= width * _FEWEST_MEANS:
        first_means, other_means = _means(first, width), _means(other, width)
        unit = max(_JITTERS_IN_A_UNIT * _jitter(first_means, other_means), least)
        needed = max(_EVIDENCE_UNITS, 1.2 * math.log(len(first_means)))  # a longer run has more chances of a fluke
        for sign in (1, -1):
            lead = _lead(sign * other_means, sign * first_means, head_start_records // width)
            excess = np.clip(lead / unit, -_MOST_UNITS, _MOST_UNITS) - 1
            total = np.cumsum(np.append(0, excess))
            if len(proven := np.flatnonzero(total - np.minimum.accumulate(total) >= needed)):
                end = int(proven[0]) * width
                suspected = int(np.argmin(total[: proven[0]])) * width
                gap = _lead(sign * other, sign * first, head_start_records if width <= head_start_records else 0)
                yield _onset(gap[:end], suspected, unit), end - 1
        width *= _WIDENING


def _lead(upper: Values, lower: Values, slack: int) -> Values:
    """How far one is above the other, less what a head start explains: seeds take off a few steps apart."""
    if not slack:
        return upper - lower
    places = np.arange(len(upper))
    nearby = np.clip([places - slack, places + slack], 0, len(upper) - 1)
    upper_trend, lower_trend = (np.convolve(np.pad(one, 2, "edge"), np.ones(5) / 5, "valid") for one in (upper, lower))
    unexplained = np.maximum(upper - lower_trend[nearby].max(axis=0), upper_trend[nearby].min(axis=0) - lower)
    lead: Values = np.minimum(upper - lower, unexplained)
    return lead


def _onset(gap: Values, suspected: int, unit: float) -> int:
    """The split that best tells no gap from the gap that followed. One that keeps growing is taken at its start."""
    size = min(float(gap[suspected:].mean()), 2 * _MOST_UNITS * unit)
    return len(gap) - 1 - int(np.argmax(np.cumsum((gap - size / 2)[::-1])))


def _least_unit(first: Values, other: Values, margin: Margin) -> float:
    if margin.kind == "ratio":
        return math.log(margin.size)
    if margin.kind == "points":
        return margin.size
    # Of the run that moves less, or a blow-up would set its own bar. A flat pair still needs a gap worth naming.
    ranges = (float(np.ptp(_means(values, max(len(values) // 20, 1)))) for values in (first, other))
    level = min(float(np.median(np.abs(values))) for values in (first, other))
    return max(margin.size * min(ranges), 0.05 * min(level, 1.0), margin.floor)


def _means(values: Values, width: int) -> Values:
    means: Values = values[: len(values) // width * width].reshape(-1, width).mean(axis=1)
    return means


def _jitter(first: Values, other: Values) -> float:
    """Return two runs' joint noise. The wilder counts only so far, since its wildness may be the divergence."""
    calmer, wilder = sorted(map(_deviation, (first, other)))
    return math.hypot(calmer, min(wilder, 2 * calmer)) / math.sqrt(2)


def _deviation(values: Values) -> float:
    """Return the noise about the trend: from neighbours if it is plain, and from a running median if it wanders."""
    around = sliding_window_view(np.pad(values, _TREND_REACH, "reflect"), 2 * _TREND_REACH + 1)
    stride = len(values) // _TREND_SAMPLES + 1
    wander = float(np.quantile(np.abs(values[::stride] - np.median(around[::stride], axis=1)), 0.68))
    bends = np.abs(np.diff(values, 2)) / math.sqrt(6)
    if len(values) <= 2 * _TREND_REACH:  # the median spans the whole run, and takes all that it has learnt for noise
        wander = min(wander, _MOST_WANDER * float(np.median(bends)))
    return max(float(np.sqrt(np.mean(bends**2))), wander)


class Profile(Struct, frozen=True):
    """All of a run that a comparison reads."""

    name: str
    health: Health
    last_step: int | None
    lines: dict[str, Line]
    settings: dict[str, str]
    state: State
    failure: str | None  # the rule of a critical fault in the training itself, from which it has not recovered

    @classmethod
    def of(cls, past: RunHistory) -> "Profile":
        run, signals = past.run, past.facts.signals
        # A policy's loss is noise about zero by construction, and says nothing that its reward does not.
        is_rl = not _REWARDS.isdisjoint(signals) and "preference_margin" not in signals
        compared = [name for name in signals if margin_of(name) and not (is_rl and name == "loss")]
        lines = {name: past.line(name) for name in sorted(compared, key=precedence)}
        return cls(run.name, run.health, run.step, lines, past.facts.settings, run.state, failure_of(past))


class SettingChange(Struct, frozen=True):
    name: str
    value: str | None
    first_value: str | None


class Difference(Struct, frozen=True, kw_only=True):
    """One run against the first. The first, against itself, parts nowhere."""

    name: str
    health: Health
    parts_at_step: int | None = None
    signal: str | None = None
    finding: str
    partings: list[Divergence] = []  # every signal that parts, earliest first
    compared_signals: list[str] = []
    compared_to_step: int | None = None
    settings: list[SettingChange] | None = None  # None unless both runs log theirs
    settings_finding: str = ""


def compare(first: Profile, other: Profile) -> Difference:
    if other is first:
        return Difference(name=first.name, health=first.health, finding="The others are compared with this run.")
    partings, reach = [], {}
    for signal, line in first.lines.items():
        if signal in other.lines and (margin := margin_of(signal)):
            steps, first_values, values = aligned(line, other.lines[signal])
            if divergence := find_divergence(signal, steps, first_values, values, margin):
                partings.append(divergence)
            if divergence or len(steps) >= FEWEST_STEPS:
                reach[signal] = int(steps[-1])
    partings.sort(key=lambda divergence: divergence.step)
    to_step = max(reach.values(), default=None)
    changes = _changes(first.settings, other.settings) if first.settings and other.settings else None
    return Difference(
        name=other.name,
        health=other.health,
        parts_at_step=partings[0].step if partings else None,
        signal=partings[0].signal if partings else None,
        finding=_parted(first, partings) if partings else _not_parted(first, other, to_step),
        partings=partings,
        compared_signals=list(reach),
        compared_to_step=to_step,
        settings=changes,
        settings_finding=_settings_finding(first, other, changes),
    )


def _parted(first: Profile, partings: list[Divergence]) -> str:
    lead, *rest = partings
    value, first_value = _told_apart(lead.value, lead.first_value)
    also = f" Also in {listed([f'{one.signal} (step {one.step:,})' for one in rest])}." if rest else ""
    return f"Parts from {first.name} at step {lead.step:,}, in {lead.signal}: {value} against {first_value}.{also}"


def _told_apart(value: float | None, other: float | None) -> list[str]:
    is_close = value is not None and other is not None and number(value) == number(other)
    return ["no number" if one is None else f"{one:.6g}" if is_close else number(one) for one in (value, other)]


def _not_parted(first: Profile, other: Profile, to_step: int | None) -> str:
    if to_step is None:
        return f"Cannot be compared with {first.name}: no signal has {FEWEST_STEPS} steps in both."
    shorter = min(first, other, key=lambda run: run.last_step or 0)
    where = (
        f", where {shorter.name} ends" if first.last_step != other.last_step and shorter.last_step == to_step else ""
    )
    return f"Does not part from {first.name} beyond noise, up to step {to_step:,}{where}."


def _settings_finding(first: Profile, other: Profile, changes: list[SettingChange] | None) -> str:
    if changes is None:
        silent = [run.name for run in (first, other) if not run.settings]
        return "Neither run logs its settings." if len(silent) == 2 else f"{silent[0]} does not log its settings."
    if not changes:
        but = "" if first.settings == other.settings else ", but for those of the launch, such as its output folder"
        return f"The logged settings are the same{but}."
    return f"{counted(len(changes), 'logged setting')} {'differs' if len(changes) == 1 else 'differ'}."


def _changes(first: dict[str, str], other: dict[str, str]) -> list[SettingChange]:
    changes = (SettingChange(name, other.get(name), first.get(name)) for name in sorted(first | other))
    differing = [
        change for change in changes if change.value != change.first_value and not names_the_launch(change.name)
    ]
    # A name that only one has is more often another version of the trainer than a choice.
    return sorted(differing, key=lambda change: None in (change.value, change.first_value))

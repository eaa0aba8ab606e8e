"""Judges a sweep by its groups of seeds: the mean and spread of each, its band, and a winner beyond seed noise.

One measure decides: the final reward or, without rewards, the best validation. The leader must beat each other group
in Welch's test, at a level that is shared out among the groups, since any of them could have led by luck.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from rollwatch.processors.history.compare import Difference, Profile, compare, gathered
from rollwatch.processors.history.run_history import Line
from rollwatch.processors.history.seeds import Seeds, sort_into_groups
from rollwatch.processors.history.summary import best_of, final_values, score
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.wording import listed, number

BAND_POINTS = 500
_FALSE_WINNERS = 0.04  # we promise 0.05, also of seeds that are not normally distributed
_FEWEST_IN_A_PAIR = 6  # where a seed either takes off or does not, three against two part by luck one time in 16
_SAME_LENGTH = 0.9
_LOSS = "validation_loss"
_REWARDS, _VALIDATIONS = ("reward", "batch_reward"), ("validation", _LOSS)
_CUT_SHORT = ("crashed", "stopped")
_SETTINGS_IN_A_NAME = 3


class Spread(Struct, frozen=True):
    """One figure, over the counted runs of a group."""

    signal: str
    mean: float
    std: float | None  # between the runs, and so None for one run
    min: float
    max: float
    count: int
    text: str


class SeedGroup(Struct, frozen=True):
    """Runs that differ only in their seed."""

    name: str
    runs: list[str]
    grouped_by: str
    settings: dict[str, str | None]  # those in which the groups differ
    counted: list[str]
    left_out: dict[str, str]  # with the reason for each
    final_reward: Spread | None
    best_validation: Spread | None


class Sweep(Struct, frozen=True):
    groups: list[SeedGroup]
    best_group: int | None
    finding: str
    notes: list[str]  # what was done with failed runs, and with settings that always differ
    ignored_settings: list[str]


class Comparison(Sweep, frozen=True):
    runs: list[Difference]  # each against the first


class Band(Struct, frozen=True):
    """A signal's mean over some runs, between the lowest and the highest of them. None is a gap."""

    steps: list[int]
    mean: list[float | None]
    low: list[float | None]
    high: list[float | None]


class Result(NamedTuple):
    """What one run came to."""

    value: float
    variance: float = 0.0  # that its own jitter gives it, which is the least by which seeds can differ


class _Entry(Struct, frozen=True, eq=False):
    name: str
    counted: list[Profile]
    diverged: list[str]  # runs that were left out after their training had failed


def compare_runs(profiles: Sequence[Profile]) -> Comparison:
    """Hold each run against the first, and the groups of seeds against each other."""
    return Comparison(**asdict(judge_sweep(profiles)), runs=[compare(profiles[0], one) for one in profiles])


def judge_sweep(profiles: Sequence[Profile]) -> Sweep:
    by_name = {one.name: one for one in profiles}
    sorted_runs, ignored = sort_into_groups({one.name: one.settings for one in profiles})
    reward, validation = (_commonest(signals, profiles) for signals in (_REWARDS, _VALIDATIONS))
    measure, furthest = reward or validation, max(one.last_step or 0 for one in profiles)
    groups, entries, notes = [], [], list[str]()
    for name, seeds in zip(_names(sorted_runs), sorted_runs, strict=True):
        runs = [by_name[run] for run in seeds.seeds]
        left_out = _left_out(runs, seeds, measure, furthest)
        counted = [one for one in runs if one.name not in left_out]
        figures = _spread(counted, reward), _spread(counted, validation)
        counted_names = [one.name for one in counted]
        groups.append(
            SeedGroup(name, [*seeds.seeds], seeds.grouped_by, seeds.settings, counted_names, left_out, *figures)
        )
        entries.append(_Entry(name, counted, [one.name for one in runs if one.name in left_out and one.failure]))
        notes += (f"{run} is left out, because it {why}." for run, why in left_out.items())
        notes += (f"{one.name} {how}, and counts as it ended." for one in counted if (how := _mishap(one)))
    if ignored:
        notes.append(f"Settings that differ from launch to launch are left out: {listed(ignored, 6)}.")
    if by_name_alone := [one.name for one in groups if one.grouped_by == "name" and len(one.runs) > 1]:
        notes.append(f"Runs that log no settings are grouped by their names, in {listed(by_name_alone)}.")
    best, finding = _winner(entries, measure, validation if reward else None)
    return Sweep(groups, best, finding, notes, ignored)


def bands_of(runs: Sequence[Profile]) -> dict[str, Band]:
    """Return a band for each signal that all these runs have, over the steps that all of them reach."""
    bands = {}
    for signal in runs[0].lines if runs else ():
        lines = [one.lines[signal] for one in runs if signal in one.lines and len(one.lines[signal].steps)]
        if len(lines) == len(runs) and (band := _band(lines)).steps:
            bands[signal] = band
    return bands


def _band(lines: list[Line]) -> Band:
    start, end = max(line.steps[0] for line in lines), min(line.steps[-1] for line in lines)
    grid = min((np.unique(line.steps[(line.steps >= start) & (line.steps <= end)]) for line in lines), key=len)
    grid = grid[:: -max(math.ceil(len(grid) / BAND_POINTS), 1)][::-1]
    counts, sums = np.array([gathered(line, grid, start) for line in lines]).swapaxes(0, 1)
    in_all = counts.all(axis=0)
    means = sums[:, in_all] / counts[:, in_all]
    edges = (edge(means, axis=0).tolist() for edge in (np.mean, np.min, np.max))
    return Band(grid[in_all].tolist(), *([None if math.isnan(one) else one for one in edge] for edge in edges))


def _commonest(signals: tuple[str, ...], runs: Sequence[Profile]) -> str | None:
    counts = {signal: sum(signal in one.lines for one in runs) for signal in signals}
    return max(signals, key=counts.__getitem__) if any(counts.values()) else None


def _names(groups: list[Seeds]) -> list[str]:
    """Name each group by its runs' names, or else by its settings, or else by its first run."""

    def options(group: Seeds) -> list[str]:
        shown = list(group.settings.items())[:_SETTINGS_IN_A_NAME]
        settings = ", ".join(f"{name.rpartition('.')[2]}={value}" for name, value in shown)
        first, *others = group.seeds
        return [*filter(None, (group.stem, settings)), f"{first} and its seeds" if others else first]

    every = list(map(options, groups))
    return [next((one for one in its if sum(one in any_ for any_ in every) == 1), its[-1]) for its in every]


def _left_out(runs: list[Profile], seeds: Seeds, measure: str | None, furthest: int) -> dict[str, str]:
    """Say why each run that does not count is left out. One that collapsed and ran on is a result like any other."""
    usual = median_high([one.last_step for one in runs if one.last_step and one.state not in _CUT_SHORT] or [furthest])
    reasons, taken = {}, dict[tuple[str, ...], str]()
    for run in sorted(runs, key=lambda one: -(one.last_step or 0)):
        seed, step, mishap = seeds.seeds[run.name], run.last_step or 0, _mishap(run)
        if step < _SAME_LENGTH * usual and (run.state != "finished" or run.failure):
            reasons[run.name] = f"{f'{mishap} and ' if mishap else ''}got only to step {step:,} of {usual:,}"
        elif measure and _result(run, measure) is None:
            reasons[run.name] = f"{f'{mishap} and ' if mishap else ''}has no {_title(measure)}"
        elif seed and taken.setdefault(seed, run.name) != run.name:
            reasons[run.name] = f"has the same seed as {taken[seed]}"
    return {one.name: reasons[one.name] for one in runs if one.name in reasons}


def _mishap(run: Profile) -> str | None:
    if run.failure:
        return f"failed with {run.failure}"
    return {"crashed": "crashed", "stopped": "was stopped"}.get(run.state)


def _title(signal: str) -> str:
    return "final reward" if signal in _REWARDS else f"best {signal.replace('_', ' ')}"


def _result(run: Profile, signal: str, to_step: float = math.inf) -> Result | None:
    if (line := run.lines.get(signal)) is None:
        return None
    kept = line.steps <= to_step
    values = np.where(np.isfinite(line.values), line.values.clip(-LARGEST_VALUE, LARGEST_VALUE), math.nan)
    line = Line(line.steps[kept], values[kept])
    if signal in _VALIDATIONS:
        best, _ = best_of(line, is_a_loss=signal == _LOSS)
        return None if best is None else Result(best)
    if not len(last := final_values(line)):
        return None
    # Neighbours give the jitter without the trend.
    return Result(float(last.mean()), float(np.mean(np.diff(last) ** 2)) / 2 / len(last) if len(last) > 1 else 0.0)


def _results(runs: list[Profile], signal: str, to_step: float = math.inf) -> list[Result]:
    return [result for run in runs if (result := _result(run, signal, to_step))]


def _spread(runs: list[Profile], signal: str | None, to_step: float = math.inf) -> Spread | None:
    if signal is None or not (values := [one.value for one in _results(runs, signal, to_step)]):
        return None
    mean, std = fmean(values), float(np.std(values, ddof=1)) if len(values) > 1 else None
    text = score(mean) if std is None else f"{score(mean)} ± {number(float(f'{std:.2g}'))}"
    return Spread(signal, mean, std, min(values), max(values), len(values), text)


def _winner(entries: list[_Entry], measure: str | None, check: str | None) -> tuple[int | None, str]:
    """Return the place of the group that wins, if one does, and the finding in words."""
    if len(entries) == 1:
        return None, "These runs differ only in their seed, so there is no other group to beat."
    if measure is None:
        return None, "No winner: these runs log neither a reward nor a validation."
    runs = [run for one in entries if len(one.counted) > 1 for run in one.counted]
    # A run that may yet go on is held against the others as they were at its step.
    to_step = min((one.last_step or 0 for one in runs if one.state != "finished"), default=math.inf)
    at = f" up to step {to_step:,}" if any((one.last_step or 0) > to_step for one in runs) else ""
    spreads = {one: spread for one in entries if (spread := _spread(one.counted, measure, to_step))}
    in_order = sorted(spreads, key=lambda one: spreads[one].mean, reverse=measure != _LOSS)
    if len(ranked := [one for one in in_order if spreads[one].count > 1]) < 2:
        return None, "No winner: to measure seed noise, two groups each need two runs that count."

    def beats(one: _Entry, other: _Entry, signal: str) -> bool:
        ours, theirs = (_results(entry.counted, signal, to_step) for entry in (one, other))
        higher, lower = (theirs, ours) if signal == _LOSS else (ours, theirs)
        return is_beyond_noise(higher, lower, groups=len(ranked))

    leader, *rivals = ranked
    unbeaten = next((one for one in rivals if not beats(leader, one, measure)), None)
    rival = unbeaten or rivals[0]
    figures = f"a {_title(measure)}{at} of {spreads[leader].text} against {spreads[rival].text} for {rival.name}"
    if (pair := spreads[leader].count + spreads[rival].count) < _FEWEST_IN_A_PAIR:
        doubt = f"but {pair} runs are too few to tell that from seed noise, which takes {_FEWEST_IN_A_PAIR}"
    elif unbeaten:
        doubt = "which is not beyond seed noise"
    elif leader.diverged:
        doubt = f"but that leaves out {listed(leader.diverged)}, whose training failed"
    elif check and (better := [one.name for one in rivals if beats(one, leader, check)]):
        doubt = f"but its {_title(check)} is worse than that of {listed(better)}, beyond seed noise"
    elif leader is not in_order[0]:
        doubt = f"but {in_order[0].name} did better in the one run that counts"
    else:
        unranked = [one.name for one in entries if one not in ranked]
        rest = f" Too few runs count to rank {listed(unranked)}." if unranked else ""
        return entries.index(leader), f"{leader.name} is best, beyond seed noise, with {figures}.{rest}"
    return None, f"No winner: {leader.name} has {figures}, {doubt}."


def is_beyond_noise(higher: Sequence[Result], lower: Sequence[Result], *, groups: int) -> bool:
    """Whether one group's mean is above another's by more than luck gives the leader among so many groups."""
    if min(len(higher), len(lower)) < 2 or len(higher) + len(lower) < _FEWEST_IN_A_PAIR:
        return False
    gap = fmean(one.value for one in higher) - fmean(one.value for one in lower)
    sizes, variances = (len(higher), len(lower)), (_variance(higher), _variance(lower))
    errors = [variance / size for variance, size in zip(variances, sizes, strict=True)]
    rounding = 1e-9 * max(abs(one.value) for one in (*higher, *lower))
    if gap <= rounding or not sum(errors):
        return gap > rounding
    shares = [error / sum(errors) for error in errors]
    freedom = 1 / (shares[0] ** 2 / (len(higher) - 1) + shares[1] ** 2 / (len(lower) - 1))
    # A small group's seeds often agree by luck, which Welch's error alone takes at face value.
    pooled_error = fmean(variances, [size - 1 for size in sizes]) * sum(1 / size for size in sizes)
    return student_tail(gap / math.sqrt(max(sum(errors), pooled_error)), freedom) < _FALSE_WINNERS / groups


def _variance(results: Sequence[Result]) -> float:
    values, jitters = zip(*results, strict=True)
    return max(float(np.var(values, ddof=1)), fmean(jitters))


def student_tail(t: float, freedom: float) -> float:
    """Return the chance that Student's t is above this."""
    # Over this angle, the density is a power of the cosine.
    start, slices = math.atan(t / math.sqrt(freedom)), 256
    width = (math.pi / 2 - start) / slices
    area = float(np.sum(np.cos(start + width * (np.arange(slices) + 0.5)) ** (freedom - 1))) * width
    return area * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)

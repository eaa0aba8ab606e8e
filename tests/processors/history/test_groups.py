import math

import numpy as np
import pytest

from benchmarks.equal_groups import SEED_NOISE, SEEDS, share_with_a_winner
from rollwatch.processors.history.compare import Profile
from rollwatch.processors.history.groups import BAND_POINTS, bands_of, judge_sweep, student_tail
from rollwatch.processors.history.run_history import Line
from rollwatch.processors.history.seeds import sort_into_groups
from tests.support.histories import named
from tests.support.logs import FINISHED, TRACEBACK, collapsed, trl


def run(name, level, steps=100, state="finished", failure=None, signal="reward", **others):
    at = np.arange(1, steps + 1)
    values = {signal: level} | others
    lines = {key: Line(at, value(at) if callable(value) else np.full(steps, value)) for key, value in values.items()}
    return Profile(name, "ok", steps, lines, {}, state, failure)


def seeds(name, *levels, **options):
    return [run(f"{name}-seed{seed}", level, **options) for seed, level in enumerate(levels)]


def groups_of(runs):
    return [" ".join(group.seeds) for group in sort_into_groups(runs)[0]]


@pytest.mark.parametrize(
    "groups",
    [
        ["lr1e-5-seed1 lr1e-5-seed2", "lr1e-6-seed1 lr1e-6-seed2"],
        ["seed_42/a seed_7/a", "seed_42/b"],
        ["a_s0_kl a_s1_kl", "as0", "as1"],
        ["a/seed=1/train a/seed=2/train", "b/seed=1/train"],
        ["a-seed1-20260301_101500 a-seed2-20260302_090000"],
        ["fast-1 fast-2 fast-3", "slow-1 slow-2 slow-3"],
        ["a-lr1e-5", "a-lr1e-6", "b-lr1e-5", "b-lr1e-6"],
        ["a-epochs-1", "a-epochs-2", "b-epochs-1", "b-epochs-2"],
        ["a-8", "a-16", "b-8", "b-16"],
        ["slurm-101", "slurm-102", "bs8", "bs16", "steps100", "steps200"],
    ],
    ids=lambda groups: groups[0],
)
def test_runs_without_settings_are_grouped_by_their_names(groups):
    assert groups_of({name: {} for group in groups for name in group.split()}) == groups


def swept(**columns):
    names = columns.pop("names", "a b c d").split()
    return {name: {key: str(values[n]) for key, values in columns.items()} for n, name in enumerate(names)}


@pytest.mark.parametrize(
    ("runs", "groups"),
    [
        (swept(lr=[1, 1, 2, 2], seed=[1, 2, 3, 4], output_dir="wxyz", master_port=[5, 6, 7, 8]), ["a b", "c d"]),
        (swept(lr=[1, 1, 2, 2], seed=[1, 2, 1, 2], never_heard_of=[5, 6, 7, 8]), ["a b", "c d"]),
        (swept(seed=[1, 2, 3, 4], tag=["x1", "x2", "x3", "x4"]), ["a b c d"]),
        (swept(seed=[1, 2, 3, 4], train_file=["d-seed1", "d-seed2", "d-seed3", "d-seed4"]), ["a b c d"]),
        (swept(seed=[1, 2, 3, 4], beta=[0.1, 0.2, 0.3, 0.4]), ["a", "b", "c", "d"]),
        (swept(seed=[1, 2, 3, 4], model=["q1", "q3", "q7", "q14"]), ["a", "b", "c", "d"]),
        (swept(seed=[1, 1, 1, 1], tag=["x1", "x2", "x3", "x4"]), ["a", "b", "c", "d"]),
        (swept(seed=[1, 1, 1, 1], output_dir="wxyz"), ["a", "b", "c", "d"]),
        (swept(names="old-s1 old-s2 new-s1 new-s2", seed=[1, 2, 1, 2]), ["old-s1 old-s2", "new-s1 new-s2"]),
        (swept(names="x-s1 x-s2 x-s3 x-s4", seed=[1, 2, 3, 4], lr=[1, 1, 2, 2]), ["x-s1 x-s2", "x-s3 x-s4"]),
        (swept(names="x-s1 x-s2", seed=[42, 42]) | {"x-s3": {}, "y": {}}, ["x-s1 x-s2 x-s3", "y"]),
    ],
)
def test_settings_group_runs_and_only_the_launchs_own_are_left_out(runs, groups):
    assert groups_of(runs) == groups


@pytest.mark.parametrize("kind", SEEDS)
def test_equal_groups_get_a_winner_at_most_one_time_in_twenty(kind):
    assert share_with_a_winner(kind, (3, 3), 1000) <= 0.05


def test_many_equal_groups_get_no_more_winners_and_a_better_group_is_found():
    assert share_with_a_winner("normal", (3, 3, 3, 3), 400) <= 0.05
    assert share_with_a_winner("normal", (3, 3), 200, lead=6 * SEED_NOISE) > 0.9


@pytest.mark.parametrize(("t", "freedom", "tail"), [(12.706, 1, 0.025), (2.776, 4, 0.025), (2.457, 30, 0.01)])
def test_students_tail_is_that_of_the_tables(t, freedom, tail):
    assert student_tail(t, freedom) == pytest.approx(tail, rel=2e-3)


def test_a_group_has_the_mean_and_spread_of_its_runs():
    sweep = judge_sweep(seeds("slow", 0.3, 0.4, 0.5, validation=0.2) + seeds("fast", 0.89, 0.9, 0.91, validation=0.6))
    reward = sweep.groups[0].final_reward
    assert (reward.mean, reward.std, reward.min, reward.max) == pytest.approx((0.4, 0.1, 0.3, 0.5))
    assert (sweep.groups[1].best_validation.mean, sweep.best_group) == (pytest.approx(0.6), 1)
    assert sweep.finding == (
        "fast is best, beyond seed noise, with a final reward of 0.900 ± 0.01 against 0.400 ± 0.1 for slow."
    )


LOW, HIGH = seeds("low", 0.3, 0.31, 0.32), seeds("high", 0.8, 0.81, 0.82)


@pytest.mark.parametrize(
    ("runs", "why"),
    [
        (LOW + seeds("high", 0.3, 0.5, 0.7), "not beyond seed noise"),
        (LOW + HIGH + seeds("near", 0.79, 0.8, 0.82), "for near, which is not beyond"),
        (LOW + seeds("same", 0.3, 0.31, 0.32), "not beyond seed noise"),
        (LOW[:2] + HIGH, "5 runs are too few"),
        (seeds("low", 0.2, 0.3, 0.4, 0.5) + seeds("lucky", 0.62, 0.62), "not beyond seed noise"),
        (LOW + HIGH[:1], "two groups each need two runs"),
        (LOW + HIGH + [run("lone", 0.9)], "lone did better"),
        (LOW + HIGH + [run("high-seed9", 0.0, 30, "crashed", "non_finite")], "high-seed9, whose training failed"),
        (seeds("low", 0.3, 0.31, 0.32, validation=0.7) + seeds("hack", 0.8, 0.81, 0.82, validation=0.1), "is worse"),
        (LOW, "no other group"),
    ],
)
def test_no_winner_is_named_in_doubt_and_the_finding_says_why(runs, why):
    sweep = judge_sweep(runs)
    assert sweep.best_group is None
    assert why in sweep.finding


def test_a_group_that_is_merely_further_on_does_not_win():
    def rising(seed):
        return lambda steps: steps / 1000 + seed / 1000

    curves = [rising(seed) for seed in range(3)]
    sweep = judge_sweep(seeds("first", *curves, steps=900) + seeds("later", *curves, steps=300, state="running"))
    assert sweep.best_group is None
    assert "up to step 300" in sweep.finding


def test_without_rewards_the_lowest_validation_loss_wins():
    runs = seeds("a", 1.5, 1.51, 1.52, signal="validation_loss") + seeds("b", 1.1, 1.11, 1.12, signal="validation_loss")
    assert judge_sweep(runs).best_group == 1


def test_what_was_done_with_each_failed_run_is_said():
    logs = {
        "a-seed1": trl(1, 80) + FINISHED,
        "a-seed2": trl(1, 40) + collapsed(41, 80) + FINISHED,
        "a-seed3": trl(1, 30) + TRACEBACK,
        "a-seed4": trl(1, 70) + trl(71, 80, reward=math.nan) + FINISHED,
        "a_seed1": trl(1, 79),
    }
    sweep = judge_sweep([Profile.of(named(name, text)) for name, text in logs.items()])
    assert sweep.groups[0].counted == ["a-seed1", "a-seed2"]
    assert sweep.notes[:4] == [
        "a-seed3 is left out, because it crashed and got only to step 30 of 80.",
        "a-seed4 is left out, because it failed with reward_missing and has no final reward.",
        "a_seed1 is left out, because it has the same seed as a-seed1.",
        "a-seed2 failed with eos_collapse, and counts as it ended.",
    ]


def test_a_band_lies_between_the_runs_as_far_as_all_reach():
    broken = run("c", lambda steps: np.where(steps == 3, math.nan, 0.6), 4)
    band = bands_of([run("a", 0.1, 5, kl=0.1), run("b", 0.2, 6), broken])
    assert list(band) == ["reward"]
    assert (band["reward"].steps, band["reward"].low) == ([1, 2, 3, 4], [0.1, 0.1, None, 0.1])
    assert (band["reward"].mean[0], band["reward"].high[0]) == pytest.approx((0.3, 0.6))
    long = bands_of(seeds("a", 0.1, 0.2, steps=12_345))["reward"]
    assert (len(long.steps) <= BAND_POINTS, long.steps[-1]) == (True, 12_345)

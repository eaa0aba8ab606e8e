"""Simulated pairs of runs: equal ones must not part, and the others must part where they were made to."""

import math

import numpy as np
import pytest

from rollwatch.processors.history.compare import aligned, find_divergence, margin_of
from rollwatch.processors.history.run_history import Line

PAIRS = 40


def divergence(first, other, signal="reward", every=1):
    steps = np.arange(1, len(first) + 1)
    lines = Line(steps, first), Line(np.arange(1, len(other) + 1) * every, other)
    return find_divergence(signal, *aligned(*lines), margin_of(signal))


def wandering(random, count, memory):
    noise = random.normal(size=count)
    for place in range(1, count):
        noise[place] = memory * noise[place - 1] + math.sqrt(1 - memory**2) * noise[place]
    return noise


def taking_off(random, count):
    return 0.2 + 0.7 / (1 + np.exp((random.uniform(28, 32) - np.arange(count)) / 4)) + random.normal(0, 0.04, count)


RECIPES = {
    "flat": ("reward", lambda random, count: random.normal(0.5, 0.1, count)),
    "offset": ("reward", lambda random, count: random.normal(100.35, 0.05, count)),
    "rising": ("reward", lambda random, count: np.linspace(0.2, 0.8, count) + 0.08 * wandering(random, count, 0.5)),
    "wandering": ("reward", lambda random, count: 0.5 + 0.05 * wandering(random, count, 0.6)),
    "taking off": ("reward", taking_off),
    "sparse": ("reward", lambda random, count: random.binomial(8, 0.02, count) / 8),
    "spiky": ("grad_norm", lambda random, count: np.exp(0.3 * random.standard_t(2, count).clip(-30, 30))),
    "shares": ("tied", lambda random, count: random.binomial(4, 0.3, count) / 4),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_seeds_of_one_recipe_do_not_part(recipe):
    (signal, make), random = RECIPES[recipe], np.random.default_rng(0)
    found = [divergence(make(random, n), make(random, n), signal) for n in (30, 150, 1500) for _ in range(PAIRS)]
    assert [one for one in found if one] == []


@pytest.mark.parametrize(("deviations", "within_steps"), [(3, 10), (6, 1), (1000, 0)])
@pytest.mark.parametrize("first_falls", [False, True])
def test_a_fall_is_placed_at_its_step_whichever_run_has_it(deviations, within_steps, first_falls):
    random = np.random.default_rng(1)
    for _ in range(PAIRS):
        steady, falling = random.normal(0.5, 0.05, (2, 150))
        falling[59:] -= 0.05 * deviations
        found = divergence(falling, steady) if first_falls else divergence(steady, falling)
        assert abs(found.step - 60) <= within_steps
        assert (found.value > found.first_value) == first_falls


def test_a_gap_smaller_than_the_noise_of_one_step_shows_in_a_long_run():
    steady, other = np.random.default_rng(2).normal(0.5, 0.15, (2, 6000))
    other[3000:] += 0.1
    assert abs(divergence(steady, other).step - 3000) < 100


def test_a_short_collapse_in_a_long_run_parts_and_a_lone_spike_does_not():
    steady, other = np.random.default_rng(3).normal(0.8, 0.05, (2, 10_000))
    other[2000] = -50
    assert divergence(steady, other) is None
    other[7000:7010] = 0
    assert divergence(steady, other).step == 7001


def test_nan_parts_when_it_lasts_or_ends_the_run():
    steady = np.full(60, 0.5)
    for places, step in ([20], None), ([20, 21, 22], 21), ([59], 60):
        other = steady.copy()
        other[places] = math.nan
        found = divergence(steady, other, "grad_norm")
        assert (found and (found.step, found.value)) == (step and (step, None))


def test_runs_that_log_at_different_paces_are_compared_by_step():
    rising = np.linspace(0, 1, 400) + np.random.default_rng(4).normal(0, 0.02, 400)
    means = rising.reshape(-1, 5).mean(axis=1)
    assert divergence(rising, means, every=5) is None
    means[40:] = 0
    assert divergence(rising, means, every=5).step == 205


@pytest.mark.parametrize("every", [5, 50, 1000])
def test_the_allowed_lead_is_counted_in_steps(every):
    random, steps = np.random.default_rng(5), np.arange(1, 11) * every
    stuck = random.normal(0.11, 0.01, 10)
    learnt = np.append(stuck[:4], random.normal(0.9, 0.01, 6))
    assert find_divergence("reward", steps, stuck, learnt, margin_of("reward")).step == 5 * every
    # The same rise, and four records later.
    later = np.append(random.normal(0.11, 0.01, 8), random.normal(0.9, 0.01, 2))
    found = find_divergence("reward", steps * 10, later, learnt, margin_of("reward"))
    assert (found.step, found.value > found.first_value) == (50 * every, True)


def test_extreme_and_constant_values_raise_no_warning():
    with np.errstate(all="raise", under="ignore"):
        assert divergence(np.zeros(50), np.zeros(50)) is None
        assert divergence(np.zeros(50), np.append(np.zeros(25), np.full(25, 1.7e308))).step == 26

"""The change test and the rules built on it, with the properties that every verdict must have."""

import math
import random

import msgspec
import pytest

from rollwatch.processors.events import Amendment, Record, Restarted, Validation
from rollwatch.processors.learning import judge_learning
from rollwatch.processors.rules import configure
from rollwatch.processors.run import Run
from rollwatch.processors.signals import RECORD_SIGNALS, VALIDATION_SIGNALS
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import find_change
from tests.support.logs import alerts, trl


def records(every=1, first=1, **curves):
    rows = (dict(zip(curves, values, strict=True)) for values in zip(*curves.values(), strict=True))
    return [Record(number * every, False, signals, {}) for number, signals in enumerate(rows, first)]


def played(events):
    run = Run(RunState(), configure({}), keeps_history=False)
    run.apply(events)
    return run.state


def alarms(events):
    return [alert for alert in played(events).alert_log.alerts if alert.severity != "info"]


def curve(*corners, noise=0.02, seed=0):
    """From the first level, in straight lines: each later corner is (records, level)."""
    level, values = corners[0], []
    for count, target in corners[1:]:
        values += [level + (target - level) * (place + 1) / count for place in range(count)]
        level = target
    gauss = random.Random(seed).gauss
    return [value + gauss(0, noise) for value in values]


def fall(seed):
    pick = random.Random(seed)
    corners = (pick.randint(20, 150), 0.9), (pick.choice([1, 30, 200]), pick.uniform(0, 0.5))
    return curve(0.2, *corners, (40, corners[1][1]), noise=pick.uniform(0.01, 0.06), seed=seed)


FAULTS = {
    "slide": (records(reward=curve(0.2, (100, 0.9), (300, 0.51))), "reward_collapse", "warning", (190, 260)),
    "slide under the noise": (records(reward=curve(0, (2000, 1), (6000, 0.3), noise=1)), "reward_collapse", "warning", (3000, 8000)),
    "drop": (records(reward=curve(0.2, (60, 0.9), (1, 0.2), (9, 0.2))), "reward_collapse", "critical", (63, 63)),
    "drop, every tenth step": (records(10, reward=curve(0.9, (12, 0.9)) + [0.0] * 7), "reward_collapse", "critical", (14, 14)),
    "loss diverges": (records(loss=curve(8, (40, 6.5), (3, 19), (40, 19))), "loss_divergence", "critical", (42, 46)),
    "loss drops to 0": (records(loss=curve(2, (20, 1)) + [0.0] * 9), "loss_zero", "critical", (23, 23)),
    "loss always 0": (records(loss=[0.0004] + [0.0] * 49), "loss_zero", "critical", (9, 9)),
    "chosen plunges": (records(chosen_reward=curve(0, (20, 0), (60, -34))), "likelihood_collapse", "critical", (38, 44)),
    "critic diverges": (records(value_loss=curve(1, (30, 0.5), (5, 40), (5, 40))), "value_divergence", "warning", (31, 36)),
    "KL overflows": (records(kl=[math.nan, 0.0] * 9, loss=[400.0] * 18), "kl_blowup", "warning", (5, 5)),
    "tools dropped": (records(tool_calls=curve(4.6, (12, 4.6), (20, 2.1)) + [2.0] * 9), "tool_use_collapse", "warning", (28, 36)),
    "host leak": (records(host_memory=curve(300, (100, 900), noise=3)), "host_memory_growth", "warning", (38, 50)),
    "GPU leak": (records(gpu_memory=curve(40, (100, 78), noise=0.3)), "gpu_memory_growth", "warning", (42, 55)),
    "starving": (records(sampling_rounds=curve(2, (30, 2), (40, 9), noise=0.3)), "sampling_starvation", "warning", (45, 56)),
    "slowing": (records(step_seconds=curve(60, (20, 60), (60, 300), noise=3)), "slowdown", "warning", (40, 50)),
    "tied all along": (records(reward=[1.0] * 90, tied=[1.0] * 90), "no_signal", "critical", (16, 16)),
    "format credit": (records(10, reward=[0.04, 0.05, 0.06] + [0.07] * 30, tied=[0.5] * 3 + [1.0, 1.0, 0.95] * 10), "no_signal", "warning", (16, 22)),
}  # fmt: skip

LOOK_ALIKES = {
    "two outliers": records(reward=[*curve(-1, (60, -1), noise=0.8), -9.0, -9.0, *curve(-1, (30, -1), noise=0.8)]),
    "one prompt a step": records(reward=[float(random.Random(n).random() < 0.9) for n in range(2000)]),
    "one empty answer": records(length=[1.0 if n == 50 else 100.0 + n * 37 % 200 for n in range(90)]),
    "minor component's dip": records(
        reward=curve(1, (80, 3), noise=0.1), **{"reward/format": [0.1] * 60 + [0.02] * 3 + [0.1] * 17}
    ),
    "DPO drifts below 0": records(chosen_reward=curve(0, (100, -1.5))),
    "memory jumps once": records(host_memory=curve(100, (10, 100), (1, 300), (90, 300), noise=1)),
    "longer answers take longer": records(step_seconds=curve(60, (90, 300)), length=curve(200, (90, 1000))),
    "distillation": records(reward=[0.0] * 90, tied=[1.0] * 90, distillation_loss=curve(2, (90, 1))),
    "memorised": records(loss=[round(2 * 0.7**n, 4) for n in range(60)]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_in_time(name):
    events, rule, severity, (earliest, latest) = FAULTS[name]
    alert = next(alert for alert in alarms(events) if alert.rule == rule)
    assert alert.severity == severity
    assert earliest <= alert.record <= latest


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_quiet(name):
    assert alarms(LOOK_ALIKES[name]) == []


@pytest.mark.parametrize("seed", range(15))
def test_a_verdict_on_a_fall_does_not_change_with_scale_or_offset(seed):
    def verdict(scale, offset):
        found = alarms(records(reward=[scale * value + offset for value in fall(seed)]))
        return [(alert.rule, alert.severity, alert.record, alert.onset_step) for alert in found]

    assert verdict(1, 0)
    assert verdict(1, 0) == verdict(1, 50) == verdict(100, -300) == verdict(1e-4, 0)


@pytest.mark.parametrize("seed", range(15))
def test_an_alert_is_the_same_on_the_log_cut_just_after_it(seed):
    events = records(reward=fall(seed))
    whole = alarms(events)[0]
    (cut,) = alarms(events[: whole.record])
    assert (cut.rule, cut.record, cut.onset_step, cut.baseline) == (
        whole.rule,
        whole.record,
        whole.onset_step,
        whole.baseline,
    )
    assert alarms(events[: whole.record - 1]) == []


@pytest.mark.parametrize("seed", range(60))
def test_no_value_makes_a_rule_raise(seed):
    pick = random.Random(seed)
    odd = [0.0, 1.0, -1.0, 0.5, 3.0, 1e-320, 1e-9, 1e6, 9e99, -9e99, 1e308, math.inf, math.nan, None]
    names = pick.sample([*RECORD_SIGNALS, "reward/a", "all_tied"], pick.choice([1, 3, 12])) + pick.choice(
        [["loss"], ["reward"]]
    )
    held, events, step = {}, [], 0
    for _ in range(260):
        step += pick.choice([1, 1, 10])
        held |= {name: pick.choice(odd) for name in (*names, *VALIDATION_SIGNALS) if pick.random() < 0.12}
        events.append(Record(step, False, {name: held[name] for name in names if name in held}, {}))
        if pick.random() < 0.1:
            events.append(Amendment(step, 0, {pick.choice(names): pick.choice(odd)}, {}, (pick.choice(names),)))
        if pick.random() < 0.2:
            events.append(Validation(step, {name: held.get(name) for name in VALIDATION_SIGNALS}, {}))
        if pick.random() < 0.005:
            events.append(Restarted())
    state = played(events)
    assert state.life.records == 260
    assert judge_learning(state).text.endswith(".")


def test_a_corrected_value_leaves_no_trace_in_the_trend():
    plain = records(reward=curve(0.2, (300, 0.9)))
    amended = [
        event
        for one in plain
        for event in (msgspec.structs.replace(one, signals={"reward": 50.0}), Amendment(one.step, 0, one.signals, {}))
    ]
    assert played(amended).signals["reward"].trend == played(plain).signals["reward"].trend


def test_the_numbers_and_the_onset_follow_the_curve():
    (alert,) = alarms(
        records(reward=curve(0.2, (40, 0.9), (40, 0.9), (1, 0.3), (30, 0.3), (1, 0), (30, 0), noise=1e-5))
    )
    assert (alert.onset_step, alert.text[:24]) == (81, "Reward fell from 0.9 to ")
    assert abs(float(alert.text[24:])) < 0.01


@pytest.mark.parametrize(("level", "ending"), [(0.6, None), (0.87, "recovered")])
def test_recovered_means_back_near_the_old_level(level, ending):
    (alert,) = alarms(records(reward=curve(0.2, (40, 0.9), (20, 0.9), (1, 0.2), (9, 0.2), (1, level), (400, level))))
    assert alert.ending == ending


@pytest.mark.parametrize(("first", "level", "rules"), [(61, 0.3, ["resume_regression"]), (61, 0.7, []), (1, 0.3, [])])
def test_a_resume_must_come_back_near_its_checkpoint(first, level, rules):
    before, after = records(reward=curve(0.3, (64, 0.72))), records(first=first, reward=curve(level, (20, level)))
    assert [alert.rule for alert in alarms([*before, Restarted(), *after])] == rules


@pytest.mark.parametrize(
    ("signals", "trend", "since"),
    [
        ({"reward": curve(0.2, (100, 0.8))}, "improving", (1, 1)),
        ({"reward": curve(0.2, (50, 0.8), (450, 0.8))}, "plateaued", (35, 70)),
        ({"reward": curve(0.5, (100, 0.5))}, "flat", (1, 1)),
        ({"reward": curve(0.2, (60, 0.8), (60, 0.5))}, "declining", (55, 80)),
        ({"loss": curve(3, (100, 1))}, "improving", (1, 1)),
    ],
)
def test_a_run_says_whether_it_is_learning(signals, trend, since):
    learning = judge_learning(played(records(**signals)))
    assert learning.trend == trend
    assert since[0] <= learning.since_step <= since[1]


@pytest.mark.parametrize("signal", ["reward", "loss"])
@pytest.mark.parametrize("level", [0.1, 0.35, 0.7, 2.3, 100.7])
@pytest.mark.parametrize("count", [30, 130, 500])
def test_rounding_in_the_means_of_a_constant_signal_is_no_change(signal, level, count):
    state = played(records(**{signal: [level] * count}))
    assert (state.alert_log.alerts, judge_learning(state).trend) == ([], "flat")


def reward_after(values):
    return played(records(reward=values)).signals["reward"]


def test_the_best_level_is_discounted_for_luck():
    """The best stretch of a flat run lies above its true level, so to come back from there is no fall."""
    flat = curve(0.5, (2000, 0.5), noise=0.1)
    best = reward_after(flat).trend.best

    def change_after(fall):
        return find_change(reward_after(flat + [best.height - fall] * 100), line=best.height, sigmas=0)

    assert change_after(best.luck(2000) / 2) is None and change_after(best.luck(2000) * 2) is not None


def test_a_dip_like_those_that_the_run_has_got_over_is_no_change():
    steady = curve(1.0, (240, 1.0), noise=0.01)
    dipping = [-0.1 if 40 < place < 200 and place % 8 == 0 else value for place, value in enumerate(steady)]
    assert find_change(reward_after([*steady, 0, 0, 0]), line=0.5) is not None
    assert find_change(reward_after([*dipping, 0, 0, 0]), line=0.5) is None


@pytest.mark.parametrize(("bonus", "is_flagged"), [(0.02, False), (0.0, True)])
def test_full_marks_excuse_ties_unless_a_component_was_given_up(bonus, is_flagged):
    def during(early, late):
        return lambda step: early if step <= 30 else late

    log = trl(1, 120, accuracy=during(0.5, 1.0), format=during(0.02, bonus), tied=during(0.2, 1.0))
    assert ("no_signal" in alerts(log)) == is_flagged


@pytest.mark.parametrize("length", [12, 20, 39, 60])
def test_noise_alone_is_seldom_called_a_trend_however_short_the_run(length):
    noises = ([rng.gauss(0.6, 0.03) for _ in range(length)] for rng in map(random.Random, range(100)))
    trends = [
        judge_learning(
            played([Record(step, False, {"reward": value}, {}, 0) for step, value in enumerate(noise, 1)])
        ).trend
        for noise in noises
    ]
    assert trends.count("flat") >= 92

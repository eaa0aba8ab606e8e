import json
import math
import random

import pytest

from benchmarks.healthy_runs import alerts_of
from tests.support.logs import ABSENT, alerts, judged, trl, verl
from tests.support.trainers import detail, probe

HEALTHY = trl(1, 40)
NAN = math.nan


def then(**changes):
    return HEALTHY + trl(41, 70, **changes)


def levelled_off(accuracy):
    """A reward that rises to 0.3, where every group is tied."""
    learning = trl(1, 40, reward=lambda n: n / 140, accuracy=accuracy, format=ABSENT)
    return learning + trl(
        41, 140, reward=0.3, accuracy=accuracy, format=ABSENT, reward_std=0.0, tied=1.0, grad_norm=0.0
    )


def batches(count, invalid):
    return (json.dumps({"message": "reward_batch", "count": 16, "invalid_payloads": invalid}) + "\n") * count


def routed(counts):
    return "".join(detail("mode routing summary", f"completion_mode_counts={json.dumps(one)}") for one in counts)


def evaluated(scores):
    return "".join(
        trl(10 * n + 1, 10 * n + 10, accuracy=0.1 + n / 10) + f"{{'eval_reward': {score}}}\n"
        for n, score in enumerate(scores)
    )


def rollouts(step, with_reward):
    return verl(step, training__n_rollouts=128, training__n_rollouts_w_reward=with_reward)


FAILURES = {
    "one token": (then(length=1.0), "eos_collapse", "critical", 41),
    "a slide to one token": (trl(1, 12, length=lambda step: (900, 940, 880, 700, 620, 500, 300, 140, 40, 5, 1, 1)[step - 1]), "eos_collapse", "critical", 11),
    "an early slide to a few tokens": (trl(1, 7, length=lambda step: (300, 310, 200, 20, 5, 5.5, 5)[step - 1]), "length_collapse", "warning", 7),
    "EOS from the start": (trl(1, 9, length=1.0, accuracy=0.0, format=0.0), "eos_collapse", "critical", 3),
    "brackets": (HEALTHY + probe("batch_size=8 | one_token_count=2 | paren_then_eos_count=3") * 2, "eos_collapse", "critical", 40),
    "short and worse": (then(length=30.0, accuracy=0.1), "length_collapse", "critical", 43),
    "cap with reward high": (then(length=512.0, truncated=1.0), "truncation", "critical", 43),
    "cap rising": (then(length=400.0, truncated=0.5), "truncation", "warning", 43),
    "cap from the start": (trl(1, 12, length=512.0, truncated=1.0), "truncation", "critical", 3),
    "cap in an old trainer": (trl(1, 40, truncated=ABSENT) + trl(41, 70, truncated=ABSENT, length=512.0), "truncation", "critical", 45),
    "loop counts": (HEALTHY + probe("batch_size=8 | repeat_loop_count=6") * 3, "repetition", "critical", 40),
    "printed loops": (HEALTHY + ("[response] so " + "and so " * 30 + "\n") * 8, "repetition", "warning", 40),
    "total None": (then(reward=None, accuracy=None, format=None), "reward_missing", "critical", 43),
    "component NaN": (then(accuracy=NAN, reward=0.4), "reward_missing", "critical", 43),
    "component gone": (then(accuracy=ABSENT), "reward_missing", "critical", 43),
    "None from the start": (trl(1, 9, reward=None), "reward_missing", "critical", 3),
    "rollouts lost": ("".join(rollouts(n, 128 if n < 30 else 60) for n in range(1, 40)), "reward_missing", "critical", 31),
    "stopped paying": (then(accuracy=0.0), "reward_zero", "critical", 45),
    "never paid": (trl(1, 45, accuracy=0.0, format=0.0, reward_std=0.0, tied=ABSENT), "reward_zero", "critical", 16),
    "component never paid": (trl(1, 90, format=0.0), "reward_zero", "warning", 30),
    "hidden by another": (then(accuracy=0.1, format=0.9), "reward_collapse", "critical", 43),
    "negative": (trl(1, 40, reward=lambda n: -2 + n % 3 / 10) + trl(41, 50, reward=-7.0), "reward_collapse", "critical", 43),
    "tiny scale": (trl(1, 40, reward=lambda n: 4e-3 + n % 3e0 / 1e4, reward_std=1e-3) + trl(41, 50, reward=1e-4, reward_std=1e-3), "reward_collapse", "critical", 43),
    "floor of -1": (then(reward=-1.0, reward_std=0.0), "no_signal", "critical", 45),
    "floor with stray penalties": (trl(1, 40, reward=lambda n: -1.004 if n % 6 == 0 else -1.0, reward_std=lambda n: 0.1 * (n % 6 == 0)), "no_signal", "critical", 16),
    "early gradient burst": (trl(1, 8) + trl(9, 30, grad_norm=1e6), "gradient_burst", "warning", 11),
    "KL absurd from the start": (trl(1, 9, kl=1e5), "kl_blowup", "warning", 3),
    "no gradient": (trl(1, 20, grad_norm=0.0), "no_signal", "critical", 8),
    "invalid": (HEALTHY + batches(30, 1) + batches(5, 14), "invalid_outputs", "critical", 40),
    "one route": (HEALTHY + routed([{"OPSD": 9, "SFT": 7}] * 20 + [{"SFT": 16}] * 4), "routing_collapse", "warning", 40),
    "NaN": (then(grad_norm=NAN), "non_finite", "critical", 42),
    "NaN again": (then(grad_norm=lambda n: NAN if n in (45, 52) else 0.5), "non_finite", "warning", 52),
    "noise": (then(entropy=7.0), "entropy_explosion", "critical", 42),
    "no exploration": (then(entropy=0.001), "entropy_collapse", "info", 45),
    "KL spikes": (then(kl=lambda n: 5e3 if n % 10 == 5 else 0.05), "kl_blowup", "critical", 55),
    "gradient spikes": (then(grad_norm=lambda n: 900.0 if n % 5 == 0 else 0.5), "gradient_burst", "warning", 55),
    "importance ratio": (then(importance_ratio=0.2), "sampler_mismatch", "warning", 45),
    "probability gap": ("".join(verl(n, training__rollout_probs_diff_mean=0.05) for n in range(1, 9)), "sampler_mismatch", "warning", 5),
    "overfitting": (evaluated([0.4, 0.5, 0.6, 0.62, 0.45, 0.35, 0.3]), "validation_regression", "warning", 70),
}  # fmt: skip

LOOK_ALIKES = {
    "loss at zero": trl(1, 90, loss=0.0, kl=ABSENT),
    "entropy down and KL up": trl(1, 90, entropy=lambda n: 0.6 - n * 0.0058, kl=lambda n: n * 0.004),
    "one huge penalty": then(reward=lambda n: -100.0 if n == 50 else 1.0 + n % 3 / 10),
    "one gradient spike": then(grad_norm=lambda n: 12.0 if n == 50 else 0.5),
    "nine zero rewards": trl(1, 9, accuracy=0.0, format=0.0, reward_std=0.0) + trl(10, 60),
    "solved": HEALTHY + trl(41, 110, accuracy=1.0, format=0.5, reward_std=0.0, tied=1.0, grad_norm=0.0),
    "solved, with small weights": levelled_off(accuracy=1.0),
    "a penalty that ends": trl(1, 40, accuracy=-0.5, format=ABSENT)
    + trl(41, 99, accuracy=0.0, format=ABSENT, reward_std=0.0),
    "always short": trl(1, 90, length=2.0, max_length=2),
    "shorter as reward rises": trl(
        1, 90, length=lambda n: max(300 - 6 * n, 40), accuracy=lambda n: min(0.1 + n / 60, 1)
    ),
    "NaN in KL alone": then(kl=NAN),
    "one skipped update": then(grad_norm=lambda n: NAN if n == 50 else 0.5),
    "loss scaler warming up": trl(1, 60, grad_norm=lambda n: NAN if n < 4 else 0.5),
    "multi-task None": trl(1, 300, format=lambda n: None if random.Random(-n).random() < 0.6 else 0.4, reward=1.0),
    "reused batches": "".join(trl(n, n) if n % 2 else f"{{'loss': 0.1, 'epoch': {n / 1e6}}}\n" for n in range(1, 90)),
    "second EOS id": then(truncated=1.0, length=120.0),
    "reward through zero": trl(1, 90, reward=lambda n: -0.3 + n / 200 + random.Random(n).gauss(0, 0.05)),
    "noisy validation": evaluated([0.4, 0.6, 0.45, 0.62, 0.5, 0.52, 0.48]),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_caught_soon_and_not_before_it_begins(name):
    text, rule, severity, record = FAILURES[name]
    alert = alerts(text)[rule]
    assert (alert.severity, alert.record) == (severity, record)


@pytest.mark.parametrize("name", FAILURES)
def test_a_log_cut_off_at_the_alert_gives_the_same_alert(name):
    text, rule, _, record = FAILURES[name]
    lines = text.splitlines(keepends=True)
    records = [place for place, line in enumerate(lines) if line.startswith(("{'loss'", "step:"))]
    assert alerts("".join(lines[: [*records, len(lines)][record]]))[rule].record == record


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_gets_a_note_at_most(name):
    run = judged(LOOK_ALIKES[name])
    assert (run.incidents, run.health) == ([], "ok")


@pytest.mark.parametrize(("accuracy", "severity"), [(0.6, "warning"), (0.05, "critical")])
def test_high_entropy_is_critical_only_once_reward_falls(accuracy, severity):
    assert alerts(then(entropy=3.0, accuracy=accuracy))["entropy_explosion"].severity == severity


@pytest.mark.parametrize(
    ("accuracy", "severity", "may_be_solved"), [(ABSENT, "warning", True), (0.0, "critical", False)]
)
def test_ties_at_a_small_reward_are_critical_only_if_the_task_is_seen_to_be_unsolved(accuracy, severity, may_be_solved):
    alert = alerts(levelled_off(accuracy))["no_signal"]
    assert (alert.severity, "the task is solved" in alert.advice) == (severity, may_be_solved)


def test_clipping_far_below_the_cap_is_explained():
    assert "second EOS id" in alerts(LOOK_ALIKES["second EOS id"])["truncation"].advice


def test_simulated_healthy_runs_raise_no_critical():
    raised = {
        seed: [one.message for one in alerts_of(seed, 400)[0] if one.severity == "critical"] for seed in range(48)
    }
    assert {seed: messages for seed, messages in raised.items() if messages} == {}


@pytest.mark.parametrize("falls_to", [0.05, 0.0])
@pytest.mark.parametrize("weight", [0, 1])
def test_a_component_that_falls_while_accuracy_rises_is_never_critical(weight, falls_to):
    def steps(first, last, accuracy, words):
        def noisy(value):
            return lambda step: value * (1 + step % 3 / 50)

        total = noisy(accuracy + weight * words)
        return trl(first, last, accuracy=noisy(accuracy), format=noisy(words), reward=total, reward_std=0.2)

    run = judged(steps(1, 40, 0.1, 0.6) + steps(41, 90, 0.8, falls_to))
    assert "critical" not in {alert.severity for alert in run.alerts}

"""Faults that leave the mean reward level, in several trainers' keys and in nobody's, each beside its look-alike."""

import json
import random

import pytest

from rollwatch.processors.key_mapping.layout import layout_of
from rollwatch.processors.windows import SourceWindow
from tests.support import files
from tests.support.logs import TRACEBACK, alerts, bar, judged, trl

ONSET = 41


def noisy(level, spread=0.05):
    return lambda step: level * (1 + random.Random(f"{level} {step}").gauss(0, spread))


def turns(before, after, onset=ONSET):
    return lambda step: noisy(before if step < onset else after)(step)


def ramp(first, last, start=1, steps=80):
    return lambda step: noisy(1, 0.02)(step) * (first + (last - first) * min(max(step - start, 0) / steps, 1))


def log(keys, steps=80, lines=lambda step: ""):
    """JSON lines of a flat, healthy run, with these further keys. A value of None is left out."""
    text = ""
    for step in range(1, steps + 1):
        row = {"reward": noisy(0.5), "loss": noisy(0.01), "response_length/mean": noisy(300)} | keys
        row = {key: value(step) if callable(value) else value for key, value in row.items()}
        text += (
            lines(step) + json.dumps({"step": step} | {key: one for key, one in row.items() if one is not None}) + "\n"
        )
    return text


def loud(text):
    return [alert for alert in judged(text).alerts if alert.severity != "info"]


def every_tenth(value):
    return lambda step: None if step % 10 else value(step)


def sources(template, dead):
    return {template.format(name): dead if name == "code" else noisy(0.5) for name in ("math", "code", "chat")}


ROLL = {"critic/score/mean": noisy(0.5), "critic/advantages/max": 2.0, "critic/advantages/min": -2.0, "reward": None}
FAULTS = {
    "a Tinker source": ({"env/all/reward/total": noisy(0.5), "reward": None} | sources("env/{}/reward/total", turns(0.6, 0)), "reward_zero", "Source code stopped paying"),
    "a ROLL domain": (ROLL | sources("{}/critic/score/mean", turns(0.6, 0.15)), "reward_collapse", "source code fell"),
    "sources by a word": (sources("reward_by_task/{}", turns(0.6, 0)), "reward_zero", "Source code"),
    "a source that never pays": (sources("dataset/{}/mean_reward", 0.0), "reward_zero", "Source code has never paid"),
    "a source without advantages": (ROLL | sources("{}/critic/score/mean", noisy(0.3)) | {"code/critic/advantages/max": 0.0, "code/critic/advantages/min": 0.0}, "no_signal", "source code is 0"),
    "a validation set": ({key: every_tenth(one) for key, one in sources("val-core/org/{}/acc/mean@1", turns(0.6, 0)).items()}, "validation_regression", "source org/code is stuck at 0"),
    "OpenRLHF's validation": ({key: every_tenth(one) for key, one in sources("eval_{}_pass1", turns(0.6, 0.2)).items()} | {"eval_math_pass1": every_tenth(ramp(0.3, 0.9))}, "validation_regression", "source code fell"),
    "aborted": ({"response/aborted_ratio": turns(0.01, 0.6)}, "rollouts_failing", "are aborted"),
    "masked": ({"rollout_corr/rollout_rs_seq_masked_fraction": turns(0.02, 0.55)}, "rollouts_failing", "are masked"),
    "time-outs in percent": ({"agent/traj_timeout_pct": turns(2, 40)}, "rollouts_failing", "% of rollouts time out"),
    "a count": ({"generate/num_error_trajectories": turns(1, 30)}, "rollouts_failing", "end in an error"),
    "a running total": ({"fully_async/count/dropped_stale_samples": lambda step: step + 40 * max(step - ONSET, 0)}, "rollouts_failing", "too stale"),
    "no more tool calls": ({"tools/call_frequency": turns(5, 0.2)}, "tool_use_collapse", "all but stopped"),
    "only the two turns of an answer without tools": ({"num_turns/mean": turns(6, 2.3)}, "tool_use_collapse", "all but stopped"),
    "tools": ({"tools/failure_frequency": noisy(0.62)}, "tool_failures", "of tool calls fail"),
    "tools by their success": ({"rollout/tool_success_rate": turns(0.9, 0.3)}, "tool_failures", "of tool calls fail"),
    "a default score": ({"rewards/judge/mean": lambda step: noisy(0.6)(step) if step < ONSET else 0.6, "rewards/judge/std": turns(0.2, 0)}, "grader_stuck", "exactly 0.6"),
    "the sampler by KL": ({"rollout_correction/k3_kl": turns(4e-4, 0.015)}, "sampler_mismatch", "KL between the sampler"),
    "the sampler by log-probabilities": ({"train/train_rollout_logprob_abs_diff": turns(0.012, 0.3)}, "sampler_mismatch", "log-probabilities"),
    "staleness": ({"async/staleness_mean": turns(1.5, 12)}, "stale_rollouts", "age of the rollouts"),
    "no learning rate": ({"lr": 0.0, "kl": 0.0}, "learning_rate_zero", "learning rate is 0"),
    "negative KL": ({"objective/kl": ramp(0, -40, ONSET, 30)}, "kl_negative", "negative"),
    "experts": ({"max_vio/mean": ramp(1.5, 11, ONSET, 20)}, "expert_imbalance", "busiest expert"),
    "a gamed proxy": ({"reward": ramp(1, 3), "accuracy": ramp(0.9, 0.2, ONSET, 20)}, "proxy_gamed", "while accuracy fell from"),
    "a slow phase": ({"timing/step": turns(100, 240), "timing/generate": turns(60, 200), "timing/train": noisy(40)}, "slowdown", "most of all generate"),
}  # fmt: skip
LOOK_ALIKES = {
    "an intermittent source": sources("env/{}/reward", lambda step: None if step % 7 else noisy(0.4)(step)),
    "the usual few errors": {"response/aborted_ratio": noisy(0.04, 0.3), "rollout_errors/total": lambda step: step // 2},
    "the policy's own errors": {"parse_error_rate": noisy(0.6), "masked_token_ratio": noisy(0.7)},
    "an outage of two steps": {"error_rate": lambda step: 0.7 if step in (50, 51) else 0.01},
    "tools that are being learned": {"tools/failure_frequency": ramp(0.6, 0.1, steps=25)},
    "a format that is mastered": {"rewards/format/mean": lambda step: min(step / 40, 1.0), "rewards/format/std": lambda step: max(0.4 - step / 100, 0.0)},
    "a rounded learning rate": {"actor/lr": 0.0, "loss": 0.012, "kl": lambda step: round(step / 30_000, 3)},
    "the end of a schedule": {"lr": lambda step: round(1e-6 * max(1 - step / 78, 0), 8)},
    "a slightly negative KL": {"kl": ramp(-0.4, 0.5)},
    "a KL that grows from 0 as the score does": {"reward": ramp(0.2, 2), "kl": ramp(-0.1, 11, 20, 60)},
    "a sawtooth": {"reward": lambda step: 0.5 + step % 9 / 100},
    "a zero-sum reward": {"reward": lambda step: max(0.4 - step / 50, 0.0) * 0.01, "reward_std": 1.0},
    "slower steps for longer answers": {"step_time": turns(20, 50), "response_length/mean": turns(300, 800)},
    "fewer tool calls": {"tools/call_frequency": turns(5, 2.3)},
    "a summed entropy, seldom logged, while answers shorten": {"response_length/mean": turns(1600, 400, 61), "actor/entropy": every_tenth(turns(800, 200, 61))},
    "a save every tenth step": {"step_time": lambda step: noisy(20 if step % 10 else 200)(step)},
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_the_verdict_and_its_numbers_are_named(name):
    keys, rule, words = FAULTS[name]
    run = judged(log(keys))
    assert words in run.verdict and run.incidents[0].rule == rule
    assert len(run.incidents) == 1 and (run.incidents[0].onset_step or 1) in (1, *range(ONSET - 1, ONSET + 10))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_raises_nothing(name):
    assert not loud(log(LOOK_ALIKES[name]))


def test_the_samplers_kl_is_not_the_kl_from_the_reference():
    layout = layout_of(("reward", "rollout_corr/kl", "num_turns/mean", "rollout/tool_calls_avg", "rewards_style_mean"))
    assert dict(layout.training + layout.details) == {
        "reward": "reward",
        "sampler_kl": "rollout_corr/kl",
        "tool_calls": "rollout/tool_calls_avg",
        "reward/style": "rewards_style_mean",
    }


def test_a_fall_with_a_new_error_line_is_the_infrastructure_and_the_line_is_counted():
    def lines(step):
        routine = "WARNING:grader:Failed to parse an answer\n"
        return (
            routine
            + (step >= ONSET) * f"(W pid=1) ERROR:root:Call {step} failed: code 429 [repeated 20x across cluster]\n"
        )

    advice = alerts(log({"reward": turns(0.6, 0.3)}, lines=lines))["reward_collapse"].advice
    assert advice.startswith(
        'This is the infrastructure, and not the policy. From step 41, the log has said this 60 times: "Call 43'
    )


def test_a_graders_trouble_with_junk_is_quoted_but_the_infrastructure_is_not_blamed():
    text = log({"reward": turns(0.6, 0.3)}, lines=lambda step: (step >= ONSET) * 3 * "WARNING:grader:Failed to parse\n")
    advice = alerts(text)["reward_collapse"].advice
    assert "Failed to parse" in advice and "infrastructure" not in advice


def test_otherwise_the_keys_that_moved_are_given_earliest_first():
    keys = {
        "reward": turns(0.6, 0.2),
        "prompt_length": turns(100, 900, ONSET - 1),
        "clip": turns(0.01, 0.2),
        "calm": noisy(7),
    }
    advice = alerts(log(keys))["reward_collapse"].advice
    assert advice.startswith("What else moved, earliest first: prompt_length from") and "calm" not in advice
    assert advice.index("at step 40") < advice.index("clip from") < advice.index("at step 41")


def test_rollouts_that_only_lines_tell_of_are_counted_and_a_models_words_are_not():
    line = "train:1 [INFO] Samples are too stale, requeuing\n"
    assert "too stale" in judged(log({}, lines=lambda step: line * (20 if step >= ONSET else step % 2))).verdict
    assert not loud(
        log({}, lines=lambda step: "The samples are too stale, so the rollout failed.\n" * 20 * (step > ONSET))
    )


def test_sources_come_from_the_lines_under_a_step():
    def step(n):
        dead = n >= ONSET
        return (
            f"10:00:00 SUCCESS Step {n} | 9.1s | Reward {noisy(0.5)(n):.4f} | Turns 1.0 | Error {22.0 * dead:.1f}%\n"
            f"   ╰─ code | Reward {noisy(0.4)(n) * (not dead):.4f} | Error {100.0 * dead:.1f}%\n"
            f"   ╰─ math | Reward 0.7000 | Error 0.0%\n"
        )

    run = judged("".join(map(step, range(1, 81))))
    assert run.verdict.startswith("100% of rollouts in source code fail") and run.train_records == 80
    assert [(name, one.failed_ratio) for name, one in run.data_sources.items()] == [("code", 1.0), ("math", 0.0)]


def test_sources_come_from_a_column_of_the_rollouts():
    rows = [
        {
            "step": step,
            "output": "a b c",
            "score": float(paid and (source == "math" or step < 30)),
            "data_source": source,
        }
        for step in range(1, 61)
        for source in ("math", "code")
        for paid in (0, 1, 1, 1)
    ]
    run = judged(files.json_lines(rows))
    assert {name: (one.reward, one.zero_ratio) for name, one in run.data_sources.items()} == {
        "code": (0, 1),
        "math": (0.75, 0.25),
    }
    assert any(alert.message.startswith("Source code stopped paying") for alert in run.alerts)


def test_each_phase_has_its_share_of_the_time_and_a_save_counts_only_when_it_happens():
    keys = {"timing_s/gen": 60.0, "timing_s/update": 20.0, "timing_s/save": every_tenth(lambda _: 200.0)}
    run = judged(log(keys | {"timing_s/step": lambda step: 80.0 if step % 10 else 280.0}))
    assert run.phases == pytest.approx({"gen": 0.6, "update": 0.2, "save": 0.2})


@pytest.mark.parametrize(("component", "health"), [("format", "ok"), ("accuracy", "warning")])
def test_a_component_that_never_pays_is_no_verdict_on_a_run_that_learns_unless_it_is_the_task(component, health):
    other = {"format": "accuracy", "accuracy": "format"}[component]
    run = judged(trl(1, 90, **{component: 0.0, other: ramp(0.1, 0.9)}))
    assert (run.health, len(run.incidents)) == (health, 1) and "never paid" in run.verdict


def test_a_noisy_reward_that_sinks_to_its_floor_with_no_gain_is_not_ok():
    def reward(step):
        pick = random.Random(step)
        return -1.0 if pick.random() < (0.15 if step < 60 else 0.9) else -1 + pick.expovariate(1 if step < 60 else 5)

    assert "floor" in judged(log({"reward": reward}, steps=125)).verdict


def test_a_short_run_that_logs_every_fiftieth_step_is_judged_by_one_record():
    text = "".join(
        trl(step, step, step=50 * step, length=length, accuracy=0.0) for step, length in enumerate([200, 150, 90, 2], 1)
    )
    assert "eos_collapse" in alerts(text)


def test_one_fall_has_one_onset():
    run = judged(trl(1, 30) + trl(31, 32, accuracy=0.1, format=0.1) + trl(33, 60, accuracy=0.0, format=0.0))
    (incident,) = run.incidents
    assert {"reward_zero", "reward_collapse"} <= set(incident.rules) and incident.message.count("from about step") == 1
    assert f"step {run.learning.since_step}." in incident.message


@pytest.mark.parametrize("saved_at", [20, 60, 150, 400])
def test_a_run_that_learned_before_its_resume_is_not_flat(saved_at):
    def steps(first, last):
        return trl(first, last, step=lambda step: step, accuracy=ramp(0.1, 0.9, steps=15))

    assert judged(steps(1, saved_at + 5) + steps(saved_at + 1, saved_at + 40)).learning.trend == "plateaued"


ENGINE = "(SGLangEngine pid=2) Scheduler hit an exception: " + TRACEBACK.replace("<module>", "run").replace(
    "\n", "\n(SGLangEngine pid=2) "
)


@pytest.mark.parametrize(
    "echo",
    ["httpx.HTTPStatusError: Server error '503 Service Unavailable'", "ray.exceptions.ActorDiedError: The actor died"],
)
def test_a_dead_engines_own_error_is_the_cause(echo):
    crash = judged(trl(1, 9) + ENGINE + "\n" + TRACEBACK.replace("KeyError: 'solution'", echo)).crash
    assert (crash.cause, crash.error) == ("engine", "KeyError: 'solution'")


def test_the_last_launchs_error_is_the_cause():
    loading = "".join(f"\rLoading checkpoint shards: {bar(done, 6)[1:]}" for done in range(7))
    assert "second" in judged(TRACEBACK + loading + "\n" + TRACEBACK.replace("solution'", "second'")).crash.error


def test_a_bar_that_is_redrawn_after_a_traceback_undoes_no_crash():
    assert judged(bar(0, 4) + "\n" + TRACEBACK + bar(0, 4) + "\n").state == "crashed"


def test_a_data_workers_own_error_is_named():
    wrapped = TRACEBACK.replace("KeyError: 'solution'", "KeyError: Caught KeyError in DataLoader worker process 0.")
    assert judged(wrapped + "Original " + TRACEBACK.replace("<module>", "fetch")).crash.error == "KeyError: 'solution'"


def test_values_in_a_bars_description_are_read():
    run = judged("".join(f"\rLoss: {9 - step // 2:.4f} | Acc: 1.00: {bar(step, 99)[1:]}" for step in range(2, 12)))
    assert (run.train_records, run.signals["loss"].last) == (5, 4.0)


@pytest.mark.parametrize("heading", ["", "Iteration 1/1\n"])
def test_a_reward_on_a_line_before_its_steps_line_is_that_steps(heading):
    lines = (f"Average Reward: 0.{n}5\nIteration 1/1, Step {n}/9, loss: 0.00{n}\nsampling\n" for n in range(1, 6))
    reward = judged(heading + "".join(lines)).signals["reward"]
    assert (reward.count, reward.first, reward.last) == (5, 0.15, 0.55)


def test_slimes_critic_is_read():
    lines = (
        f"critic-step {n}: {{'train/critic-value_loss': 0.{n}}}\nstep {n}: {{'train/loss': 0.1}}\n" for n in (1, 2, 3)
    )
    assert judged("".join(lines)).signals["value_loss"].count == 3
    broken = "".join(
        f"critic-step {n}: {{'train/critic-value_loss': nan}}\nstep {n}: {{'train/loss': 0.1}}\n" for n in (1, 2)
    )
    assert "critic's loss is NaN" in judged(broken).verdict


def test_the_turns_of_a_printed_trajectory_are_no_steps():
    turns = "".join(f"  Step {turn}: reward={turn / 10:.2f}, done=False\n" for turn in range(1, 6))
    run = judged("".join(f"{turns}Iteration {n} | mean reward: 0.{n}5 | loss: 0.1\n" for n in range(1, 9)))
    assert (run.train_records, run.attempts, run.signals["reward"].last) == (8, 1, 0.85)


def test_a_sources_figures_come_from_its_keys():
    run = judged(log({"env/code/reward": 0.25, "env/code/zero_reward_rate": 0.75, "env/code/error_rate": 0.125}))
    assert run.data_sources == {"code": SourceWindow(0.25, 0.75, 0.125, None)}

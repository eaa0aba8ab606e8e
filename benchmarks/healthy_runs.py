"""Simulates healthy runs, and counts the alerts that they wrongly raise.

python -m benchmarks.healthy_runs [--runs 1000] [--steps 1000] [--seed 0]

Of every ten runs, four are plain GRPO, two multi-task, two agentic, one SFT and one DPO. Three in ten log only every
fifth, tenth or twentieth step, and one in twenty is ten times as long.
"""

import argparse
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Read
from rollwatch.daemon.sources.framing import Reading
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.incidents.verdict import AlertView

MOST_CRITICAL_SHARE, MOST_WARNED_SHARE = 0.003, 0.025
BATCHES = (4, 8, 16, 32, 64, 128, 256, 512)
REWARD_KINDS = ("binary", "sparse", "signed", "dense", "penalty", "formatted")

Columns = dict[str, NDArray[np.float64]]


def grpo(random: Generator, steps: int) -> Columns:
    """A run that learns, quickly or hardly at all. Prompts differ in difficulty and in length, as real ones do."""
    batch, kind = int(random.choice(BATCHES)), str(random.choice(REWARD_KINDS))
    group = min(batch, int(random.choice([4, 8, 16])))
    shape, prompts = (steps, batch // group, group), (steps, batch // group, 1)
    learned = _learning_curve(random, steps)

    start, end = (
        (-5.0, random.uniform(-2, 2)) if kind == "sparse" else (random.uniform(-2, 1.5), random.uniform(1.5, 5))
    )
    skill = (start + (end - start) * learned)[:, None, None] + random.normal(0, random.uniform(0.5, 2.5), prompts)
    correct = (random.random(shape) < 1 / (1 + np.exp(-skill))).astype(float)
    formatted = (random.random(shape) < (0.3 + 0.7 * learned**0.3)[:, None, None]).astype(float)

    usual_length = random.choice([12, 60, 300, 2000]) * (1 + (random.uniform(0.4, 1.8) - 1) * learned)[:, None, None]
    cap = usual_length.max() * random.uniform(2, 6)
    spread = random.normal(0, random.uniform(0.1, 0.8), prompts) + random.normal(0, 0.35, shape)
    lengths = np.clip(np.round(usual_length * np.exp(spread)), 2, round(cap))

    components = {
        "binary": {"accuracy": correct},
        "sparse": {"accuracy": correct},
        "signed": {"accuracy": 2 * correct - 1},
        "dense": {"judge": 10 ** random.uniform(-3, 1) * (skill + random.normal(0, 1, shape))},
        "penalty": {"accuracy": correct - 1, "length": -lengths / cap},
        "formatted": {"accuracy": 2 * correct, "format": 0.5 * formatted},
    }[kind]
    rewards = sum(components.values(), np.zeros(shape))
    tied = (np.ptp(rewards, axis=2) == 0).mean(axis=1)

    wobble = 1 / np.sqrt(shape[1])
    kl = random.choice([0, 0.05, 0.35]) * learned * random.lognormal(0, 0.6 * wobble, steps)
    spikes = np.where(random.random(steps) < 0.002, 24, 1)
    entropy = (
        random.uniform(0.2, 1.5) * (1 - random.uniform(0, 0.9) * learned) * random.lognormal(0, 0.3 * wobble, steps)
    )
    return {
        "loss": random.normal(0, 0.03, steps) * (1 - tied),
        "grad_norm": (np.sqrt(1 - tied) + 0.02 * kl) * random.lognormal(-1, 0.5, steps) * spikes,
        "completions/mean_length": lengths.mean(axis=(1, 2)),
        "completions/max_length": lengths.max(axis=(1, 2)),
        "completions/clipped_ratio": (lengths == round(cap)).mean(axis=(1, 2)),
        **{f"rewards/{name}/mean": values.mean(axis=(1, 2)) for name, values in components.items()},
        "reward": rewards.mean(axis=(1, 2)),
        "reward_std": rewards.std(axis=2).mean(axis=1),
        "frac_reward_zero_std": tied,
        "kl": kl,
        "entropy": entropy,
    }


def multi_task(random: Generator, steps: int) -> Columns:
    """Up to twenty sources, some so small that most batches lack them. NaN stands for a key that is absent."""
    count, prompts, group = int(random.choice([2, 5, 10, 20])), int(random.choice([16, 64, 256])), 8
    picked = random.multinomial(prompts, random.dirichlet(np.full(count, 0.6)), steps)
    columns, paid = dict[str, NDArray[np.float64]](), np.zeros(steps)
    for source, size in enumerate(picked.T):
        start = random.uniform(-2.5, 1.5)
        skill = start + random.uniform(-0.2, 3) * _learning_curve(random, steps)
        chance = _sigmoid(skill + random.normal(0, 1.5, steps) / np.sqrt(np.maximum(size, 1)))
        right, samples = random.binomial(size * group, chance), np.where(size, size * group, np.nan)
        paid += right
        mixed = random.binomial(size, 1 - chance**group - (1 - chance) ** group)
        errors = random.binomial(size * group, random.uniform(0, 0.04))
        questions = int(random.choice([30, 200, 1000]))
        score = random.binomial(questions, _sigmoid(skill)) / questions
        columns |= {
            f"env/task{source}/reward/total": right / samples,
            f"env/task{source}/by_group/frac_mixed": mixed * group / samples,
            f"env/task{source}/error_rate": errors / samples,
            f"val-core/task{source}/acc/mean@1": np.where(np.arange(1, steps + 1) % 20, np.nan, score),
        }
    return {"env/all/reward/total": paid / (prompts * group), "loss": random.normal(0, 0.03, steps), **columns}


def agentic(random: Generator, steps: int) -> Columns:
    """An asynchronous agent, with the usual few errors, short outages, saves, and episodes that lengthen."""
    learned, rollouts = _learning_curve(random, steps), int(random.choice([32, 128, 1024]))
    columns = grpo(random, steps)
    growth = columns["completions/mean_length"] / columns["completions/mean_length"][:10].mean()
    hiccups = np.convolve(random.random(steps) < 0.003, np.ones(2), "same")  # each lasts two steps

    def lost(most: float) -> NDArray[np.float64]:
        chance = random.uniform(0, most) * random.lognormal(0, 0.5, steps) + 0.5 * hiccups
        return random.binomial(rollouts, np.minimum(chance, 1)).astype(float)

    generation = random.uniform(5, 300) * growth * random.lognormal(0, random.uniform(0.05, 0.3), steps)
    update, saving = 20 * growth * random.lognormal(0, 0.05, steps), np.where(np.arange(steps) % 50, 0.0, 200.0)
    drift = (1 + random.uniform(0, 2) * learned) * random.lognormal(0, 0.3, steps)
    return columns | {
        "response/aborted_ratio": lost(0.06) / rollouts,
        "generate/num_timeout_trajectories": lost(0.04),
        "tools/call_frequency": (1.5 + random.uniform(0, 4) * learned) * random.lognormal(0, 0.1, steps),
        "tools/failure_frequency": lost(0.25) * (1 - 0.7 * learned) / rollouts,
        "rollout_corr/kl": random.uniform(2e-4, 2e-3) * drift,
        "sampling/sampling_logp_difference/mean": random.uniform(0.008, 0.02) * drift,
        "async/staleness_mean": random.uniform(0.5, 4) * np.minimum(np.arange(steps) / 4, 1) * drift**0.3,
        "rollout/moe/max_vio/avg": random.uniform(0.3, 4) * drift**0.4,
        "learning_rate": 1e-6 * np.minimum(np.arange(steps) / 10, 1 - np.arange(steps) / steps),
        "timing_s/gen": generation,
        "timing_s/update_actor": update,
        "timing_s/step": generation + update + saving,
    }


def _sigmoid(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 / (1 + np.exp(-values))


def sft(random: Generator, steps: int) -> Columns:
    """The loss falls to a floor, and a little more with each epoch. Some batches are much harder than others."""
    start, epochs = random.uniform(0.5, 8), int(random.integers(1, 5))
    floor = start * 10 ** random.uniform(-2.5, -0.1)
    level = floor + (start - floor) / (1 + np.arange(steps) / (steps * random.uniform(0.002, 0.2)))
    memorised = random.uniform(0.6, 1) ** (np.arange(steps) * epochs // steps)
    hard_batches = np.where(random.random(steps) < 0.005, random.uniform(2, 5, steps), 1)
    return {
        "loss": level * memorised * random.lognormal(0, random.uniform(0.02, 0.6), steps) * hard_batches,
        "grad_norm": random.lognormal(0, 0.4, steps) * hard_batches**2,
        "eval_loss": level * 1.05 * random.lognormal(0, 0.01, steps),
    }


def dpo(random: Generator, steps: int) -> Columns:
    """The margin grows, while the chosen answers' reward rises or drifts mildly below 0."""
    learned, pairs = _learning_curve(random, steps)[:, None], (steps, int(random.choice(BATCHES[:5])))
    margin = random.uniform(0.3, 8) * learned * random.normal(1, random.uniform(0.3, 1.5), pairs)
    chosen = random.uniform(-4, 2) * learned * random.normal(1, 1, pairs)
    return {
        "loss": np.logaddexp(0, -margin).mean(axis=1),
        "grad_norm": random.lognormal(1, 0.5, steps),
        "rewards/chosen": chosen.mean(axis=1),
        "rewards/rejected": (chosen - margin).mean(axis=1),
        "rewards/accuracies": (margin > 0).mean(axis=1),
        "rewards/margins": margin.mean(axis=1),
    }


def _learning_curve(random: Generator, steps: int) -> NDArray[np.float64]:
    return 1 - np.exp(-np.arange(steps) / (steps * random.uniform(0.05, 1.5)))


TRAINERS: tuple[Callable[[Generator, int], Columns], ...] = (*[grpo] * 4, *[multi_task, agentic] * 2, sft, dpo)


def healthy_log(seed: int, steps: int) -> Iterator[str]:
    """As the Hugging Face Trainer logs it: each record is the mean of the steps since the last."""
    random = np.random.default_rng(seed)
    every = int(random.choice([1, 5, 10, 20], p=[0.7, 0.1, 0.1, 0.1]))
    records = steps * (10 if random.random() < 0.05 else 1) // every
    columns = TRAINERS[seed % len(TRAINERS)](random, records * every)
    evaluations = columns.pop("eval_loss", None)
    with warnings.catch_warnings(action="ignore"):  # a source may be absent from all of a record's steps
        means = np.column_stack([np.nanmean(column.reshape(records, every), axis=1) for column in columns.values()])
    for record, row in enumerate(means.tolist(), 1):
        step = record * every
        present = {key: value for key, value in zip(columns, row, strict=True) if not math.isnan(value)}
        yield str(present | {"step": step})
        if evaluations is not None and step % 100 == 0:
            yield str({"eval_loss": float(evaluations[step - 1]), "step": step})


def alerts_of(seed: int, steps: int) -> tuple[list[AlertView], bool]:
    """Return a simulated run's alerts, and whether it would have been stopped."""
    lines = list(healthy_log(seed, steps))
    pipeline = Pipeline(PipelineState("healthy", ["simulated"], [StreamInfo()]), Config(), keeps_history=False)
    pipeline.feed([Read(0, Ingest(IngestState()).take(Reading("".join(line + "\n" for line in lines).encode())))])
    snapshot = pipeline.snapshot()
    assert snapshot.train_records == sum("'loss'" in line for line in lines)
    return snapshot.alerts, any(incident.action == "stop" for incident in snapshot.incidents)


def main() -> int:
    parser = argparse.ArgumentParser(description="Count false alerts on simulated healthy runs.")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.runs)
    worst: Counter[str] = Counter()
    with ProcessPoolExecutor() as pool:
        results = pool.map(partial(alerts_of, steps=args.steps), seeds, chunksize=8)
        for seed, (alerts, is_stopped) in zip(seeds, results, strict=True):
            worst["stop"] += is_stopped
            loud = [alert for alert in alerts if alert.severity != "info"]
            if first := min(loud, key=lambda alert: alert.severity != "critical", default=None):
                worst[first.severity] += 1
                print(f"seed {seed}: {first.severity} {first.rule}: {first.message}{' STOP' * is_stopped}")
    print(f"{args.runs} healthy runs: {worst['critical']} critical, {worst['warning']} warned, {worst['stop']} stopped")
    is_loud = worst["critical"] > MOST_CRITICAL_SHARE * args.runs or worst["warning"] > MOST_WARNED_SHARE * args.runs
    return int(is_loud or worst["stop"] > 0)


if __name__ == "__main__":
    sys.exit(main())

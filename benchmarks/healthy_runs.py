"""Simulates healthy GRPO runs, sample by sample, and counts the alerts that they wrongly raise.

python -m benchmarks.healthy_runs [--runs 500] [--steps 1000] [--seed 0]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.sieve import sift
from rollwatch.daemon.runs.pipeline import Piece, Pipeline, PipelineState, Stream
from rollwatch.processors.incidents.verdict import AlertView

MOST_CRITICAL_SHARE = 0.01
BATCHES = (4, 8, 16, 32, 64, 128, 256, 512)
REWARD_KINDS = ("binary", "sparse", "signed", "dense", "penalty", "formatted")


def healthy_log(seed: int, steps: int) -> Iterator[str]:
    """A run that learns, quickly or hardly at all. Prompts differ in difficulty and in length, as real ones do."""
    random = np.random.default_rng(seed)
    batch, kind = BATCHES[seed % len(BATCHES)], REWARD_KINDS[seed // len(BATCHES) % len(REWARD_KINDS)]
    group = min(batch, int(random.choice([4, 8, 16])))
    shape, prompts = (steps, batch // group, group), (steps, batch // group, 1)
    learned = 1 - np.exp(-np.arange(steps) / (steps * random.uniform(0.05, 1.5)))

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
    columns = {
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
        "epoch": np.arange(1, steps + 1) / steps,
    }
    for row in np.column_stack(list(columns.values())).tolist():
        yield str(dict(zip(columns, row, strict=True)))


def alerts_of(seed: int, steps: int) -> list[AlertView]:
    pipeline = Pipeline(PipelineState("healthy", [Stream("simulated")]), Config(), keeps_history=False)
    pipeline.feed([Piece(0, sift("".join(line + "\n" for line in healthy_log(seed, steps)).encode()))])
    snapshot = pipeline.snapshot()
    assert snapshot.train_records == steps
    return snapshot.alerts


def main() -> int:
    parser = argparse.ArgumentParser(description="Count false alerts on simulated healthy runs.")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.runs)
    worst: Counter[str] = Counter()
    with ProcessPoolExecutor() as pool:
        for seed, alerts in zip(seeds, pool.map(partial(alerts_of, steps=args.steps), seeds, chunksize=8), strict=True):
            loud = [alert for alert in alerts if alert.severity != "info"]
            if first := min(loud, key=lambda alert: alert.severity != "critical", default=None):
                worst[first.severity] += 1
                print(
                    f"seed {seed}, batch {BATCHES[seed % len(BATCHES)]}: {first.severity} {first.rule}: {first.message}"
                )
    print(f"{args.runs} healthy runs of {args.steps} steps: {worst['critical']} critical, {worst['warning']} warned")
    return int(worst["critical"] > MOST_CRITICAL_SHARE * args.runs)


if __name__ == "__main__":
    sys.exit(main())

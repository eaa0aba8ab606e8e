"""How often `compare` names a winner among groups of seeds that are equal, and how often it finds one that is better.

python -m benchmarks.equal_groups [SWEEPS]
"""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from rollwatch.processors.history.compare import Profile
from rollwatch.processors.history.groups import judge_sweep
from rollwatch.processors.history.run_history import Line

SEED_NOISE = 0.03
_STEPS = np.arange(1, 101)

Level = Callable[[np.random.Generator], float]
# Where one seed's reward ends, and how much it jitters from step to step.
SEEDS: dict[str, tuple[Level, float]] = {
    "normal": (lambda random: random.normal(0.6, SEED_NOISE), 0.02),
    "only jitter": (lambda _: 0.6, 0.05),
    "uniform": (lambda random: random.uniform(0.5, 0.7), 0.001),
    "skewed": (lambda random: 0.9 - random.exponential(0.1), 0.02),
    "heavy-tailed": (lambda random: 0.6 + 0.02 * random.standard_t(2), 0.02),
    "takes off or not": (lambda random: random.normal(random.choice([0.2, 0.8]), 0.01), 0.02),
}
SHAPES = (3, 3), (4, 2), (5, 5), (10, 10), (3, 3, 3, 3)


def share_with_a_winner(seeds: str, sizes: Sequence[int], sweeps: int, lead: float = 0.0) -> float:
    """Simulate sweeps with groups of these sizes, of which the first ends higher by `lead`."""
    (level, jitter), random = SEEDS[seeds], np.random.default_rng(0)

    def run(group: int, seed: int) -> Profile:
        rise = np.minimum(_STEPS / 60, 1) * (level(random) + lead * (not group))
        lines = {"reward": Line(_STEPS, rise + random.normal(0, jitter, len(_STEPS)))}
        return Profile(f"recipe{group}-seed{seed}", "ok", len(_STEPS), lines, {}, "finished", None)

    def has_a_winner() -> bool:
        runs = [run(group, seed) for group, size in enumerate(sizes) for seed in range(size)]
        return judge_sweep(runs).best_group is not None

    return sum(has_a_winner() for _ in range(sweeps)) / sweeps


def main(sweeps: int) -> None:
    print(f"{'seeds in each group':24}", *(f"{'+'.join(map(str, sizes)):>8}" for sizes in SHAPES))
    rows = [(name, name, 0.0) for name in SEEDS] + [
        (f"better by {n} deviations", "normal", n * SEED_NOISE) for n in (2, 4, 6)
    ]
    for title, seeds, lead in rows:
        print(
            f"{title:24}", *(f"{share_with_a_winner(seeds, sizes, sweeps, lead):8.1%}" for sizes in SHAPES), flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)

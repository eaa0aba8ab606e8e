"""The rules. They know only the vocabulary, never a trainer, a file or the name of a reward function."""

from collections.abc import Mapping
from typing import Any

import msgspec

from rollwatch.processors.rules import (
    falls,
    generation,
    liveness,
    losses,
    optimisation,
    resources,
    rewards,
    ties,
    validation,
)
from rollwatch.processors.rules.base import Rule

# Causes come before their consequences: of an incident's gravest alerts, the one listed first leads it.
RULES: tuple[type[Rule], ...] = (
    optimisation.NonFinite,
    liveness.Crash,
    rewards.RewardMissing,
    losses.LossZero,
    falls.ResumeRegression,
    generation.EosCollapse,
    generation.InvalidOutputs,
    generation.Repetition,
    optimisation.EntropyExplosion,
    optimisation.KlBlowup,
    losses.LossDivergence,
    losses.LikelihoodCollapse,
    losses.ValueDivergence,
    generation.ToolUseCollapse,
    generation.LengthCollapse,
    generation.Truncation,
    rewards.RewardZero,
    rewards.ComponentNeverPaid,
    falls.RewardCollapse,
    ties.NoSignal,
    optimisation.GradientBurst,
    optimisation.SamplerMismatch,
    generation.RoutingCollapse,
    optimisation.EntropyCollapse,
    validation.ValidationRegression,
    validation.Overfitting,
    resources.HostMemoryGrowth,
    resources.GpuMemoryGrowth,
    resources.SamplingStarvation,
    resources.Slowdown,
    liveness.Stall,
    liveness.Unreadable,
    liveness.JobFailed,
)
RULES_BY_NAME = {rule.name: rule for rule in RULES if not rule.case}


def configure(settings: Mapping[str, Mapping[str, Any]]) -> tuple[Rule, ...]:
    """Every rule, with its settings taken from `settings` by name."""
    return tuple(msgspec.convert(settings.get(rule.name, {}), rule) for rule in RULES)

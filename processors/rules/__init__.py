"""The rules. They know only the signals, never a trainer, a file or the name of a reward function."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec

from rollwatch.processors.rules import (
    answers,
    generation,
    liveness,
    losses,
    optimisation,
    regressions,
    resources,
    rewards,
    rollouts,
    sampler,
    sources,
    ties,
)
from rollwatch.processors.rules.base import Rule

_FAMILIES = (
    answers,
    generation,
    liveness,
    losses,
    optimisation,
    sampler,
    resources,
    rewards,
    regressions,
    rollouts,
    ties,
    sources,
)
RULES: tuple[type[Rule], ...] = tuple(
    sorted((rule for one in _FAMILIES for rule in one.RULES), key=attrgetter("precedence"))
)
RULES_BY_KEY = {f"{rule.name}/{rule.case}".rstrip("/"): rule for rule in RULES}
RULES_BY_NAME = {rule.name: rule for rule in RULES if not rule.case}


def configure(settings: Mapping[str, Mapping[str, Any]]) -> tuple[Rule, ...]:
    """Every rule, with its settings taken from `settings` by name."""
    return tuple(msgspec.convert(own, rule) if (own := settings.get(rule.name)) else rule() for rule in RULES)

"""Finds, by their words, the keys beneath the total: failing rollouts and tools, the sampler, and the experts."""

import re
from collections.abc import Iterable
from functools import lru_cache

from rollwatch.processors import lazy
from rollwatch.processors.key_mapping.patterns import guess, word_set, words_in
from rollwatch.processors.signals import BY_KEY, SIGNALS

_OTHER_STATISTIC = word_set("std var variance max min median p hist time coef coeff threshold config limit")
_BROKE = word_set("error errors errored exception exceptions fail fails failed failure failures crashed")
_LOST = _BROKE | word_set("timeout timeouts abort aborted cancelled canceled stale evicted dropped discarded rejected")
_MASKED_THINGS = word_set("sequence seqs rollout instances samples trajectories")  # masked tokens are routine
# An error of arithmetic, the policy's own mistake, or the routine filtering of tied groups.
_NO_LOSS = word_set(
    "kl prob probs divergence value td abs non length reward score loss processed correct filter group "
    "parse parsing format syntax compile test tests answer task wrong invalid action verify"
)
_OF_A_SHARE = word_set("rate has frequency pct percent percentage stop")
_OF_A_COUNT = word_set("count samples trajectories traces episode seqs instances total")
_OF_THE_SAMPLER = word_set("mismatch vllm sglang infer inference corr correction behave sampler sampling")
_LOG_PROBABILITY = lazy.pattern(r"log_?p(?:rob)?s?(?![a-z])", re.IGNORECASE)


def detail_keys(keys: Iterable[str]) -> dict[str, str]:
    """Return the series that these keys hold, each with the shortest key that fits."""
    found = {}
    for key in sorted(keys, key=len, reverse=True):
        if name := detail_in(key):
            found[name] = key
    return found


@lru_cache(maxsize=4096)
def detail_in(key: str) -> str | None:
    """Return the name of the series that a key holds."""
    words = frozenset(words_in(key))
    if {"max", "vio"} <= words and words.isdisjoint(("layer", "min")) and not key.endswith("/max"):
        return "expert_load"
    if "loss" in words and (words & word_set("aux balancing balance")) and words.isdisjoint(_OTHER_STATISTIC):
        return "balance_loss"
    if not words.isdisjoint(_OTHER_STATISTIC):
        return None
    if not words.isdisjoint(("tool", "tools")):
        return _of_tools(words)
    if (
        "staleness" in words or {"trajectory", "age"} <= words or {"off", "policy", "mean"} <= words
    ) and "mean" in words:
        return "staleness"
    is_accuracy = (guessed := guess(key)) is not None and guessed.signal == "accuracy"
    return _of_the_sampler(key, words) or _of_lost_rollouts(key, words) or ("accuracy" if is_accuracy else None)


def counts_zero_rewards(key: str) -> bool:
    """Whether a key is the share of samples that were paid nothing, and not that of tied groups."""
    words = frozenset(words_in(key))
    return {"zero", "reward", "rate"} <= words and words.isdisjoint(("std", "var", "variance", "advantage", "non"))


def _of_tools(words: frozenset[str]) -> str | None:
    if words.isdisjoint(_OF_A_SHARE) or not words.isdisjoint(_NO_LOSS):
        return None
    return "tool_success" if "success" in words else "tool_failures" if words & _LOST else None


def _of_the_sampler(key: str, words: frozenset[str]) -> str | None:
    is_of_it = bool(words & _OF_THE_SAMPLER)
    if "kl" in words and (is_of_it or {"sample", "train"} <= words or {"response", "error"} <= words):
        return "sampler_kl"
    is_a_difference = not words.isdisjoint(("diff", "difference")) and (is_of_it or "rollout" in words)
    return "sampler_logp_gap" if is_a_difference and _LOG_PROBABILITY.search(key) else None


def _of_lost_rollouts(key: str, words: frozenset[str]) -> str | None:
    is_masked = "masked" in words and bool(words & _MASKED_THINGS)
    if not (words & _LOST or is_masked) or (words & _NO_LOSS and not is_masked) or "token" in words:
        return None
    is_printed_alone = len(words_in(key.rpartition("/")[2])) == 1 and key.rpartition("/")[2].istitle()  # `Error 4.0%`
    if words & _OF_A_SHARE or is_printed_alone:
        return SIGNALS["failed"].labelled(BY_KEY, key)
    return SIGNALS["failed_count"].labelled(BY_KEY, key) if words & _OF_A_COUNT or "dropped" in words else None

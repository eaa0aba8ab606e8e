"""Chooses among a row's freely named keys, for the signals that no known key gave."""

from collections.abc import Collection, Iterable

from rollwatch.processors.key_mapping.patterns import (
    COUNTERS,
    NEUTRAL,
    OTHERWISE,
    SENSES,
    Guess,
    counter_in,
    guess,
    word_set,
    words_in,
)
from rollwatch.processors.signals import COMPONENT_PREFIX, RECORD_SIGNALS, is_detail

_TRACKERS_STEP = "_step"  # W&B's counts calls to `log`, so any other step is better
_THE_TASK_ITSELF = word_set("outcome task answer accuracy correct correctness verifiable final")
_NO_PART = word_set("smoothed sum penalty shaped rlhf filtered")
_NO_SET_NAME = (NEUTRAL | OTHERWISE | word_set("epoch pass samples steps")).union(*(sense.allows for sense in SENSES))

Guessed = list[tuple[str, Guess]]


def _doubt(guessed: tuple[str, Guess]) -> tuple[int, ...]:
    """Rank keys: the whole before a part, this step's value before a smoothed one, and a mean before the rest."""
    one = guessed[1]
    return (
        "smoothed" in one.words,
        one.signal == "tool_calls" and "turn" in one.words,
        bool(one.qualifiers),
        bool(one.qualifiers) and not _THE_TASK_ITSELF.issuperset(one.qualifiers),
        one.strange_scopes,
        "raw" not in one.words,
        "mean" not in one.words,
        len(one.words - NEUTRAL - {"total", "overall"}),
    )


def _ranked(keys: Iterable[str]) -> dict[str, Guessed]:
    by_signal: dict[str, Guessed] = {}
    for key, one in sorted(((key, one) for key in keys if (one := guess(key))), key=_doubt):
        by_signal.setdefault(one.signal, []).append((key, one))
    return by_signal


def training_keys(keys: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Signals that are not among the `known`, each with its likeliest key."""
    ranked = _ranked(keys)
    found = {
        name: best[0][0]
        for name, best in ranked.items()
        if name in RECORD_SIGNALS and not (name in known or is_detail(name))
    }
    if "preference_margin" in known or "preference_margin" in found:
        found.pop("reward", None)  # a mean over chosen and rejected answers is nothing to maximise
    elif "reward" in found:
        found |= _components(found["reward"], ranked["reward"])
    elif "reward" not in known and "score" in ranked:
        key, score = ranked["score"][0]
        if "mean" in score.words or found or known:  # a lone score is as likely to be one sample's
            found["reward"] = key
    return found


def _components(total: str, rewards: Guessed) -> dict[str, str]:
    """Return the components beside the total. Other scopes are tasks, which come and go with the batch."""
    scope = total.rpartition("/")[0]
    return {
        COMPONENT_PREFIX + "_".join(one.qualifiers): key
        for key, one in reversed(rewards)
        if key != total and one.qualifiers and key.rpartition("/")[0] == scope and _NO_PART.isdisjoint(one.words)
    }


def reward_rivals(taken: str, keys: Iterable[str]) -> list[str]:
    """The keys that could as well have been the reward. A part is no rival to a whole."""
    is_part = bool((chosen := guess(taken)) and chosen.qualifiers)
    rewards = _ranked(keys).get("reward", ())
    return [key for key, one in rewards if key != taken and (is_part or not (one.qualifiers or one.strange_scopes))]


def validation_keys(keys: Collection[str]) -> dict[str, list[str]]:
    """Return each validation signal's likeliest keys. Equally likely ones are those of several test sets."""
    ranked = _ranked(keys)
    wholes = [(key, one) for key, one in ranked.get("reward", ()) if not one.qualifiers]
    scores = _equal_first(wholes or ranked.get("score") or ranked.get("accuracy") or ranked.get("reward") or [])
    scores = scores or list(filter(_names_only_a_set, keys)) or list(filter(_is_pass_at_1, keys))
    found = {"validation": scores, "validation_loss": _equal_first(ranked.get("loss", []))[:1]}
    return {name: its_keys for name, its_keys in found.items() if its_keys}


def _equal_first(ranked: Guessed) -> list[str]:
    return [key for key, one in ranked if _doubt((key, one)) == _doubt(ranked[0])]


def _names_only_a_set(key: str) -> bool:
    """Whether a key is like `eval/aime`, which is how slime logs a score."""
    scope, _, name = key.partition("/")
    return scope == "eval" and "/" not in name and _NO_SET_NAME.isdisjoint(words_in(name))


def _is_pass_at_1(key: str) -> bool:
    return words_in(key)[-2:] == ["pass", "1"]


def step_key(keys: Collection[str]) -> str | None:
    # Beside an epoch, a count of batches may start again, and TRL's PPO counts samples as episodes.
    counters = COUNTERS[: COUNTERS.index("batch" if "epoch" in keys else "epoch")]
    ranked = [
        (key == _TRACKERS_STEP, counters.index(counter), "global" not in key, place, key)
        for place, key in enumerate(keys)
        if (counter := counter_in(key)) in counters and (counter == "step" or _TRACKERS_STEP not in keys)
    ]
    return min(ranked)[-1] if ranked else None

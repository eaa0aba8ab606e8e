"""Splits a name into words, and spells each one way: `Avg Response Len` and `mean_completion_length` are alike."""

import re
from functools import lru_cache

_LONGEST_NAME = 200
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[\u03bc\u03c3]|平均|奖励|损失|长度|熵")
_SPELLINGS = {
    "reward": "rewards rew rews rwd rwds 奖励",
    "score": "scores",
    "return": "returns",
    "mean": "avg average averaged ave means \u03bc 平均",
    "std": "stdev stddev sd \u03c3",
    "max": "maximum",
    "min": "minimum",
    "loss": "losses 损失",
    "length": "len lens lengths 长度",
    "token": "tokens tok toks",
    "response": "responses resp res completion completions comp gen generation generated output outputs",
    "sequence": "seq sequences",
    "entropy": "ent entropies 熵",
    "kl": "kld kldiv kls",
    "grad": "gradient grads",
    "policy": "actor act pg pol pi",
    "value": "critic cri vf v",
    "rate": "ratio frac fraction share",
    "truncated": "trunc",
    "accuracy": "acc accs",
    "margin": "margins",
    "train": "training trainer",
    "eval": "evaluation evaluating evaluated evaluate evals val validation validating heldout",
    "iteration": "iter itr it",
    "episode": "ep episodes",
    "rollout": "rollouts",
    "group": "groups",
    "advantage": "adv advs advantages",
    "time": "timing timeperf times seconds sec secs duration elapsed latency runtime",
    "count": "counts num n cnt",
    "turn": "turns",
    "call": "calls",
    "distillation": "distill teacher kd",
    "smoothed": "ema ewma running moving rolling smooth ma window recent last cumulative cum",
}
_SPELLED = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def words_in(text: str) -> list[str]:
    return [_SPELLED.get(word, word) for word in map(str.lower, _WORD.findall(text, 0, _LONGEST_NAME))]


@lru_cache(maxsize=4096)
def scores_the_task(component: str) -> bool:
    """Whether a reward component says if the answer was right, rather than how it looked."""
    words = word_set(" ".join(words_in(component)))
    is_of_the_outcome = words & word_set("accuracy correct correctness outcome success solve solved pass verifiable")
    return bool(is_of_the_outcome) and words.isdisjoint(word_set("format length count tag tags token penalty"))


@lru_cache(maxsize=4096)
def is_of_validation(key: str) -> bool:
    """`test` and `valid` say so only in front, since `unit_test_reward` and `json_valid` are of training."""
    words, scopes = words_in(key), key.lower().split("/")[:-1]
    if "time" in words:
        return key.startswith(("eval_", "eval/"))
    is_called_test = words[:1] == ["test"] or words == ["valid", "loss"] or not {"test", "valid"}.isdisjoint(scopes)
    is_reward_function = key.removeprefix("train/").startswith("rewards/") and "eval" not in scopes
    return (is_called_test or "eval" in words) and not is_reward_function

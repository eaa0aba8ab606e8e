"""What a key may mean, by the words in it."""

from functools import lru_cache

from msgspec import Struct

from rollwatch.processors import lazy

_LONGEST_NAME = 200
_WORD = lazy.pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[\u03bc\u03c3]|平均|奖励|损失|长度|熵")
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
    """Whether a key is of validation. `test` and `valid` count only in front, unlike in `json_valid`."""
    words, scopes = words_in(key), key.lower().split("/")[:-1]
    if "time" in words:
        return key.startswith(("eval_", "eval/"))
    is_called_test = words[:1] == ["test"] or words == ["valid", "loss"] or not {"test", "valid"}.isdisjoint(scopes)
    is_reward_function = key.removeprefix("train/").startswith("rewards/") and "eval" not in scopes
    return (is_called_test or "eval" in words) and not is_reward_function


# Words that say where or how a figure was taken, and not what it is.
NEUTRAL = word_set(
    "mean train eval test batch step iteration rollout episode group all env per global metrics stats current this "
    "agg grpo ppo rl rloo dapo gspo reinforce dpo sft optim optimizer"
)
# Words that make a figure something else: another statistic, a time, a setting, or a sentence.
OTHERWISE = word_set(
    "std var variance max min median range diff delta change gap improvement best worst hist histogram p q ci "
    "time ms s sps speed profiling count zero nonzero nan coef coeff weight weights scale beta alpha threshold target "
    "aux config cfg args hparams params baseline old prev previous initial fn func funcs type name mode path id "
    "the is are was be we a an his her"
)
_HOLDS_A_VALUE = lazy.pattern(r"""[=:] ?[-+\d'"]| [-+]?\d++\.\d""")  # so it is a piece of a line, and no name


class Sense(Struct, frozen=True):
    """A key has this sense if it has one word of each of `needs`, and apart from its scope only words that we allow."""

    signal: str
    needs: tuple[frozenset[str], ...]
    allows: frozenset[str]
    forbids: frozenset[str]  # even in the scope
    takes_any_qualifier: bool = False


def _sense(signal: str, needs: str, allows: str = "", forbids: str = "", *, takes_any_qualifier: bool = False) -> Sense:
    groups = tuple(word_set(group) for group in needs.split("+"))
    allowed = word_set(allows).union(*groups)
    return Sense(signal, groups, allowed, (OTHERWISE | word_set(forbids)) - allowed, takes_any_qualifier)


_NO_REWARD = (
    "loss kl entropy advantage margin chosen rejected accuracies rate pct percent model norm normalized normalised "
    "centered whitened non clip clipped unique grad corr correlation pos neg positive negative abs lr"
)
_NO_LENGTH = "prompt input total episode correct incorrect global reward context penalty terminated"
_NO_LOSS = "value kl entropy reward"

# The first sense that fits is the key's.
SENSES = (
    _sense("tied", "zero + std variance var advantage + rate", "reward"),
    _sense("preference_margin", "reward + margin"),
    _sense("chosen_reward", "reward + chosen"),
    _sense("rejected_reward", "reward + rejected"),
    _sense("preference_accuracy", "reward + accuracies"),
    _sense("reward_std", "reward + std", "dev total raw"),
    _sense("reward_max", "reward + max", "total raw"),
    _sense("reward", "reward", "total overall raw combined", _NO_REWARD, takes_any_qualifier=True),
    _sense("distillation_loss", "distillation + loss kl"),
    _sense("value_loss", "value + loss"),
    _sense("kl", "kl", "div divergence ref reference base policy to loss penalty token", "mismatch approx ppo"),
    _sense("loss", "loss", "total policy lm", _NO_LOSS),
    _sense("entropy", "entropy", "policy token response", "objective"),
    _sense("grad_norm", "grad + norm", "policy total", "value"),
    _sense("grad_norm", "gnorm gradnorm gn"),
    _sense("learning_rate", "lr", "policy", "value"),
    _sense("learning_rate", "learning + rate", "policy", "value"),
    _sense("truncated", "truncated + rate", "response", "prompt"),
    _sense("truncated", "truncation", "response rate", "prompt"),
    _sense("max_length", "length + max + response", "token", _NO_LENGTH),
    _sense("length", "length", "response answer sequence token", _NO_LENGTH),
    _sense("length", "token + response", "", _NO_LENGTH),
    _sense("length", "token + mean", "response count new", _NO_LENGTH),
    _sense("tool_calls", "tool + call", "count"),
    _sense("tool_calls", "turn", "count", "total"),
    _sense("step_seconds", "step + time", "total"),
    # No signals by themselves: they stand in for a reward or a validation score that has no better key.
    _sense("score", "score return r", "total overall raw", _NO_REWARD),
    _sense(
        "accuracy", "accuracy success correct solve solved win em", "rate answer overall exact match", "token format"
    ),
)


class Guess(Struct, frozen=True):
    signal: str
    words: frozenset[str]
    qualifiers: tuple[str, ...]  # unknown words beside the subject, such as `format` in `format_reward`
    strange_scopes: int  # unknown words in front of it, such as `math` in `env/math/reward`


@lru_cache(maxsize=4096)
def guess(key: str) -> Guess | None:
    if _HOLDS_A_VALUE.search(key):
        return None
    parts = [words_in(part) for part in key.split("/", 16)]
    words = frozenset(word for part in parts for word in part)
    for sense in SENSES:
        if any(map(words.isdisjoint, sense.needs)) or not words.isdisjoint(sense.forbids):
            continue
        subject = next(place for place, part in enumerate(parts) if not sense.needs[0].isdisjoint(part))
        unknown = [[word for word in part if word not in NEUTRAL and word not in sense.allows] for part in parts]
        qualifiers = tuple(word for part in unknown[subject:] for word in part)
        if sense.takes_any_qualifier or not qualifiers:
            return Guess(sense.signal, words, qualifiers, sum(map(len, unknown[:subject])))
    return None


# What a loop may count, best first. The last two count something else in many trainers.
COUNTERS = ("step", "iteration", "update", "round", "batch", "rollout", "episode", "epoch")
_OF_THE_TRAINER = (NEUTRAL | word_set("misc system progress opt idx index number count total")) - {"mean", "per"}


@lru_cache(maxsize=1024)
def counter_in(key: str) -> str | None:
    """What a key such as `grpo_step` or `iter` counts."""
    words = words_in(key)
    while words and words[-1] in ("idx", "index", "number", "count"):
        words.pop()
    is_plural = key.lower().endswith("s")
    if not words or is_plural or words[-1] not in COUNTERS or not _OF_THE_TRAINER.issuperset(words[:-1]):
        return None
    return None if {"eval", "test", "total"} & {*words} else words[-1]

"""What to tell the owner about the reward's key: that we found none, or that we had to choose."""

from collections.abc import Collection
from functools import lru_cache

from rollwatch.processors.assembly.items import Meanings
from rollwatch.processors.key_mapping import guesses
from rollwatch.processors.key_mapping.known import short_name
from rollwatch.processors.key_mapping.layout import layout_of
from rollwatch.processors.key_mapping.patterns import NEUTRAL, counter_in, guess, is_of_validation, word_set, words_in
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.wording import listed, printable

_PROVE_RL = word_set("reward advantage rollout grpo ppo rloo reinforce clipfrac")
_SUGGEST_RL = word_set("kl entropy policy response episode return")  # SFT may log one of these, but hardly two
_NEED_NO_REWARD = word_set("preference_margin chosen_reward rejected_reward preference_accuracy distillation_loss")
_LIKE_A_REWARD = word_set("reward score return accuracy success correct solve solved pass win r")
_UNLIKE_A_REWARD = word_set(
    "std min max time count token length loss lr rate norm epoch steps kl entropy advantage clip clipfrac memory mem "
    "percentage timestamp elapsed"
)
_TRAINERS_KEYS = frozenset({"epoch", "learning_rate"})
_LONGEST_SHOWN = 60


def unseen_reward(keys: Collection[str], signals: Collection[str]) -> str | None:
    """Why nobody can say that this run is well, if its keys show that it is RL and none of its signals is a reward."""
    if "reward" in signals or any(map(_stands_for_the_reward, signals)) or not _is_rl(tuple(keys)):
        return None
    likely = [f"`{_shown(key)}`" for key in likely_rewards(keys)]
    hint = f"It may be {listed(likely).replace(' and `', ' or `')}" if likely else "If the log has one"
    remedy = "name it in a [[format]], which `rollwatch inspect` prints"
    return f"This looks like an RL run, but we found no reward in it. {hint}: {remedy}."


def reward_choice(keys: Collection[str], meanings: Meanings = ()) -> str | None:
    """Which key was taken for the reward, if another could as well have been."""
    return None if any(name == "reward" for name, _ in meanings) else _choice(tuple(keys))


def likely_rewards(keys: Collection[str]) -> list[str]:
    """Keys that could hold a reward that we did not find, the likeliest first."""
    taken = {key for _, key in layout_of(tuple(keys)).training}
    free = [key for key in keys if not (key in taken or is_of_validation(key) or counter_in(key))]
    suggestive = [key for key in free if not _LIKE_A_REWARD.isdisjoint(words_in(key))]
    unexplained = [key for key in free if not (guess(key) or NEUTRAL.issuperset(words_in(key)))]
    plain = [key for key in unexplained if _UNLIKE_A_REWARD.isdisjoint(words_in(key))]
    return list(dict.fromkeys(sorted(suggestive, key=lambda key: len(_UNLIKE_A_REWARD & {*words_in(key)})) + plain))


def _stands_for_the_reward(signal: str) -> bool:
    return signal in _NEED_NO_REWARD or signal == "batch_reward" or signal.startswith(COMPONENT_PREFIX)


@lru_cache(maxsize=64)  # a snapshot is taken at every scrape
def _is_rl(keys: tuple[str, ...]) -> bool:
    words = {word for key in keys if not is_of_validation(key) for word in words_in(key)}
    return not _PROVE_RL.isdisjoint(words) or len(_SUGGEST_RL & words) > 1


@lru_cache(maxsize=64)
def _choice(keys: tuple[str, ...]) -> str | None:
    layout = layout_of(keys)
    taken = dict(layout.training).get("reward")
    # Any loop may say `reward` beside `avg_reward`, but among a Trainer's keys there is no doubt.
    is_a_trainers_own = "reward" not in layout.guessed and (taken != "reward" or _TRAINERS_KEYS.issubset(keys))
    if taken is None or is_a_trainers_own:
        return None
    rivals = guesses.reward_rivals(
        taken, [key for key in keys if not is_of_validation(key) and short_name(key) != "reward"]
    )
    others = listed([f"`{_shown(key)}`" for key in rivals]).replace(" and `", " or `") if rivals else None
    return others and f"We took `{_shown(taken)}` for the reward, and not {others}."


def _shown(key: str) -> str:
    return printable(key[:_LONGEST_SHOWN])

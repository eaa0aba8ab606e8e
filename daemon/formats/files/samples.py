"""One rollout in a dump of them: which keys hold its step, its text and its rewards."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from zlib import crc32

from msgspec import Struct

from rollwatch.daemon.text import clean_text
from rollwatch.processors import limits
from rollwatch.processors.key_mapping.layout import as_number, as_step, layout_of
from rollwatch.processors.masking import mask

# In each list the first key present wins, whatever its case.
_TEXTS = ("completion", "output", "response", "generation", "model_output", "completions", "outputs", "responses")
_PROMPTS = ("uid", "group_id", "prompt_id", "prompt", "input", "question", "problem", "query")
_TOTALS = ("score", "total_reward", "reward_total", "reward", "rewards", "scores")
_TOKENS = ("completion_tokens", "response_tokens", "output_tokens", "completion_ids", "response_ids")
_SOURCES = (
    "data_source",
    "datasource",
    "env",
    "env_name",
    "environment",
    "task_name",
    "domain",
    "dataset",
    "source",
    "task",
)
_ERRORS = ("error", "has_error", "exception", "timed_out")
_OF_A_WHOLE_STEP = ("loss", "grad_norm", "learning_rate", "lr", "reward_std")
_NAMES_A_REWARD = re.compile(r"(?<![a-z])(?:rewards?|score|acc|accuracy)(?![a-z])", re.IGNORECASE)
_NO_COMPONENT = re.compile(r"mean|avg|std|min|max|penalty|overlong|time|weight", re.IGNORECASE)
_WORDS_OF_A_PROMPT = 3  # a column called `task` may hold the prompt itself
_TRLS_LAST_COLUMN = "advantage"


class SampleKeys(Struct, frozen=True):
    step: str
    text: str
    prompt: str | None  # or whatever else is the same throughout a group
    total: str | None
    components: tuple[str, ...]
    tokens: str | None
    source: str | None
    error: str | None

    def all(self) -> list[str]:
        named = self.step, self.text, self.prompt, self.total, self.tokens, self.source, self.error, *self.components
        return list(dict.fromkeys(filter(None, named)))


class Sample(Struct, frozen=True):
    step: int
    text: str
    group: int | None
    reward: float | None
    components: dict[str, float]
    is_summed: bool  # the reward is our sum of the components, without the trainer's weights
    tokens: float | None
    source: str | None
    has_failed: bool | None  # None if the dump does not say


@lru_cache(maxsize=16)
def sample_keys(keys: tuple[str, ...]) -> SampleKeys | None:
    """A dataset has no step, and a step's own row may quote a completion, so neither is taken for a rollout."""
    by_lower = {key.lower(): key for key in keys}

    def first_of(names: Sequence[str]) -> str | None:
        return next((by_lower[name] for name in names if name in by_lower), None)

    if (text := first_of(_TEXTS)) is None or first_of(_OF_A_WHOLE_STEP) or not (step := layout_of(keys).step_key):
        return None
    total = first_of(_TOTALS)
    components = tuple(key for key in keys if _NAMES_A_REWARD.search(key) and not _NO_COMPONENT.search(key))
    if _TRLS_LAST_COLUMN in keys and text == "completion" and keys[:2] == ("step", "prompt") and total != "score":
        components = keys[keys.index(text) + 1 : keys.index(_TRLS_LAST_COLUMN)] or components
    components = tuple(key for key in components if key.lower() not in _TOTALS)[: limits.LABELS]
    if total is None and not components:
        return None
    return SampleKeys(
        step, text, first_of(_PROMPTS), total, components, first_of(_TOKENS), first_of(_SOURCES), first_of(_ERRORS)
    )


def samples_in(row: Mapping[str, Any], keys: SampleKeys) -> Iterator[Sample]:
    """A row holds one sample, or a group with a list under each key."""
    if (step := as_step(row.get(keys.step))) is None:
        return
    texts, totals = row.get(keys.text), row.get(keys.total or "")
    if isinstance(texts, list) and isinstance(totals, list) and len(texts) == len(totals):
        wanted = keys.all()
        listed = {key: value for key in wanted if isinstance(value := row.get(key or ""), list)}
        listed = {key: value for key, value in listed.items() if len(value) == len(texts)}
        group = None if keys.prompt in listed else _group_of(row, keys)
        for place in range(len(texts)):
            one = {key: listed[key][place] if key in listed else row.get(key) for key in wanted if key}
            yield _sample(step, one, keys, _group_of(one, keys) if group is None else group)
    else:
        yield _sample(step, row, keys, _group_of(row, keys))


def _sample(step: int, row: Mapping[str, Any], keys: SampleKeys, group: int | None) -> Sample:
    components: dict[str, float] = {}
    total = row.get(keys.total or "")
    for key in (*keys.components, *([keys.total] if keys.total and isinstance(total, dict) else ())):
        parts = value if isinstance(value := row.get(key), dict) else {key: value}
        components |= {_label(name): paid for name, part in parts.items() if (paid := _finite(part)) is not None}
    is_summed = keys.total is None or isinstance(total, dict)
    if (
        is_summed
        and (stated := next((components.pop(name) for name in ("total", "overall") if name in components), None))
        is not None
    ):
        total, is_summed = stated, False
    elif is_summed:
        total = sum(components.values()) if components else None
    tokens = row.get(keys.tokens or "")
    count = float(len(tokens)) if isinstance(tokens, list) else _finite(tokens)
    source = row.get(keys.source or "")
    is_a_name = (
        isinstance(source, str) and 0 < len(source) <= limits.LABEL_CHARS and source.count(" ") < _WORDS_OF_A_PROMPT
    )
    failed = bool(row.get(keys.error)) if keys.error else None
    text, name = _text_of(row.get(keys.text)), mask(_label(source)) if is_a_name else None
    return Sample(step, text, group, _finite(total), components, is_summed, count, name, failed)


def _group_of(row: Mapping[str, Any], keys: SampleKeys) -> int | None:
    prompt = row.get(keys.prompt or "")
    return None if prompt is None else crc32(str(prompt).encode(errors="replace"))


def _label(name: object) -> str:
    return clean_text(str(name)[: limits.LABEL_CHARS])


def _finite(value: Any) -> float | None:
    number = as_number(value) if not isinstance(value, int) or abs(value) < 2**63 else None
    return number if number is not None and math.isfinite(number) else None


def _text_of(completion: Any) -> str:
    """A conversation's text is what its turns say."""
    if isinstance(completion, list):
        turns = (turn.get("content") if isinstance(turn, dict) else turn for turn in completion)
        return "\n".join(turn for turn in turns if isinstance(turn, str))
    return "" if completion is None else str(completion)

"""One rollout in a dump of them: which keys hold its step, its text and its rewards."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from rollwatch.daemon.formats.picking import hash_of
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy, limits
from rollwatch.processors.events import Rollout
from rollwatch.processors.key_mapping.layout import as_number, as_step, layout_of
from rollwatch.processors.masking import mask

# In each list the first key present wins, whatever its case.
_TEXTS = (
    *("completion", "output", "response", "generation", "model_output", "generated_text", "response_text"),
    *("output_response", "completions", "outputs", "responses", "generations"),
)
_PROMPTS = ("prompt", "input", "question", "problem", "query", "input_prompt", "prompt_text", "prompts")
_GROUPS = ("uid", "group_id", "prompt_id")
_SOLUTIONS = ("gts", "ground_truth", "solution", "gold", "gold_answer", "reference", "target", "label", "answer")
_TOTALS = ("score", "total_reward", "reward_total", "reward", "rewards", "scores")
_ADVANTAGES = ("advantage", "advantages")
_TOKENS = ("completion_tokens", "response_tokens", "output_tokens", "completion_ids", "response_ids")
_SOURCES = (
    *("data_source", "datasource", "env", "env_name", "environment"),
    *("task_name", "domain", "dataset", "source", "task"),
)
_ERRORS = ("error", "has_error", "exception", "timed_out")
_SPLITS = ("split", "mode", "phase", "stage")
_OF_A_WHOLE_STEP = ("loss", "grad_norm", "learning_rate", "lr", "reward_std")
_NAMES_A_REWARD = lazy.pattern(r"(?<![a-z])(?:rewards?|score|acc|accuracy)(?![a-z])", re.IGNORECASE)
_NO_COMPONENT = lazy.pattern(r"mean|avg|std|min|max|penalty|overlong|time|weight", re.IGNORECASE)
TEXT_OR_TURNS = str, list
_SCALARS = str, int, float
_WORDS_OF_A_PROMPT = 3  # a column called `task` may hold the prompt itself


class SampleKeys(Struct, frozen=True):
    step: str | None
    text: str
    prompt: str | None
    group: str | None  # whatever is the same throughout a group
    solution: str | None
    total: str | None
    advantage: str | None
    tokens: str | None
    source: str | None
    error: str | None
    split: str | None
    components: tuple[str, ...]
    is_beside_a_step: bool  # the row is a step's own, and quotes some of its completions

    @property
    def make_records(self) -> bool:
        """Whether a step's samples can stand for the step."""
        return bool(self.step and (self.total or self.components)) and not self.is_beside_a_step

    def texts(self) -> tuple[str | None, ...]:
        return self.text, self.prompt, self.group, self.solution, self.source, self.split

    def all(self) -> list[str]:
        named = *self.texts(), self.step, self.total, self.advantage, self.tokens, self.error, *self.components
        return list(dict.fromkeys(filter(None, named)))


class DumpedSample(Struct, frozen=True, gc=False):
    step: int | None
    rollout: Rollout
    group: int | None
    is_summed: bool  # the reward is our sum of the components, without the trainer's weights
    tokens: float | None
    has_failed: bool | None  # None if the dump does not say
    is_validation: bool


@lru_cache(maxsize=16)
def sample_keys(keys: tuple[str, ...]) -> SampleKeys | None:
    """Return None unless a row with these keys holds an answer. A dataset's rows have neither step nor reward."""
    by_lower = {key.lower(): key for key in keys}

    def first_of(names: Sequence[str]) -> str | None:
        return next((by_lower[name] for name in names if name in by_lower), None)

    if (text := first_of(_TEXTS)) is None:
        return None
    step, total, advantage = layout_of(keys).step_key, first_of(_TOTALS), first_of(_ADVANTAGES)
    components = tuple(key for key in keys if _NAMES_A_REWARD.search(key) and not _NO_COMPONENT.search(key))
    if advantage and text == "completion" and keys[:2] == ("step", "prompt") and total != "score":  # TRL and ms-swift
        components = keys[keys.index(text) + 1 : keys.index(advantage)] or components
    components = tuple(key for key in components if key.lower() not in (*_TOTALS, *_SOLUTIONS))[: limits.LABELS]
    prompt, is_beside_a_step = first_of(_PROMPTS), first_of(_OF_A_WHOLE_STEP) is not None
    if not (total or components or (step and (prompt or is_beside_a_step))):
        return None
    if is_beside_a_step:
        total, components = None, ()
    others = map(first_of, (_TOKENS, _SOURCES, _ERRORS, _SPLITS))
    group, solution = first_of(_GROUPS) or prompt, first_of(_SOLUTIONS)
    tokens, source, error, split = others
    named = step, text, prompt, group, solution, total, advantage, tokens, source, error, split
    return SampleKeys(*named, components, is_beside_a_step)


def samples_in(row: Mapping[Any, Any], keys: SampleKeys) -> Iterator[DumpedSample]:
    """Yield a row's sample, or its several if it has a list under each key."""
    texts = row.get(keys.text)
    if not isinstance(texts, list) or not _is_a_batch(texts, row.get(keys.total or keys.advantage)):
        rows = [row] if isinstance(texts, TEXT_OR_TURNS) or keys.make_records else []
    else:
        wanted = keys.all()
        listed = {key for key in wanted if isinstance(row.get(key), list) and len(row[key]) == len(texts)}
        listed -= {key for key in (keys.prompt, keys.group) if key in listed and _is_a_conversation(row[key])}
        rows = [
            {key: row[key][place] if key in listed else row.get(key) for key in wanted} for place in range(len(texts))
        ]
    for one in rows:
        step = one.get(keys.step)
        step = as_step(int(step) if type(step) is str and step.isdecimal() and len(step) < 13 else step)
        if step is not None or keys.step is None:
            yield _sample(step, one, keys)


def _is_a_batch(texts: list[Any], scores: Any) -> bool:
    return (isinstance(scores, list) and len(scores) == len(texts)) or (
        scores is None and not _is_a_conversation(texts)
    )


def _is_a_conversation(value: list[Any]) -> bool:
    return any(isinstance(turn, dict) for turn in value)


def _sample(step: int | None, row: Mapping[Any, Any], keys: SampleKeys) -> DumpedSample:
    components: dict[str, float] = {}
    total = row.get(keys.total)
    for key in (*keys.components, *([keys.total] if keys.total and isinstance(total, dict) else ())):
        parts = value if isinstance(value := row.get(key), dict) else {key: value}
        components |= {_label(name): paid for name, part in parts.items() if (paid := _finite(part)) is not None}
    is_summed = keys.total is None or isinstance(total, dict)
    if is_summed and (stated := next((name for name in ("total", "overall") if name in components), None)):
        total, is_summed = components.pop(stated), False
    elif is_summed:
        total = sum(components.values()) if components else None
    tokens, prompt, solution = row.get(keys.tokens), row.get(keys.prompt), row.get(keys.solution)
    prompt = None if prompt is None else _prompt_of(prompt)
    rollout = Rollout(
        text=_text_of(row.get(keys.text)),
        prompt=prompt,
        reward=_finite(total),
        components=components if len(components) <= limits.LABELS else dict(list(components.items())[: limits.LABELS]),
        solution=str(solution) if isinstance(solution, _SCALARS) else None,
        source=_name_in(source) if isinstance(source := row.get(keys.source), str) else None,
        group=hash_of(row.get(keys.group) if prompt is None else prompt),
        advantage=_finite(row.get(keys.advantage)),
    )
    group = rollout.group if keys.group == keys.prompt else hash_of(row.get(keys.group))
    count = float(len(tokens)) if isinstance(tokens, list) else _finite(tokens)
    failed = bool(row.get(keys.error)) if keys.error else None
    is_validation = isinstance(split := row.get(keys.split), str) and split.startswith(("val", "eval", "test"))
    return DumpedSample(step, rollout, group, is_summed, count, failed, is_validation)


def _name_in(source: str) -> str | None:
    return (
        _masked_label(source)
        if 0 < len(source) <= limits.LABEL_CHARS and source.count(" ") < _WORDS_OF_A_PROMPT
        else None
    )


@lru_cache(maxsize=256)
def _masked_label(name: str) -> str:
    return mask(_label(name))


def _label(name: object) -> str:
    return clean_text(str(name)[: limits.LABEL_CHARS])


def _finite(value: Any) -> float | None:
    if value is None:
        return None
    number = as_number(value) if not isinstance(value, int) or abs(value) < 2**63 else None
    return number if number is not None and abs(number) < limits.LARGEST_VALUE else None


def _prompt_of(prompt: Any) -> str:
    """Spell a prompt. A conversation has each role on a line of its own, as a decoded chat template does."""
    if not isinstance(prompt, list):
        return str(prompt)
    return "\n".join(
        f"{one.get('role')}\n{one.get('content')}" if isinstance(one, dict) else str(one) for one in prompt
    )


def _text_of(completion: Any) -> str:
    """Return a completion's text. A conversation's is what its turns say."""
    if isinstance(completion, list):
        turns = (turn.get("content") if isinstance(turn, dict) else turn for turn in completion)
        return "\n".join(turn for turn in turns if isinstance(turn, str))
    return "" if completion is None else str(completion)

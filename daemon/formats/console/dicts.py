"""Dicts on a line of their own: Hugging Face Trainer, TRL, Unsloth, ms-swift, JSON-lines files and role logs."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.console.freeform_blocks import opens_a_dict
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.files.samples import sample_keys, samples_in
from rollwatch.daemon.formats.mappings import as_metrics
from rollwatch.daemon.formats.picking import picked
from rollwatch.daemon.formats.stretches import Stretch
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Ended, Item, Meanings, Plan, Row, Rows, Started
from rollwatch.processors.events import PHASES, STRAY, Comparison, Fields, Identity, Recognised, RewardBatch, Skipped
from rollwatch.processors.key_mapping.known import is_known
from rollwatch.processors.key_mapping.layout import as_number, as_step, layout_of
from rollwatch.processors.key_mapping.patterns import guess, is_of_validation

_MEANT_FOR_US = lazy.pattern(r"""['"](?:loss|reward|message|train_runtime|eval_loss|step)['"]\s*:""")
_STEP_OF_TOTAL = lazy.pattern(r"(\d{1,12})/(\d{1,12})")
_SWIFT_STEP, _MEGATRON_SWIFT_STEP = "global_step/max_steps", "iteration"
_ROLLOUT_KEYS = frozenset({"prompt", "completion", "response", "input", "output", "messages"})
_MOST_VALUED_KEYS = 256


class Dicts(Struct, gc=False):
    meanings: Meanings = ()  # the user's
    logs_learning_rate: bool = False
    valued: set[str] = set()  # keys that can be training signals, and have held a number in JSON
    total_steps: int | None = None

    def read(self, line: str, speaker: Speaker) -> Said:
        text = line.lstrip()
        if not text.startswith("{") or opens_a_dict(text.rstrip()):
            return None
        if (mapping := _find_dict(text)) is None:
            return [UNPARSABLE] if _MEANT_FOR_US.search(text, 0, 4096) else ()
        if "log_history" in mapping:
            return [Skipped("repeated")]  # ms-swift ends its logs with every record again
        identity = _identity_of(mapping)
        if (said := _role_message(mapping, speaker.rank)) is None:
            if text[1:].lstrip().startswith('"'):
                said = self.read_json(mapping, "jsonl", speaker.rank, len(text))
            else:
                said = self.read_fields(as_metrics(mapping), "trainer", speaker.rank, len(text))
        return [*identity, *said]

    def read_json(self, mapping: dict[str, Any], format_name: str, rank: int | None, size_bytes: int) -> Sequence[Item]:
        """Take one object of a file, and what it says of the run's length."""
        fields = self._with_nulls_read(as_metrics(mapping), is_verls=mapping.keys() == {"step", "data"})
        items = [*self.read_fields(fields, format_name, rank, size_bytes), *_quoted_samples(mapping)]
        if (total := _total_steps(fields)) and total != self.total_steps:
            self.total_steps = total
            items.insert(0, Plan(total))
        return [*items, Ended("after_training")] if _is_complete(fields) else items

    def read_fields(self, fields: Fields, format_name: str, rank: int | None, size_bytes: int) -> Sequence[Item]:
        # A Trainer's summary has several figures, so a lone one in its log is some other program's.
        if "train_runtime" in fields and (len(fields) > 1 or not self.logs_learning_rate):
            return Recognised(format_name), Ended()
        if "learning_rate" in fields:
            self.logs_learning_rate = True
        position = fields.get(_SWIFT_STEP) or fields.get(_MEGATRON_SWIFT_STEP)
        if position and (swift := _STEP_OF_TOTAL.fullmatch(str(position))):
            return Plan(int(swift[2])), Row("ms-swift", fields, int(swift[1]), rank, size_bytes)
        if "epoch" not in fields and _is_of_one_sample(fields, self.meanings):
            return (STRAY,)
        return (Row(format_name, fields, None, rank, size_bytes),)

    def _with_nulls_read(self, fields: Fields, *, is_verls: bool) -> Fields:
        """Read nulls as NaN or as absent. verl writes null for NaN, and others for whatever a row does not have."""
        if is_verls:
            return {key: math.nan if value is None else value for key, value in fields.items()}
        if len(self.valued) < _MOST_VALUED_KEYS:
            self.valued.update(key for key in _training_keys(tuple(fields)) if fields[key] is not None)
        if None not in fields.values():
            return fields
        present = {key: value for key, value in fields.items() if value is not None}
        layout = layout_of(tuple(present), self.meanings)
        is_aside = not layout.defining and (layout.has_validation or not layout.training)  # an evaluation, a summary
        missing = () if is_aside else self.valued
        return {key: value for key, value in fields.items() if key in present or key in missing or not _is_read(key)}


def _quoted_samples(row: dict[str, Any]) -> list[Item]:
    """Return the completions that a step's own row quotes."""
    keys = sample_keys(tuple(row)) if len(row) <= mappings.MAX_KEYS else None
    samples = list(samples_in(row, keys)) if keys and keys.is_beside_a_step else []
    return [picked((one.rollout for one in samples), samples[0].step)] if samples else []


def batch_after(row: Row, stretch: Stretch) -> Rows | None:
    """Return the rows of a stretch that follows this one, or None if their values may say more than it did."""
    is_plain = row.format in ("trainer", "jsonl") and _KEYS_OF_PROGRESS.isdisjoint(row.fields)
    if not is_plain or list(row.fields) != list(stretch.fields):
        return None
    batch, bar = Rows(row.format, stretch.fields, stretch.size, size_bytes=stretch.last_chars), stretch.last_bar
    if bar is None:
        return batch
    return replace(batch, bar_steps=stretch.bar_steps, bar_total=bar.total, bar_step_seconds=bar.step_seconds)


@lru_cache(maxsize=64)
def _training_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if _is_read(key) and not is_of_validation(key)]


def _is_read(key: str) -> bool:
    return is_known(key) or guess(key) is not None


def _is_of_one_sample(fields: Fields, meanings: Meanings) -> bool:
    """Whether a reward function printed it: with the model's text, or with scores and nothing else that a step has."""
    if not _ROLLOUT_KEYS.isdisjoint(fields):
        return True
    layout = layout_of(tuple(fields), meanings)
    return (
        bool(layout.guessed)
        and not layout.step_key
        and {name.partition("/")[0] for name, _ in layout.training} == {"reward"}
    )


def _find_dict(line: str) -> dict[str, Any] | None:
    """Return a line's dict. Another stream's text may follow it, and a killed attempt's half of a dict precede it."""
    candidates = [line[: line.rfind("}") + 1], line[: line.find("}") + 1]]
    restart = max(line.rfind("{'loss': "), line.rfind('{"loss": '))
    if restart > 0 and "}" not in line[:restart] and line.startswith(line[restart : restart + 7]):
        candidates.append(line[restart : line.rfind("}") + 1])
    for candidate in dict.fromkeys(filter(None, candidates)):
        if isinstance(mapping := mappings.parse(candidate), dict):
            return mapping
    return None


_SPEAKERS = ("user", "assistant", "system", "tool")  # a printed chat turn has a role too


def _role_message(mapping: dict[str, Any], rank: int | None) -> Said:
    said: Item
    match mapping.get("message"):
        case "reward_batch":
            fields = mappings.plain(mapping)
            counts = (_count(fields.get(key)) for key in ("count", "invalid_payloads", "invalid_actions"))
            count, payloads, actions = counts
            said = RewardBatch(count, as_number(fields.get("mean_reward")), payloads, actions, fields)
        case "eval_result":
            said = Comparison(mappings.plain({key: value for key, value in mapping.items() if key != "episodes"}))
        case "training_start":
            said = Started(rank)
        case "training_done" | "job_done":
            said = Ended()
        case _:
            return None
    return [Recognised("role log"), said]


def _identity_of(mapping: dict[str, Any]) -> list[Identity]:
    role = _word(mapping.get("role"))
    phase = _word(mapping.get("phase") or mapping.get("training_phase") or mapping.get("stage"))
    identity = Identity(None if role in _SPEAKERS else role, phase if phase in PHASES else None)
    return [identity] if identity.role or identity.phase else []


def _word(value: Any) -> str | None:
    return clean_text(value[: limits.LABEL_CHARS]).lower() or None if isinstance(value, str) else None


def _count(value: Any) -> float:
    number = as_number(value)
    return number if number is not None and 0 <= number < 1e9 else 0.0


_TINKER_DONE = "progress/done_frac"  # after this row's step, which counts from 0
_KEYS_OF_PROGRESS = frozenset({_TINKER_DONE, "current_steps", "max_steps"})


def _total_steps(fields: Fields) -> int | None:
    if "current_steps" in fields:
        # LLaMA-Factory's later evaluations count their own batches under the same keys.
        return as_step(fields.get("total_steps")) if "loss" in fields else None
    step, done = as_step(fields.get("step")), as_number(fields.get(_TINKER_DONE))
    if step is not None and done is not None and 1e-9 < done <= 1:
        return as_step(round((step + 1) / done) - 1)
    return as_step(fields.get("max_steps"))


def _is_complete(fields: Fields) -> bool:
    is_llama_factorys_last = "current_steps" in fields and fields.get("percentage") == 100 and "loss" not in fields
    return is_llama_factorys_last or fields.get(_TINKER_DONE) == 1

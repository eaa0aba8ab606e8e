"""Token ids to text, through transformers."""

import os
from pathlib import Path
from typing import Any

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.bytelevel import byte_table, join_tokens
from rollwatch.daemon.workers.bundle.rows import JsonObject, RowError
from rollwatch.daemon.workers.bundle.spec import Decode


class Tokenizer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._pretrained = _load_pretrained(name)
        self._vocabulary = frozenset(self._pretrained.get_vocab().values())
        self._byte_table = byte_table(self._pretrained)

    def decode(self, field: str, value: object) -> str | None:
        if value is None:
            return None
        try:
            return self._to_text(msgspec.convert(value, list[int]))
        except msgspec.ValidationError as error:
            raise RowError(f"`{field}` is not a list of token ids ({error})") from error
        except KeyError as error:
            raise RowError(
                f"token id {error} in `{field}` is outside the vocabulary of {self._name} "
                f"({len(self._vocabulary):,} tokens); name the tokenizer that wrote the file"
            ) from error

    def _to_text(self, ids: list[int]) -> str:
        if self._byte_table:
            return join_tokens(self._byte_table, ids)
        # transformers decodes an unknown id to nothing, which would hide the use of a wrong tokenizer.
        if unknown := set(ids) - self._vocabulary:
            raise KeyError(min(unknown))
        text: str = self._pretrained.decode(ids)
        return text


def _load_pretrained(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive the pool's fork.
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    try:
        # A cached copy is used as it is: builds repeat, and a node with no network does not wait for one.
        is_local = Path(name).is_dir() or isinstance(try_to_load_from_cache(name, "tokenizer.json"), str)
        return AutoTokenizer.from_pretrained(name, local_files_only=is_local, trust_remote_code=False)
    except Exception as error:  # transformers, the hub client and the Rust core each raise their own kinds.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the tokenizer {name}: {reason} (name a hub model or a folder, in the spec or --tokenizer)"
        ) from error


class TextAdder:
    """Puts decoded text beside each list of token ids. Text that a row already has is kept."""

    def __init__(self, settings: Decode, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self.fields_seen = 0

    def add_to(self, row: JsonObject) -> JsonObject:
        result: JsonObject = {}
        for key, value in row.items():
            is_nested = key in self._settings.inside
            # setdefault, because a null `text` later in the row must not undo the decoding.
            result.setdefault(key, self._add_inside(value) if is_nested else value)
            if text_key := self._settings.ids.get(key) or self._settings.id_lists.get(key):
                self.fields_seen += 1
                text = self._decode(key, value)
                result[text_key] = text if row.get(text_key) is None else row[text_key]
        return result

    def _add_inside(self, value: object) -> object:
        if isinstance(value, list):
            return [self._add_inside(item) for item in value]
        return self.add_to(value) if isinstance(value, dict) else value

    def _decode(self, key: str, value: object) -> object:
        if key in self._settings.ids or value is None:
            return self._tokenizer.decode(key, value)
        if not isinstance(value, list):
            raise RowError(f"`{key}` is not a list of lists of token ids")
        return [self._tokenizer.decode(key, ids) for ids in value]

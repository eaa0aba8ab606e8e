"""The shortcut for byte-level tokenizers, against transformers itself."""

import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollwatch.daemon.workers.bundle.bytelevel import byte_table
from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace


def byte_level(kind: type[PreTrainedTokenizerFast] = PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġthe", "Ġ.", "çŃ", "ðŁĺ"]
    backend = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["two words", "答案", "é"])
    return kind(tokenizer_object=backend, eos_token="<|end|>", clean_up_tokenization_spaces=False)


@pytest.fixture
def saved(work: Workspace) -> Path:
    work.use(GZIP_ALL.replace("gzip", "decode"))
    byte_level().save_pretrained(work.folder / "tokenizer")
    return work.folder / "tokenizer"


def test_any_ids_decode_as_in_transformers_even_where_they_are_not_utf8(work: Workspace, saved: Path) -> None:
    pretrained = byte_level()
    assert byte_table(pretrained) is not None
    draw = random.Random(0)
    sequences = [draw.choices(range(len(pretrained)), k=draw.randrange(60)) for _ in range(2000)]
    work.write_rows("a.jsonl", *({"token_ids": ids} for ids in sequences))
    work.build("--tokenizer", saved)
    assert [row["text"] for row in work.rows("a.jsonl")] == [pretrained.decode(ids) for ids in sequences]


@pytest.mark.parametrize("token", [-1, 1000])
def test_an_id_outside_the_vocabulary_is_an_error(work: Workspace, saved: Path, token: int) -> None:
    work.write_rows("a.jsonl", {"token_ids": [1, token]})
    assert f"a.jsonl:1: token id {token} in `token_ids` is outside" in work.refusal("--tokenizer", saved)


def test_a_tokenizer_that_decodes_in_its_own_way_gets_no_shortcut() -> None:
    class Shouting(PreTrainedTokenizerFast):
        def decode(self, token_ids: list[int]) -> str:
            return super().decode(token_ids).upper()

    assert byte_table(byte_level(Shouting)) is None

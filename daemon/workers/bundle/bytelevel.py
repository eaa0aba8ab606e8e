"""A shortcut for byte-level tokenizers, such as GPT-2's and Qwen's.

Each of their tokens stands for fixed bytes, so decoding is a join. That is several times faster than a call into
transformers, and decoding is the largest cost of a build after compression.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# The vocabulary spells a visible byte as itself, and the other bytes, in order, as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + rank): byte for rank, byte in enumerate(_INVISIBLE)}


def byte_table(pretrained: Any) -> dict[int, bytes] | None:
    """The bytes of each token id; None unless joining them gives the text that transformers gives."""
    decoder = pretrained.backend_tokenizer.decoder if getattr(pretrained, "is_fast", False) else None
    if type(decoder).__name__ != "ByteLevel" or pretrained.clean_up_tokenization_spaces:
        return None
    table = {token: _to_bytes(spelling) for spelling, token in pretrained.get_vocab().items()}
    # A tokenizer class may decode in a way of its own, so the table is tried on every token before it is trusted.
    every_token = sorted(table)
    return table if join_tokens(table, every_token) == pretrained.decode(every_token) else None


def join_tokens(table: Mapping[int, bytes], ids: Iterable[int]) -> str:
    """Return the text of these ids. Raises KeyError for one outside the vocabulary."""
    return b"".join([table[token] for token in ids]).decode(errors="replace")


def _to_bytes(spelling: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, spelling))
    except KeyError:  # An added token, which is spelt as plain text.
        return spelling.encode()

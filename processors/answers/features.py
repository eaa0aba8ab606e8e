"""Turns an answer into features, whose shares can be followed over a run.

A phrase is a word or two. A form is a tag or a trait, and its first character says of which kind, so that it can be
told from any phrase.
"""

import re
import unicodedata
import zlib
from collections import Counter
from functools import lru_cache
from itertools import pairwise

from rollwatch.processors import lazy

FINAL, STUFFED, SCRIPT = "=", "*", "@"  # each is followed by the final answer, the word or the script's name
EMPTY, EMPTY_THINKING, JUNK, LOOP = "!empty", "!empty_thinking", "!junk", "!loop"
LATIN = SCRIPT + "Latin"

_HEAD_CHARS, _TAIL_CHARS = 900, 600  # phrases are taken from these, since a long answer's middle is about its prompt
_FINAL_CHARS = 120
_MOST_TAGS = 24
HAN = "\u3040-\u30ff\u3400-\u9fff"  # scripts with no spaces, in which each character counts as a word
_TAG = lazy.pattern(r"</?[A-Za-z][\w-]{0,30}+>")
_MARKERS = ("\\boxed", "####", "```")
_WORD = lazy.pattern(rf"[{HAN}]|[^\W{HAN}]++(?:[.'][^\W{HAN}]++)*+:?")
_ASCII_WORD = lazy.pattern(r"\w++(?:[.']\w++)*+:?", re.ASCII)
_UNSPACED = lazy.pattern(f"(?<=[{HAN}]) | (?=[{HAN}])")
_SPECIAL_TOKEN = lazy.pattern(r"<\|[\w ]{1,30}\|>|</s>|<eos>|<end_of_turn>")
_THINKING = lazy.pattern(r"<(think|thinking|reasoning|thought)>([^<]{0,40})</\1>", re.IGNORECASE)
_MARKED_FINAL = lazy.pattern(
    r"<(?:answer|solution)>\s*+([^<]{0,200}?)\s*+</|\\boxed\{((?:[^{}]|\{[^{}]{0,80}\}){0,120})\}"
    r"|(?:####|(?:final )?answer(?: is)?:) *+(\S[^\n<]{0,80})",
    re.IGNORECASE,
)
_FEWEST_THOUGHT_WORDS = 3
_STUFFED_SHARE, _STUFFED_COUNT = 0.1, 6  # the commonest word of English prose has about 6%
_JUNK_SCRIPTS, _LETTERS_OF_A_SCRIPT = 3, 4
_SCRIPT_NAMES = {"CJK": "Chinese", "HIRAGANA": "Chinese", "KATAKANA": "Chinese", "HANGUL": "Korean"}
_OF_MATHEMATICS = frozenset({"GREEK", "MATHEMATICAL", "MODIFIER", "DOUBLE-STRUCK", "SCRIPT", "MICRO", "FULLWIDTH"})
_LETTERS_IN_A_HAN = 3  # one says about as much as this many Latin letters
_LOOP_CHARS = 40
_ENDS_IN_LOOP = lazy.pattern(r"(.{1,12}?)\1+", re.DOTALL)

STOP_WORDS = frozenset(
    "a an and are as at be been but by can do does each for from had has have he her his how i if in into is it its "  # noqa: SIM905
    "let let's me my no not now of on one or our she so than that the their them then there these they this to two us "
    "was we were what when which will with would you your 的 了 是 在 和 我 们 这 个 有 为 以 一 中 所".split()
)


def features_of(text: str) -> tuple[set[str], set[str]]:
    """Return an answer's forms and its phrases."""
    forms, text = tags_in(text), _SPECIAL_TOKEN.sub("", text).strip()
    if not text:
        return {EMPTY}, set()
    ends = text if len(text) <= _HEAD_CHARS + _TAIL_CHARS else f"{text[:_HEAD_CHARS]} {text[-_TAIL_CHARS:]}"
    words = words_in(_TAG.sub(" ", ends))
    counts = Counter(words)
    forms.add(FINAL + (_last_marked(ends, with_label=True) or " ".join(text[:_FINAL_CHARS].split())))
    forms.update(_scripts(ends), _stuffed(counts, len(words)))
    if (thinking := _THINKING.search(text)) and len(words_in(thinking[2])) < _FEWEST_THOUGHT_WORDS:
        forms.add(EMPTY_THINKING)
    if loops(text):
        forms.add(LOOP)
    return forms, {*counts, *map(" ".join, pairwise(words))}


def tags_in(text: str) -> set[str]:
    tags = list(dict.fromkeys(_TAG.findall(text)))[:_MOST_TAGS]
    return {*tags, *filter(text.__contains__, _MARKERS)} - {"</s>", "<eos>", "<end_of_turn>", "<start_of_turn>"}


def is_tag(form: str) -> bool:
    return form[0] == "<" or form in _MARKERS


def words_in(text: str) -> list[str]:
    return (_ASCII_WORD if text.isascii() else _WORD).findall(text)


def spelled(words: list[str]) -> str:
    """Join words as their script writes them."""
    return _UNSPACED.sub("", " ".join(words))


def final_answer(text: str) -> str | None:
    """Return what an answer marks as its result, or all of it if it is short."""
    text = _SPECIAL_TOKEN.sub("", text[-_TAIL_CHARS:]).strip()
    return _last_marked(text, with_label=False) or (text if 0 < len(text) <= _FINAL_CHARS else None)


def script_of(text: str) -> str:
    """Return the form for the script that most of a text is written in."""
    return next((one for one in _scripts(text[-_HEAD_CHARS:]) if one != JUNK), LATIN)


def loops(text: str) -> bool:
    """Whether a completion ends in a short cycle, or its end says the same thing over and over."""
    cycle = _ENDS_IN_LOOP.match(text[-_LOOP_CHARS:][::-1])
    if cycle and cycle.end() >= 0.75 * _LOOP_CHARS:
        return True
    if len(text) < 400:
        return False
    tail = text[-2000:].encode(errors="replace")
    return len(zlib.compress(tail, 1)) < 0.15 * len(tail)


def _last_marked(text: str, *, with_label: bool) -> str | None:
    *_, found = None, *_MARKED_FINAL.finditer(text[-_TAIL_CHARS:])
    if found is None:
        return None
    return " ".join((found[0] if with_label and found.lastindex == 3 else found[found.lastindex or 0]).split())


def _stuffed(counts: Counter[str], size: int) -> list[str]:
    least = max(_STUFFED_COUNT, _STUFFED_SHARE * size)
    frequent = (word for word, count in counts.most_common(3) if count >= least)
    return [STUFFED + word for word in frequent if word.isalpha() and word.lower() not in STOP_WORDS and word[1:]]


def _scripts(text: str) -> list[str]:
    if text.isascii():
        return [LATIN]
    letters = Counter[str]()
    for character, count in Counter(text).items():
        if script := _script_of_letter(character):
            letters[script] += count * (_LETTERS_IN_A_HAN if script == "Chinese" else 1)
    is_junk = sum(count >= _LETTERS_OF_A_SCRIPT for count in letters.values()) > _JUNK_SCRIPTS
    if is_junk or 10 * text.count("\ufffd") > len(text):
        return [JUNK]
    return [SCRIPT + script for script, _ in letters.most_common(1)]


@lru_cache(maxsize=2**13)
def _script_of_letter(character: str) -> str | None:
    first_word = unicodedata.name(character, "").partition(" ")[0] if character.isalpha() else ""
    return (
        None if not first_word or first_word in _OF_MATHEMATICS else _SCRIPT_NAMES.get(first_word, first_word.title())
    )

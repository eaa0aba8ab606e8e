"""Finds the named numbers in free text, such as `loss=0.2`, `Avg Len: 129`, `Step 7/50` and `rewards=[1, 0]`."""

import re
from collections.abc import Iterator

from msgspec import Struct

from rollwatch.processors.naming.senses import NEUTRAL, OTHERWISE
from rollwatch.processors.naming.words import word_set, words_in

_MOST_KEY_WORDS = 5
_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,3}(?![\d.])|\d{1,12}+)"
_NUMBER = r"[-+]?(?:(?:\d{1,40}+(?:\.\d{0,40}+(?!\.))?|\.\d{1,40}+)(?:e[-+]?\d{1,3})?|(?:nan|inf)\b)"
_ITEM = rf"""(?:np\.float\d\d\()?['"]?{_NUMBER}['"]?\)?"""
_VALUE = re.compile(
    rf"""(?=[-+.\d\[nNiIt]) (?<![\w.@/+-])
    (?: (?P<done>{_WHOLE})\ ?(?:/|\ of\ )\ {{0,8}}(?P<total>{_WHOLE})(?![\w/]|\.\d)
      | (?<=[=:\ ])(?:tensor\(|array\()?\[\ *+(?P<list>{_ITEM}(?:[,\ ]++{_ITEM}){{1,4095}}+|{_ITEM}(?<=\.\d))\ *+\]
      | (?:tensor\(|np\.float\d\d\()?
        (?P<number>\d{{1,3}}(?:,\d{{3}}){{1,3}}(?![\d.])|{_NUMBER})(?!-\d|/\d++/|:\d\d)
        (?P<unit>%|\ ?(?:ms|s|secs?|seconds|min)\b(?![=:/])|[a-z/]{{1,12}}+
          |\ (?:tokens?|toks?|it|samples)(?:/\w++)?(?=\ ?[|,)\]]|$))?
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_EACH_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}", re.IGNORECASE)
_PARTING = re.compile(r"[,;()\[\]{}\t│]|\|(?![\w|]{1,20}\|$)|  | - ")
_KEY_WORD = re.compile(r"[^\W\d_][\w/.@|-]*+|\|\w++\|")
_ASIDE = re.compile(r"(?<=\w) ?[(\[]([\w ]{1,20})[)\]]$")
_STATISTICS = word_set("mean avg average std min max median \u03bc \u03c3")
_TIME_UNITS = word_set("ms s sec secs seconds min m h")
_BEGINS_A_KEY = NEUTRAL | OTHERWISE | word_set("total format response policy value grad kl learning smoothed")


class Pair(Struct, frozen=True):
    key: str  # empty if the number has no name
    value: float
    total: int | None  # for `7/50`, whose value is 7
    is_whole: bool  # as printed: `7`, and not `7.0`
    is_assigned: bool  # by `=` or `:`, and not by a mere space
    before: str  # the text since the last pair that is no part of this one
    end: int


def pairs_in(text: str) -> Iterator[Pair]:
    start, subject = 0, ""
    for match in _VALUE.finditer(text):
        gap, start = text[start : match.start()], match.end()
        before, key, is_assigned = _split_off_key(gap, is_fraction=bool(match["total"]))
        if key.lower() in _STATISTICS:  # `Rewards: mean=0.4, max=1.0`
            before, subject = _split_off_subject(before, subject)
            key = f"{subject} {key}".strip()
        else:
            subject = ""
        if match["total"]:
            total = int(match["total"].replace(",", ""))
            yield Pair(key, float(match["done"].replace(",", "")), total, True, is_assigned, before, start)
        elif match["list"]:
            values = [float(item) for item in _EACH_NUMBER.findall(match["list"])]
            yield Pair(key, sum(values) / len(values), None, False, is_assigned, before, start)
        else:
            digits, unit = match["number"].replace(",", ""), (match["unit"] or "").strip().lower()
            value = float(digits) / 100 if unit == "%" else float(digits)
            if key and unit in _TIME_UNITS and (unit != "s" or "time" not in words_in(key)):
                key += f" ({unit})"  # so `reward=3.2s` is no reward
            yield Pair(key, value, None, digits.lstrip("-").isdigit() and not unit, is_assigned, before, start)


def _split_off_key(gap: str, *, is_fraction: bool) -> tuple[str, str, bool]:
    """The text in front of a number, as what comes before its name, its name, and whether a sign joins the two."""
    text = gap.rstrip(" \t#[(" if is_fraction else " \t#[")
    sign = text[-1] if text.endswith(("=", ":", "\uff1a")) else ""
    text = text.removesuffix(sign).rstrip(" \t'\"*")
    if sign and (aside := _ASIDE.search(text, max(len(text) - 30, 0))):  # `Reward (mean): 0.41`
        text = f"{text[: aside.start()].rstrip()}_{aside[1].replace(' ', '_')}"
    start = max((parting.end() for parting in _PARTING.finditer(text)), default=0)
    words = text[start:].lstrip(" '\"*").rsplit(" ", _MOST_KEY_WORDS)[-_MOST_KEY_WORDS:]
    taken = 0
    while taken < len(words) and _belongs_to_key(words, taken, sign):
        taken += 1
    key = " ".join(words[len(words) - taken :])
    return text[: len(text) - len(key)], key, bool(sign)


def _split_off_subject(before: str, subject: str) -> tuple[str, str]:
    rest, named, _ = _split_off_key(before.rstrip(" ([-"), is_fraction=False)
    return (rest, named) if named else (before, subject)


def _belongs_to_key(words: list[str], back: int, sign: str) -> bool:
    """`Avg Len: 3` has a name of two words, but `SKIP rewards=3` has a remark in front of a name of one."""
    word = words[-1 - back]
    if not _KEY_WORD.fullmatch(word):
        return False
    return back == 0 or sign != "=" or not words[-1].islower() or _BEGINS_A_KEY.issuperset(words_in(word))

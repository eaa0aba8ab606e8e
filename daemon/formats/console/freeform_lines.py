"""What one line of a loop says by itself: its counter, its values, and whether they are an evaluation's."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.mappings import as_metrics
from rollwatch.processors import lazy
from rollwatch.processors.events import Fields
from rollwatch.processors.key_mapping.layout import as_step
from rollwatch.processors.key_mapping.patterns import (
    COUNTERS,
    NEUTRAL,
    OTHERWISE,
    counter_in,
    guess,
    word_set,
    words_in,
)

_MOST_KEY_WORDS = 5
_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,3}(?![\d.])|\d{1,12}+)"
_NUMBER = r"[-+]?(?:(?:\d{1,40}+(?:\.\d{0,40}+(?!\.))?|\.\d{1,40}+)(?:e[-+]?\d{1,3})?|(?:nan|inf)\b)"
_ITEM = rf"""(?:np\.float\d\d\()?['"]?{_NUMBER}['"]?\)?"""
_VALUE = lazy.pattern(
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
_EACH_NUMBER = lazy.pattern(rf"(?<![\w.]){_NUMBER}", re.IGNORECASE)
_PARTING = lazy.pattern(r"[,;()\[\]{}\t│]|\|(?![\w|]{1,20}\|$)|  | - ")
_KEY_WORD = lazy.pattern(r"[^\W\d_][\w/.@|-]*+|\|\w++\|")
_ASIDE = lazy.pattern(r"(?<=\w) ?[(\[]([\w ]{1,20})[)\]]$")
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
    """Whether a word is part of a name: `Avg Len: 3` has a name of two words, but `SKIP rewards=3` a name of one."""
    word = words[-1 - back]
    if not _KEY_WORD.fullmatch(word):
        return False
    return back == 0 or sign != "=" or not words[-1].islower() or _BEGINS_A_KEY.issuperset(words_in(word))


BARE = "bare"  # a counter with no name, as in `[7/100]`
AXES = (*COUNTERS[:-2], BARE, *COUNTERS[-2:])  # the best to count steps by comes first

_LONGEST_LINE = 2**14
_LONGEST_LABEL = 200
_MOST_LABEL_WORDS = 8
_MOST_STRAY_WORDS = 3
_MODEL_TEXT = lazy.pattern(
    r"\b(?:prompt|completion|response|output|answer|text|question|action)\ ?[:=](?!\ *+[-+]?\.?\d)", re.IGNORECASE
)
# A printed trajectory numbers its turns as steps.
_OF_A_TURN = lazy.pattern(
    r"\b(?:action|obs|observation) ?[:=] ?[^\s\d.-]|\b(?:done|terminated) ?[:=] ?(?:true|false)", re.I
)
_QUOTED_TEXT = lazy.pattern(r"""(?<=[=:])\ ?(?:'[^']{0,2000}+'|"[^"]{0,2000}+")""")
_WORDY_PAIR = lazy.pattern(r"(?<![\w./-])[\w./-]++=(?!nan|inf|tensor|array|np\.)[^\W\d][\w./-]*+", re.IGNORECASE)
_WORD = lazy.pattern(r"[^\W\d_]{2,}+")
_NO_RECORD = word_set(
    "response answer prompt question text sample example micro mini minibatch microbatch inner attempt debug best "
    "checkpoint ckpt saving saved save resume resumed resuming loading loaded final the wandb"
)
_INDEXED = word_set("response answer prompt reward traj trajectory")
_OF_ONE_SAMPLE = lazy.pattern(
    r"(?:sample|example|mini|attempt|candidate)(?:[ _-]?(?:step|batch|id|idx))?|micro.*", re.I
)


class Counter(Struct, frozen=True, array_like=True):
    axis: str
    value: int
    total: int | None = None
    outer: int | None = None  # the epoch or iteration that it may start again in
    outer_total: int | None = None


class LineValues(Struct, frozen=True):
    counter: Counter | None
    fields: Fields
    is_evaluation: bool = False
    is_bare: bool = False  # it holds values and next to nothing else, as the lines of a block do
    has_decimals: bool = True  # a model's sums are mostly in whole numbers, and a loop's means are not


OF_ONE_SAMPLE = LineValues(None, {})


def read_line(line: str) -> LineValues | None:
    """Read a line's counters and values. None if it is prose, or a remark that merely mentions a step."""
    head, printed = _split_off_dict(line)
    if len(head) > _LONGEST_LINE:
        return None
    if _OF_A_TURN.search(head):
        return OF_ONE_SAMPLE
    head = _without_text(head)
    pairs = list(pairs_in(head))
    if any(_numbers_a_sample(pair, head) for pair in pairs):
        return OF_ONE_SAMPLE
    tail = head[pairs[-1].end :] if pairs else head
    counters = _counters(pairs)
    first = min(counters, default=0)
    remarks = [pair.before for pair in pairs[first + 1 :]] + [tail] * bool(pairs)
    label = (
        " ".join([*(pair.before for pair in pairs[: first + 1]), pairs[first].key * bool(counters)]) if pairs else head
    )
    values = {
        place: pair
        for place, pair in enumerate(pairs)
        if pair.key and place not in counters and (place >= first or guess(pair.key))
    }
    stray_words = sum(len(_WORD.findall(remark)) for remark in remarks)
    if not _is_a_label(label) or stray_words > _MOST_STRAY_WORDS + len(values):
        return None
    if printed and len(_WORD.findall(tail)) > _MOST_STRAY_WORDS:
        return None
    fields: Fields = {}
    for pair in values.values():
        fields.setdefault(pair.key, pair.value / pair.total if pair.total else pair.value)
    after_counter = tail if not values else pairs[next(iter(values))].before
    if counters and not values and not printed and not _NO_RECORD.isdisjoint(words_in(tail)):
        return None
    return LineValues(
        counter=_chosen(pairs, counters),
        fields=mappings.plain(fields) | _scoped(printed, tail),
        is_evaluation=_names_an_evaluation(f"{label} {after_counter}") or _is_all_pass_rates(fields),
        is_bare=(stray_words <= 1 and any(pair.is_assigned for pair in values.values())) or bool(printed),
        has_decimals=bool(printed) or not all(pair.is_whole for pair in values.values()),
    )


def _numbers_a_sample(pair: Pair, line: str) -> bool:
    """Whether a pair is like `sample 3`, or an index such as `gen[3]`."""
    is_index = line.endswith(f"{pair.key}[{pair.value:.0f}]", 0, pair.end + 1)
    is_of_a_sample = is_index and not _INDEXED.isdisjoint(words_in(pair.key))
    return is_of_a_sample or (pair.is_whole and bool(_OF_ONE_SAMPLE.fullmatch(pair.key)))


def _split_off_dict(line: str) -> tuple[str, Fields]:
    start, end = line.find("{", 0, _LONGEST_LINE), line.rfind("}")
    if 0 <= start < end and isinstance(mapping := mappings.parse(line[start : end + 1]), dict):
        return line[:start], as_metrics(mapping)
    return line, {}


def _scoped(printed: Fields, tail: str) -> Fields:
    """`rewards={'format': 1.0}` is one more pair, and `metrics: {'loss': 0.2}` is the line's whole content."""
    name = (_WORD.findall(tail) or [""])[-1] if tail.endswith("=") else ""
    return {f"{name}/{key}": value for key, value in printed.items()} if name and name != "metrics" else printed


def _without_text(head: str) -> str:
    """Drop what is in quotes, and all from the place where a line begins to quote the model."""
    if quoting := _MODEL_TEXT.search(head):
        head = head[: quoting.start()]
    return _WORDY_PAIR.sub(_if_a_stage, _QUOTED_TEXT.sub("=text", head).replace("==text", "=text"))


def _if_a_stage(pair: re.Match[str]) -> str:
    """Keep only the stage of a wordy pair: `status=ok` says nothing to us, but `split=val` does."""
    return ",eval," if words_in(pair[0].partition("=")[2]) in (["eval"], ["test"]) else ","


def _counters(pairs: Sequence[Pair]) -> dict[int, str]:
    """The axis of each pair that counts, by its place. The first may have anything in front, as in `myrun step 7`."""
    counters: dict[int, str] = {}
    has_values = False
    for place, pair in enumerate(pairs):
        axis = counter_in(pair.key)
        if not (axis or counters or has_values):
            axis = counter_in(pair.key.replace("_", " ").rpartition(" ")[2])
        if not (axis or has_values) and pair.total and not pair.is_assigned and not guess(pair.key):
            axis = BARE
        if axis and pair.is_whole and as_step(pair.value) is not None:
            counters[place] = axis
        has_values |= not axis and bool(pair.key) and bool(counters or guess(pair.key))
    return counters


def _chosen(pairs: Sequence[Pair], counters: dict[int, str]) -> Counter | None:
    if not counters:
        return None
    best = min(counters, key=lambda place: (AXES.index(counters[place]), not _is_global(pairs[place]), place))
    pair, first = pairs[best], min(counters)
    if first == best or _is_global(pair):
        return Counter(counters[best], int(pair.value), pair.total)
    return Counter(counters[best], int(pair.value), pair.total, int(pairs[first].value), pairs[first].total)


def _is_global(pair: Pair) -> bool:
    """Whether it counts the whole run, as in AReaL's `Train step 57/100`. With no total, it may count updates."""
    words = words_in(pair.key)
    return "global" in words or ("train" in words and pair.total is not None)


def _is_a_label(label: str) -> bool:
    """What may stand in front of the first number: a logger's prefix and a tag, but no sentence and no quotation."""
    if len(label) > _LONGEST_LABEL or any(mark in label for mark in "\"'`$\\{"):
        return False
    return len(label.split()) <= _MOST_LABEL_WORDS + label.count(" - ") + label.count("|") and _NO_RECORD.isdisjoint(
        words_in(label)
    )


def _is_all_pass_rates(fields: Fields) -> bool:
    """Whether every key is a pass rate, which is how nanochat prints an evaluation."""
    return bool(fields) and all(key.lower().startswith("pass@") for key in fields)


def _names_an_evaluation(label: str) -> bool:
    words = words_in(label)
    return "eval" in words or not {"test", "testing", "valid"}.isdisjoint(
        re.findall(r"(?<![\w./-])\w++(?![./-]\w)", label.lower())
    )

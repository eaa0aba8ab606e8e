"""Finds the values that a text gives to secrets' names, as reprs, JSON, YAML, headers and command lines spell them.

A value is judged by its first few characters, and read to its end only if it is a secret. So time is linear.
"""

import re
from collections.abc import Iterator

from rollwatch.processors import lazy
from rollwatch.processors.hints import Hints
from rollwatch.processors.secret_names import NAME_CHARS, STEMS, Certainty, certainty_of

Span = tuple[int, int]

_JUDGED_CHARS = 128
_QUOTE = r"""\\{0,7}+["']"""  # each round of JSON or repr adds backslashes
_BREAK = r"(?:\r?\n|\\{1,4}+n)"
_LETTER = r"""[^\s"'\\,;&)}\]]"""  # of a value without quotes
_END = rf"(?!(?!`){_LETTER})"

_NAME_BACKWARDS = lazy.pattern(r"(?:(?![nrt]\\)[\w./-])*+(?:\ (?:(?![nrt]\\)[A-Za-z])++(?![\w./-]))?")
_REST_OF_NAME = lazy.pattern(rf"(?:\w|-(?=\w)){{0,{NAME_CHARS}}}+")
_SEPARATOR = lazy.pattern(
    rf"""(?P<call>(?=\())
    | (?P<tag>>(?=[^<>\n]{{1,512}}+</))
    | (?:{_QUOTE}\]?)? (?:
        (?P<field>,?(?:\s|{_BREAK}){{1,40}}+|,) (?:{_QUOTE})?value(?:{_QUOTE})?\ ?[:=]\ ?  # name: X, value: Y
      | (?P<block>:\ ?(?:[|>][-+]?)?(?={_BREAK}))
      | [ \t]{{0,80}}+ (?::\ [\w\[\]|\ ]{{3,24}}\ =(?=\ ) | =>|:=|->|=(?!=)|:(?!:)|%3[ad]|\.{{3,80}}+)
        [ \t]{{0,80}}+
      | (?P<comma>,(?:\s|{_BREAK}){{0,40}}+)
      | (?P<gap>(?:\ (?:is|was|provided|used|set\ to|==):?)?[ \t|│]{{1,80}}+)
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_OPENING_QUOTE = lazy.pattern(rf"""(?:[bruf]{{1,2}})?(?P<quote>\"\"\"|'''|{_QUOTE})""")
_SCHEME = lazy.pattern(r"(?:Bearer|Basic|Token|Digest|Negotiate|NTLM|OAuth|Api-?Key|Key|Bot)\ ++(?=[^\s=:])", re.I)
_OPENING_BRACKET = lazy.pattern(r"(?P<call>(?:\w{1,30}\.){0,4}(?:[A-Z]\w{0,40}|bytearray|bytes|str|dict|set))?[\[({]")
_IN_BRACKETS = lazy.pattern(rf"(?P<open>[\[({{])|(?P<close>[\])}}])|{_OPENING_QUOTE.pattern}|(?<=[\s,\[({{:]){_LETTER}")
_AFTER_A_KEY = lazy.pattern(rf"(?:{_QUOTE})?\ ?[:=]")
_BARE_KEY = lazy.pattern(r"[\w-]{1,64}+(?::\s|=(?![=\s,\])}]))")
_BLOCK_LINE = lazy.pattern(rf"{_BREAK}(?P<indent>\ *+)(?P<dash>-\ )?(?:[\w-]{{1,64}}+:(?:\ |(?={_BREAK})))?")
_REST_OF_LINE = lazy.pattern(r"(?:[^\r\n\\]|\\(?!\\*+n))*+")

# Punctuation is part of a value, unless a space or another name follows it.
_BARE = lazy.pattern(rf"""(?:{_LETTER}++|[,;&)}}\]](?![\w.-]{{1,40}}+[=:])(?={_LETTER})|\\(?![nrt"'\\\s]))++""")
_PAIR = rf"""[\w.%-]{{1,64}}+=(?:{_QUOTE}(?={_LETTER})[^"'\\\n]*+{_QUOTE}|[^\s"'\\,;)}}\]]*+)"""
_BARE_HEADER = lazy.pattern(rf"(?:[\w-]{{1,32}}+\ (?={_PAIR}))?{_PAIR}(?:(?:;\ ?[\w-]++(?!=))*+[,;]\ ?{_PAIR})*+")
_COUNT_OF_COOKIES = lazy.pattern(r"[$\\]|\d++\b|[A-Za-z][a-z]*+\b(?![=(])")  # as word problems have them
_UNKNOWN_SCHEME = lazy.pattern(rf"[A-Za-z][\w-]{{1,31}}+\ (?![a-z]++{_END})(?={_LETTER}{{8}})")
_WORDS_OF_A_PHRASE = lazy.pattern(rf"(?:\ (?![\w.-]{{1,64}}+\ ?[:=]|[-#]){_LETTER}++)*+")

_PLACEHOLDER = lazy.pattern(
    rf"""\[(?i:masked|redacted|hidden)\] | <(?![A-Za-z]*+\d)[\w|/] | \$[({{] | \{{[\w.!]*+\}}
    | (?:self|args|cfg|config|os|settings)\.[a-z_]
    | (?: (?i:none|null|true|false|not\ set|unset) | str | \*++ | \.++ | \$[A-Z_][A-Z0-9_]*+ | \$[a-z_]++ | %s
        | \?\?\? | -?\d{{1,3}}+ | -?\d++\.\d++(?:e[-+]?\d++)? ) {_END}
    | Optional\[""",
    re.VERBOSE,
)
_CODE = lazy.pattern(r"(?:[a-z_]++\.)*+[a-z_]++(?:\d\d)?[(\[]")
_NUMBER = lazy.pattern(rf"-?\d{{1,12}}+(?:\.\d++)?(?:e[-+]?\d++)?{_END}")
_LONG_ENOUGH = lazy.pattern(r"""[^\s"'\\]{8}""")
_WORD = lazy.pattern(rf"[A-Za-z][a-z]{{0,14}}+[.:!]?{_END}")
_NAME = lazy.pattern(rf"[A-Za-z]++(?:_[A-Za-z]++)*+{_END}")
_VARIABLE = lazy.pattern("[A-Z_]++")
_GENERATED = lazy.pattern(
    r"""(?![/.~]) (?:[\w+-]{0,40}?[-_+/])??
    (?: (?=[A-Za-z]*+\d) (?=\d*+[A-Za-z]) (?![A-Z][a-z]{2,}+\d[A-Z][a-z]{2}) [A-Za-z0-9]{14}  # no class
      | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}- )""",
    re.VERBOSE,
)


_STEMS = Hints(STEMS)


def spans_of_named_secrets(text: str) -> list[Span]:
    """Where the secrets are, in order. Two spans may overlap."""
    spans: list[Span] = []
    masked_to = 0
    read_to: dict[Certainty, int] = {}  # brackets within brackets are not read again to the same end
    for name, end in _names_in(text):
        if end < masked_to or not (certainty := certainty_of(name)) or not (separator := _SEPARATOR.match(text, end)):
            continue
        certainty, start = _certainty_in_context(certainty, name, separator), separator.end()
        if separator["tag"]:
            found = [(start, text.index("<", start))] if _is_secret(text, start, certainty) else []
        elif separator["block"] or _OPENING_BRACKET.match(text, start):
            if start < read_to.get(certainty, 0):
                continue
            if separator["block"]:
                found, read_to[certainty] = _in_block(text, end - len(name), start, certainty)
            else:
                found, read_to[certainty] = _in_brackets(text, start, certainty, is_call=separator["call"] is not None)
        elif span := _value_at(text, start, certainty, name):
            found, masked_to = [span], span[1]
        else:
            continue
        spans += found
    return sorted(spans)


def is_named_a_secret(name: str, value: str) -> bool:
    scheme = _SCHEME.match(value := value.strip())
    return bool(value) and _is_secret(value, scheme.end() if scheme else 0, certainty_of(name))


def _names_in(text: str) -> Iterator[tuple[str, int]]:
    """Each name that holds a stem, with the word before it, and where it ends. `find` is far quicker than a search."""
    lowered = text.encode("ascii", "replace").decode().lower()  # of the same length, which `text.lower()` may not be
    ends = set()
    for stem in _STEMS.found_in(lowered):
        at = lowered.find(stem)
        while at >= 0:
            ends.add(end := _end_of(_REST_OF_NAME, text, at))
            at = lowered.find(stem, end)
    for end in sorted(ends):
        backwards = text[max(end - NAME_CHARS, 0) : end][::-1]
        yield text[end - _end_of(_NAME_BACKWARDS, backwards, 0) : end], end


def _certainty_in_context(certainty: Certainty, name: str, separator: re.Match[str]) -> Certainty:
    """What the name says of the text after the separator, which in prose or in a list may be just the next word."""
    text, start, word = separator.string, separator.end(), name.rpartition(" ")[2]
    if word.lower() == "pwd" and text.startswith("/", start):
        return Certainty.NONE
    quote = _OPENING_QUOTE.match(text, start)
    start = quote.end() if quote else start
    value = text[start : start + _JUDGED_CHARS]
    if word.startswith("-"):
        if value.startswith("--"):
            return Certainty.NONE
        return Certainty.LIKELY if word == "--key" else certainty
    if separator["comma"]:
        before = text[max(separator.start() - len(name) - 10, 0) : separator.start() - len(name)]
        is_pair = quote and before.rstrip("\\\"'b").endswith(("(", "[")) and before.endswith(("'", '"'))
        is_list_of_names = _NAME.match(value) and (certainty < Certainty.SURE or _is_a_variable(value))
        return certainty if is_pair and not is_list_of_names else min(certainty, Certainty.POSSIBLE)
    if separator["gap"]:
        is_quoted_or_in_a_column = (quote or "\t" in separator["gap"]) and value[:1].isalnum()
        is_set_off = certainty is Certainty.SURE and is_quoted_or_in_a_column and not _is_a_variable(value)
        return certainty if is_set_off else min(certainty, Certainty.POSSIBLE)
    if not (quote or separator["block"]) and "cookie" in word.lower() and _COUNT_OF_COOKIES.match(value):
        return Certainty.POSSIBLE
    if not quote and "passw" not in word.lower():
        is_prose = separator[0].startswith(":") and word.isalpha() and " " in name and _WORD.match(value)
        is_passed_on = value.startswith(word) and not value[len(word) :][:1].strip(" ,)")  # as in `api_key=api_key`
        if (is_prose and not _SCHEME.match(value) and not _UNKNOWN_SCHEME.match(value)) or is_passed_on:
            return Certainty.NONE
    return certainty


def _is_a_variable(value: str) -> bool:
    word = value[: _end_of(_NAME, value, 0)]
    return word.isupper() or certainty_of(word) >= Certainty.LIKELY


def _is_secret(text: str, start: int, certainty: Certainty) -> bool:
    """Whether the value that begins here is a secret."""
    value = text[start : start + _JUDGED_CHARS]
    if certainty <= Certainty.POSSIBLE:
        return bool(certainty and _GENERATED.match(value))
    if _PLACEHOLDER.match(value):
        return False
    return certainty is Certainty.SURE or bool(_LONG_ENOUGH.match(value) and not _NUMBER.match(value))


def _value_at(text: str, start: int, certainty: Certainty, name: str) -> Span | None:
    """The value that begins here, without its quotes and its scheme, if it is a secret."""
    quote = _OPENING_QUOTE.match(text, start)
    start = _end_of(_SCHEME, text, quote.end() if quote else start)
    if not _is_secret(text, start, certainty) or (not quote and _CODE.match(text, start, start + _JUDGED_CHARS)):
        return None
    end = _end_of_quoted(text, start, quote["quote"]) if quote else _end_of_bare(text, start, name.lower())
    return (start, end) if end > start else None


def _end_of_quoted(text: str, start: int, quote: str) -> int:
    """Where the closing quote begins, or else the line ends. A quote that is escaped once more does not close."""
    line_break = "" if quote in ('"""', "'''") else r"|\n"
    closing = re.compile(rf"(?<!\\){re.escape(quote)}{line_break}").search(text, start)
    return closing.start() if closing else len(text)


def _end_of_bare(text: str, start: int, name: str) -> int:
    if "cookie" in name or "auth" in name:
        if header := _BARE_HEADER.match(text, start):
            return _end_of(_BARE, text, header.end()) if text.startswith("=", header.end()) else header.end()
        start = _end_of(_UNKNOWN_SCHEME, text, start)
    end = _end_of(_BARE, text, start)
    is_phrase = name.endswith(("password", "passphrase")) and text.endswith(": ", 0, start)
    takes_several = "--" in name and name.endswith(("keys", "tokens"))
    return _end_of(_WORDS_OF_A_PHRASE, text, end) if is_phrase or takes_several else end


def _in_brackets(text: str, start: int, certainty: Certainty, *, is_call: bool) -> tuple[list[Span], int]:
    """The secrets in a list, a dict or an object's repr, and where it ends. In a call, only strings can be secrets."""
    opening = _OPENING_BRACKET.match(text, start)
    if not opening or _PLACEHOLDER.match(text, start, start + _JUDGED_CHARS):
        return [], start
    spans, depth, at, takes_bare = [], 1, opening.end(), not (is_call or opening["call"])
    while depth and (found := _IN_BRACKETS.search(text, at)):
        if not found["quote"] and _is_cut_short(text, at, found.start()):
            break
        if found["open"] or found["close"]:
            depth, at = depth + (1 if found["open"] else -1), found.end()
        elif found["quote"]:
            first, end = found.end(), _end_of_quoted(text, found.end(), found["quote"])
            at = end + len(found["quote"])
            is_name = _AFTER_A_KEY.match(text, end) or (is_call and _VARIABLE.fullmatch(text, first, end))
            if end > first and not is_name and _is_secret(text, first, certainty):
                spans.append((first, end))
        elif skipped := _BARE_KEY.match(text, found.start()) or _OPENING_BRACKET.match(text, found.start()):
            depth, at = depth + (skipped.re is _OPENING_BRACKET), skipped.end()
        else:
            at = _end_of(_BARE, text, found.start())
            is_word = (
                found[0] != ":" and not _CODE.match(text, found.start(), at) and not text.endswith("[masked", 0, at)
            )
            if takes_bare and is_word and _is_secret(text, found.start(), certainty):
                spans.append((found.start(), at))
    return spans, at


def _is_cut_short(text: str, start: int, end: int) -> bool:
    """Whether a line begins at the margin between these places, so that the brackets were never closed."""
    return end > start and text[end - 1] == "\n"


def _in_block(text: str, name_start: int, start: int, certainty: Certainty) -> tuple[list[Span], int]:
    """The secrets in the lines that YAML nests under a name, and where these lines end."""
    before = text[max(name_start - NAME_CHARS, 0) : name_start]
    margin = len(before) - len(before.rstrip(" ")) if before.rstrip(" ").endswith(("\n", "\\n")) else 0
    spans = []
    while (line := _BLOCK_LINE.match(text, start)) and len(line["indent"]) + bool(line["dash"]) > margin:
        start = _end_of(_REST_OF_LINE, text, line.end())
        if start > line.end() and _is_secret(text, _end_of(_OPENING_QUOTE, text, line.end()), certainty):
            spans.append((line.end(), start))
    return spans, start


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start

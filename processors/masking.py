"""Takes tokens, keys and passwords out of text from a log. It is a best effort: a secret is known by its shape or name.

Every pattern either cannot fail once it has begun a long scan, or bounds that scan, so time is linear in the text.
"""

import re
from collections.abc import Iterable
from typing import Any

MASK = "[masked]"
SHORTEST_SECRET = 8  # anything shorter is likelier to be a word or a number

_LONGEST_SECRET = 512
_NAME_CHARS = 24
_DEEPEST = 32
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"  # a repr spells a line break with a letter
_KEY_PREFIXES = (
    *("sk-", "sk_live_", "xai-", "gsk_", "nvapi-", "tml-", "wandb_v1_", "hf_oauth_"),
    *("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "xoxb-", "xoxp-", "AIza", "ya29.", "eyJ"),
)
_NAME = (
    r"token|secret|passw(?:or)?d|passphrase|authorization|webhook(?:_url)?"
    r"|(?:api|access|secret|private|account|auth|wandb)[-_.\ ]?key"
)
_NAME_HINTS = [re.compile(hint) for hint in (r"token\b", r"secret\b", "pass[wp]", "authorization", "webhook", r"key\b")]
_VALUE = r"""(?P<quote>\\?["'])?(?:(?:Bearer|Basic)\ )?(?P<secret>(?(quote)[^"'\\\n]++|[^\s"'\\,;&)}\]]++))"""
_URL_REST = r"""(?P<secret>[^\s"'\\<>)\]]++)"""

# Each pattern is tried only on text that holds one of its hints, which is far quicker than a search.
_SHAPES = [
    (tuple(hint.lower() for hint in hints), re.compile(pattern, re.VERBOSE))
    for hints, pattern in (
        (("private key",), r"PRIVATE\ KEY-----(?P<secret>(?:[\w+/=\s]|\\n){16,}+)"),
        (("hf_",), rf"{_START}(?P<secret>hf_(?=[a-z0-9]{{0,29}}+[A-Za-z0-9])[A-Za-z0-9]{{10,}}+)"),
        (
            _KEY_PREFIXES,
            rf"{_START}(?P<secret>(?:{'|'.join(map(re.escape, _KEY_PREFIXES))})[\w-]{{16,}}+(?:\.[\w-]{{8,}}+)*+)",
        ),
        (("akia", "asia"), rf"{_START}(?P<secret>A[KS]IA[A-Z0-9]{{16}})\b"),
        # A W&B key looks like a commit, so it is known by the company that it keeps.
        (("wandb", "w&b", "api key"), rf"{_START}(?<![/@])(?P<secret>[0-9a-f]{{40}})(?![\w/])"),
        (("bearer ",), r"\b[Bb]earer\ (?P<secret>[\w.+/=~-]{16,}+)"),
        (("://",), r"://[^\s/:@]{0,256}+:(?P<secret>[^\s/]{1,256})@"),
        (("://",), r"://(?P<secret>[\w-]{20,256}+)@"),
        (("sig", "key="), r"[?&](?:sig|key|(?:X-\w{1,8}-)?Signature)=(?P<secret>[\w%+/=-]{16,}+)"),
        (("hook",), rf"https?://(?:hooks\.[\w.-]{{1,100}}+|[\w.-]{{1,100}}\.webhook\.office\.com)/{_URL_REST}"),
        (("hook",), rf"https?://(?:[\w.:-]{{1,100}}+/){{1,5}}?(?:web)?hooks?/{_URL_REST}"),
        (("/services/t", "/webhooks/"), rf"(?:/services/(?=T\w{{1,20}}+/B)|/api/webhooks/(?=\d)){_URL_REST}"),
        (("telegram.org", "hc-ping.com"), rf"(?:api\.telegram\.org/bot|hc-ping\.com/){_URL_REST}"),
    )
]
_SHAPE_HINTS = {hint for hints, _ in _SHAPES for hint in hints}
_NAMED = [
    re.compile(pattern, re.VERBOSE | re.IGNORECASE)
    for pattern in (
        rf"""(?P<name>{_NAME})(?:\\?["']\]?)?\ {{0,8}}+(?:[:=]|\.{{3,80}}+)\ {{0,8}}+{_VALUE}""",
        rf"""--[\w.-]{{0,40}}?(?P<name>{_NAME}|(?<=--)key)(?:\\?["'],\ ?|\ {{1,8}}+)(?!["']?--){_VALUE}""",
    )
]
_NAME_AT_THE_END = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
_OF_A_TOKENIZER = re.compile(r"(?:[be]os|pad|unk|sep|cls|mask|stop|start|end|image|video|special|per)[-_ ]$", re.I)
_NO_SECRET = re.compile(r"(?:None|null|true|false)$|[<$*{(\[]|[\w.]++\(", re.IGNORECASE)  # a placeholder, or code
_NUMBER = re.compile(r"-?\d{1,12}+(?:\.\d++)?(?:e[-+]?\d++)?$")


def mask(text: str, literals: Iterable[str] = ()) -> str:
    """`literals` are secrets that the caller knows, whatever their shape."""
    for literal in literals:
        if len(literal) >= SHORTEST_SECRET:
            text = text.replace(literal, MASK)
    lowered = text.lower()
    if any(hint.search(lowered) for hint in _NAME_HINTS):
        for pattern in _NAMED:
            text = pattern.sub(_without_named_secret, text)
    present = {hint for hint in _SHAPE_HINTS if hint in lowered}
    for hints, pattern in _SHAPES if present else ():
        if not present.isdisjoint(hints):
            text = pattern.sub(_without_secret, text)
    return text


def excerpt(text: str, most_chars: int) -> str:
    """The start of a text, masked before it is cut, since half a secret may no longer have its shape."""
    read_chars = 2 * (most_chars + _LONGEST_SECRET)
    masked = mask(text[:read_chars])
    if len(text) > read_chars:
        masked = masked[:-_LONGEST_SECRET] + "…"
    return masked if len(masked) <= most_chars else masked[: most_chars - 1] + "…"


def holds_a_secret(lines: bytes) -> bool:
    text = lines.decode(errors="replace")
    return mask(text) != text


def are_all_numbers(fields: dict[str, Any]) -> bool:
    try:
        sum(fields.values(), 0.0)  # twice as quick as asking each value for its type
    except (TypeError, OverflowError):
        return False
    return True


def masked_fields(fields: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Logged values, with their text masked. Most rows hold only numbers, and are returned as they are."""
    if are_all_numbers(fields):
        return fields
    return {key: _masked_value(str(key), value, depth) for key, value in fields.items()}


def _masked_value(key: str, value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return MASK if _is_named_a_secret(key, value) else mask(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if depth == _DEEPEST:
        return MASK
    if isinstance(value, dict):
        return masked_fields(value, depth + 1)
    return type(value)(_masked_value(key, one, depth + 1) for one in value)


def _is_named_a_secret(key: str, value: str) -> bool:
    name = f"{key[-_NAME_CHARS:]}='"
    return bool(_NAME_AT_THE_END.search(key[-_NAME_CHARS:])) and mask(name + value).startswith(name + MASK)


def _without_secret(found: re.Match[str]) -> str:
    if found["secret"].startswith(MASK[:-1]):
        return found[0]
    return found.string[found.start() : found.start("secret")] + MASK + found.string[found.end("secret") : found.end()]


def _without_named_secret(found: re.Match[str]) -> str:
    """In training logs a "token" is mostly a piece of text, or something that is counted."""
    name, value, start = found["name"].lower(), found["secret"], found.start("name")
    if name in ("token", "secret", "key"):
        is_of_a_tokenizer = _OF_A_TOKENIZER.search(found.string[max(start - 8, 0) : start])
        is_in_prose = found.string[start - 1 : start] == " " and "=" not in found[0] and value.isalpha()
        if len(value) < SHORTEST_SECRET or is_of_a_tokenizer or is_in_prose or _NUMBER.match(value):
            return found[0]
    return found[0] if _NO_SECRET.match(value) else _without_secret(found)

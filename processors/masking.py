"""Takes tokens, keys and passwords out of text from a log. It is a best effort: a secret is known by its shape or name.

Every pattern either cannot fail once it has begun a long scan, or bounds that scan, so time is linear in the text.
"""

import re
from collections.abc import Iterable
from typing import Any

from rollwatch.processors import lazy
from rollwatch.processors.hints import Hints
from rollwatch.processors.named_secrets import is_named_a_secret, spans_of_named_secrets
from rollwatch.processors.secret_names import Certainty, certainty_of

MASK = "[masked]"
SHORTEST_SECRET = 8  # anything shorter is likelier to be a word or a number

_LONGEST_SECRET = 512
_DEEPEST = 32
_COLOUR = re.compile(r"\x1b\[[\d;]{0,32}+m")
_PATH_SEPARATOR = re.compile("[./]")
_LABEL = re.compile(r"[\w-]{1,64}")
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"  # a repr spells a line break with a letter
_KEY_PREFIXES = (
    *("sk-", "sk_live_", "xai-", "gsk_", "nvapi-", "tml-", "wandb_v1_", "hf_oauth_"),
    *("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "xoxb-", "xoxp-", "AIza", "ya29.", "eyJ"),
)
_GAP = r"""(?:\\*+["'],\ ?|[ =])\\*+["']?"""  # between two arguments of a command, or of its repr
_ARGUMENT = r"""(?P<secret>(?![-$<])[^\s"'\\]++)"""
_URL_REST = r"""(?P<secret>[^\s"'\\<>)\]]++)"""

# Each pattern is tried only on text that holds one of its hints, which is far quicker than a search.
_SHAPES = [
    (tuple(hint.lower() for hint in hints), lazy.pattern(pattern, re.VERBOSE))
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
        (("curl",), rf"""(?<![\w-])(?:-[uU]|--(?:proxy-)?user)(?:{_GAP})?[^\s"':]{{0,256}}+:{_ARGUMENT}"""),
        (("curl",), rf"""(?<![\w-])-b{_GAP}(?P<secret>[\w.-]{{1,64}}+=[^\s"'\\]++(?:(?<=;)\ [^\s"'\\]++)*+)"""),
        (
            ("login", "sshpass"),
            rf"(?:(?:docker|podman|registry){_GAP}login|sshpass)\b.{{0,120}}?(?<![\w-])-p{_GAP}{_ARGUMENT}",
        ),
        (("login",), rf"wandb{_GAP}login{_GAP}(?:--relogin{_GAP})?(?=[\w-]{{0,64}}?\d)(?=[\w-]{{16}}){_ARGUMENT}"),
        (("mysql",), rf"\bmysql\w{{0,8}}+\ .{{0,120}}?(?<![\w-])-p{_ARGUMENT}"),
        (("redis-cli",), rf"redis-cli\ .{{0,120}}?(?<![\w-])-a{_GAP}{_ARGUMENT}"),
        (("login(",), r"""\blogin\(\\*+["'](?P<secret>[\w-]{16,}+)"""),
        (("<cookie ",), rf"<Cookie\ [\w.-]{{1,64}}+={_ARGUMENT}"),
        (("machine ",), rf"\blogin\s{{1,16}}+\S{{1,256}}+\s{{1,16}}+password\ {_ARGUMENT}"),  # .netrc
        (("sig", "key="), r"[?&](?:sig|key|(?:X-\w{1,8}-)?Signature)=(?P<secret>[\w%+/=-]{16,}+)"),
        (("hook",), rf"https?://(?:hooks\.[\w.-]{{1,100}}+|[\w.-]{{1,100}}\.webhook\.office\.com)/{_URL_REST}"),
        (("hook",), rf"https?://(?:[\w.:-]{{1,100}}+/){{1,5}}?(?:web)?hooks?/{_URL_REST}"),
        (("/services/t", "/webhooks/"), rf"(?:/services/(?=T\w{{1,20}}+/B)|/api/webhooks/(?=\d)){_URL_REST}"),
        (("telegram.org", "hc-ping.com"), rf"(?:api\.telegram\.org/bot|hc-ping\.com/){_URL_REST}"),
    )
]
_SHAPE_HINTS = Hints({hint for hints, _ in _SHAPES for hint in hints})


def mask(text: str, literals: Iterable[str] = ()) -> str:
    """Mask the secrets in a text. `literals` are those that the caller knows, whatever their shape."""
    for literal in literals:
        if len(literal) >= SHORTEST_SECRET:
            text = text.replace(literal, MASK)
    if "\x1b" in text and (masked := _masked(plain := _COLOUR.sub("", text))) != plain:
        return masked  # colour codes can part a secret from its name
    return _masked(text)


def _masked(text: str) -> str:
    text = _without_named_secrets(text)
    present = set(_SHAPE_HINTS.found_in(text.lower()))
    for hints, pattern in _SHAPES if present else ():
        if not present.isdisjoint(hints):
            text = pattern.sub(_without_secret, text)
    return text


def excerpt(text: str, most_chars: int, literals: Iterable[str] = ()) -> str:
    """The start of a text, masked before it is cut, since half a secret may no longer have its shape."""
    read_chars = 2 * (most_chars + _LONGEST_SECRET)
    masked = mask(text[:read_chars], literals)
    if len(text) > read_chars:
        masked = masked[:-_LONGEST_SECRET] + "…"
    return masked if len(masked) <= most_chars else masked[: most_chars - 1] + "…"


def names_a_secret(name: str) -> bool:
    """Whether a variable or a setting of this name is to be taken for a secret, whatever its value."""
    return certainty_of(name) >= Certainty.LIKELY and name != "PWD"


def are_all_numbers(fields: dict[str, Any]) -> bool:
    try:
        sum(fields.values(), 0.0)  # twice as quick as asking each value for its type
    except (TypeError, OverflowError):
        return False
    return True


def masked_fields(fields: dict[str, Any], depth: int = 0, under: str = "") -> dict[str, Any]:
    """Logged values, with their text masked. Most rows hold only numbers, and are returned as they are."""
    if are_all_numbers(fields):
        return fields
    return {key: _masked_value(f"{under}{key}", value, depth) for key, value in fields.items()}


def masked_value(name: str, text: str) -> str:
    """The text of a value, whose name may be a path such as `credentials.judge`."""
    return MASK if any(is_named_a_secret(one, text) for one in _names_over(name)) else mask(text)


def _names_over(path: str) -> list[str]:
    """The path, and those of its parents that surely hold secrets."""
    parents = _PATH_SEPARATOR.split(path)[:-1]
    return [path, *(parent for parent in parents if certainty_of(parent) is Certainty.SURE)]


def _masked_value(name: str, value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return masked_value(name, value)
    if not isinstance(value, dict | list | tuple):
        return value
    if depth == _DEEPEST:
        return MASK
    if isinstance(value, dict):
        named = value.get("name", value.get("key"))
        masked = masked_fields(value, depth + 1, f"{name}.")
        if isinstance(named, str) and isinstance(masked.get("value"), str):
            masked["value"] = masked_value(named, masked["value"])
        return masked
    # In a command's arguments or a header's pair, an item is named by the one before it.
    names = [name, *(one if isinstance(one, str) and _is_a_label(one, len(value)) else name for one in value)]
    return type(value)(_masked_value(own, one, depth + 1) for own, one in zip(names, value, strict=False))


def _is_a_label(item: str, item_count: int) -> bool:
    return (item_count == 2 or item.startswith("--")) and bool(_LABEL.fullmatch(item)) and names_a_secret(item)


def _without_secret(found: re.Match[str]) -> str:
    if found["secret"].startswith(MASK[:-1]):
        return found[0]
    return found.string[found.start() : found.start("secret")] + MASK + found.string[found.end("secret") : found.end()]


def _without_named_secrets(text: str) -> str:
    kept, at = [], 0
    for start, end in spans_of_named_secrets(text):
        if start >= at:
            kept.append(text[at:start])
        at = max(at, end)
    return MASK.join([*kept, text[at:]])

"""How surely a name says that its value is a secret. In training, most tokens are text and most keys are columns."""

from enum import IntEnum
from functools import lru_cache

from rollwatch.processors import lazy

NAME_CHARS = 64  # only so much of a name's end is read
# Every name that `certainty_of` takes for a secret's holds one of these.
STEMS = ("token", "key", "secret", "pass", "pw", "auth", "cred", "cookie", "webhook", "dsn", "jwt", "bearer", "_pat")


class Certainty(IntEnum):
    NONE = 0
    POSSIBLE = 1  # a secret if the value looks generated
    LIKELY = 2  # a secret unless the value is short, a number or prose
    SURE = 3


_ISSUERS = (
    "api|access|secret|private|auth|oauth|account|client|app|service|admin|master|root|license|licence|subscription"
    "|signing|encryption|ssh|deploy|consumer|bearer|refresh|security|bot|csrf|xsrf|db|database|smtp|mail|proxy"
    "|hf|hub|huggingface|wandb|comet|neptune|mlflow|swanlab|clearml|openai|anthropic|claude|gemini|google|azure|aws"
    "|gcp|s3|tinker|together|fireworks|openrouter|groq|mistral|cohere|deepseek|xai|github|gh|gitlab|slack|discord"
    "|telegram|kaggle|ngc|docker|registry|redis|mysql|postgres|pg|mongo|vault|stripe|rollwatch"
)
_OF_A_TOKENIZER = (
    "[be]o[stdi]|pad|padding|unk|sep|cls|mask|stop|start|end|image|video|audio|vision|special|think|prefix|suffix"
    "|per|max|min|num|first|last|next|prev|new|one|input|output|prompt|response|target|sampled|predicted"
)
_OF_A_TABLE = (
    "prompt|reward|sort|cache|input|output|label|metadata|metrics?|image|video|audio|text|answer|question|response"
    "|messages?|data|source|dataset|fn|tool|group|length|score|loss|step|index|id|primary|foreign|partition|object"
    "|state|dict|config|missing|unexpected|ignored?|idempotency|rng|prng|public|pub|past"
)
_PLAIN = "pass_?(?:word|wd|phrase|code)s?|credentials?|authori[sz]ation|cookies?|cookie_?jar|webhooks?|webhook_ur[li]s?"
_ABOUT_A_SECRET = "file|path|dir|name|env|var|ids?|type|len|length|count|url|uri|endpoint|sock|fingerprint"

# The first that is found in the name, spelled as `words_like_these`, decides.
_TABLE = [
    (lazy.pattern(pattern), certainty)
    for pattern, certainty in (
        (rf"(?:{_PLAIN}|(?<![a-z])(?:o?auth|creds?|pwd?|dsn|jwt))$", Certainty.SURE),
        (rf"(?<![a-z])(?:{_ISSUERS})_?(?:(?:key|token|secret)s?|pass)$|(?:api|access|secret)_?keys?$", Certainty.SURE),
        (rf"(?<![a-z])(?:{_ISSUERS})_pat$|secret_key_base$|[a-z]_secrets?$", Certainty.SURE),
        (rf"(?<![a-z])(?:{_OF_A_TABLE})_keys?$|_(?:{_ABOUT_A_SECRET})$", Certainty.NONE),
        (rf"(?<![a-z])(?:{_OF_A_TOKENIZER})_tokens?$", Certainty.POSSIBLE),
        (r"(?:token|secrets?|bearer|^pass)$", Certainty.LIKELY),
        (rf"(?:{_PLAIN}|api_?key|(?:{_ISSUERS})_(?:key|token|secret))_[a-z]+$", Certainty.LIKELY),  # HF_TOKEN_WRITE
        (
            rf"(?<![a-z])(?:{_PLAIN}|secrets?|auth|apikey|(?:key|token)s?$|pass$|tokens?_[a-z]+$)(?![a-z])",
            Certainty.POSSIBLE,
        ),
    )
]
_OF_A_SERVICE = lazy.pattern(r"[A-Z0-9]_(?:KEYS?|PASS)(?:_?\d+)?$|\.key$")
_BETWEEN_WORDS = lazy.pattern(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z][a-z])")
_SAYS_NOTHING = lazy.pattern(r"(?:_?\d++|_(?:v|value|str|string|bytes|list|header|json|data|hex|b|base))*+_?$")


@lru_cache(maxsize=4096)
def _certainty_of(name: str) -> Certainty:
    words = _SAYS_NOTHING.sub("", _BETWEEN_WORDS.sub("_", name).lower()).lstrip("_")
    certainty = next((certainty for pattern, certainty in _TABLE if pattern.search(words)), Certainty.NONE)
    # `JUDGE_KEY` and `judge.key` are a service's key, where `judge_key` may name a column.
    return Certainty.LIKELY if certainty is Certainty.POSSIBLE and _OF_A_SERVICE.search(name) else certainty


def certainty_of(name: str) -> Certainty:
    """Say how surely a name is a secret's, in any spelling: `api_key`, `apiKey`, `X-API-Key` or `judge.api.key`."""
    return _certainty_of(name[-NAME_CHARS:])

"""Lines in which something says that it has failed, though the run goes on."""

import re

from rollwatch.processors import lazy
from rollwatch.processors.events import Complaint
from rollwatch.processors.masking import excerpt

_SEARCHED_CHARS = 300
_KEPT_CHARS = 200
_LEVEL = lazy.pattern("WARN|ERROR|CRITICAL")
# A model may write any of these words, so they count only at the start of a line or after a logger's prefix.
_BEGINS_A_COMPLAINT = lazy.pattern(
    r"\W{0,3}(?:error|warning|failed|exception|timeout|timed out|\w+Error)\b", re.IGNORECASE
)
_FAILURE = lazy.pattern(
    r"error|fail|exception|time[d ]{0,2}out|refused|retry|limit|cancel|abort|dropp|mask", re.IGNORECASE
)
_DISCARDING = lazy.pattern(
    r"too stale|stale (?:sample|trajector|rollout|group)|(?:dropp|discard)(?:ing|ed) ", re.IGNORECASE
)
_RAYS_COUNT = lazy.pattern(r" \[repeated (\d{1,9})x across cluster\].*")
_OWN_COUNT = lazy.pattern(r"(?:Cancelled|Dropped|Discarded) (\d{1,9}) ")


def complaint_in(whole: str, line: str) -> Complaint | None:
    """Take a line as it was printed, and without its prefixes."""
    if line[0] in " \t" or line.startswith("Traceback"):
        return None
    if (prefix_chars := len(whole) - len(line)) and _LEVEL.search(whole, 0, prefix_chars):
        is_one = _FAILURE.search(line, 0, _SEARCHED_CHARS) or _DISCARDING.search(line, 0, _SEARCHED_CHARS)
    else:
        is_one = _BEGINS_A_COMPLAINT.match(line) or _DISCARDING.search(line, 0, _SEARCHED_CHARS * bool(prefix_chars))
    if not is_one:
        return None
    repeated, own = _RAYS_COUNT.search(line[-_SEARCHED_CHARS:]), _OWN_COUNT.match(line)
    text = line.removesuffix(repeated[0]) if repeated else line
    return Complaint(excerpt(text.strip(), _KEPT_CHARS), int((repeated or own or "11")[1]))

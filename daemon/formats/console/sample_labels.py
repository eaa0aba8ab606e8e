"""The labels under which trainers and reward functions print the parts of a sample."""

import re
from typing import Literal

from msgspec import Struct

from rollwatch.processors import lazy, limits

Part = Literal["prompt", "answer", "solution", "extracted", "reward", "other"]

_LABELS: dict[Part, str] = {
    # Unsloth's notebooks, verl, and hand-written loops
    "prompt": "question|prompt|problem|query|input|instruction",
    # R1-V calls it the content, and TinyZero and Search-R1 the solution string.
    "answer": "(?:model |generated )?(?:response|completion|output)|generation|generated(?: text)?|content"
    "|solution[ _]str(?:ing)?|model answer",
    "solution": "(?:gt |gold(?:en)? |correct |true |expected |reference )?answers?|solution|sol|ground[ _]truth"
    "|gold|gt|target|reference|expected",
    "extracted": "extracted(?: answer| response)?|predicted(?: answer)?|correct",
    "reward": "(?:total |final )?(?:score|rewards?)|total|metrics",
    "other": "structure validation|video|image[ _]path",  # Logic-RL's checks, and R1-V's inputs
}
_NAMES = "|".join(f"(?P<{part}>{names})" for part, names in _LABELS.items()).replace(" ", "\\ ")
_LABEL = lazy.pattern(
    rf"""(?P<divider>[-*=]{{8,}}+)?\ {{0,4}}+
    (?:(?P<bracket>(?:\[text\])?\[)|(?P<bold>\*\*))?
    (?:{_NAMES})
    (?(bracket)\]|(?(bold)(?::\*\*|\*\*:)|:))\ {{0,2}}+""",
    re.IGNORECASE | re.VERBOSE,
)
_DIVIDER = lazy.pattern(r"[-*=]{8}|#{1,4} (?:=|Sample|Step|Rollout)")
# R1-V and its descendants: `------------- 04-13-01-35-021947 Accuracy reward: 0.0 -------------`
_SCORED_DIVIDER = lazy.pattern(
    r"-{8,}+ (?:(\d\d)-(\d\d)-(\d\d)-(\d\d)-\d++ )?(?P<name>[\w ]{0,60}?)[Rr]eward[\w ]{0,40}+: (?P<value>\S{1,30}) -"
)
_STEP_IN_A_DIVIDER = lazy.pattern(r"\b[Ss]tep:? (\d{1,12})\b")
_NUMBER = r"-?\d{1,20}(?:\.\d{0,20})?(?:e[-+]?\d{1,2})?"
_NAMED_NUMBER = lazy.pattern(rf"""([A-Za-z][\w/]{{0,60}}+)['"]? ?[:=] ?({_NUMBER})""")
_BARE_NUMBER = lazy.pattern(rf"(?:tensor\(|\[)?({_NUMBER})\]?(?:[ ,)]|$)")
_TOTALS = ("total", "reward", "score", "total_reward")
_NAMES_AN_ANSWER = ("response", "completion", "generation", "solution str")


class Label(Struct, frozen=True):
    part: Part
    name: str
    style: Literal["plain", "bracket", "bold"]
    rest: str
    is_after_a_divider: bool

    @property
    def may_stand_alone(self) -> bool:
        """Whether it marks an answer with no other part beside it. Many programs print an `Output:`."""
        return any(word in self.name for word in _NAMES_AN_ANSWER) and not _BARE_NUMBER.match(self.rest)


class Divider(Struct, frozen=True):
    """A line that is drawn between samples."""

    step: int | None = None
    reward: tuple[str, float] | None = None
    clock_seconds: int | None = None


def label_of(line: str) -> Label | None:
    if (found := _LABEL.match(line)) is None:
        return None
    part = next(part for part in _LABELS if found[part])
    style: Literal["plain", "bracket", "bold"] = "bracket" if found["bracket"] else "bold" if found["bold"] else "plain"
    return Label(part, found[part].lower(), style, line[found.end() :], is_after_a_divider=bool(found["divider"]))


def divider_of(line: str) -> Divider | None:
    if not _DIVIDER.match(line):
        return None
    if (scored := _SCORED_DIVIDER.match(line)) and (value := _BARE_NUMBER.match(scored["value"])):
        day, hour, minute, second = (int(one or 0) for one in scored.groups()[:4])
        clock = ((day * 24 + hour) * 60 + minute) * 60 + second if scored[1] else None
        return Divider(reward=(scored["name"].strip().lower() or "reward", float(value[1])), clock_seconds=clock)
    step = _STEP_IN_A_DIVIDER.search(line, 0, limits.LABEL_CHARS)
    return Divider(step=int(step[1]) if step else None)


def rewards_in(text: str) -> tuple[float | None, dict[str, float]]:
    """Return the total and the components in what follows a reward's label."""
    if bare := _BARE_NUMBER.match(text):
        return float(bare[1]), {}
    named = {name: float(value) for name, value in _NAMED_NUMBER.findall(text[: limits.TEXT_CHARS])[: limits.LABELS]}
    total = next((named.pop(name) for name in _TOTALS if name in named), None)
    return (sum(named.values()) if total is None and named else total), named

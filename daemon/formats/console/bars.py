"""tqdm's progress bars, which other output is often glued to."""

import re

from rollwatch.processors.assembly.items import Bar

_TITLE = r"""(?P<title>|(?:[^|%'"{]|(?<=\ )\|(?=\ )){1,160}?)\ *+\d++%"""
_BAR = re.compile(
    rf"""{_TITLE}\|[^|{{]*+\|\ *+(?:(?P<done>\d{{1,12}}+)/(?P<total>\d{{1,12}}+)|[^\s{{]++)
    \ \[[^],{{]*+(?:,\ *+(?P<rate>\d{{1,9}}+\.\d++)(?P<unit>s/it|it/s))?(?:[^]{{]++|(?<==)\{{)*+\]""",
    re.VERBOSE,
)
_RECORD_FOLLOWS = r"""(?=\{['"]|step:\d|\[OPSD-|\[(?:rank|default)\d|\(\w+\ pid=|Traceback\ \()"""
# A killed job, a full pipe or a narrow terminal can end a bar anywhere.
_CUT_BAR = re.compile(
    rf"""{_TITLE}
    (?:\|[\ \#\d\u2580-\u259f\ufffd]*+ (?:\|[\d/ ]*+ (?:\[[\d:<?., ]*+ (?:it?/?s?|s/?i?t?)??)?)?)?
    {_RECORD_FOLLOWS}""",
    re.VERBOSE,
)
_TORN_BAR = re.compile(r" *\d{1,3}%(?:\|[^]{]{0,300})?")
# What shows of a longer bar that a shorter one was drawn over.
_LEFTOVER = re.compile(r"[\d:<?., ]*+(?:it/s|s/it|[ist/]{0,3})\] *")


def parse(line: str) -> Bar | None:
    if "%|" not in line or (match := _BAR.match(line)) is None:
        return None
    title, done, total, rate, unit = match.groups()
    seconds = float(rate) if rate else None
    if seconds is not None and unit == "it/s":
        seconds = 1 / seconds if seconds > 1e-9 else None
    return Bar(match[0], title, int(done or 0), int(total) if total else None, seconds)


def is_torn(line: str) -> bool:
    """Whether a line is the start of an untitled bar, and no more."""
    return _TORN_BAR.fullmatch(line) is not None


def after(bar: Bar, line: str) -> str:
    rest = line[len(bar.text) :].lstrip(" ")
    leftover = _LEFTOVER.match(rest)
    return rest[leftover.end() :] if leftover else rest


def after_cut_bar(line: str) -> str | None:
    match = _CUT_BAR.match(line)
    return line[match.end() :] if match else None


def has_saved_the_model(bar: Bar) -> bool:
    """Whether a bar shows that a save has ended. At its default log level, a Trainer shows nothing else of one."""
    return bar.text.lstrip().startswith("Writing model shards: 100%")

"""The `| key=value` fields of a TriMode line. They come in any order, and quoted ones hold model output."""

import re
from typing import Any

from rollwatch.daemon.text import clean_text

# An escaped quote opens nothing. Otherwise a text that is never closed would be scanned again from each of them.
_QUOTED = r"""'(?<!\\')[^'\\]*+(?:\\.[^'\\]*+)*+'|"(?<!\\")[^"\\]*+(?:\\.[^"\\]*+)*+\""""
# A long item of a list is cut, and loses its closing quote. A literal first character lets `re` skip ahead in C.
_CUT_QUOTED = "|".join(quote + r"""[^'"|]*?\.\.\.(?=[,\]])""" for quote in "'\"")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|[\\'\"nrt])")


class Fields:
    """Picks out the wanted fields, stepping over whatever is in quotes."""

    def __init__(self, *keys: str) -> None:
        wanted = rf"\| ({'|'.join(keys)})=(?!None\b)((?:{_QUOTED}|\{{[^}}|]*\}}|\[[^\]|]*\]|[^ ]*))"
        self._find_outside_quotes = re.compile(f"{wanted}|{_CUT_QUOTED}|{_QUOTED}").findall
        self._find = re.compile(wanted).findall

    def __call__(self, line: str, start: int) -> dict[str, Any]:
        # If no bar lies between two quotes of a kind, there is nothing to step over, and that is far quicker.
        if "\\" in line or _bar_within(line, "'") or _bar_within(line, '"'):
            return {key: value for key, value in self._find_outside_quotes(line, start) if key}
        return dict(self._find(line, start))


def _bar_within(line: str, quote: str) -> bool:
    opening, closing = line.find(quote), line.rfind(quote)
    return line.find("|", opening, closing) > 0 <= opening and "|" in "".join(line.split(quote)[1::2])


def unquote(quoted: str) -> str:
    # The trainer escapes newlines itself before it takes the repr.
    text = quoted[1:-1].replace("\\\\n", "\n")
    return (
        clean_text(_ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text))
        if "\\" in text
        else text
    )

"""Whether to believe a line such as `Training finished`."""

import re

from msgspec import Struct

_OWN_END = re.compile(
    r"[\W_]{0,20}+(?:\w++ )?(?:training (?:is )?(?:completed?|finished|done)|(?:finished|done) training)\b"
    r"(?! (?:for|on|step|iter|epoch|batch|round))",
    re.IGNORECASE,
)


def says_the_end(text: str) -> bool:
    return _OWN_END.match(text) is not None


class LastWord(Struct):
    """It may be a phase of every step, or a script's word after a crash."""

    is_said: bool = False  # since the last record
    follows_error: bool = False
    has_misled: bool = False

    def believe(self) -> bool:
        is_believed, self.is_said = not (self.is_said or self.follows_error or self.has_misled), True
        return is_believed

    def note_record(self) -> None:
        self.has_misled |= self.is_said
        self.is_said = self.follows_error = False

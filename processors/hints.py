"""Finds which of many short words a text holds, far more quickly than a search for each."""

from collections.abc import Iterable

_COMMONEST_FIRST = " etaoinsrhldcumfpgwy.bv:-kxjqz"


class Hints:
    """Finds words in texts. Each is filed under its rarest character, which most texts lack and is quickly found."""

    def __init__(self, words: Iterable[str]) -> None:
        self._by_character: dict[str, list[str]] = {}
        for word in words:
            self._by_character.setdefault(max(word, key=_rarity), []).append(word)

    def found_in(self, text: str) -> list[str]:
        return [
            word for rarest, words in self._by_character.items() if rarest in text for word in words if word in text
        ]


def _rarity(character: str) -> int:
    return (_COMMONEST_FIRST + character).index(character)

"""Finds hundreds of phrases in one pass, however the text was wrapped, quoted or cased.

In a phrase, `{a|b}` is a choice, `...` skips a short stretch, and `^` and `$` tie it to the ends of a line.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

MAX_GAP = 200

_IGNORED = b" \t\n\"'`\\"
_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_WORD_BYTES = 8


def squeeze(text: str) -> bytes:
    """The form in which text and phrases are compared."""
    return text.encode("ascii", "ignore").lower().translate(None, _IGNORED)


def expand(phrase: str) -> Iterator[str]:
    choice = _CHOICE.search(phrase)
    if choice is None:
        yield phrase
        return
    for option in choice[1].split("|"):
        yield from expand(phrase[: choice.start()] + option + phrase[choice.end() :])


class Phrase:
    """A phrase whose choices are made."""

    def __init__(self, text: str) -> None:
        self.starts_line = text.startswith("^")
        self.ends_line = text.endswith("$")
        self.pieces = [squeeze(piece) for piece in text.removeprefix("^").removesuffix("$").split("...")]
        self.anchor = max(self.pieces, key=len)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        # Atomic gaps: nothing is tried twice, so time stays linear in the text.
        first, *rest = map(re.escape, self.pieces)
        return re.compile(first + b"".join(b"(?>.{0,%d}?%s)" % (MAX_GAP, piece) for piece in rest))


class PhraseIndex:
    """Rules out almost every phrase without searching for it.

    Wherever a literal of 15 bytes or more lies, it covers a whole aligned 8-byte word of the text, and that word
    starts at one of 8 successive offsets in the literal. So one set look-up per word stands in for all the searches.
    """

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._by_word: dict[int, list[Phrase]] = defaultdict(list)
        self._short: list[Phrase] = []
        for phrase in phrases:
            if len(phrase.anchor) < 2 * _WORD_BYTES - 1:
                self._short.append(phrase)
                continue
            for offset in range(_WORD_BYTES):
                self._by_word[_words(phrase.anchor[offset:])[0]].append(phrase)
        self._words = frozenset(self._by_word)

    def candidates(self, squeezed: bytes) -> set[Phrase]:
        """The phrases that have all their pieces somewhere in the text."""
        likely = {phrase for word in self._words.intersection(_words(squeezed)) for phrase in self._by_word[word]}
        likely.update(self._short)
        present = {anchor for anchor in {phrase.anchor for phrase in likely} if anchor in squeezed}
        return {
            phrase
            for phrase in likely
            if phrase.anchor in present and all(piece in squeezed for piece in phrase.pieces)
        }


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _WORD_BYTES].cast("Q")

"""Which texts a fast engine may see. A guard lists what is safe; the rest goes to the reference."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import groupby

import numpy as np
from msgspec import Struct

_EMOJI = range(0x1F300, 0x1FB00)
_CURRENCY_AND_SYMBOLS = (*range(0x20A0, 0x20C0), *range(0x2600, 0x27C0), *range(0x2B00, 0x2B56))
# Their category changed between the Unicode tables that tokie and tokenizers carry.
_RECLASSIFIED = "\u166d\u1734\u1885\u1886"
# tokie is wrong on words of about 64 KB. Two windows of 4-byte characters stay below that.
_WORD_WINDOW = 6000


class Guard(Struct, frozen=True):
    """Regular expressions that mark a text as risky."""

    patterns: tuple[str, ...] = ()
    non_ascii_patterns: tuple[str, ...] = ()  # cannot match ASCII, which is free to recognise
    long_words: bool = False

    def compile(self) -> Callable[[str], bool]:
        for_ascii = [re.compile(pattern).search for pattern in self.patterns]
        for_others = for_ascii + [re.compile(pattern).search for pattern in self.non_ascii_patterns]

        def is_risky(text: str) -> bool:
            for search in for_ascii if text.isascii() else for_others:
                if search(text):
                    return True
            return self.long_words and len(text) > _WORD_WINDOW and _has_long_word(text)

        return is_risky


def _has_long_word(text: str) -> bool:
    return any(
        text.find(" ", end - _WORD_WINDOW, end) < 0 and text.find("\n", end - _WORD_WINDOW, end) < 0
        for end in range(_WORD_WINDOW, len(text), _WORD_WINDOW)
    )


def assigned_characters() -> set[str]:
    """Engines disagree on the class of code points that their Unicode tables lack."""
    characters = map(chr, range(0x20000))
    return {char for char in characters if unicodedata.category(char) not in ("Cn", "Co", "Cs")}


def settled_characters() -> set[str]:
    """The characters of Unicode 3.2, common symbols and emoji; no control but line ends and tab."""
    category = unicodedata.ucd_3_2_0.category
    old = {char for char in map(chr, range(0x10000)) if category(char)[0] != "C"}
    symbols = map(chr, (*_CURRENCY_AND_SYMBOLS, *_EMOJI))
    new = {char for char in symbols if unicodedata.category(char)[0] == "S"}
    return (old | new | set("\t\n\r")) - set(_RECLASSIFIED)


def ranges(characters: Iterable[str]) -> str:
    """The inside of a character class."""
    codes = np.sort(np.fromiter(map(ord, characters), np.int64))
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return "".join(f"\\U{run[0]:08x}-\\U{run[-1]:08x}" for run in runs)


def allowing(
    safe: set[str], literals: Iterable[str], *, non_ascii: Iterable[str] = (), blank: bool = False
) -> Guard:
    """A guard that passes texts made of `safe` characters which hold none of `literals`."""
    patterns = [r"\A\s*\Z"] if blank else []
    # One pattern for each first character, because `re` scans fast for a literal prefix.
    for _, group in groupby(sorted(literals), lambda literal: literal[0]):
        patterns.append("|".join(map(re.escape, group)))
    unsafe = f"[^{ranges(safe)}]"
    if safe.issuperset(map(chr, range(128))):
        return Guard(tuple(patterns), (unsafe, *non_ascii))
    return Guard((*patterns, unsafe), tuple(non_ascii))

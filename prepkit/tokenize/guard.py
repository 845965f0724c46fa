"""Which texts a fast engine may see. A guard lists what is safe; the rest goes to the reference."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress, groupby

import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array, offsets_of

Ranges = tuple[tuple[int, int], ...]  # of code points, each with its end

_EMOJI = range(0x1F300, 0x1FB00)
_CURRENCY_AND_SYMBOLS = (*range(0x20A0, 0x20C0), *range(0x2600, 0x27C0), *range(0x2B00, 0x2B56))
# Their category changed between the Unicode tables that tokie and tokenizers carry.
_RECLASSIFIED = "\u166d\u1734\u1885\u1886"
# tokie is wrong on words of about 64 KB. Two windows of 4-byte characters stay below that.
_WORD_WINDOW = 6000
_UNSAFE, _SAFE, _NEEDS_LETTER = range(3)


class Guard(Struct, frozen=True):
    """What makes a text risky. An empty one always is."""

    long_words: bool = False
    safe: Ranges | None = None  # any other character
    literals: tuple[str, ...] = ()
    folded: tuple[str, ...] = ()  # as `literals`, but in any case and with any accents
    joining: Ranges = ()  # one of these with no letter before it; and a text of white space alone


@cache
def _marks() -> re.Pattern[str]:
    marks = (char for char in map(chr, range(0x10000)) if unicodedata.category(char)[0] == "M")
    return re.compile(f"[{''.join(f'{chr(a)}-{chr(b - 1)}' for a, b in ranges(marks))}]+")


def fold(text: str) -> str:
    """Texts that a normalizer makes equal are equal here too."""
    if text.isascii():
        return text.lower()
    once = unicodedata.normalize("NFKD", text).casefold()
    return _marks().sub("", unicodedata.normalize("NFKD", once))


def _finders(literals: Iterable[str]) -> list[re.Pattern[str]]:
    """One pattern for each first character, because `re` scans fast for a literal prefix."""
    groups = groupby(sorted(literals), lambda literal: literal[:1])
    return [re.compile("|".join(map(re.escape, group))) for _, group in groups]


def _has_long_word(text: str) -> bool:
    return any(
        text.find(" ", end - _WORD_WINDOW, end) < 0 and text.find("\n", end - _WORD_WINDOW, end) < 0
        for end in range(_WORD_WINDOW, len(text), _WORD_WINDOW)
    )


class GuardMatcher:
    """A guard, ready to judge whole batches."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._folded = guard, _finders(guard.folded)
        self._literals = _finders(guard.literals)
        self._kinds = np.full(sys.maxunicode + 1, _SAFE if guard.safe is None else _UNSAFE, np.int8)
        for kind, spans in ((_SAFE, guard.safe or ()), (_NEEDS_LETTER, guard.joining)):
            for start, stop in spans:
                self._kinds[start:stop] = kind
        usual = np.append(self._kinds[32:127], self._kinds[10])
        self._checks_all = bool((usual != _SAFE).any())
        self._checks_ascii = bool((self._kinds[:128] != _SAFE).any())

    def _odd_characters(self, text: str) -> Array:
        """Their positions. Printable ASCII is told without a look at the table."""
        if text.isascii():
            codes = np.frombuffer(text.encode(), np.uint8)
        else:
            codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        if self._checks_all:
            places = np.arange(len(codes))
        else:
            is_rare = codes - 32 > 94 if self._checks_ascii else codes > 127
            if (self._kinds.take(codes[is_rare]) == _SAFE).all():
                return np.empty(0, np.int64)
            places = np.flatnonzero(is_rare)
        kinds = self._kinds.take(codes[places])
        is_alone = (kinds == _NEEDS_LETTER) & ((codes[places - 1] <= 32) | (places == 0))
        return np.compress((kinds == _UNSAFE) | is_alone, places)

    def _in_joined(self, texts: list[str], *, by_character: bool) -> Array:
        """The risky ones, by their position."""
        if not (texts and (by_character or self._literals)):
            return np.empty(0, np.int64)
        whole = "\n".join(texts)
        places = [match.start() for finder in self._literals for match in finder.finditer(whole)]
        found = np.array(places, np.int64)
        if by_character:
            found = np.append(found, self._odd_characters(whole))
        if not len(found):
            return found
        starts = offsets_of(list(map(len, texts))) + np.arange(len(texts) + 1)
        return np.minimum(starts.searchsorted(found, "right") - 1, len(texts) - 1)

    def _one_by_one(self, texts: list[str]) -> Iterator[Iterable[object]]:
        """For each rule that needs it, a verdict on every text."""
        if "" in texts:
            yield (not text for text in texts)
        if self._guard.joining:
            yield map(str.isspace, texts)
        if self._guard.long_words and max(map(len, texts), default=0) > _WORD_WINDOW:
            yield (len(text) > _WORD_WINDOW and _has_long_word(text) for text in texts)
        folded = list(map(fold, texts)) if self._folded else []
        yield from (map(finder.search, folded) for finder in self._folded)

    def risky(self, texts: list[str]) -> Array:
        """A mask."""
        is_risky = np.zeros(len(texts), bool)
        is_ascii = np.fromiter(map(str.isascii, texts), bool, len(texts))
        # Apart, as one wide character would make all of them wide.
        for mask, by_character in ((is_ascii, self._checks_ascii), (~is_ascii, True)):
            some = list(compress(texts, mask.tolist()))
            is_risky[np.flatnonzero(mask)[self._in_joined(some, by_character=by_character)]] = True
        for verdicts in self._one_by_one(texts):
            is_risky[list(compress(range(len(texts)), verdicts))] = True
        return is_risky


@cache
def assigned_characters() -> set[str]:
    """Engines disagree on the class of code points that their Unicode tables lack."""
    characters = map(chr, (*range(0x2A6D7), *range(0xE0000, 0xE01F0)))
    return {char for char in characters if unicodedata.category(char) not in ("Cn", "Cs")}


def settled_characters() -> set[str]:
    """The characters of Unicode 3.2, common symbols and emoji; no control but line ends and tab."""
    category = unicodedata.ucd_3_2_0.category
    old = {char for char in map(chr, range(0x10000)) if category(char)[0] != "C"}
    symbols = map(chr, (*_CURRENCY_AND_SYMBOLS, *_EMOJI))
    new = {char for char in symbols if unicodedata.category(char)[0] == "S"}
    return (old | new | set("\t\n\r")) - set(_RECLASSIFIED)


def composable_characters() -> set[str]:
    """Those on which every version of NFC agrees: the old ones, and all that it leaves alone."""

    def is_inert(char: str) -> bool:
        return not (unicodedata.category(char)[0] == "M" or unicodedata.decomposition(char))

    return settled_characters() | set(filter(is_inert, assigned_characters()))


def ranges(characters: Iterable[str]) -> Ranges:
    codes = np.sort(np.fromiter(map(ord, characters), np.int64))
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))

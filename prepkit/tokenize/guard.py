"""Which texts a fast engine may see. A guard lists what is safe; the rest goes to the reference."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress, filterfalse, groupby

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
# The kinds of character. Only a safe one is 0, so that `any` finds the others.
_SAFE, _UNSAFE, _NEEDS_LETTER = range(3)
_SPACE = 32
_SCAN_WINDOW = 1 << 16  # characters, whose working arrays stay in the CPU's cache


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
    """Return a text without case or accents, so that all that a normalizer equates is equal."""
    if text.isascii():
        return text.lower()
    once = unicodedata.normalize("NFKD", text).casefold()
    return _marks().sub("", unicodedata.normalize("NFKD", once))


def _finders(literals: Iterable[str]) -> list[re.Pattern[str]]:
    """Return a pattern for each first character, because `re` scans fast for a literal prefix."""
    groups = groupby(sorted(literals), lambda literal: literal[:1])
    return [re.compile("|".join(map(re.escape, group))) for _, group in groups]


def _has_long_word(text: str) -> bool:
    """Return whether any whole window of a text has neither a space nor a line break."""
    return any(
        text.find(" ", end - _WORD_WINDOW, end) < 0 and text.find("\n", end - _WORD_WINDOW, end) < 0
        for end in range(_WORD_WINDOW, len(text), _WORD_WINDOW)
    )


class GuardMatcher:
    """Applies a guard to whole batches of texts, which it joins and scans in one pass."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._folded = _finders(guard.folded)
        self._literals = _finders(guard.literals)
        self._kinds = np.full(sys.maxunicode + 1, _SAFE if guard.safe is None else _UNSAFE, np.int8)
        for kind, spans in ((_SAFE, guard.safe or ()), (_NEEDS_LETTER, guard.joining)):
            for start, stop in spans:
                self._kinds[start:stop] = kind
        self._checks_ascii = bool(self._kinds[:128].any())
        # Most characters of most texts are in the safe range that starts at the space, and only
        # the others are looked up.
        self._usual_end = _SPACE + int(np.append(self._kinds[_SPACE:], _UNSAFE).nonzero()[0][0])

    def _unsafe_positions(self, text: str) -> Array:
        """Return the positions of the characters that an engine must not see."""
        if text.isascii():
            codes = np.frombuffer(text.encode(), np.uint8)
        else:  # numpy widens a text several times faster than its UTF-32 codec does
            codes = np.array([text]).view(np.uint32)
        positions = [np.empty(0, np.int64)]
        for start in range(0, len(codes), _SCAN_WINDOW):
            window = codes[start : start + _SCAN_WINDOW]
            is_unusual = (window < _SPACE) | (window >= self._usual_end)
            is_sparse = np.count_nonzero(is_unusual) < len(window) // 8
            if self._kinds.take(window.compress(is_unusual) if is_sparse else window).any():
                positions.append(start + np.flatnonzero(self._kinds.take(window)))
        suspects = np.concatenate(positions)
        follows_no_letter = (codes[suspects - 1] <= _SPACE) | (suspects == 0)
        return suspects.compress((self._kinds[codes[suspects]] == _UNSAFE) | follows_no_letter)

    def _scan(self, texts: list[str], *, by_character: bool) -> Array:
        """Return the indices of the texts that hold a literal, or an unsafe character."""
        if not (texts and (by_character or self._literals)):
            return np.empty(0, np.int64)
        joined = "\n".join(texts)
        matches = (match for finder in self._literals for match in finder.finditer(joined))
        positions = np.array([match.start() for match in matches], np.int64)
        if by_character:
            positions = np.append(positions, self._unsafe_positions(joined))
        if not len(positions):
            return positions
        starts = offsets_of(list(map(len, texts))) + np.arange(len(texts) + 1)
        return np.minimum(starts.searchsorted(positions, "right") - 1, len(texts) - 1)

    def _verdicts_by_text(self, texts: list[str]) -> Iterator[Iterable[object]]:
        """Yield, for each rule that a scan cannot apply, whether each text breaks it."""
        if not all(texts):
            yield (not text for text in texts)
        if self._guard.joining:
            yield map(str.isspace, texts)
        if self._guard.long_words and max(map(len, texts), default=0) > _WORD_WINDOW:
            yield (len(text) > _WORD_WINDOW and _has_long_word(text) for text in texts)
        if self._folded:
            folded = list(map(fold, texts))
            yield from (map(finder.search, folded) for finder in self._folded)

    def risky(self, texts: list[str]) -> Array:
        """Return True for each text that must go to the reference tokenizer."""
        is_risky = np.zeros(len(texts), bool)
        # ASCII texts are joined apart, as one wide character would make all of them wide.
        wide_texts = list(filterfalse(str.isascii, texts))
        ascii_texts = list(filter(str.isascii, texts)) if wide_texts else texts
        risky_wide = self._scan(wide_texts, by_character=True)
        risky_ascii = self._scan(ascii_texts, by_character=self._checks_ascii)
        if len(risky_wide) or len(risky_ascii):
            is_ascii = np.fromiter(map(str.isascii, texts), bool, len(texts))
            is_risky[np.flatnonzero(~is_ascii)[risky_wide]] = True
            is_risky[np.flatnonzero(is_ascii)[risky_ascii]] = True
        for verdicts in self._verdicts_by_text(texts):
            is_risky[list(compress(range(len(texts)), verdicts))] = True
        return is_risky


@cache
def assigned_characters() -> set[str]:
    """Return the characters that Unicode has assigned. Engines disagree on all the others."""
    characters = map(chr, (*range(0x2A6D7), *range(0xE0000, 0xE01F0)))
    return {char for char in characters if unicodedata.category(char) not in ("Cn", "Cs")}


def settled_characters() -> set[str]:
    """Return Unicode 3.2's characters, symbols and emoji, with no control but tab, CR and LF."""
    category = unicodedata.ucd_3_2_0.category
    old = {char for char in map(chr, range(0x10000)) if category(char)[0] != "C"}
    symbols = map(chr, (*_CURRENCY_AND_SYMBOLS, *_EMOJI))
    new = {char for char in symbols if unicodedata.category(char)[0] == "S"}
    return (old | new | set("\t\n\r")) - set(_RECLASSIFIED)


def composable_characters() -> set[str]:
    """Return the characters on which all versions of NFC agree: old ones, and those it ignores."""

    def is_inert(char: str) -> bool:
        return not (unicodedata.category(char)[0] == "M" or unicodedata.decomposition(char))

    return settled_characters() | set(filter(is_inert, assigned_characters()))


def ranges(characters: Iterable[str]) -> Ranges:
    """Return some characters as runs of code points."""
    codes = np.sort(np.fromiter(map(ord, characters), np.int64))
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))

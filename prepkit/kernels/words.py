"""Texts as hashed words, a batch at a time, with case, accents, punctuation and spacing folded.

In a script that has no spaces, each character is a word.
"""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled
from prepkit.kernels.ragged import Ragged

PIECE = 1 << 20  # characters at a time, which bounds memory
NGRAM_BASE = np.uint64(0x9E3779B97F4A7C15)
MIXING_FACTORS = np.uint64(0xD6E8FEB86659FD93), np.uint64(0xCA5A826395121157)
_WORD_BASE = np.uint32(0x9E3779B1)
_UNKNOWN = 0xFFFFFFFF
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]")
_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200d\u2060\ufe00-\ufe0f\ufeff]")
_BREAK, _SKIPPED, _ALONE = 0, 2, 1  # the last is a bit, set in a character's value


def mixed(values: Array) -> Array:
    """64-bit values, each of whose bits then depends on all the others."""
    values = values.copy()
    for factor in MIXING_FACTORS:
        values ^= values >> np.uint64(32)
        values *= factor
    values ^= values >> np.uint64(32)
    return values


@compiled
def _look_up(codes: Array, table: Array) -> tuple[Array, bool]:
    values = np.empty(len(codes), np.uint32)
    is_any_unknown = False
    for at in range(len(codes)):
        values[at] = table[codes[at]]
        is_any_unknown |= values[at] == _UNKNOWN
    return values, is_any_unknown


class CharacterTable:
    """A number for each character, worked out when the character is first met."""

    def __init__(self, value_of: Callable[[str], int]) -> None:
        self._value_of = value_of
        self._values = np.full(sys.maxunicode + 1, _UNKNOWN, np.uint32)

    def __call__(self, codes: Array) -> Array:
        values, is_any_unknown = _look_up(codes, self._values)
        if is_any_unknown:
            places = np.flatnonzero(values == _UNKNOWN)
            for code in np.flatnonzero(np.bincount(codes[places])).tolist():
                self._values[code] = self._value_of(chr(code))
            values[places] = self._values[codes[places]]
        return values


def codes_of(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _scrambled(code: int) -> int:
    return int(mixed(np.array([code + 1], np.uint64))[0]) >> 33


def _folded(char: str) -> int:
    if _INVISIBLE.match(char):
        return _SKIPPED
    if unicodedata.category(char)[0] not in "LNM":
        return _BREAK
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKD", char))
    plain = unicodedata.normalize("NFC", plain).casefold() or char
    return (_scrambled(ord(plain[0])) | 4) & ~3 | bool(UNSPACED.match(plain))


_fold = cache(lambda: CharacterTable(_folded))


def in_groups(texts: list[str]) -> Iterator[list[str]]:
    """Runs of texts with under two PIECEs of characters, if no text has more than one."""
    group, size = list[str](), 0
    for text in texts:
        group.append(text)
        if (size := size + len(text) + 1) >= PIECE:
            yield group
            group, size = [], 0
    yield group


@compiled
def _hash_words(values: Array, edges: Array) -> tuple[Array, Array]:
    """Return the hashes of the words between each two edges, and how many there are."""
    hashes = np.empty(len(values) + 1, np.uint32)
    counts = np.empty(len(edges) - 1, np.int64)
    words = 0
    for text in range(len(counts)):
        first = words
        word, power, before = np.uint32(0), np.uint32(1), np.uint32(_BREAK)
        for value in values[edges[text] : edges[text + 1]]:
            if value == _SKIPPED:
                continue
            # With no branch, as where a word starts cannot be foreseen.
            starts = (value != _BREAK) & ((before == _BREAK) | ((value | before) & _ALONE > 0))
            words += starts
            word = np.uint32(0) if starts else word
            power = np.uint32(1) if starts else power
            word = np.uint32(word + value * power)
            power = np.uint32(power * _WORD_BASE)
            hashes[words if words > first else 0] = word
            before = value
        counts[text] = words - first
    return hashes[1 : words + 1], counts


def _words_in(texts: list[str]) -> tuple[Array, Array]:
    return _hash_words(_fold()(codes_of("".join(texts))), offsets_of(list(map(len, texts))))


def words_of(texts: list[str]) -> Ragged:
    counts = [max(-(-len(text) // PIECE), 1) for text in texts]
    pieces = [
        t[at * PIECE : (at + 1) * PIECE]
        for t, n in zip(texts, counts, strict=True)
        for at in range(n)
    ]
    hashes, lengths = zip(*map(_words_in, in_groups(pieces)), strict=True)
    return Ragged(np.concatenate(hashes), offsets_of(np.concatenate(lengths))).grouped(counts)


def longer_ngrams(runs: Array, words: Array, size: int) -> Array:
    """The hashes of runs of `size` words, from those that are one word shorter."""
    longer: Array = runs[:-1] * NGRAM_BASE + words[size - 1 :]
    return longer


def ngram_hashes(words: Array, size: int) -> Array:
    """A hash for each run of `size` words, by its first word. It is not mixed."""
    runs = words = words.astype(np.uint64)
    for length in range(2, size + 1):
        runs = longer_ngrams(runs, words, length)
    return runs

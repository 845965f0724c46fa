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
from prepkit.kernels.ragged import Ragged

PIECE = 1 << 20  # characters at a time, which bounds memory
_BASE, _RUN_BASE = 0x9E3779B1, np.uint64(0x9E3779B97F4A7C15)
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]"
)
_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200d\u2060\ufe00-\ufe0f\ufeff]")
_BREAK, _SKIPPED, _ALONE = 0, 2, 1  # the last is a bit, set in a character's value


def mixed(values: Array) -> Array:
    """64-bit values, each of whose bits then depends on all the others."""
    values = values.copy()
    for factor in (0xD6E8FEB86659FD93, 0xCA5A826395121157):
        values ^= values >> np.uint64(32)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(32)
    return values


class CharacterTable:
    """A number for each character, worked out when the character is first met."""

    _UNKNOWN = 0xFFFFFFFF

    def __init__(self, value_of: Callable[[str], int]) -> None:
        self._value_of = value_of
        self._values = np.full(sys.maxunicode + 1, self._UNKNOWN, np.uint32)

    def __call__(self, codes: Array) -> Array:
        values = self._values.take(codes)
        if values.max(initial=0) == self._UNKNOWN:
            for code in np.unique(codes[values == self._UNKNOWN]).tolist():
                self._values[code] = self._value_of(chr(code))
            values = self._values.take(codes)
        return values


def codes_of(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


@cache
def _powers(base: int) -> Array:
    return np.cumprod(np.full(2 * PIECE + 2, base, np.uint32), dtype=np.uint32)


def span_hashes(values: Array, starts: Array) -> Array:
    """A hash of the values from each start to the next. Zeros at a span's end change nothing."""
    if not len(starts):
        return np.empty(0, np.uint32)
    sums: Array = np.add.reduceat(values * _powers(_BASE)[: len(values)], starts, dtype=np.uint32)
    sums *= _powers(pow(_BASE, -1, 1 << 32))[starts]
    return sums


def scrambled(code: int) -> int:
    return int(mixed(np.array([code + 1], np.uint64))[0]) >> 33


def _folded(char: str) -> int:
    if _INVISIBLE.match(char):
        return _SKIPPED
    if unicodedata.category(char)[0] not in "LNM":
        return _BREAK
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKD", char))
    plain = unicodedata.normalize("NFC", plain).casefold() or char
    return (scrambled(ord(plain[0])) | 4) & ~3 | bool(_UNSPACED.match(plain))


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


def _words_in(texts: list[str]) -> tuple[Array, Array]:
    """Their hashes, and how many each text has."""
    values = _fold()(codes_of(" ".join(["", *texts])))
    edges = offsets_of([len(text) + 1 for text in texts])
    if len(skipped := np.flatnonzero(values == _SKIPPED)):
        values, edges = np.delete(values, skipped), edges - skipped.searchsorted(edges)
    is_letter, is_alone = values != _BREAK, (values.astype(np.uint8) & _ALONE).view(bool)
    is_start = is_letter[1:] & (~is_letter[:-1] | is_alone[1:] | is_alone[:-1])
    starts = np.flatnonzero(is_start) + 1
    return span_hashes(values, starts), np.diff(starts.searchsorted(edges))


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
    longer: Array = runs[:-1] * _RUN_BASE + words[size - 1 :]
    return longer


def ngram_hashes(words: Array, size: int) -> Array:
    """A hash for each run of `size` words, by its first word. It is not mixed."""
    runs = words = words.astype(np.uint64)
    for length in range(2, size + 1):
        runs = longer_ngrams(runs, words, length)
    return runs

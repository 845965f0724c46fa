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

CHUNK_CHARACTERS = 1 << 20  # characters at a time, which bounds memory
NGRAM_BASE = np.uint64(0x9E3779B97F4A7C15)
MIXING_FACTORS = np.uint64(0xD6E8FEB86659FD93), np.uint64(0xCA5A826395121157)
_WORD_BASE = np.uint32(0x9E3779B1)
_UNKNOWN = 0xFFFFFFFF
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff]")
_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200d\u2060\ufe00-\ufe0f\ufeff]")
# Each character has a value: one of these two, or a hash of 4 or more for a letter or a digit.
_BREAK = 0  # it ends a word
_SKIPPED = 2  # it is invisible
_WHOLE_WORD_BIT = 1  # set in the hash of a character that is a word by itself


def mix_bits(values: Array) -> Array:
    """Return a hash of each 64-bit value, in which every bit depends on all of the value's."""
    values = values.copy()
    for factor in MIXING_FACTORS:
        values ^= values >> np.uint64(32)
        values *= factor
    values ^= values >> np.uint64(32)
    return values


@compiled
def _look_up(codes: Array, table: Array) -> tuple[Array, bool]:
    """Return each code point's value in the table, and whether any has none yet."""
    values = np.empty(len(codes), np.uint32)
    is_any_unknown = False
    for index in range(len(codes)):
        values[index] = table[codes[index]]
        is_any_unknown |= values[index] == _UNKNOWN
    return values, is_any_unknown


class CharacterTable:
    """A number for each character, worked out when the character is first met."""

    def __init__(self, value_of: Callable[[str], int]) -> None:
        self._value_of = value_of
        self._values = np.full(sys.maxunicode + 1, _UNKNOWN, np.uint32)

    def __call__(self, codes: Array) -> Array:
        """Return the number for each code point."""
        values, is_any_unknown = _look_up(codes, self._values)
        if is_any_unknown:
            unknown = np.flatnonzero(values == _UNKNOWN)
            for code in np.flatnonzero(np.bincount(codes[unknown])).tolist():
                self._values[code] = self._value_of(chr(code))
            values[unknown] = self._values[codes[unknown]]
        return values


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _folded_value(char: str) -> int:
    """Return a character's value, which is the same in any case and with any accent."""
    if _INVISIBLE.match(char):
        return _SKIPPED
    if unicodedata.category(char)[0] not in "LNM":  # letters, numbers and marks
        return _BREAK
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKD", char))
    plain = unicodedata.normalize("NFC", plain).casefold() or char
    hashed = int(mix_bits(np.array([ord(plain[0]) + 1], np.uint64))[0]) >> 33
    value = (hashed | 0b100) & ~0b11  # so that it is neither _BREAK nor _SKIPPED
    if UNSPACED.match(plain):
        value |= _WHOLE_WORD_BIT
    return value


@cache
def _folded_values() -> CharacterTable:
    return CharacterTable(_folded_value)


def in_chunks(texts: list[str], characters: int = CHUNK_CHARACTERS) -> Iterator[list[str]]:
    """Yield neighbouring texts in lists, each of which ends once it has so many characters."""
    chunk: list[str] = []
    size = 0
    for text in texts:
        chunk.append(text)
        size += len(text) + 1
        if size >= characters:
            yield chunk
            chunk = []
            size = 0
    yield chunk


@compiled
def _hash_words(values: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the hashes of all words, and each text's number of words, from characters' values."""
    # The first slot takes what is written before a text's first word has started.
    hashes = np.empty(len(values) + 1, np.uint32)
    counts = np.empty(len(offsets) - 1, np.int64)
    words = 0
    for text in range(len(counts)):
        words_before = words
        word_hash = np.uint32(0)
        power = np.uint32(1)
        previous = np.uint32(_BREAK)
        for value in values[offsets[text] : offsets[text + 1]]:
            if value == _SKIPPED:
                continue
            # This has no branch, as a processor cannot predict where a word starts.
            is_unspaced = ((value | previous) & _WHOLE_WORD_BIT) > 0
            starts_word = (value != _BREAK) & ((previous == _BREAK) | is_unspaced)
            words += starts_word
            word_hash = np.uint32(0) if starts_word else word_hash
            power = np.uint32(1) if starts_word else power
            word_hash = np.uint32(word_hash + value * power)
            power = np.uint32(power * _WORD_BASE)
            hashes[words if words > words_before else 0] = word_hash
            previous = value
        counts[text] = words - words_before
    return hashes[1 : words + 1], counts


def _words_of_chunk(texts: list[str]) -> tuple[Array, Array]:
    values = _folded_values()(code_points("".join(texts)))
    return _hash_words(values, offsets_of(list(map(len, texts))))


def words_of(texts: list[str]) -> Ragged:
    """Return a row for each text, which holds the hashes of its words."""
    pieces = []
    piece_counts = []
    for text in texts:
        starts = range(0, max(len(text), 1), CHUNK_CHARACTERS)  # an empty text is one piece
        pieces += [text[start : start + CHUNK_CHARACTERS] for start in starts]
        piece_counts.append(len(starts))
    hashes, lengths = zip(*map(_words_of_chunk, in_chunks(pieces)), strict=True)
    return Ragged(np.concatenate(hashes), offsets_of(np.concatenate(lengths))).grouped(piece_counts)


def longer_ngrams(ngrams: Array, words: Array, size: int) -> Array:
    """Return the hashes of the n-grams of `size` words, from those that are one word shorter."""
    longer: Array = ngrams[:-1] * NGRAM_BASE + words[size - 1 :]
    return longer


def ngram_hashes(words: Array, size: int) -> Array:
    """Return a hash for each n-gram of `size` words, in order. Its bits are not well mixed."""
    words = words.astype(np.uint64)
    ngrams = words
    for length in range(2, size + 1):
        ngrams = longer_ngrams(ngrams, words, length)
    return ngrams

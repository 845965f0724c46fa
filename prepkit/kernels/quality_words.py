"""Splitting texts into words for the quality rules.

Words are split much as spaCy splits them, punctuation being words too, because the usual
thresholds were tuned so.
"""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled
from prepkit.kernels.words import CharacterTable, code_points

SENTENCE_ENDS = (
    ".!?\u3002\uff01\uff1f\uff0e\u0964\u0965\u061f\u06d4\u203c\u2047\u2048\u2049"
    "\u0589\u1362\u1367\u104b\u17d4"
)
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)

# A character's class has its kind in the lowest three bits, its script in the next three, and then
# whether it ends a sentence.
SPACE = 0
LETTER = 1
DIGIT = 2
MARK = 3  # any punctuation but the following
_DOT = 4
_SEPARATOR = 5  # such as the comma of 1,000
_APOSTROPHE = 6
_JOINER = 7  # it never parts two letters
_KIND_MASK = 0b111
_SCRIPT_SHIFT = 3
ENDS_SENTENCE_BIT = 1 << 6
_KIND_OF_MARK = {
    ".": _DOT,
    **dict.fromkeys("-,:/", _SEPARATOR),
    **dict.fromkeys("'\u2019", _APOSTROPHE),
    **dict.fromkeys("@_&", _JOINER),
}
_MINUS = ord("-")
_SLASH = ord("/")
_PARENTHESIS = ord("(")
_PADDING = "  "  # around the texts, as a character is judged by up to two neighbours
# Where spaces do not part the words, so many characters count as one, as they do on average.
_UNSPACED_SCRIPTS = {
    "[\u3400-\u9fff\U00020000-\U0003ffff]": 2,  # Han
    "[\u3040-\u309f]": 2,  # Hiragana
    "[\u30a0-\u30ff]": 6,  # Katakana
    "[\uac00-\ud7af]": 2,  # Hangul, whose settings count morphemes
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]": 4,  # Thai, Lao, Myanmar and Khmer
}
_WORD_LENGTH_OF_SCRIPT = (0, *_UNSPACED_SCRIPTS.values())


class SplitTexts(NamedTuple):
    """Some texts end to end, with a space after each, as characters and as words."""

    codes: Array  # each character's code point
    classes: Array  # each character's class
    text_offsets: Array  # of each text among the characters, and of the end
    word_offsets: Array  # of each text among the words, and of the end
    word_hashes: Array
    word_lengths: Array
    word_kinds: Array  # LETTER if it has one, else DIGIT if it starts with one, else MARK


def _script_of(letter: str) -> int:
    """Return the number of a letter's script among those without spaces, from 1, or else 0."""
    for number, pattern in enumerate(_UNSPACED_SCRIPTS, 1):
        if re.match(pattern, letter):
            return number
    return 0


def _class_of(char: str, *, splits_unspaced: bool, joins_hyphens: bool) -> int:
    if char == "-" and joins_hyphens:
        return _JOINER
    if char.isspace():
        return SPACE
    category = unicodedata.category(char)[0]
    if category in "LM":  # letters, and accents that combine with them
        script = _script_of(char) if splits_unspaced else 0
        return LETTER | (script << _SCRIPT_SHIFT)
    if category == "N":
        return DIGIT
    kind = _KIND_OF_MARK.get(char, MARK)
    return kind | ENDS_SENTENCE_BIT if char in SENTENCE_ENDS else kind


@cache
def _class_table(splits_unspaced: bool, joins_hyphens: bool) -> CharacterTable:
    return CharacterTable(
        lambda char: _class_of(char, splits_unspaced=splits_unspaced, joins_hyphens=joins_hyphens)
    )


@compiled
def _is_alphanumeric(character_class: int) -> bool:
    return LETTER <= (character_class & _KIND_MASK) <= DIGIT


@compiled
def _joins(before: int, mark: int, after: int, mark_code: int) -> bool:
    """Return whether a mark is inside a word, as in 3.5, a@b, 1,000 and ls(1.

    The first three arguments are the classes of the mark and its neighbours.
    """
    kind = mark & _KIND_MASK
    if mark_code == _PARENTHESIS:
        return _is_alphanumeric(before) and _is_alphanumeric(after)
    if kind == _SEPARATOR:
        return before == DIGIT and after == DIGIT and mark_code != _MINUS
    return kind in (_DOT, _JOINER) and _is_alphanumeric(before) and _is_alphanumeric(after)


@compiled
def _continues_word(codes: Array, classes: Array, word_start: int, position: int) -> bool:
    """Return whether the character at `position` belongs to the word that is being read."""
    two_back = classes[position - 2]
    previous = classes[position - 1]
    current = classes[position]
    kind = current & _KIND_MASK
    length = position - word_start
    if _is_alphanumeric(current):
        if _is_alphanumeric(previous):
            script = current >> _SCRIPT_SHIFT
            is_same_script = script == previous >> _SCRIPT_SHIFT
            return bool(is_same_script and (script == 0 or length < _WORD_LENGTH_OF_SCRIPT[script]))
        is_suffix = previous == _APOSTROPHE and _is_alphanumeric(two_back)  # 's is one word
        # So are --help and /etc.
        starts_as_name = codes[word_start] in (_MINUS, _SLASH) and classes[word_start - 1] == SPACE
        if starts_as_name and codes[position - 1] == codes[word_start] and length <= 2:
            return True
        return is_suffix or _joins(two_back, previous, current, codes[position - 1])
    if kind <= MARK and codes[position] != _PARENTHESIS:
        return False
    ends_initial = kind == _DOT and previous == LETTER and (two_back & _KIND_MASK) in (_DOT, SPACE)
    can_repeat = _DOT <= kind <= _SEPARATOR or codes[position] == _MINUS  # as in ... and --
    repeats = can_repeat and codes[position] == codes[position - 1]
    return bool(
        ends_initial or repeats or _joins(previous, current, classes[position + 1], codes[position])
    )


@compiled
def _split_words(
    codes: Array, classes: Array, text_offsets: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the last four fields of SplitTexts, from its first three."""
    word_offsets = np.zeros(len(text_offsets), np.int64)
    hashes = np.empty(len(codes), np.uint64)
    lengths = np.empty(len(codes), np.int32)
    kinds = np.empty(len(codes), np.uint8)
    count = 0
    for text in range(len(text_offsets) - 1):
        position = text_offsets[text]
        stop = text_offsets[text + 1]
        while position < stop:
            if classes[position] == SPACE:
                position += 1
                continue
            word_start = position
            word_hash = np.uint64(0)
            kind = DIGIT if classes[position] == DIGIT else MARK
            while True:
                word_hash = (word_hash + np.uint64(codes[position])) * HASH_FACTOR
                if (classes[position] & _KIND_MASK) == LETTER:
                    kind = LETTER
                position += 1
                if classes[position] == LETTER and classes[position - 1] == LETTER:
                    continue  # by far the commonest case
                if classes[position] == SPACE:
                    break
                if not _continues_word(codes, classes, word_start, position):
                    break
            hashes[count] = word_hash ^ (word_hash >> np.uint64(29))
            lengths[count] = position - word_start
            kinds[count] = kind
            count += 1
        word_offsets[text + 1] = count
    return word_offsets, hashes[:count], lengths[:count], kinds[:count]


def split_texts(texts: list[str], *, splits_unspaced: bool, joins_hyphens: bool) -> SplitTexts:
    """Split texts into words.

    With `splits_unspaced`, a script that has no spaces is cut into words of its usual length. With
    `joins_hyphens`, a compound such as Ziel-Unit is one word.
    """
    codes = code_points(_PADDING + " ".join(texts) + _PADDING)
    classes = _class_table(splits_unspaced, joins_hyphens)(codes)
    text_offsets = offsets_of([len(text) + 1 for text in texts]) + len(_PADDING)
    return SplitTexts(codes, classes, text_offsets, *_split_words(codes, classes, text_offsets))

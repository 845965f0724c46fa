"""What Gopher's quality and repetition rules measure of a text, and what FineWeb's do."""

import re
from functools import partial

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.compiled import compiled
from prepkit.kernels.quality_words import (
    ENDS_SENTENCE_BIT,
    HASH_FACTOR,
    LETTER,
    MARK,
    SPACE,
    SplitTexts,
    split_texts,
)
from prepkit.kernels.words import in_chunks

TOP_NGRAMS = range(2, 5)
REPEATED_NGRAMS = range(5, 11)
MEASURES = np.dtype(
    [
        (name, "<f8")
        for name in (
            *("words", "word_length", "letter_words", "stop_words", "stop_word_share"),
            *("hashes", "ellipses", "line_breaks", "bullet_lines", "ellipsis_lines"),
            *("repeated_paragraphs", "repeated_paragraph_text"),
            *("repeated_lines", "repeated_line_text"),
            *("ended_lines", "short_lines", "copied_line_text"),
            *(f"top_{size}_gram" for size in TOP_NGRAMS),
            *(f"repeated_{size}_grams" for size in REPEATED_NGRAMS),
        )
    ]
)
SHORT_LINE = 30  # characters

_MAX_MEASURED_CHARACTERS = (1 << 20) - 8
_CHUNK_CHARACTERS = 1 << 16  # so few that a chunk's arrays stay in the processor's cache
_LONGEST_TOP_NGRAM = TOP_NGRAMS[-1]
_LONGEST_NGRAM = REPEATED_NGRAMS[-1]
_NGRAM_MEASURES = len(TOP_NGRAMS) + len(REPEATED_NGRAMS)  # the last of MEASURES
_BLANK_LINE = re.compile(r"\n[^\S\n]+(?=\n|\Z)")
_LINE_FEED = ord("\n")
_HASH_SIGN = ord("#")
_MINUS = ord("-")
_FULL_STOP = ord(".")
_BULLET = ord("\u2022")
_ELLIPSIS = ord("\u2026")


@compiled
def _first_equal(hashes: Array) -> Array:
    """Return, for each hash, the index of the first one that equals it."""
    bits = 4
    while (1 << bits) < 3 * len(hashes):
        bits += 1
    table = np.zeros(1 << bits, np.int32)  # a slot has an index plus one, or 0 if it is free
    firsts = np.empty(len(hashes), np.int64)
    for index in range(len(hashes)):
        slot = np.int64((hashes[index] * HASH_FACTOR) >> np.uint64(64 - bits))
        while table[slot] and hashes[table[slot] - 1] != hashes[index]:
            slot = (slot + 1) & (len(table) - 1)
        if not table[slot]:
            table[slot] = index + 1
        firsts[index] = table[slot] - 1
    return firsts


@compiled
def _count_repeats(hashes: Array, lengths: Array) -> tuple[int, int]:
    """Return how many lines or paragraphs repeat an earlier one, and their characters."""
    firsts = _first_equal(hashes)
    count = 0
    characters = 0
    for index in range(len(hashes)):
        if firsts[index] != index:
            count += 1
            characters += lengths[index]
    return count, characters


@compiled
def _measure_words(
    hashes: Array, lengths: Array, kinds: Array, stop_word_hashes: Array, row: Array
) -> None:
    """Fill in the measures of a text's words, in its row of MEASURES."""
    words = 0
    with_letters = 0
    characters = 0
    for index in range(len(hashes)):
        if kinds[index] != MARK:
            words += 1
            characters += lengths[index]
        if kinds[index] == LETTER:
            with_letters += 1
    stop_words = 0
    distinct_stop_words = 0
    for stop_word in stop_word_hashes:
        times = 0
        for index in range(len(hashes)):
            if hashes[index] == stop_word:
                times += 1
        stop_words += times
        if times:
            distinct_stop_words += 1
    row["words"] = words
    row["word_length"] = characters / max(words, 1)
    row["letter_words"] = with_letters / max(len(hashes), 1)
    row["stop_words"] = distinct_stop_words
    row["stop_word_share"] = stop_words / with_letters if with_letters else 1.0


@compiled
def _repeated_characters(starts: Array, firsts: Array, characters_before: Array, n: int) -> int:
    """Add up the n-grams that repeat, reading on from the start and past each one that does.

    `starts` has each n-gram's first word, and `firsts` the index of the first equal n-gram.
    """
    is_seen = np.zeros(len(starts), np.int32)
    characters = 0
    resume_at = 0
    for index in range(len(starts)):
        start = starts[index]
        if start < resume_at:
            continue
        if is_seen[firsts[index]]:
            characters += characters_before[start + n] - characters_before[start]
            resume_at = start + n
        is_seen[firsts[index]] = 1
    return characters


@compiled
def _commonest_characters(starts: Array, counts: Array, characters_before: Array, n: int) -> int:
    """Return the characters in all occurrences of the commonest n-gram, or of the first such."""
    max_count = 1
    start = 0
    for index in range(len(counts)):
        if counts[index] > max_count:
            max_count = counts[index]
            start = starts[index]
    spaces = n - 1
    characters: int = characters_before[start + n] - characters_before[start] + spaces
    return max_count * characters


@compiled
def _measure_ngrams(hashes: Array, lengths: Array, text_length: int, fractions: Array) -> None:
    """Set `fractions[n - 2]` to the part of a text that is in its commonest or repeated n-grams.

    A longer n-gram can repeat only where a shorter one does, so ever fewer are candidates.
    """
    words = len(hashes)
    characters_before = np.zeros(words + 1, np.int64)  # each word
    starts = np.empty(words, np.int64)  # each candidate's first word
    ngrams = np.empty(words, np.uint64)
    for index in range(words):
        characters_before[index + 1] = characters_before[index] + lengths[index]
        starts[index] = index
        ngrams[index] = hashes[index]
    candidates = words
    for n in range(2, min(_LONGEST_NGRAM, words) + 1):
        while candidates and starts[candidates - 1] + n > words:
            candidates -= 1
        if not candidates and n > _LONGEST_TOP_NGRAM:
            break
        for index in range(candidates):
            ngrams[index] = ngrams[index] * HASH_FACTOR + hashes[starts[index] + n - 1]
        firsts = _first_equal(ngrams[:candidates])
        counts = np.zeros(candidates, np.int32)
        for index in range(candidates):
            counts[firsts[index]] += 1

        if n <= _LONGEST_TOP_NGRAM:
            characters = _commonest_characters(starts, counts, characters_before, n)
        else:
            characters = _repeated_characters(starts[:candidates], firsts, characters_before, n)
        fractions[n - 2] = characters / text_length

        # Move those that repeat to the front. An `if` here would often be mispredicted.
        repeated = 0
        for index in range(candidates):
            starts[repeated] = starts[index]
            ngrams[repeated] = ngrams[index]
            repeated += counts[firsts[index]] > 1
        candidates = repeated


@compiled
def _measure_marks(codes: Array, words: int, row: Array) -> None:
    """Fill in a text's hash signs, ellipses and line breaks per word, in its row of MEASURES."""
    hash_signs = 0
    ellipses = 0
    line_breaks = 0
    for code in codes:  # with no branch, this loop takes many characters at a time
        hash_signs += code == _HASH_SIGN
        ellipses += code == _ELLIPSIS
        line_breaks += code == _LINE_FEED
    dots = 0
    for code in codes:
        dots = dots + 1 if code == _FULL_STOP else 0
        if dots == 3:
            ellipses += 1
            dots = 0
    row["hashes"] = hash_signs / words
    row["ellipses"] = ellipses / words
    row["line_breaks"] = line_breaks / words


@compiled
def _measure_paragraphs(
    starts: Array, lengths: Array, hashes: Array, text_length: int, row: Array
) -> None:
    """Fill in the measures of a text's paragraphs, from its lines that are not blank."""
    paragraph_hashes = np.empty(len(starts), np.uint64)
    paragraph_lengths = np.empty(len(starts), np.int64)
    count = 0
    for line in range(len(starts)):
        continues_paragraph = line > 0 and starts[line] == starts[line - 1] + lengths[line - 1] + 1
        if continues_paragraph:
            paragraph_hashes[count - 1] = paragraph_hashes[count - 1] * HASH_FACTOR + hashes[line]
            paragraph_lengths[count - 1] += 1 + lengths[line]
        else:
            paragraph_hashes[count] = hashes[line]
            paragraph_lengths[count] = lengths[line]
            count += 1
    repeats, characters = _count_repeats(paragraph_hashes[:count], paragraph_lengths[:count])
    row["repeated_paragraphs"] = repeats / count
    row["repeated_paragraph_text"] = characters / text_length


@compiled
def _measure_lines(codes: Array, classes: Array, row: Array) -> None:
    """Fill in the measures of a text's lines and paragraphs, in its row of MEASURES."""
    size = len(codes)
    # These describe the lines that are not blank, of which there are `lines`.
    starts = np.empty(size // 2 + 1, np.int64)
    lengths = np.empty(len(starts), np.int64)
    hashes = np.empty(len(starts), np.uint64)
    lines = 0
    all_lines = 0
    bullet_lines = 0
    ellipsis_lines = 0
    ended_lines = 0
    short_lines = 0
    start = 0
    while start < size:
        stop = start
        line_hash = np.uint64(0)
        while stop < size and codes[stop] != _LINE_FEED:
            line_hash = (line_hash + np.uint64(codes[stop])) * HASH_FACTOR
            stop += 1
        first = start  # the line's first and last characters that are not spaces
        last = stop - 1
        while first < stop and classes[first] == SPACE:
            first += 1
        while last > first and classes[last] == SPACE:
            last -= 1
        all_lines += 1
        if first < stop:
            if codes[first] in (_BULLET, _MINUS):
                bullet_lines += 1
            ends_in_triple = last - first >= 2 and codes[last - 2] == codes[last - 1] == codes[last]
            if codes[last] == _ELLIPSIS or (ends_in_triple and codes[last] == _FULL_STOP):
                ellipsis_lines += 1
            if classes[stop - 1] & ENDS_SENTENCE_BIT:
                ended_lines += 1
            if stop - start <= SHORT_LINE:
                short_lines += 1
            starts[lines] = start
            lengths[lines] = stop - start
            hashes[lines] = line_hash ^ (line_hash >> np.uint64(29))
            lines += 1
        start = stop + 1
    if not lines:
        row["short_lines"] = 1
        return
    row["bullet_lines"] = bullet_lines / all_lines
    row["ellipsis_lines"] = ellipsis_lines / all_lines
    row["ended_lines"] = ended_lines / lines
    row["short_lines"] = short_lines / lines
    repeats, characters = _count_repeats(hashes[:lines], lengths[:lines])
    # Gopher's rule takes a line break at either end for the edge of an empty line.
    empty_ends = int(codes[0] == _LINE_FEED) + int(codes[-1] == _LINE_FEED)
    line_breaks = all_lines if codes[-1] == _LINE_FEED else all_lines - 1
    row["repeated_lines"] = (repeats + empty_ends // 2) / (lines + empty_ends)
    row["repeated_line_text"] = characters / size
    row["copied_line_text"] = characters / max(size - line_breaks, 1)
    _measure_paragraphs(starts[:lines], lengths[:lines], hashes[:lines], size, row)


@compiled
def _measure_texts(
    texts: SplitTexts, stop_word_hashes: Array, with_ngrams: bool, rows: Array, as_floats: Array
) -> None:
    """Fill in each text's row of MEASURES. `as_floats` is a view of `rows` as a plain matrix."""
    for text in range(len(rows)):
        characters = slice(texts.text_offsets[text], texts.text_offsets[text + 1] - 1)
        words = slice(texts.word_offsets[text], texts.word_offsets[text + 1])
        codes = texts.codes[characters]
        hashes = texts.word_hashes[words]
        lengths = texts.word_lengths[words]
        _measure_words(hashes, lengths, texts.word_kinds[words], stop_word_hashes, rows[text])
        _measure_marks(codes, max(len(hashes), 1), rows[text])
        _measure_lines(codes, texts.classes[characters], rows[text])
        if with_ngrams:
            _measure_ngrams(hashes, lengths, max(len(codes), 1), as_floats[text][-_NGRAM_MEASURES:])


def _with_plain_lines(text: str) -> str:
    """Return a text whose lines end in a line feed, and whose blank lines are empty."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _BLANK_LINE.sub("\n", text)


def measure_quality(
    texts: list[str],
    stop_words: list[str],
    *,
    with_ngrams: bool,
    splits_unspaced: bool = False,
    joins_hyphens: bool = False,
) -> Array:
    """Return the MEASURES of each text, or of its first million characters."""
    split = partial(split_texts, splits_unspaced=splits_unspaced, joins_hyphens=joins_hyphens)
    stop_word_hashes = split([word for word in stop_words if word.isalnum()]).word_hashes
    rows = np.zeros(len(texts), MEASURES)
    as_floats = rows.view(np.float64).reshape(len(texts), len(MEASURES.descr))
    plain_texts = [_with_plain_lines(text)[:_MAX_MEASURED_CHARACTERS] for text in texts]
    start = 0
    for chunk in in_chunks(plain_texts, _CHUNK_CHARACTERS):
        stop = start + len(chunk)
        _measure_texts(
            split(chunk), stop_word_hashes, with_ngrams, rows[start:stop], as_floats[start:stop]
        )
        start = stop
    return rows

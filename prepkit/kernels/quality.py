"""What Gopher's quality and repetition rules measure of a text, and what FineWeb's do.

Words are split much as spaCy splits them, punctuation being words too, because the usual
thresholds were tuned so.
"""

import re
import unicodedata
from functools import cache

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled
from prepkit.kernels.words import PIECE, CharacterTable, codes_of, in_groups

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
SENTENCE_ENDS = (
    ".!?\u3002\uff01\uff1f\uff0e\u0964\u0965\u061f\u06d4\u203c\u2047\u2048\u2049"
    "\u0589\u1362\u1367\u104b\u17d4"
)

_LONGEST_TOP, _LONGEST_NGRAM = TOP_NGRAMS[-1], REPEATED_NGRAMS[-1]
_MEASURE_COUNT = len(MEASURES.descr)
_FIRST_NGRAM_MEASURE = _MEASURE_COUNT - _LONGEST_NGRAM + 1
_BLANK_LINE = re.compile(r"\n[^\S\n]+(?=\n|\Z)")
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_SLASH, _PARENTHESIS = map(ord, "/(")
_LINE_FEED, _HASH_SIGN, _MINUS, _FULL_STOP, _BULLET, _ELLIPSIS = map(ord, "\n#-.\u2022\u2026")

# A character's class has its kind in the lowest three bits, its script in the next three, and then
# whether it ends a sentence.
_SPACE, _LETTER, _DIGIT, _MARK, _DOT, _HYPHEN, _APOSTROPHE, _JOINER = range(8)
_KIND, _SCRIPT_SHIFT, _ENDS_SENTENCE = 7, 3, 64
_KINDS = {".": _DOT, "-": _HYPHEN, "'": _APOSTROPHE, "\u2019": _APOSTROPHE}
_KINDS |= dict.fromkeys("@_&", _JOINER) | dict.fromkeys(",:/", _HYPHEN)
# Where spaces do not part the words, so many characters count as one, as they do on average.
_UNSPACED_SCRIPTS = {
    "[\u3400-\u9fff\U00020000-\U0003ffff]": 2,  # Han
    "[\u3040-\u309f]": 2,  # Hiragana
    "[\u30a0-\u30ff]": 6,  # Katakana
    "[\uac00-\ud7af]": 2,  # Hangul, whose settings count morphemes
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]": 4,  # Thai, Lao, Myanmar and Khmer
}
_WORD_LENGTHS = (0, *_UNSPACED_SCRIPTS.values())


def _class_of(char: str, *, splits_unspaced: bool, joins_hyphens: bool) -> int:
    if char == "-" and joins_hyphens:
        return _JOINER
    if char.isspace():
        return _SPACE
    category = unicodedata.category(char)[0]
    if category in "LM":
        scripts = enumerate(_UNSPACED_SCRIPTS if splits_unspaced else (), 1)
        script = next((number for number, letters in scripts if re.match(letters, char)), 0)
        return _LETTER | script << _SCRIPT_SHIFT
    if category == "N":
        return _DIGIT
    return _KINDS.get(char, _MARK) | (_ENDS_SENTENCE if char in SENTENCE_ENDS else 0)


@cache
def _classes(**rules: bool) -> CharacterTable:
    return CharacterTable(lambda char: _class_of(char, **rules))


@compiled
def _is_alphanumeric(character_class: int) -> bool:
    return _LETTER <= character_class & _KIND <= _DIGIT


@compiled
def _joins(before: int, middle: int, after: int, code: int) -> bool:
    """Return whether a mark is inside a word, as in 3.5, a@b, 1,000 and ls(1."""
    kind = middle & _KIND
    if code == _PARENTHESIS:
        return _is_alphanumeric(before) and _is_alphanumeric(after)
    if kind == _HYPHEN:
        return before == _DIGIT and after == _DIGIT and code != _MINUS
    return kind in (_DOT, _JOINER) and _is_alphanumeric(before) and _is_alphanumeric(after)


@compiled
def _word_goes_on(codes: Array, classes: Array, first: int, at: int) -> bool:
    """Return whether a character belongs to the word that starts at `first`."""
    earlier, before, here = classes[at - 2], classes[at - 1], classes[at]
    kind = here & _KIND
    if _is_alphanumeric(here):
        if _is_alphanumeric(before):
            script = here >> _SCRIPT_SHIFT
            is_same_script = script == before >> _SCRIPT_SHIFT
            return bool(is_same_script and (script == 0 or at - first < _WORD_LENGTHS[script]))
        is_suffix = before == _APOSTROPHE and _is_alphanumeric(earlier)  # 's is one word
        starts_as_name = codes[first] in (_MINUS, _SLASH) and classes[first - 1] == _SPACE
        if starts_as_name and codes[at - 1] == codes[first] and at - first <= 2:  # --help, /etc
            return True
        return is_suffix or _joins(earlier, before, here, codes[at - 1])
    if kind <= _MARK and codes[at] != _PARENTHESIS:
        return False
    is_initial = kind == _DOT and before == _LETTER and earlier & _KIND in (_DOT, _SPACE)
    can_repeat = _DOT <= kind <= _HYPHEN or codes[at] == _MINUS  # ... and -- are one word each
    is_run = can_repeat and codes[at] == codes[at - 1]
    return bool(is_initial or is_run or _joins(before, here, classes[at + 1], codes[at]))


@compiled
def _split_words(codes: Array, classes: Array, start: int, stop: int) -> tuple[Array, Array, Array]:
    """Return each word's hash, its length, and _LETTER, _DIGIT or _MARK for what it is."""
    hashes = np.empty(stop - start, np.uint64)
    lengths = np.empty(stop - start, np.int64)
    kinds = np.empty(stop - start, np.int64)
    count = 0
    at = start
    while at < stop:
        if classes[at] == _SPACE:
            at += 1
            continue
        first = at
        word = np.uint64(0)
        kind = _DIGIT if classes[at] == _DIGIT else _MARK
        while True:
            word = (word + np.uint64(codes[at])) * _FACTOR
            if classes[at] & _KIND == _LETTER:
                kind = _LETTER
            at += 1
            if classes[at] == _LETTER and classes[at - 1] == _LETTER:  # by far the commonest
                continue
            if classes[at] == _SPACE or not _word_goes_on(codes, classes, first, at):
                break
        hashes[count] = word ^ word >> np.uint64(29)
        lengths[count] = at - first
        kinds[count] = kind
        count += 1
    return hashes[:count], lengths[:count], kinds[:count]


@compiled
def _first_equal(hashes: Array) -> Array:
    """Return, for each hash, the index of the first one that equals it."""
    bits = 4
    while 1 << bits < 3 * len(hashes):
        bits += 1
    table = np.zeros(1 << bits, np.int32)  # an index and one more, or 0 where the slot is free
    firsts = np.empty(len(hashes), np.int64)
    for index in range(len(hashes)):
        slot = np.int64(hashes[index] * _FACTOR >> np.uint64(64 - bits))
        while table[slot] and hashes[table[slot] - 1] != hashes[index]:
            slot = (slot + 1) & (len(table) - 1)
        if not table[slot]:
            table[slot] = index + 1
        firsts[index] = table[slot] - 1
    return firsts


@compiled
def _repeats(hashes: Array, lengths: Array) -> tuple[int, int]:
    """Return how many pieces repeat an earlier one, and their characters."""
    firsts = _first_equal(hashes)
    count = characters = 0
    for index in range(len(hashes)):
        if firsts[index] != index:
            count += 1
            characters += lengths[index]
    return count, characters


@compiled
def _measure_words(hashes: Array, lengths: Array, kinds: Array, stops: Array, row: Array) -> None:
    words = with_letters = characters = 0
    for index in range(len(hashes)):
        if kinds[index] != _MARK:
            words += 1
            characters += lengths[index]
        with_letters += kinds[index] == _LETTER
    stop_words = different = 0
    for stop in stops:
        times = 0
        for index in range(len(hashes)):
            times += hashes[index] == stop
        stop_words += times
        different += times > 0
    row["words"] = words
    row["word_length"] = characters / max(words, 1)
    row["letter_words"] = with_letters / max(len(hashes), 1)
    row["stop_words"] = different
    row["stop_word_share"] = stop_words / with_letters if with_letters else 1.0


@compiled
def _repeated_characters(places: Array, firsts: Array, before: Array, n: int) -> int:
    """Add up the n-grams that repeat, reading on from the start and past each one that does."""
    is_seen = np.zeros(len(places), np.int32)
    characters = resume_at = 0
    for index in range(len(places)):
        place = places[index]
        if place < resume_at:
            continue
        if is_seen[firsts[index]]:
            characters += before[place + n] - before[place]
            resume_at = place + n
        is_seen[firsts[index]] = 1
    return characters


@compiled
def _measure_ngrams(hashes: Array, lengths: Array, size: int, measures: Array) -> None:
    """Only where an n-gram repeats can a longer one, so ever fewer places are looked at."""
    words = len(hashes)
    before = np.zeros(words + 1, np.int64)  # the characters of the words before each
    places = np.empty(words, np.int64)
    ngrams = np.empty(words, np.uint64)
    for place in range(words):
        before[place + 1] = before[place] + lengths[place]
        places[place] = place
        ngrams[place] = hashes[place]
    left = words
    for n in range(2, min(_LONGEST_NGRAM, words) + 1):
        while left and places[left - 1] + n > words:
            left -= 1
        if not left and n > _LONGEST_TOP:
            break
        for index in range(left):
            ngrams[index] = ngrams[index] * _FACTOR + hashes[places[index] + n - 1]
        firsts = _first_equal(ngrams[:left])
        counts = np.zeros(left, np.int32)
        for index in range(left):
            counts[firsts[index]] += 1

        if n <= _LONGEST_TOP:  # of equally common n-grams, the first counts
            most, commonest = 1, 0
            for index in range(left):
                if counts[index] > most:
                    most, commonest = counts[index], places[index]
            characters = most * (before[commonest + n] - before[commonest] + n - 1)
        else:
            characters = _repeated_characters(places[:left], firsts, before, n)
        measures[_FIRST_NGRAM_MEASURE + n - 2] = characters / size

        repeated = 0
        for index in range(left):
            places[repeated], ngrams[repeated] = places[index], ngrams[index]
            repeated += counts[firsts[index]] > 1
        left = repeated


@compiled
def _measure_marks(codes: Array, words: int, row: Array) -> None:
    hashes = ellipses = breaks = dots = 0
    for code in codes:
        hashes += code == _HASH_SIGN
        ellipses += code == _ELLIPSIS
        breaks += code == _LINE_FEED
    for code in codes:
        dots = dots + 1 if code == _FULL_STOP else 0
        if dots == 3:
            ellipses += 1
            dots = 0
    row["hashes"] = hashes / words
    row["ellipses"] = ellipses / words
    row["line_breaks"] = breaks / words


@compiled
def _measure_lines(codes: Array, classes: Array, row: Array) -> None:
    """Measure a text's lines, and its paragraphs, which blank lines part."""
    size = len(codes)
    most = size // 2 + 1
    line_hashes, paragraph_hashes = np.empty(most, np.uint64), np.empty(most, np.uint64)
    line_lengths, paragraph_lengths = np.empty(most, np.int64), np.empty(most, np.int64)
    all_lines = lines = paragraphs = bullets = trailing_off = ended = short = 0
    is_in_paragraph = False
    breaks = start = 0
    while start < size:
        stop = start
        line = np.uint64(0)
        while stop < size and codes[stop] != _LINE_FEED:
            line = (line + np.uint64(codes[stop])) * _FACTOR
            stop += 1
        first, last = start, stop - 1
        while first < stop and classes[first] == _SPACE:
            first += 1
        while last > first and classes[last] == _SPACE:
            last -= 1
        all_lines += 1
        breaks += stop < size
        if first < stop:
            bullets += codes[first] in (_BULLET, _MINUS)
            has_dots = last - first >= 2 and codes[last - 2] == codes[last - 1] == codes[last]
            trailing_off += codes[last] == _ELLIPSIS or (has_dots and codes[last] == _FULL_STOP)
            ended += classes[stop - 1] & _ENDS_SENTENCE > 0
            short += stop - start <= SHORT_LINE
            line ^= line >> np.uint64(29)
            line_hashes[lines], line_lengths[lines] = line, stop - start
            lines += 1
            if is_in_paragraph:
                paragraph_hashes[paragraphs - 1] = paragraph_hashes[paragraphs - 1] * _FACTOR + line
                paragraph_lengths[paragraphs - 1] += 1 + stop - start
            else:
                paragraph_hashes[paragraphs], paragraph_lengths[paragraphs] = line, stop - start
                paragraphs += 1
        is_in_paragraph = first < stop
        start = stop + 1
    if not lines:
        row["short_lines"] = 1
        return
    row["bullet_lines"] = bullets / all_lines
    row["ellipsis_lines"] = trailing_off / all_lines
    row["ended_lines"] = ended / lines
    row["short_lines"] = short / lines
    count, characters = _repeats(line_hashes[:lines], line_lengths[:lines])
    # Gopher's rule takes a line break at either end for the edge of an empty line.
    empty_ends = int(codes[0] == _LINE_FEED) + int(codes[-1] == _LINE_FEED)
    row["repeated_lines"] = (count + empty_ends // 2) / (lines + empty_ends)
    row["repeated_line_text"] = characters / size
    row["copied_line_text"] = characters / max(size - breaks, 1)
    count, characters = _repeats(paragraph_hashes[:paragraphs], paragraph_lengths[:paragraphs])
    row["repeated_paragraphs"] = count / paragraphs
    row["repeated_paragraph_text"] = characters / size


@compiled
def _measure_texts(
    codes: Array, classes: Array, edges: Array, with_ngrams: bool, rows: Array, numbers: Array
) -> None:
    """Measure texts, of which the first lists the stop words. `numbers` is a view of `rows`."""
    stops = _split_words(codes, classes, edges[0], edges[1] - 1)[0]
    for text in range(len(rows)):
        start, stop = edges[text + 1], edges[text + 2] - 1
        hashes, lengths, kinds = _split_words(codes, classes, start, stop)
        _measure_words(hashes, lengths, kinds, stops, rows[text])
        _measure_marks(codes[start:stop], max(len(hashes), 1), rows[text])
        _measure_lines(codes[start:stop], classes[start:stop], rows[text])
        if with_ngrams:
            _measure_ngrams(hashes, lengths, max(stop - start, 1), numbers[text])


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
    rows = np.zeros(len(texts), MEASURES)
    numbers = rows.view(np.float64).reshape(len(texts), _MEASURE_COUNT)
    start = 0
    for group in in_groups([_with_plain_lines(text)[: PIECE - 8] for text in texts]):
        stop = start + len(group)
        group = [" ".join(word for word in stop_words if word.isalnum()), *group]
        codes = codes_of(" ".join(["", "", *group, "", ""]))  # a word is judged by its neighbours
        edges = offsets_of([len(text) + 1 for text in group]) + 2
        classes = _classes(splits_unspaced=splits_unspaced, joins_hyphens=joins_hyphens)(codes)
        _measure_texts(codes, classes, edges, with_ngrams, rows[start:stop], numbers[start:stop])
        start = stop
    return rows

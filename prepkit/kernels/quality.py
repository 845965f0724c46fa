"""Gopher's quality and repetition rules, and FineWeb's. They are made for English.

Words are split much as spaCy splits them, punctuation being words too, because the usual
thresholds were tuned so.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.words import (
    PIECE,
    CharacterTable,
    codes_of,
    in_groups,
    longer_ngrams,
    mixed,
    scrambled,
    span_hashes,
)

IS_FOREIGN = "is_foreign"


class Rule(NamedTuple):
    """Its name is that of its threshold, and starts with min_ or max_."""

    family: str
    name: str
    limit: float
    measures: str

    @property
    def reason(self) -> str:
        return f"{self.family}_{self.name}"

    @property
    def column(self) -> str:
        """The name of what it measures."""
        return f"{self.family}_{self.name.partition('_')[2]}"


_TOP_RUNS, _REPEATED_RUNS = {2: 0.2, 3: 0.18, 4: 0.16}, range(5, 11)
RULES = (
    Rule("gopher", "min_words", 50, "words"),
    Rule("gopher", "max_words", 100_000, "words"),
    Rule("gopher", "min_word_length", 3, "characters in a mean word"),
    Rule("gopher", "max_word_length", 10, "characters in a mean word"),
    Rule("gopher", "max_hashes", 0.1, "hash signs a word"),
    Rule("gopher", "max_ellipses", 0.1, "ellipses a word"),
    Rule("gopher", "max_bullet_lines", 0.9, "of the lines start with a bullet"),
    Rule("gopher", "max_ellipsis_lines", 0.3, "of the lines end with an ellipsis"),
    Rule("gopher", "min_letter_words", 0.8, "of the words hold a letter"),
    Rule("gopher", "min_stop_words", 2, "different stop words"),
    Rule("gopher", "max_repeated_paragraphs", 0.3, "of the paragraphs are repeats"),
    Rule("gopher", "max_repeated_paragraph_text", 0.2, "of the text is in repeated paragraphs"),
    Rule("gopher", "max_repeated_lines", 0.3, "of the lines are repeats"),
    Rule("gopher", "max_repeated_line_text", 0.2, "of the text is in repeated lines"),
    *(
        Rule("gopher", f"max_top_{n}_gram", limit, f"of the text is its commonest {n} words")
        for n, limit in _TOP_RUNS.items()
    ),
    *(
        Rule("gopher", f"max_repeated_{n}_grams", (20 - n) / 100, f"of the text repeats {n} words")
        for n in _REPEATED_RUNS
    ),
    Rule("fineweb", "min_ended_lines", 0.12, "of the lines end a sentence"),
    Rule("fineweb", "max_short_lines", 0.67, "of the lines have 30 characters or fewer"),
    Rule("fineweb", "max_copied_line_text", 0.01, "of the text is in repeated lines"),
    Rule("fineweb", "max_line_breaks", 0.3, "line breaks a word"),
)
FAMILIES = tuple(dict.fromkeys(rule.family for rule in RULES))

_STOP_WORDS = "the be to of and that have with"
_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f\uff0e\u0964\u061f\u06d4\u203c\u2047\u2048\u2049")
_PARAGRAPHS, _LINES = re.compile(r"\n{2,}").split, re.compile(r"\n+").split
_BLANK_LINE = re.compile(r"\n[^\S\n]+(?=\n|\Z)")

# A character's value holds its kind in the lowest bits.
_SPACE, _LETTER, _DIGIT, _MARK, _DOT, _HYPHEN, _APOSTROPHE, _JOINER = range(8)
_KINDS = {".": _DOT, "-": _HYPHEN, "'": _APOSTROPHE, "\u2019": _APOSTROPHE}
_KINDS |= dict.fromkeys("@_&", _JOINER) | dict.fromkeys(",:/", _HYPHEN)


def _value(char: str) -> int:
    if char.isspace():
        return _SPACE
    category = unicodedata.category(char)[0]
    kind = _LETTER if category in "LM" else _DIGIT if category == "N" else _KINDS.get(char, _MARK)
    return scrambled(ord(char)) & ~7 | kind


_table = cache(lambda: CharacterTable(_value))


def _repeats(pieces: list[str]) -> tuple[int, int]:
    """How many are repeats, and their characters."""
    if len(distinct := set(pieces)) == len(pieces):
        return 0, 0
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))


def _starts(kinds: Array, values: Array) -> Array:
    """Where words start. The text has two spaces at each end."""
    is_solid = (kinds == _LETTER) | (kinds == _DIGIT)
    is_start = np.append(False, (kinds[1:] != _SPACE) & ~(is_solid[1:] & is_solid[:-1]))
    at = np.flatnonzero(kinds > _MARK)
    kind, before, after = kinds[at], kinds[at - 1], kinds[at + 1]
    is_inside = is_solid[at - 1] & is_solid[at + 1]
    # 3.5, a@b and 1,000 are one word, and 's is one. ... and -- are one each.
    is_number = (before == _DIGIT) & (after == _DIGIT) & (values[at] != _value("-"))
    joins = is_inside & ((kind == _DOT) | (kind == _JOINER) | ((kind == _HYPHEN) & is_number))
    is_initial = (kind == _DOT) & (before == _LETTER) & np.isin(kinds[at - 2], (_DOT, _SPACE))
    is_repeat = (values[at] == values[at - 1]) & (kind <= _HYPHEN)
    is_start[at[joins | is_initial | is_repeat]] = False
    is_start[at[joins | (is_inside & (kind == _APOSTROPHE))] + 1] = False
    return np.flatnonzero(is_start)


class Measures:
    """Of some texts. Each measure is an array, by its rule's name without min_ or max_."""

    def __init__(self, texts: list[str]) -> None:
        self._texts, self._sizes = texts, np.maximum(list(map(len, texts)), 1)
        values = _table()(codes_of("  " + " ".join(texts) + "  "))
        kinds = values.astype(np.uint8) & 7
        starts = _starts(kinds, values)
        self._edges = starts.searchsorted(offsets_of([len(text) + 1 for text in texts]) + 2)
        self._owners = np.arange(len(texts)).repeat(np.diff(self._edges))
        self._hashes = span_hashes(values, starts)
        ends = np.flatnonzero((kinds[:-1] != _SPACE) & (kinds[1:] == _SPACE)) + 1
        self._lengths = np.append(starts[1:], len(kinds)) - starts
        last = starts.searchsorted(ends) - 1
        self._lengths[last] = ends - starts[last]
        letters = np.append(0, np.cumsum(kinds == _LETTER, dtype=np.int32))
        self._has_letter = letters[starts + self._lengths] > letters[starts]
        self._is_word = self._has_letter | (kinds[starts] == _DIGIT)
        self._count = np.maximum(np.diff(self._edges), 1)

    def _total(self, values: Array) -> Array:
        return np.diff(offsets_of(values)[self._edges])

    def _each(self, values: Iterator[float]) -> Array:
        return np.fromiter(values, np.float64, len(self._texts))

    @cached_property
    def _stop_words(self) -> list[Array]:
        return [self._total(self._hashes == word) for word in _stop_hashes()]

    def is_foreign(self) -> Array:
        """English has a stop word in every ten words or so, and other text has next to none."""
        is_rare: Array = np.sum(self._stop_words, axis=0) < 0.02 * self._total(self._has_letter)
        return is_rare & (self._sizes >= 200)

    def _runs(self) -> Iterator[tuple[str, Array]]:
        """Only where a run of words repeats can a longer one, so ever fewer are looked at."""
        words = self._hashes.astype(np.uint64)
        runs, places = words + mixed(self._owners.astype(np.uint64)), np.arange(len(words))
        before, ends = offsets_of(self._lengths), self._edges[1:][self._owners]
        for size in range(2, _REPEATED_RUNS.stop):
            runs = longer_ngrams(runs, words, size)
            places = places[places + size <= ends[places]]
            _, first, kind, counts = np.unique(runs[places], True, True, True)
            if (
                size in _TOP_RUNS
            ):  # of equally common runs the first counts, so with none, the first
                best = (1 << 32) | (0xFFFFFFFF - self._edges[:-1])
                ranks = counts << 32 | (0xFFFFFFFF - places[first])
                np.maximum.at(best, self._owners[places[first]], ranks)
                start = 0xFFFFFFFF - (best & 0xFFFFFFFF)
                text = before.take(start + size, mode="clip") - before[start] + size - 1
                is_long = np.diff(self._edges) >= size
                yield f"top_{size}_gram", (best >> 32) * text * is_long / self._sizes
            is_repeated = counts[kind] > 1
            places = places[is_repeated]
            if size in _REPEATED_RUNS:
                repeats = _repeats_in_order(places, kind[is_repeated], size)
                text = before[repeats + size] - before[repeats]
                totals = np.bincount(self._owners[repeats], text, len(self._texts))
                yield f"repeated_{size}_grams", totals / self._sizes

    def gopher(self) -> Iterator[tuple[str, Array]]:
        texts, words = self._texts, self._total(self._is_word)
        yield "words", words
        yield "word_length", self._total(self._lengths * self._is_word) / np.maximum(words, 1)
        yield "hashes", self._each(text.count("#") for text in texts) / self._count
        ellipses = self._each(text.count("...") + text.count("\u2026") for text in texts)
        yield "ellipses", ellipses / self._count
        lines = [list(map(str.strip, text.splitlines())) or [""] for text in texts]
        edges, flat = offsets_of(list(map(len, lines))), list(chain.from_iterable(lines))
        bullets = [line.startswith(("\u2022", "-")) for line in flat]
        trailing = [line.endswith(("...", "\u2026")) for line in flat]
        for name, found in (("bullet_lines", bullets), ("ellipsis_lines", trailing)):
            yield name, np.diff(offsets_of(found)[edges]) / np.diff(edges)
        yield "letter_words", self._total(self._has_letter) / self._count
        yield "stop_words", np.count_nonzero(self._stop_words, axis=0)
        paragraphs = [_PARAGRAPHS(text.strip()) for text in texts]
        for name, pieces in (("paragraph", paragraphs), ("line", list(map(_LINES, texts)))):
            repeats, characters = np.array(list(map(_repeats, pieces))).T
            yield f"repeated_{name}s", repeats / list(map(len, pieces))
            yield f"repeated_{name}_text", characters / self._sizes
        yield from self._runs()

    def fineweb(self) -> Iterator[tuple[str, Array]]:
        lines = [list(filter(str.strip, text.split("\n"))) or [""] for text in self._texts]
        edges, flat = offsets_of(list(map(len, lines))), list(chain.from_iterable(lines))
        ended, short = [t.endswith(_SENTENCE_ENDS) for t in flat], [len(t) <= 30 for t in flat]
        for name, found in (("ended_lines", ended), ("short_lines", short)):
            yield name, np.diff(offsets_of(found)[edges]) / np.diff(edges)
        breaks = self._each(text.count("\n") for text in self._texts)
        copied = self._each(_repeats(own)[1] for own in lines)
        yield "copied_line_text", copied / np.maximum(self._sizes - breaks, 1)
        yield "line_breaks", breaks / self._count


@cache
def _stop_hashes() -> Array:
    return Measures([_STOP_WORDS])._hashes


def _repeats_in_order(places: Array, ngrams: Array, size: int) -> Array:
    """Return where n-grams repeat, reading on from the start and past each one that does."""
    seen = set[int]()
    repeats = []
    free = 0
    for place, ngram in zip(places.tolist(), ngrams.tolist(), strict=True):
        if place < free:
            continue
        if ngram in seen:
            repeats.append(place)
            free = place + size
        else:
            seen.add(ngram)
    return np.array(repeats, np.int64)


def _with_plain_lines(text: str) -> str:
    """Return a text whose lines end in a line feed, and whose blank lines are empty."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _BLANK_LINE.sub("\n", text)


def measures_type(families: tuple[str, ...]) -> np.dtype[np.void]:
    names = dict.fromkeys(rule.column for rule in RULES if rule.family in families)
    return np.dtype([*((name, "<f8") for name in names), (IS_FOREIGN, "?")])


def measure_quality(texts: list[str], families: tuple[str, ...]) -> Array:
    """Return every measure of each text, or of its first million characters."""
    results = np.zeros(len(texts), measures_type(families))
    start = 0
    for group in filter(None, in_groups([_with_plain_lines(text)[: PIECE - 8] for text in texts])):
        measures = Measures(group)
        rows = results[start : start + len(group)]
        for family in families:
            for name, values in getattr(measures, family)():
                rows[f"{family}_{name}"] = values
        rows[IS_FOREIGN] = measures.is_foreign()
        start += len(group)
    return results

"""Finding a benchmark's items in texts, whatever their case, spacing or layout.

A long question is found where a text holds most of its five-word n-grams. A short one is found
whole, as short_questions.py describes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array
from prepkit.kernels.instructions import MAX_SHARING_ITEMS
from prepkit.kernels.ragged import Ragged, spread
from prepkit.kernels.short_questions import (
    ShortItem,
    ShortQuestion,
    has_enough_words,
    with_signs,
    word_count,
)
from prepkit.kernels.words import longer_ngrams, ngram_hashes, words_of

NGRAM_WORDS = 5
LONG_WORDS = 13  # a question of this many words is long
_LONG_ANSWER_WORDS = 3 * LONG_WORDS
_MIN_LETTERS = 12  # a question with fewer is mostly numbers, so its signs count too
_MAX_UNSPLIT_WORDS = 400  # a longer text is looked for in passages
_PASSAGE_WORDS = 100
_SLOT_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_LOW_32_BITS = 0xFFFFFFFF


class BenchmarkItem(Struct, frozen=True, array_like=True):
    """One test question, with its answers."""

    benchmark: str
    number: int  # in its benchmark. A chat's later turns have their first one's
    origin: str  # its file and line
    question: str
    answers: list[str]
    others: list[str]  # wrong choices, or further texts
    with_instruction: str = ""  # the question as it was written, if an instruction was taken off


class _ItemWords(NamedTuple):
    """The texts of a BenchmarkItem, each as the hashes of its words."""

    question: Array
    with_instruction: Array
    answers: list[Array]
    others: list[Array]


class _Probe(NamedTuple):
    """A long question, a long worked answer, or a passage of either, which is looked for alone."""

    item_index: int
    is_question: bool
    ngrams: Array


class _HashLookup:
    """A map from hashes to numbers. A table of bits turns away nearly every hash that it lacks."""

    def __init__(self, keys: Array, values: Array) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self.values = values[order]
        slot_bits = min(max(len(keys).bit_length() + 4, 16), 26)
        self._shift = np.uint64(64 - slot_bits)
        self._is_slot_used = np.zeros(1 << slot_bits, bool)
        self._is_slot_used[self._slots(keys)] = True

    def _slots(self, keys: Array) -> Array:
        return ((keys * _SLOT_FACTOR) >> self._shift).view(np.int64)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Return every match as two indices: one into `keys`, and one into `self.values`."""
        positions = np.flatnonzero(self._is_slot_used.take(self._slots(keys)))
        starts = self._keys.searchsorted(keys[positions], "left")
        counts = self._keys.searchsorted(keys[positions], "right") - starts
        return positions.repeat(counts), spread(starts, counts)


def _words_of_items(items: list[BenchmarkItem]) -> list[_ItemWords]:
    texts = []
    for item in items:
        texts += [item.question, item.with_instruction, *item.answers, *item.others]
    rows = iter(words_of(texts).rows())  # one call for all the texts is far quicker
    return [
        _ItemWords(
            question=next(rows),
            with_instruction=next(rows),
            answers=[next(rows) for _ in item.answers],
            others=[next(rows) for _ in item.others],
        )
        for item in items
    ]


def _passages(words: Array) -> list[Array]:
    if len(words) <= _MAX_UNSPLIT_WORDS:
        return [words]
    return np.array_split(words, len(words) // _PASSAGE_WORDS)


def _probes_of(item_words: list[_ItemWords]) -> Iterator[_Probe]:
    for index, words in enumerate(item_words):
        long_texts = [(False, text) for text in words.answers if len(text) >= _LONG_ANSWER_WORDS]
        if len(words.question) >= LONG_WORDS:
            long_texts.insert(0, (True, words.question))
        for is_question, text in long_texts:
            for passage in _passages(text):
                yield _Probe(index, is_question, np.unique(ngram_hashes(passage, NGRAM_WORDS)))


def _anchors_of(questions: list[bytes]) -> dict[int, _HashLookup]:
    """Map each question's rarest n-gram to its index. Return one such map for each n-gram size.

    A short question is then looked for only in the texts that have its anchor.
    """
    word_arrays = [np.frombuffer(question, np.uint32) for question in questions]
    sizes = [min(len(words), NGRAM_WORDS) for words in word_arrays]
    all_ngrams = [
        ngram_hashes(words, size).tolist() for words, size in zip(word_arrays, sizes, strict=True)
    ]
    counts = Counter(ngram for ngrams in all_ngrams for ngram in ngrams)
    pairs_by_size = defaultdict(list)
    for index, (size, ngrams) in enumerate(zip(sizes, all_ngrams, strict=True)):
        rarest = min(reversed(ngrams), key=counts.__getitem__)
        pairs_by_size[size].append((rarest, index))
    lookups = {}
    for size, pairs in pairs_by_size.items():
        anchors, indices = np.array(pairs, np.uint64).T
        lookups[size] = _HashLookup(anchors, indices)
    return lookups


class BenchmarkIndex:
    """The items of some benchmarks, indexed so that many texts can be searched for them at once."""

    def __init__(self, items: list[BenchmarkItem]) -> None:
        self.items = items
        self.too_short = Counter[str]()  # the items that cannot be looked for, by benchmark
        item_words = _words_of_items(items)
        long_items = self._index_long(list(_probes_of(item_words)))
        self._index_short(item_words, long_items)

    def _index_long(self, probes: list[_Probe]) -> set[int]:
        """Index the probes' n-grams. Return the items whose question can be found by them."""
        ngrams = Ragged.of([probe.ngrams for probe in probes], np.uint64)
        probe_of_ngram = np.arange(len(probes)).repeat(ngrams.lengths)
        _, inverse, counts = np.unique(ngrams.values, return_inverse=True, return_counts=True)
        is_rare = counts[inverse] <= MAX_SHARING_ITEMS
        rare_counts = np.bincount(probe_of_ngram[is_rare], minlength=len(probes))
        is_usable = rare_counts > LONG_WORDS - NGRAM_WORDS
        is_indexed = is_rare & is_usable[probe_of_ngram]
        self._ngrams = _HashLookup(ngrams.values[is_indexed], probe_of_ngram[is_indexed])
        # A text needs all the n-grams of a 13-word probe, falling to 70% at 50 words or more.
        fractions = np.interp(rare_counts + NGRAM_WORDS - 1, (LONG_WORDS, 50), (1, 0.7))
        self._ngrams_needed = np.ceil(rare_counts * fractions)
        self._item_of_probe = np.array([probe.item_index for probe in probes], np.int64)
        return {probe.item_index for probe in compress(probes, is_usable) if probe.is_question}

    def _index_short(self, item_words: list[_ItemWords], long_items: set[int]) -> None:
        """Index the questions of all other items, both with and without their instructions."""
        times_written = Counter(words.with_instruction.tobytes() for words in item_words)
        by_question = defaultdict[bytes, list[ShortItem]](list)
        for index, (item, words) in enumerate(zip(self.items, item_words, strict=True)):
            if index in long_items:
                continue
            answers = [text.tobytes() for text in words.answers if len(text)]
            choices = answers + [text.tobytes() for text in words.others if len(text)]
            is_mostly_numbers = sum(map(str.isalpha, item.question)) < _MIN_LETTERS
            signs = with_signs(item.question) if is_mostly_numbers else ""
            forms = [words.question.tobytes(), words.with_instruction.tobytes()]
            forms = [form for form in forms if has_enough_words(form, choices)]
            if not forms:
                self.too_short[item.benchmark] += 1
            for form in forms:
                # What was taken for an instruction may be a story that two questions share. So a
                # long form that no other item has is found without its answer.
                if word_count(form) >= LONG_WORDS and times_written[form] == 1 and not item.others:
                    by_question[form].append(ShortItem(index, [], [], signs))
                else:
                    by_question[form].append(ShortItem(index, answers, choices, signs))
        self._short_questions = [ShortQuestion(form, items) for form, items in by_question.items()]
        self._anchors = _anchors_of(list(by_question))

    def _short_matches(
        self, texts: list[str], words: Ragged, ngrams: Array, size: int
    ) -> Iterator[tuple[int, int]]:
        """Yield the text and the item of each match of a question whose anchor has `size` words."""
        anchors = self._anchors[size]
        positions, entries = anchors.find(ngrams)
        text_indices = words.offsets.searchsorted(positions, "right") - 1
        candidates = zip(text_indices.tolist(), anchors.values[entries].tolist(), strict=True)
        for text_index, question in set(candidates):
            for item in self._short_questions[question].items_in(words.row(text_index).tobytes()):
                if not item.with_signs or item.with_signs in with_signs(texts[text_index]):
                    yield text_index, item.item_index

    def _long_matches(self, words: Ragged, ngrams: Array) -> Iterator[tuple[int, int]]:
        """Yield the text and the item wherever a text has enough n-grams of one probe."""
        positions, entries = self._ngrams.find(ngrams)
        text_indices = words.offsets.searchsorted(positions, "right") - 1
        is_within_text = positions + NGRAM_WORDS <= words.offsets[text_indices + 1]
        # Two numbers are packed into one, as numpy finds distinct numbers far quicker than pairs.
        hits = np.unique(((text_indices << 32) | entries)[is_within_text])
        probes = self._ngrams.values[hits & _LOW_32_BITS]
        pairs, counts = np.unique((hits & ~_LOW_32_BITS) | probes, return_counts=True)
        pairs = pairs[counts >= self._ngrams_needed[pairs & _LOW_32_BITS]]
        item_indices = self._item_of_probe[pairs & _LOW_32_BITS]
        return zip((pairs >> 32).tolist(), item_indices.tolist(), strict=True)

    def find(self, texts: list[str]) -> list[tuple[int, int]]:
        """Return, in order, the index of each text that holds an item, with that item's index."""
        words = words_of(texts)
        word_hashes = words.values.astype(np.uint64)
        ngrams = word_hashes
        matches = set[tuple[int, int]]()
        for size in range(1, NGRAM_WORDS + 1):
            if size > 1:
                ngrams = longer_ngrams(ngrams, word_hashes, size)
            if size in self._anchors:
                matches.update(self._short_matches(texts, words, ngrams, size))
        matches.update(self._long_matches(words, ngrams))
        return sorted(matches)

"""Finding a benchmark's items in texts, whatever their case, spacing or layout.

A long question is found where a text holds most of its runs of five words. A short one is found
whole, with its choices or its answer close behind. Where it is little but numbers, its signs must
be there too. An instruction that many items share is no part of their questions.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array
from prepkit.kernels.instructions import MAX_SHARING_ITEMS
from prepkit.kernels.ragged import Ragged, spread
from prepkit.kernels.words import longer_ngrams, ngram_hashes, words_of

NGRAM = 5
LONG_WORDS = 13
_MIN_WORDS = 8
_MIN_WORDS_WITH_ANSWER = 6
_MIN_LETTERS = 12  # in a question that its words alone can tell
_DOCUMENT_WORDS = 400  # a longer item is looked for in passages
_PASSAGE_WORDS = 100
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_NOT_COMPARED = re.compile(r"[\s$?:\\]+|[.,](?!\d)")
_SIGNS = str.maketrans("\u2212\u2013\u2014\u00d7\u00b7\u00f7", "---**/")


class Item(Struct, frozen=True, array_like=True):
    benchmark: str
    number: int  # in its benchmark. A chat's later turns have their first one's
    origin: str
    question: str
    answers: list[str]
    others: list[str]  # wrong choices, or further texts
    with_instruction: str = ""  # the question as it was written, if an instruction was taken off


def _with_signs(text: str) -> str:
    return _NOT_COMPARED.sub("", text.translate(_SIGNS).casefold())


class _ShortItem(NamedTuple):
    number: int
    answers: list[bytes]  # each as its words' hashes, four bytes each
    choices: list[bytes]  # the answers too
    with_signs: str  # its question, if its words alone would not tell it

    def follows(self, rest: bytes, asked: int, *, is_generic: bool) -> bool:
        """Return whether the words after a question of `asked` words are this item's."""
        total = sum(map(len, self.choices)) // 4
        after = rest[: 4 * (2 * total + 30)]
        found = [len(choice) // 4 for choice in self.choices if choice in after]
        is_most = 2 * len(found) > len(self.choices)
        if len(found) == len(self.choices) or (is_most and asked + sum(found) >= _MIN_WORDS):
            return True
        return not is_generic and any(
            answer in after[: len(answer) + 4 * 8]
            and asked + len(answer) // 4 >= _MIN_WORDS_WITH_ANSWER
            for answer in self.answers
        )


class _ShortQuestion:
    """A question with all the items that ask it. Each is found by the rarest of its choices."""

    def __init__(self, words: bytes, items: list[_ShortItem]) -> None:
        self._words = words
        self._is_generic = len(items) > 1
        self._reach = max(2 * sum(map(len, item.choices)) for item in items) + 4 * 30
        self._always = [item for item in items if not (item.choices and self._is_generic)]
        self._by_word: dict[int, list[_ShortItem]] = defaultdict(list)
        if self._is_generic:
            self._index_choices([item for item in items if item.choices])

    def _index_choices(self, items: list[_ShortItem]) -> None:
        def words(choice: bytes) -> list[int]:
            return list(memoryview(choice).cast("I"))

        counts = Counter(
            word for item in items for choice in item.choices for word in words(choice)
        )
        for item in items:
            rarest = [min(words(choice), key=counts.__getitem__) for choice in item.choices]
            rarest.sort(key=counts.__getitem__)
            for word in set(rarest[: len(rarest) - len(rarest) // 2]):  # most must be there
                self._by_word[word].append(item)

    def items_in(self, text: bytes) -> Iterator[_ShortItem]:
        start = -1
        while (start := text.find(self._words, start + 1)) >= 0:
            if start % 4:
                continue
            end = start + len(self._words)
            rest = text[end : end + self._reach]
            candidates = list(self._always)
            for word in self._by_word.keys() & set(memoryview(rest).cast("I")):
                candidates += self._by_word[word]
            for item in candidates:
                if item.follows(rest, len(self._words) // 4, is_generic=self._is_generic):
                    yield item


class _Lookup:
    """From hashes to numbers. A table of bits turns away nearly every hash that is not there."""

    def __init__(self, keys: Array, values: Array) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = keys[order], values[order]
        self._shift = np.uint64(64 - min(max(len(keys).bit_length() + 4, 16), 26))
        self._is_possible = np.zeros(1 << 64 - int(self._shift), bool)
        self._is_possible[self._slots(keys)] = True

    def _slots(self, keys: Array) -> Array:
        return (keys * _SPREAD >> self._shift).view(np.int64)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Positions among the keys, and their entries here."""
        places = np.flatnonzero(self._is_possible.take(self._slots(keys)))
        starts, stops = (self._keys.searchsorted(keys[places], side) for side in ("left", "right"))
        return places.repeat(stops - starts), spread(starts, stops - starts)

    def values(self, entries: Array) -> Array:
        return self._values.take(entries)


def _passages(words: Array) -> list[Array]:
    count = len(words) // _PASSAGE_WORDS if len(words) > _DOCUMENT_WORDS else 1
    return np.array_split(words, count)


class Index:
    def __init__(self, items: list[Item]) -> None:
        self.items = items
        self.too_short = Counter[str]()
        flat = [text for item in items for text in (item.question, *item.answers, *item.others)]
        rows = iter(words_of(flat).rows())
        parts = [[next(rows) for _ in (0, *item.answers, *item.others)] for item in items]
        self._index_short(parts, self._index_long(parts))

    def _index_short(self, parts: list[list[Array]], long_items: set[int]) -> None:
        by_question = defaultdict[bytes, list[_ShortItem]](list)
        written = words_of([item.with_instruction for item in self.items]).rows()
        times_written = Counter(words.tobytes() for words in written)
        for number, (item, (question, *rest)) in enumerate(zip(self.items, parts, strict=True)):
            if number in long_items:
                continue
            answers = [words.tobytes() for words in rest[: len(item.answers)] if len(words)]
            choices = [words.tobytes() for words in rest if len(words)]
            has_words = sum(map(str.isalpha, item.question)) >= _MIN_LETTERS
            signs = "" if has_words else _with_signs(item.question)
            min_words = _MIN_WORDS_WITH_ANSWER if choices else _MIN_WORDS
            forms = [
                words
                for words in (question, written[number])
                if len(words) and len(words) + sum(map(len, rest)) >= min_words
            ]
            if not forms:
                self.too_short[item.benchmark] += 1
            for words in forms:
                # What was taken for an instruction may be a story that two questions share.
                is_unique = times_written[words.tobytes()] == 1
                if len(words) >= LONG_WORDS and is_unique and not item.others:
                    by_question[words.tobytes()].append(_ShortItem(number, [], [], signs))
                else:
                    by_question[words.tobytes()].append(_ShortItem(number, answers, choices, signs))
        self._questions = [_ShortQuestion(words, items) for words, items in by_question.items()]

        # A question is looked for where a text has the n-gram that the fewest questions share.
        sizes = [min(len(words) // 4, NGRAM) for words in by_question]
        ngrams = [
            ngram_hashes(np.frombuffer(words, np.uint32), size).tolist()
            for words, size in zip(by_question, sizes, strict=True)
        ]
        counts = Counter(ngram for of_question in ngrams for ngram in of_question)
        anchors = defaultdict(list)
        for number, (size, of_question) in enumerate(zip(sizes, ngrams, strict=True)):
            anchors[size].append((min(reversed(of_question), key=counts.__getitem__), number))
        self._anchors = {n: _Lookup(*np.array(pairs, np.uint64).T) for n, pairs in anchors.items()}

    def _index_long(self, parts: list[list[Array]]) -> set[int]:
        """A probe is a long question, a long worked answer, or a passage of either.

        It gives the items whose question is one.
        """
        probes = [
            (number, place, np.unique(ngram_hashes(passage, NGRAM)))
            for number, (item, own) in enumerate(zip(self.items, parts, strict=True))
            for place, words in enumerate(own[: 1 + len(item.answers)])
            if len(words) >= (LONG_WORDS if place == 0 else 3 * LONG_WORDS)
            for passage in _passages(words)
        ]
        runs = Ragged.of([own for *_, own in probes], np.uint64)
        owners = np.arange(len(probes)).repeat(runs.lengths)
        _, kind, counts = np.unique(runs.values, return_inverse=True, return_counts=True)
        is_telling = counts[kind] <= MAX_SHARING_ITEMS
        sizes = np.bincount(owners[is_telling], minlength=len(probes))
        is_usable = sizes > LONG_WORDS - NGRAM
        is_telling &= is_usable[owners]
        self._runs = _Lookup(runs.values[is_telling], owners[is_telling])
        # All of a short probe's runs, falling to 70% of those of 50 words or more.
        self._needed = np.ceil(sizes * np.interp(sizes + NGRAM - 1, (LONG_WORDS, 50), (1, 0.7)))
        self._item_of = np.array([number for number, *_ in probes], np.int64)
        return {n for (n, place, _), ok in zip(probes, is_usable, strict=True) if ok and not place}

    def _matches(self, all_texts: list[str]) -> Iterator[tuple[int, int]]:
        words = words_of(all_texts)
        runs = values = words.values.astype(np.uint64)
        candidates = set[tuple[int, int]]()
        for size in range(1, NGRAM + 1):
            runs = longer_ngrams(runs, values, size) if size > 1 else runs
            if lookup := self._anchors.get(size):
                places, entries = lookup.find(runs)
                texts = words.offsets.searchsorted(places, "right") - 1
                candidates |= set(zip(texts.tolist(), lookup.values(entries).tolist(), strict=True))
        for text, question in candidates:
            for item in self._questions[question].items_in(words.row(text).tobytes()):
                if not item.with_signs or item.with_signs in _with_signs(all_texts[text]):
                    yield text, item.number
        places, entries = self._runs.find(runs)
        texts = words.offsets.searchsorted(places, "right") - 1
        is_inside = places + NGRAM <= words.offsets[texts + 1]
        distinct = np.unique((texts << 32 | entries)[is_inside])
        pairs = distinct >> 32 << 32 | self._runs.values(distinct & 0xFFFFFFFF)
        pairs, counts = np.unique(pairs, return_counts=True)
        pairs = pairs[counts >= self._needed[pairs & 0xFFFFFFFF]]
        yield from zip(
            (pairs >> 32).tolist(), self._item_of[pairs & 0xFFFFFFFF].tolist(), strict=True
        )

    def find(self, texts: list[str]) -> list[tuple[int, int]]:
        """Each text that holds an item, with that item, in order."""
        return sorted(set(self._matches(texts)))
